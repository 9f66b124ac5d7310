"""The model."""

import os
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from singa._core import mode as _mode
from singa.device import Device, create_cpu_device, get_default_device
from singa.errors import ArgumentError, DataError
from singa.layer import modes
from singa.layer.base import Layer
from singa.layer.discovery import holdings, inside, only_declared, walk, within
from singa.layer.states import copy_all
from singa.model import states_file
from singa.model.graphs import Graphs
from singa.ops import checks
from singa.tensor import Tensor, from_numpy, to_numpy

_NAMES_SHOWN = 5


class Model(Layer):
    """Subclasses give `forward` and `train_one_batch`; a call runs the latter while training.

    Once the program has switched `graph_mode` on, a GPU replays the training step as a CUDA graph.
    `sequential` has no effect.
    """

    TENSOR_DICT_FILENAME = f"/{states_file.ARRAYS}"
    STATES_ATTR_FILENAME = f"/{states_file.INDEX}"
    MODEL_STATE_TYPE, AUX_STATE_TYPE = states_file.MODEL, states_file.AUXILIARY

    training = True
    graph_mode = True
    sequential = False
    _trained_parameters: "weakref.WeakValueDictionary[int, Tensor] | None" = None
    _graphs: Graphs | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trained_parameters": None, "_graphs": None}

    def compile(
        self,
        inputs: Sequence[Any],
        is_train: bool = True,
        use_graph: bool = False,
        sequential: bool = False,
    ) -> None:
        """Create and name the parameters by a forward pass that changes no state; set the modes."""
        if not isinstance(inputs, list | tuple):
            raise ArgumentError(f"compile takes a list of inputs, not {type(inputs).__name__}")
        with _mode.paused():
            self.forward(*inputs)
        self._trained_parameters = self._graphs = None
        Model.train(self, is_train)
        self.graph_mode, self.sequential = use_graph, sequential

    def train_one_batch(self, *input: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"{type(self).__name__} has no train_one_batch; call eval() first"
        )

    def train(self, mode: bool = True) -> None:
        self.training = bool(mode)
        _mode.follow_model(self.training)
        if mode:
            modes.train(self)
        else:
            modes.mark_parts(self, _mode.AS_PART_OF_MODEL)

    def eval(self) -> None:
        Model.train(self, False)

    @property
    def _own_mode(self) -> int:  # type: ignore[override]
        return 0 if self.training else _mode.AS_MODEL

    def graph(self, mode: bool = True, sequential: bool = False) -> None:
        self.graph_mode, self.sequential = mode, sequential

    def __get_name__(self) -> str:
        return type(self).__name__

    def __call__(self, *input: Any, **kwargs: Any) -> Any:
        if not self.training:
            with _mode.of_layer(_mode.AS_MODEL, 0):  # `forward` may come from a mixin.
                return self.forward(*input, **kwargs)
        if (_mode.is_explicit() or self._inherited_mode) and not self._has_step():
            return self.forward(*input, **kwargs)
        _mode.begin_step()
        before = None
        if self._trained_parameters is None:
            self._synchronise()
            before = dict(vars(self))
        with _device_of(*input, *kwargs.values()).profiler.step(), _mode.step():
            if self.graph_mode and self._chose_graph_mode():
                if self._graphs is None:
                    self._graphs = Graphs(_train_one_batch, type(self).__name__)
                results = self._graphs.call((self, *input), kwargs)
            else:
                results = self.train_one_batch(*input, **kwargs)
        if before is not None:
            self._note_cached_inputs(before, (*input, *kwargs.values()))
            self._trained_parameters = weakref.WeakValueDictionary(
                (id(p), p) for p in _parameters_of(results)
            )
        return results

    def _synchronise(self) -> None:
        """Before the first step, so that all ranks take their gradients at the same weights."""
        distributed = sys.modules.get("singa.opt.distributed")  # It is slow to import.
        if distributed is None:
            return
        for link in list(walk(self, inside(self))):
            if isinstance(link.value, distributed.DistOpt) and link.path == link.first_path:
                from singa.layer.replication import network_of

                link.value.replicas.start(network_of(self))

    def save_states(
        self, fpath: str | os.PathLike[str], aux_states: Mapping[str, Any] | None = None
    ) -> None:
        """Write the states, and any other tensors, to a new file. The optimizer is not saved."""
        states = self.get_states()
        auxiliary = {name: _as_array(name, value) for name, value in (aux_states or {}).items()}
        if clash := sorted(self._declared_names() & auxiliary.keys()):
            raise ArgumentError(f"save_states: {clash[0]!r} is both a state and an auxiliary one")
        # Programs pass as auxiliary what they do not expect to be found.
        states = {name: each for name, each in states.items() if name not in auxiliary}
        if not states and not self._has_run():
            raise ArgumentError("save_states: the model has no states yet; compile it first")
        states_file.write(fpath, {name: to_numpy(each) for name, each in states.items()}, auxiliary)
        if lost := self._parameters_outside([*states.values(), *(aux_states or {}).values()]):
            warnings.warn(
                f"{os.fspath(fpath)} lacks the parameters {_some(lost)}, which get_states() does"
                " not reach. Keep them in the model's attributes, lists or dicts, and list them in"
                " any get_states of your own.",
                RuntimeWarning,
                stacklevel=2,
            )

    def load_states(self, fpath: str | os.PathLike[str], strict: bool = True) -> dict[str, Tensor]:
        """Set the states, or on an error none of them, and return the auxiliary tensors.

        Without `strict`, layers that the file lacks stay as they are.
        """
        if not os.path.exists(fpath):
            raise ArgumentError(f"load_states: {os.fspath(fpath)} does not exist")
        states, problem = self.get_states(), f"cannot load {os.fspath(fpath)}"
        saved, auxiliary = states_file.read(fpath, sum(each.size() for each in states.values()))
        unused = [name for name in saved if name not in states]
        if unused and not self._has_run():
            raise DataError(f"{problem}: the model has no {unused[0]} yet; compile it first")
        declared, buffers = self._declared_names(), {held.tensor for held in within(self).buffers}
        for name, state in states.items():
            shape = saved[name].shape if name in saved else state.shape
            if not checks.alike(shape or (1,), state.shape) and state not in buffers:
                raise DataError(f"{problem}: its {name} is {shape}, the model's {state.shape}")
        missing = [name for name in states if name not in saved and states[name] not in buffers]
        # SINGA and the first release stored only the declared names.
        is_old = saved.keys().isdisjoint(states.keys() - declared)
        due = [name for name in missing if name in declared or not (is_old or name in auxiliary)]
        tables = within(self).unused_tables() if due else set()
        due = [name for name in due if states[name] not in tables]
        if due and strict:
            raise DataError(f"{problem}: it has no {due[0]}; strict=False loads the other layers")
        try:
            with _undone_on_error(states.values()):  # A layer's own `set_params` may fail late.
                self.set_states(saved)
                if self._overrides("set_states"):  # It may know of the declared ones alone.
                    found = [name for name in saved if name in states and name not in declared]
                    copy_all([(states[name], saved[name]) for name in found], self)
        except KeyError as key:
            raise DataError(f"{problem}: it has part of a layer, but not {key}") from None
        if strict and (kept := [name for name in missing if name not in auxiliary]):
            message = f"{os.fspath(fpath)} lacks {_some(kept)}, which keep their values"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        if unused and strict:
            message = f"the model has no place for {_some(unused)} of {os.fspath(fpath)}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return auxiliary

    def _chose_graph_mode(self) -> bool:
        """It reads True at first, as in SINGA, but a replay skips Python and must be asked for."""
        holders = self, *type(self).__mro__
        return next(each for each in holders if "graph_mode" in vars(each)) is not Model

    def _declared_names(self) -> set[str]:
        with only_declared():
            return set(self.get_states())

    def _has_step(self) -> bool:
        return getattr(self.train_one_batch, "__func__", None) is not Model.train_one_batch

    def _has_run(self) -> bool:
        return any(each._initialized for each in within(self).layers)

    def _parameters_outside(self, saved: Iterable[object]) -> list[str]:
        names = {
            each: f"{each.name} {each.shape}" for each in (self._trained_parameters or {}).values()
        }
        found = holdings(self)
        names |= {each: path for path, each, _ in found.states}
        reached = {*map(id, saved), *map(id, found.cached().values())}
        return [name for t, name in names.items() if t.stores_grad and id(t) not in reached]


def _device_of(*arguments: object) -> Device:
    for each in arguments:
        if isinstance(each, Tensor):
            return each.device
    return get_default_device()


def _train_one_batch(model: Model, /, *input: Any, **kwargs: Any) -> Any:
    return model.train_one_batch(*input, **kwargs)


@contextmanager
def _undone_on_error(tensors: Iterable[Tensor]) -> Iterator[None]:
    before = {each: to_numpy(each) for each in tensors}
    try:
        yield
    except BaseException:
        for each, values in before.items():
            each.copy_from_numpy(values)
        raise


def _parameters_of(results: Any) -> Iterator[Tensor]:
    tensors = results if isinstance(results, tuple | list) else [results]
    seen = {each.origin.node for each in tensors if isinstance(each, Tensor) and each.origin}
    unvisited = list(seen)
    while unvisited:
        for edge in unvisited.pop().edges:
            if edge.origin is None and edge.parameter is not None:
                yield edge.parameter
            elif edge.origin is not None and edge.origin.node not in seen:
                seen.add(edge.origin.node)
                unvisited.append(edge.origin.node)


def _as_array(name: str, value: Any) -> Any:
    if not isinstance(value, Tensor | np.ndarray | np.number | int | float):
        raise ArgumentError(f"save_states: {name!r} is a {type(value).__name__}, not a tensor")
    host = create_cpu_device()
    return to_numpy(value if isinstance(value, Tensor) else from_numpy(np.atleast_1d(value), host))


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")

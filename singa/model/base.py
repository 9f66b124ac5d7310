"""The model."""

import os
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from singa import autograd
from singa.device import create_cpu_device, get_default_device
from singa.errors import ArgumentError, DataError
from singa.layer.base import Layer
from singa.layer.discovery import held_states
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
        training, autograd.training = autograd.training, False
        try:
            self.forward(*inputs)
        finally:
            autograd.training = training
        self._trained_parameters = self._graphs = None
        self.training = autograd.training = bool(is_train)
        self.graph_mode, self.sequential = use_graph, sequential

    def train_one_batch(self, *input: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"{type(self).__name__} has no train_one_batch; call eval() first"
        )

    def train(self, mode: bool = True) -> None:
        self.training = autograd.training = bool(mode)

    def eval(self) -> None:
        self.training = autograd.training = False

    def graph(self, mode: bool = True, sequential: bool = False) -> None:
        self.graph_mode, self.sequential = mode, sequential

    def __get_name__(self) -> str:
        return type(self).__name__

    def __call__(self, *input: Any, **kwargs: Any) -> Any:
        if not self.training:
            return self.forward(*input, **kwargs)
        tensors = (each for each in (*input, *kwargs.values()) if isinstance(each, Tensor))
        with next((each.device for each in tensors), get_default_device()).profiler.step():
            if self.graph_mode and self._chose_graph_mode():
                if self._graphs is None:
                    self._graphs = Graphs(_train_one_batch, type(self).__name__)
                results = self._graphs.call((self, *input), kwargs)
            else:
                results = self.train_one_batch(*input, **kwargs)
        if self._trained_parameters is None:
            self._trained_parameters = weakref.WeakValueDictionary(
                (id(p), p) for p in _parameters_of(results)
            )
        return results

    def save_states(
        self, fpath: str | os.PathLike[str], aux_states: Mapping[str, Any] | None = None
    ) -> None:
        """Write the states, and any other tensors, to a new file. The optimizer is not saved."""
        if os.path.lexists(fpath):
            raise ArgumentError(f"save_states: {os.fspath(fpath)} already exists")
        states = self.get_states()
        auxiliary = {name: _as_array(name, value) for name, value in (aux_states or {}).items()}
        if clash := sorted(states.keys() & auxiliary.keys()):
            raise ArgumentError(f"save_states: {clash[0]!r} is both a state and an auxiliary one")
        if not states and not self._has_run():
            raise ArgumentError("save_states: the model has no states yet; compile it first")
        states_file.write(fpath, {name: to_numpy(each) for name, each in states.items()}, auxiliary)
        if lost := self._parameters_outside(states):
            warnings.warn(
                f"{os.fspath(fpath)} lacks the parameters {_some(lost)}, which get_states() does"
                " not reach. Pass their layers to register_layers, or list a layer's own tensors"
                " in its parameter_names.",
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
        for name, state in states.items():
            if name in saved and not checks.alike(saved[name].shape or (1,), state.shape):
                shape = saved[name].shape
                raise DataError(f"{problem}: its {name} is {shape}, the model's {state.shape}")
            if name not in saved and strict:
                raise DataError(f"{problem}: it has no {name}; strict=False loads the other layers")
        try:
            with _undone_on_error(states.values()):  # A layer's own `set_params` may fail late.
                self.set_states(saved)
        except KeyError as missing:
            raise DataError(f"{problem}: it has part of a layer, but not {missing}") from None
        if unused and strict:
            message = f"the model has no place for {_some(unused)} of {os.fspath(fpath)}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return auxiliary

    def _chose_graph_mode(self) -> bool:
        """It reads True at first, as in SINGA, but a replay skips Python and must be asked for."""
        holders = self, *type(self).__mro__
        return next(each for each in holders if "graph_mode" in vars(each)) is not Model

    def _has_run(self) -> bool:
        return any(each._initialized for each in self._layer_tree())

    def _parameters_outside(self, states: Mapping[str, Tensor]) -> list[str]:
        names = {
            each: f"{each.name} {each.shape}" for each in (self._trained_parameters or {}).values()
        }
        names |= {each: path for path, each in held_states(self).items()}
        reached = set(states.values())
        return [name for each, name in names.items() if each.stores_grad and each not in reached]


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

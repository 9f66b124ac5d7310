"""What one rank's state consists of: taking it from a job, and giving it back."""

import random
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from singa.checkpoint.attributes import Translator
from singa.checkpoint.optimizers import Change, Loading, Saving
from singa.checkpoint.tree import random_state_from
from singa.device import Device, create_cpu_device
from singa.errors import ArgumentError, DataError
from singa.layer.discovery import holdings
from singa.layer.states import misfit_warning
from singa.opt import DistOpt, Optimizer
from singa.tensor import Tensor

Optimizers = Mapping[str, Optimizer | DistOpt]


def _inner(optimizer: Optimizer | DistOpt) -> Optimizer:
    return optimizer.opt if isinstance(optimizer, DistOpt) else optimizer


def _devices(tensors: Mapping[str, Tensor]) -> dict[str, Device]:
    """On another device, the generator that the model draws from goes on from the saved one."""
    host = create_cpu_device()
    return {"host": host, "model": next((each.device for each in tensors.values()), host)}


def _numpy_state() -> Any:
    return np.random.get_state(legacy=False)


class _Job:
    def __init__(self, model: object, optimizers: Optimizers) -> None:
        self._found, self._optimizers = holdings(model), optimizers
        self._states = {path: tensor for path, tensor, _ in self._found.states}
        self._buffers = {path: tensor for path, tensor, _ in self._found.buffers}
        self._tensors = self._states | self._buffers
        self._cached = {path: t for path, t in self._found.cached().items() if t.stores_grad}
        self._translator = Translator(
            self._tensors | self._cached, _devices(self._tensors)["model"]
        )
        self.warnings: list[str] = []


class Source(_Job):
    """A job that is about to be saved."""

    def capture(self) -> dict[str, Any]:
        if not self._states:
            raise ArgumentError("checkpoint.save: the model holds no parameters; compile it first")
        python_version, python_words, python_spare = random.getstate()
        state = {
            "model": self._states,
            "buffers": self._buffers,
            "optimizers": {name: self._optimizer(each) for name, each in self._optimizers.items()},
            "random": {name: device.random for name, device in _devices(self._tensors).items()}
            | {
                "numpy": _numpy_state(),
                "python": (python_version, np.array(python_words, np.uint32), python_spare),
            },
        }
        self._look_for_other_optimizers()
        return state

    def _optimizer(self, optimizer: Optimizer | DistOpt) -> dict[str, Any]:
        saving, paths = Saving(self._translator), self._translator.paths
        dist = optimizer if isinstance(optimizer, DistOpt) else None
        residuals = dist.residuals.by_parameter() if dist else {}
        state: dict[str, Any] = {
            "optimizer": saving.optimizer(_inner(optimizer)),
            "residuals": {paths[id(p)]: each for p, each in residuals.items() if id(p) in paths},
            "partial_updates": dist.partial.calls if dist else 0,
        }
        for path in self._cached:
            state["optimizer"]["names"].pop(path, None)
            state["residuals"].pop(path, None)
        self.warnings += saving.warnings
        return state

    def _look_for_other_optimizers(self) -> None:
        given = {id(_inner(each)) for each in self._optimizers.values()}
        given |= {id(v) for each in self._optimizers.values() for v in vars(_inner(each)).values()}
        for path, held, *_ in self._found.links if given else ():
            if isinstance(held, Optimizer | DistOpt) and id(other := _inner(held)) not in given:
                given.add(id(other))
                if other.iter:
                    self.warnings.append(
                        f"the checkpoint lacks the model's optimizer {path};"
                        " pass all optimizers, in a list or a dict"
                    )


class Target(_Job):
    """A job that is about to take up a saved state."""

    @property
    def size(self) -> int:
        return sum(each.size() for each in self._tensors.values())

    def check(self, state: Mapping[str, Any]) -> Change:
        """Raises unless all of the state fits. Nothing changes until the result is called."""
        if not isinstance(state["extra"], dict):
            raise DataError("its extra is not a dict")
        changes = self._check_model(state["model"], state["buffers"])
        changes += self._check_random(state["random"])
        loading, saved = Loading(self._translator, self._fitting), state["optimizers"]
        for name, optimizer in self._optimizers.items():
            if name not in saved:
                theirs = f"the optimizers {', '.join(saved)}" if saved else "no optimizer"
                ours = f"{name} ({type(_inner(optimizer)).__name__})"
                raise DataError(f"it has {theirs}, not {ours}; with None, only the model is loaded")
            changes += loading.optimizer(_inner(optimizer), saved[name]["optimizer"])
            if isinstance(optimizer, DistOpt):
                changes += self._check_exchange(optimizer, saved[name])
        self.warnings += loading.warnings
        if self._optimizers and (
            unused := [name for name in saved if name not in self._optimizers]
        ):
            self.warnings.append(f"it also has the optimizers {', '.join(unused)}, left unused")
        return lambda: [change() for change in changes]

    def _fitting(self, path: str, value: Any, what: str = "") -> Tensor:
        if path in self._cached:  # The first release saved an optimizer's state for it too.
            return self._cached[path]
        if path not in self._tensors:
            raise DataError(f"the model has no {path}; if its layers are lazy, compile it first")
        own = self._tensors[path]
        if not isinstance(value, Tensor) or value.shape != own.shape:
            shape = getattr(value, "shape", "no tensor")
            raise DataError(f"its {what}{path} is {shape}, the model's {own.shape}")
        return own

    def _check_model(self, states: Mapping[str, Any], buffers: Mapping[str, Any]) -> list[Change]:
        saved = {path: each for path, each in buffers.items() if path in self._tensors} | dict(
            states
        )
        changes: list[Change] = []
        for path, value in saved.items():
            if path in self._cached:  # The first release saved those that had `stores_grad`.
                continue
            own = self._buffers.get(path)
            if own is not None and isinstance(value, Tensor) and value.shape != own.shape:
                self.warnings.append(misfit_warning(path, own, value.shape))
            else:
                changes.append(partial(self._fitting(path, value).copy_from, value))
        optional = self._found.optional()
        for path, tensor in self._states.items():
            if path not in saved and tensor not in optional:
                raise DataError(f"it has no {path}")
            if path not in saved:
                self.warnings.append(f"it lacks {path}, which keeps its values")
        return changes

    def _check_random(self, saved: Mapping[str, Any]) -> list[Change]:
        if not saved:
            return []
        version, words, spare = saved["python"]
        python = version, tuple(words.tolist()), spare
        random.Random().setstate(python)
        changes: list[Change] = [partial(random.setstate, python)]
        if saved["numpy"]["bit_generator"] == _numpy_state()["bit_generator"]:
            checked = random_state_from(saved["numpy"]).get_state(legacy=False)
            changes.append(partial(np.random.set_state, checked))
        for name, device in _devices(self._tensors).items():
            if not isinstance(saved[name], np.random.Generator):
                raise DataError(f"its generator of the {name} is not one")
            changes.append(partial(setattr, device, "random", saved[name]))
        return changes

    def _check_exchange(self, dist: DistOpt, state: Mapping[str, Any]) -> list[Change]:
        residuals = {
            self._fitting(path, each, "residual of "): each
            for path, each in state["residuals"].items()
        }
        return [
            partial(dist.residuals.replace, residuals),
            partial(setattr, dist.partial, "calls", int(state["partial_updates"])),
            partial(dist.replicas.trust, self._tensors.values()),
        ]

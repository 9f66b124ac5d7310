"""What one rank's state consists of: taking it from a job, and giving it back."""

import random
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from singa import state
from singa._portable.attributes import Translator, stands_alone
from singa._portable.tree import KEEP, Boxed, random_state_from
from singa.checkpoint import version1
from singa.checkpoint.owners import Change, Loading, Saving, marked
from singa.device import Device, create_cpu_device
from singa.errors import ArgumentError, DataError
from singa.layer.base import Layer
from singa.layer.discovery import holdings
from singa.layer.replication import declared_tensors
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
        self._translator = Translator(self._tensors, self._cached, _devices(self._tensors)["model"])
        self._layers: Mapping[str, Any] = {  # A layer that is the model itself has no path.
            path: each
            for path, each in [("", model), *((x.first_path, x.value) for x in self._found.links)]
            if isinstance(each, Layer) and state.is_owner(each)
        }
        self.warnings: list[str] = []


class Source(_Job):
    """A job that is about to be saved."""

    def capture(self, extra: Mapping[str, Any]) -> dict[str, Any]:
        if not self._states:
            raise ArgumentError("checkpoint.save: the model holds no parameters; compile it first")
        saving, kinds = Saving(self._translator), declared_tensors(self._found.layers)
        owners = {name: each for name, each in extra.items() if stands_alone(each)}
        python_version, python_words, python_spare = random.getstate()
        captured = {
            "model": {path: marked(t, kinds.get(t)) for path, t in self._states.items()},
            "buffers": {
                path: marked(t, kinds[t]) if t in kinds else Boxed("buffer", t)
                for path, t in self._buffers.items()
            },
            "layers": {path: saving.owner(each) for path, each in self._layers.items()},
            "optimizers": {
                name: {"optimizer": saving.owner(_inner(each), each)}
                | ({"exchange": saving.owner(each, each.opt)} if isinstance(each, DistOpt) else {})
                for name, each in self._optimizers.items()
            },
            "owners": {name: saving.owner(each) for name, each in owners.items()},
            "random": {name: device.random for name, device in _devices(self._tensors).items()}
            | {
                "numpy": _numpy_state(),
                "python": (python_version, np.array(python_words, np.uint32), python_spare),
            },
            "extra": {name: each for name, each in extra.items() if name not in owners},
        }
        self.warnings += saving.warnings
        for path, held, *_ in self._found.links if self._optimizers else ():
            if isinstance(held, Optimizer | DistOpt) and id(_inner(held)) not in saving.owners:
                saving.owners.add(id(_inner(held)))
                if _inner(held).iter:
                    self.warnings.append(
                        f"the checkpoint lacks the model's optimizer {path};"
                        " pass all optimizers, in a list or a dict"
                    )
        return captured


class Target(_Job):
    """A job that is about to take up a saved state."""

    def __init__(self, model: object, optimizers: Optimizers, owners: Mapping[str, Any]) -> None:
        super().__init__(model, optimizers)
        self.size, self._owners = sum(each.size() for each in self._tensors.values()), owners
        for name, each in owners.items():
            if not state.is_owner(each):
                raise ArgumentError(f"checkpoint.load: {name} has no method declare_state")

    def check(self, saved: Mapping[str, Any]) -> Change:
        """Raises unless all of the state fits. Nothing changes until the result is called."""
        if not isinstance(saved["extra"], dict):
            raise DataError("its extra is not a dict")
        loading = Loading(self._translator)
        changes = self._check_model(saved["model"], saved["buffers"])
        changes += self._check_random(saved["random"])
        changes += self._check_optimizers(loading, saved["optimizers"])
        for part, owners in ("layers", self._layers), ("owners", self._owners):
            for name, owner in owners.items():
                if name in saved[part]:
                    changes += loading.owner(owner, saved[part][name])
                elif any(
                    id(state.present(owner, n)) not in self._translator.paths
                    for n in state.declared(owner)
                ):
                    self.warnings.append(f"it lacks the state of {name or 'the model'}")
        self.warnings += loading.warnings
        unused = [name for name in saved["owners"] if name not in self._owners]
        if unused and self._optimizers:
            self.warnings.append(f"it also has the state of {', '.join(unused)}, left unused")
        return lambda: [change() for change in changes]

    def _check_optimizers(self, loading: Loading, saved: Mapping[str, Any]) -> list[Change]:
        changes: list[Change] = []
        for name, optimizer in self._optimizers.items():
            if name not in saved:
                theirs = f"the optimizers {', '.join(saved)}" if saved else "no optimizer"
                ours = f"{name} ({type(_inner(optimizer)).__name__})"
                raise DataError(f"it has {theirs}, not {ours}; with None, only the model is loaded")
            changes += loading.owner(_inner(optimizer), saved[name]["optimizer"], optimizer)
            if isinstance(optimizer, DistOpt):
                exchange = saved[name].get("exchange", version1.exchange({}, 0))
                changes += loading.owner(optimizer, exchange, optimizer.opt)
                changes.append(partial(optimizer.replicas.trust, self._tensors.values()))
        unused = [name for name in saved if name not in self._optimizers]
        if unused and self._optimizers:
            self.warnings.append(f"it also has the optimizers {', '.join(unused)}, left unused")
        return changes

    def _fitting(self, path: str, value: Any) -> Tensor:
        if path not in self._tensors:
            raise DataError(f"the model has no {path}; if its layers are lazy, compile it first")
        own = self._tensors[path]
        if not isinstance(value, Tensor) or value.shape != own.shape:
            shape = getattr(value, "shape", "no tensor")
            raise DataError(f"its {path} is {shape}, the model's {own.shape}")
        return own

    def _check_model(self, states: Mapping[str, Any], buffers: Mapping[str, Any]) -> list[Change]:
        saved = {path: each for path, each in buffers.items() if path in self._tensors} | dict(
            states
        )
        changes: list[Change] = []
        for path, value in saved.items():
            # The first release saved the cached ones that had `stores_grad`.
            if path in self._cached or value is KEEP:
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

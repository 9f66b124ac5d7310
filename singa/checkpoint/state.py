"""What one rank's state consists of: taking it from a job, and giving it back."""

import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from singa.checkpoint.tree import generator_from
from singa.device import Device, create_cpu_device
from singa.errors import ArgumentError, DataError
from singa.layer.discovery import held_states
from singa.opt import DecayScheduler, DistOpt, Optimizer
from singa.tensor import Tensor

Change = Callable[[], object]


def _parts(model: object, optimizer: object) -> tuple[dict[str, Tensor], Any, DistOpt | None]:
    if not isinstance(optimizer, Optimizer | DistOpt | None):
        raise ArgumentError(f"checkpoint: expected an optimizer, not {type(optimizer).__name__}")
    if isinstance(optimizer, DistOpt):
        return held_states(model), optimizer.opt, optimizer
    return held_states(model), optimizer, None


def _devices(tensors: Mapping[str, Tensor]) -> dict[str, Device]:
    """On another device, the generator that the model draws from goes on from the saved one."""
    host = create_cpu_device()
    return {"host": host, "model": next((each.device for each in tensors.values()), host)}


def _numpy_state() -> Any:
    return np.random.get_state(legacy=False)


def capture(model: object, optimizer: object) -> dict[str, Any]:
    tensors, inner, dist = _parts(model, optimizer)
    if not tensors:
        raise ArgumentError("checkpoint.save: the model holds no parameters; compile it first")
    paths = {tensor: path for path, tensor in tensors.items()}
    residuals = dist.residuals.by_parameter() if dist else {}
    python_version, python_words, python_spare = random.getstate()
    return {
        "model": tensors,
        "optimizer": inner and _capture_optimizer(inner, paths),
        "residuals": {paths[p]: each for p, each in residuals.items() if p in paths},
        "partial_updates": dist.partial.calls if dist else 0,
        "random": {name: device.random for name, device in _devices(tensors).items()}
        | {
            "numpy": _numpy_state(),
            "python": (python_version, np.array(python_words, np.uint32), python_spare),
        },
    }


def _capture_optimizer(optimizer: Optimizer, paths: Mapping[Tensor, str]) -> dict[str, Any]:
    for parameter in optimizer.names:
        if parameter not in paths and parameter.stores_grad and _is_in_use(parameter, optimizer):
            raise ArgumentError(
                f"checkpoint.save: the optimizer trains {parameter.name} {parameter.shape}, which"
                " the model does not hold. Pass an object or a list that holds all parameters."
            )
    states = optimizer.get_states()
    # A program's own optimizer may keep state that its `get_states` does not mention.
    others = {
        name: value
        for name, value in vars(optimizer).items()
        if name not in states and _is_state(name, value)
    }
    settings = {
        name: _plain_attributes(each) if isinstance(each, DecayScheduler) else each
        for name, each in optimizer.default_config.items()
    }
    return {
        "kind": type(optimizer).__name__,
        "names": {paths[p]: name for p, name in optimizer.names.items() if p in paths},
        "states": states,
        "attributes": others,
        "settings": settings,
    }


def _is_in_use(parameter: Tensor, optimizer: Optimizer) -> bool:
    """Not a layer that the program has since replaced."""
    return optimizer.last_updated.get(parameter, -2) >= optimizer.iter - 1


def _is_state(attribute: str, value: Any) -> bool:
    """Tensors, a number or a dict of numbers, in an attribute that is not the base class's."""
    entries = value.items() if isinstance(value, dict) else [(attribute, value)]
    numbers = [isinstance(k, str) and isinstance(v, int | float | np.number) for k, v in entries]
    return attribute not in vars(Optimizer(0)) and (
        _is_tensors(value) or (any(numbers) and all(numbers))
    )


def _is_tensors(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(
            isinstance(key, str) and isinstance(each, Tensor) for key, each in value.items()
        )
    return isinstance(value, Tensor)


def _plain_attributes(schedule: DecayScheduler, *outer: DecayScheduler) -> dict[str, Any]:
    """Its numbers, text and lists of numbers, and those of the schedules that it is made of."""
    plain = bool | int | float | str | np.number
    return {
        name: _plain_attributes(value, schedule, *outer)
        if isinstance(value, DecayScheduler)
        else value
        for name, value in vars(schedule).items()
        if isinstance(value, plain)
        or (isinstance(value, DecayScheduler) and value not in (schedule, *outer))
        or (isinstance(value, list | tuple) and all(isinstance(each, plain) for each in value))
    }


def _schedule_changes(schedule: DecayScheduler, saved: Mapping[str, Any]) -> Iterator[Change]:
    for name in _plain_attributes(schedule).keys() & saved.keys():
        own, value = vars(schedule)[name], saved[name]
        if isinstance(own, DecayScheduler) and isinstance(value, dict):
            yield from _schedule_changes(own, value)
        elif not isinstance(own, DecayScheduler) and not isinstance(value, dict):
            yield partial(vars(schedule).__setitem__, name, value)


class Target:
    """A job that is about to take up a saved state."""

    def __init__(self, model: object, optimizer: object) -> None:
        self._tensors, self._optimizer, self._dist = _parts(model, optimizer)
        self.size = sum(each.size() for each in self._tensors.values())

    def check(self, state: Mapping[str, Any]) -> Change:
        """Raises unless all of the state fits. Nothing changes until the result is called."""
        if not isinstance(state["extra"], dict):
            raise DataError("its extra is not a dict")
        changes = [*self._check_model(state["model"]), *self._check_random(state["random"])]
        if self._optimizer is not None:
            changes += self._check_optimizer(state["optimizer"])
        if self._dist is not None:
            changes += self._check_exchange(self._dist, state)
        return lambda: [change() for change in changes]

    def _fitting(self, path: str, value: Any, what: str = "") -> Tensor:
        if path not in self._tensors:
            raise DataError(f"the model has no {path}; if its layers are lazy, compile it first")
        own = self._tensors[path]
        if not isinstance(value, Tensor) or value.shape != own.shape:
            shape = getattr(value, "shape", "no tensor")
            raise DataError(f"its {what}{path} is {shape}, the model's {own.shape}")
        return own

    def _check_model(self, saved: Mapping[str, Any]) -> list[Change]:
        changes: list[Change] = [
            partial(self._fitting(path, value).copy_from, value) for path, value in saved.items()
        ]
        if missing := [path for path in self._tensors if path not in saved]:
            raise DataError(f"it has no {missing[0]}")
        return changes

    def _check_random(self, saved: Mapping[str, Any]) -> list[Change]:
        if not saved:
            return []
        version, words, spare = saved["python"]
        python = version, tuple(words.tolist()), spare
        random.Random().setstate(python)
        changes: list[Change] = [partial(random.setstate, python)]
        if saved["numpy"]["bit_generator"] == _numpy_state()["bit_generator"]:
            generator_from(saved["numpy"])  # It raises on a state that NumPy must not be given.
            kept = {
                "has_gauss": bool(saved["numpy"]["has_gauss"]),
                "gauss": float(saved["numpy"]["gauss"]),
            }
            changes.append(partial(np.random.set_state, saved["numpy"] | kept))
        for name, device in _devices(self._tensors).items():
            if not isinstance(saved[name], np.random.Generator):
                raise DataError(f"its generator of the {name} is not one")
            changes.append(partial(setattr, device, "random", saved[name]))
        return changes

    def _check_optimizer(self, saved: Mapping[str, Any] | None) -> list[Change]:
        optimizer, kind = self._optimizer, type(self._optimizer).__name__
        if saved is None or saved["kind"] != kind:
            theirs = "no optimizer" if saved is None else f"the optimizer {saved['kind']}"
            raise DataError(f"it has {theirs}, not {kind}; with None, only the model is loaded")
        states, attributes = dict(saved["states"]), dict(saved["attributes"])
        if not 0 <= float(states["step_counter"]) < 2**63 or isinstance(
            states["step_counter"], str
        ):
            raise DataError("its step_counter is not a count")
        for entries in (states.get(name, {}) for name in optimizer.state_names):
            if not isinstance(entries, dict) or (entries and not _is_tensors(entries)):
                raise DataError("its optimizer's states are not tensors")
        names = {self._tensors[path]: str(name) for path, name in saved["names"].items()}
        for path, name in saved["names"].items():
            for part, entries in (states | attributes).items():
                if isinstance(entries, dict) and isinstance(entries.get(name), Tensor):
                    if part in optimizer.state_names:
                        self._fitting(path, entries[name], f"{part} of ")
                    entries[name].to_device(self._tensors[path].device)
        changes: list[Change] = [
            partial(optimizer.rename, names),
            partial(optimizer.set_states, states),
        ]
        for name, value in attributes.items():
            if not _is_state(name, value) or callable(getattr(optimizer, name, None)):
                raise DataError(f"its optimizer's {name} is not what the optimizer keeps there")
            changes.append(partial(setattr, optimizer, name, value))
        for name, value in saved["settings"].items():
            own = optimizer.default_config.get(name)
            if isinstance(own, DecayScheduler) and isinstance(value, dict):
                changes += _schedule_changes(own, value)
            elif not isinstance(own, DecayScheduler | None) and not isinstance(value, dict):
                changes.append(partial(optimizer.default_config.__setitem__, name, value))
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

"""What all optimizers share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from singa import _profiling
from singa._core.storage import recording
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine, from_array
from singa.autograd.engine import BackwardPass
from singa.backend.array import ArrayBackend
from singa.device import create_cpu_device
from singa.errors import ArgumentError
from singa.opt.schedules import Scheduled, Setting, value_at
from singa.tensor import Tensor, float32, from_numpy, from_raw_tensor, int32, to_numpy
from singa.tensor.base import follow_first

_NUMBERS = float, int, bool


class Optimizer:
    """Subclasses override `apply`. `default_config` is read at every update."""

    lr = Scheduled()
    state_names: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold a tensor for each parameter, by its name."""
    _has_clipped = _clips = False

    def __init__(
        self,
        lr: Setting | Mapping[str, Any] | None = None,
        dtype: int = float32,
        *,
        config: Mapping[str, Any] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        self.default_config: dict[str, Any] = {}
        self.dtype = dtype
        self.iter = 0
        self._configs: dict[Tensor, dict[str, Any]] = {}
        self.names: dict[Tensor, str] = {}
        self.last_updated: dict[Tensor, int] = {}
        self._taken_names: set[str] = set()
        self._copies: dict[str, int] = {}
        self._shown: dict[str, tuple[float, Tensor]] = {}
        self._lr_until_next_step: float | None = None
        settings = lr if config is None else config
        if isinstance(settings, Mapping):  # Classic subclasses pass all their settings.
            self.default_config.update(settings)
        else:
            self.lr = settings
        self._clips = False
        if clip_norm is not None:
            Optimizer.set_clip_norm(self, clip_norm)

    @property
    def _norm_limit(self) -> float | None:
        """Subclasses that clip by themselves have attributes and settings named `clip_norm`."""
        limit: float | None = self.default_config.get("clip_norm") if self._clips else None
        return limit

    def set_clip_norm(self, limit: float | None) -> None:
        """Limit the norm of all of a step's gradients together, which are scaled down to it."""
        settings = vars(self).setdefault("default_config", {})
        if limit is None:
            settings.pop("clip_norm", None)
        elif isinstance(limit, Real) and not isinstance(limit, bool) and 0 < limit < math.inf:
            settings["clip_norm"] = float(limit)
        else:
            raise ArgumentError(
                f"{type(self).__name__}: clip_norm must be a positive number or None, not {limit!r}"
            )
        self._clips = True

    # Subclasses compute with these two on their parameters' device, so the tensors persist.

    @property
    def step_counter(self) -> Tensor:
        return self._show("step_counter", self.iter)

    @step_counter.setter
    def step_counter(self, counter: Tensor) -> None:
        self._take_writes()
        self.iter = int(to_numpy(counter).item())

    @property
    def lr_value(self) -> Tensor:
        return self._show("lr_value", self._common_setting("lr"))

    @lr_value.setter
    def lr_value(self, value: Tensor) -> None:
        self._take_writes()
        self._lr_until_next_step = to_numpy(value).item()

    def _show(self, name: str, value: float) -> Tensor:
        held, tensor = self._shown.get(name) or (None, Tensor((1,), create_cpu_device()))
        if held != value:
            self._shown[name] = value, tensor.set_value(value)
        return tensor

    def _take_writes(self) -> None:
        """Programs write into them too. Getting one does not look, which would wait for a GPU."""
        for name, (held, tensor) in self._shown.items():
            if (value := to_numpy(tensor).item()) != np.float32(held):
                self._shown[name] = value, tensor
                if name == "step_counter":
                    self.iter = int(value)
                else:
                    self._lr_until_next_step = value

    def setting(self, name: str, parameter: Tensor | None = None) -> float:
        """Its value at this step. Schedules run on the host, so a GPU is not waited for."""
        self._take_writes()
        if parameter is not None and name in self._configs.get(parameter, ()):
            return value_at(self.iter, name, self._configs[parameter][name])
        return self._common_setting(name)

    def _common_setting(self, name: str) -> float:
        if name == "lr" and self._lr_until_next_step is not None:
            return self._lr_until_next_step
        setting = self.default_config[name]
        return float(setting) if type(setting) in _NUMBERS else value_at(self.iter, name, setting)

    def register(self, param_group: Iterable[Tensor], config: Mapping[str, Any]) -> None:
        """Give these parameters settings of their own."""
        shared = dict(config)  # By its identity the group is updated in one pass.
        self._configs.update(dict.fromkeys(param_group, shared))

    def device_check(self, *inputs: Tensor) -> None:
        """Move the others, in place, to the first one's device."""
        follow_first(inputs)

    # Training.

    def __call__(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Differentiate the loss, update every parameter, and count the step."""
        self.call(loss, retain_graph=True) if retain_graph else self.call(loss)
        self.step()

    def backward_and_update(self, loss: Tensor, retain_graph: bool = False) -> None:
        self(loss, retain_graph=True) if retain_graph else self(loss)

    def call(self, loss: Tensor, retain_graph: bool = False) -> None:
        with _profiling.phase("backward"):
            pairs = list(BackwardPass(loss).run(retain_graph=retain_graph))
            with _profiling.operation("update"):
                self.update_all(pairs)

    def step(self) -> None:
        if recorded := recording():
            before = self.iter, self._lr_until_next_step
            recorded.on_host(self._count_step, undo=lambda: self._go_to(*before))
        else:
            self._count_step()

    def _count_step(self) -> None:
        self._take_writes()
        self._go_to(self.iter + 1)

    def _go_to(self, step: int, lr_until_next_step: float | None = None) -> None:
        self.iter, self._lr_until_next_step = step, lr_until_next_step
        for name in self._shown:  # The program may have kept the tensor.
            getattr(self, name)

    def update(self, param: Tensor, grad: Tensor) -> None:
        check_pair(param, grad)
        if self._norm_limit is not None and not self._has_clipped:
            raise ArgumentError(
                "update sees one gradient at a time, so it cannot serve clip_norm;"
                " use backward_and_update"
            )
        self.apply(self.name_of(param), param, grad)

    def apply(self, param_name: str, param_value: Tensor, param_grad: Tensor) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no apply")

    def update_all(self, pairs: Sequence[tuple[Tensor, Raw]], grad_scale: float = 1.0) -> None:
        """Update each parameter with its gradient times `grad_scale`; the gradients stay.

        `clip_norm` limits the norm of these scaled gradients, so give it all of a step's.
        """
        scales = self._clipping_scales(self._norms(pairs), grad_scale)
        self._has_clipped = True
        try:
            for parameter, gradient in pairs:
                if scales and gradient.size:
                    gradient = combine("multiply", gradient, scales[gradient.backend])
                elif grad_scale != 1:
                    gradient = combine("multiply", gradient, grad_scale)
                if gradient.dtype != parameter.dtype:
                    gradient = gradient.AsType(parameter.dtype)
                self.update(parameter, from_raw_tensor(gradient))
        finally:
            vars(self).pop("_has_clipped", None)

    def _clipping_scales(
        self, norms: Mapping[ArrayBackend, Raw], grad_scale: float
    ) -> dict[ArrayBackend, Raw]:
        limit = self._norm_limit
        return {
            backend: backend.updates.clipping_scale(norm, grad_scale, limit)
            for backend, norm in norms.items()
            if limit is not None
        }

    def _norms(self, pairs: Sequence[tuple[Tensor, Raw]]) -> dict[ArrayBackend, Raw]:
        """The norm of all the gradients, on each device that has a part; nothing if unclipped."""
        if self._norm_limit is None:
            return {}
        held: dict[ArrayBackend, list[Raw]] = {}
        for parameter, gradient in pairs:
            held.setdefault(parameter.data.backend, [])
            held.setdefault(gradient.backend, []).append(gradient)
        norms = {backend: backend.updates.norm(each) for backend, each in held.items()}
        if len(norms) < 2:
            return norms
        total = math.hypot(*(each.to_array().item() for each in norms.values()))
        return {backend: from_array([total], backend.device, float32) for backend in norms}

    # State.

    def name_of(self, parameter: Tensor, wanted: str | None = None) -> str:
        """The parameter's name, made unique: the layers of a plain class all call theirs W."""
        name, self.last_updated[parameter] = self.names.get(parameter), self.iter
        if name is None:
            name = first = parameter.name if wanted is None else wanted
            # Counting from 1 each time would be quadratic. An older pickle has no such attribute.
            counts = vars(self).setdefault("_copies", {})
            copies = counts.get(first, 1)
            while name in self._taken_names:
                name = f"{first}#{(copies := copies + 1)}"
            self.names[parameter], counts[first] = name, copies
            self._taken_names.add(name)
        return name

    def rename(self, names: Mapping[Tensor, str]) -> None:
        """Give the parameters the names under which an earlier run kept their states."""
        self.names, self._taken_names, self._copies = dict(names), set(names.values()), {}

    def get_states(self) -> dict[str, Any]:
        self._take_writes()
        return {"step_counter": self.iter} | {
            name: getattr(self, name) for name in self.state_names
        }

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Take copies of what `get_states` gave. Only the counter is required."""
        counter = states["step_counter"]
        step = int(np.asarray(to_numpy(counter) if isinstance(counter, Tensor) else counter).item())
        copies = {
            kind: {
                name: each.clone() if isinstance(each, Tensor) else from_numpy(each)
                for name, each in states[kind].items()
            }
            for kind in self.state_names
            if kind in states
        }
        self._take_writes()
        self._go_to(step)
        vars(self).update(copies)


def check_pair(parameter: Tensor, gradient: Tensor) -> None:
    for each in parameter, gradient:
        if not isinstance(each, Tensor):
            raise ArgumentError(f"update: expected a Tensor, not {type(each).__name__}")
    if parameter.shape != gradient.shape:
        raise ArgumentError(
            f"update: the parameter has shape {parameter.shape} but its gradient {gradient.shape}"
        )
    check_float(parameter)


def check_float(parameter: Tensor) -> None:
    if parameter.dtype == int32:
        raise ArgumentError(f"update: the parameter {parameter.name} is int32, not a float")

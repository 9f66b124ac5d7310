"""What all optimizers share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.autograd.engine import BackwardPass
from singa.device import create_cpu_device
from singa.errors import ArgumentError
from singa.opt.schedules import DecayScheduler, Setting, as_schedule
from singa.tensor import Tensor, float32, from_raw_tensor, int32, to_numpy


class Optimizer:
    """Subclasses override `apply`. `default_config` is read at every update."""

    def __init__(self, lr: Setting | Mapping[str, Any], dtype: int = float32) -> None:
        self.default_config: dict[str, Any] = {}
        self.dtype = dtype
        self.iter = 0
        self._configs: dict[Tensor, dict[str, Any]] = {}
        if isinstance(lr, Mapping):  # Classic subclasses pass all their settings.
            self.default_config.update(lr)
        else:
            self.lr = lr

    @property
    def lr(self) -> DecayScheduler:
        return as_schedule("lr", self.default_config["lr"])

    @lr.setter
    def lr(self, lr: Setting) -> None:
        as_schedule("lr", lr)
        self.default_config["lr"] = lr

    @property
    def step_counter(self) -> Tensor:
        return Tensor((1,), create_cpu_device()).set_value(self.iter)

    @property
    def lr_value(self) -> Tensor:
        return self.lr(self.step_counter)

    def register(self, param_group: Iterable[Tensor], config: Mapping[str, Any]) -> None:
        """Give these parameters settings of their own."""
        for parameter in param_group:
            self._configs[parameter] = dict(config)

    def __call__(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Differentiate the loss, update every parameter, and count the step."""
        self.call(loss, retain_graph=True) if retain_graph else self.call(loss)
        self.step()

    def backward_and_update(self, loss: Tensor, retain_graph: bool = False) -> None:
        self(loss, retain_graph=True) if retain_graph else self(loss)

    def call(self, loss: Tensor, retain_graph: bool = False) -> None:
        self.update_all(list(BackwardPass(loss).run(retain_graph=retain_graph)))

    def step(self) -> None:
        self.iter += 1

    def update(self, param: Tensor, grad: Tensor) -> None:
        check_pair(param, grad)
        self.apply(param.name, param, grad)

    def apply(self, param_name: str, param_value: Tensor, param_grad: Tensor) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no apply")

    def update_all(self, pairs: Sequence[tuple[Tensor, Raw]], grad_scale: float = 1.0) -> None:
        """Update each parameter with its gradient times `grad_scale`; the gradients stay."""
        for parameter, gradient in pairs:
            scaled = gradient if grad_scale == 1 else combine("multiply", gradient, grad_scale)
            self.update(parameter, from_raw_tensor(scaled))

    def _current(self, name: str, setting: Any) -> float:
        """A setting's value at this step. Schedules run on the host, so a GPU is not waited for."""
        if isinstance(setting, int | float):
            return setting
        return float(to_numpy(as_schedule(name, setting)(self.step_counter)).item())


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

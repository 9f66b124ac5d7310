"""What all layers share."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from singa._core.tensor import channels_last, empty
from singa.autograd import checks
from singa.backend.settings import Shape
from singa.device import Device
from singa.errors import ArgumentError
from singa.tensor import Tensor, float32, from_raw_tensor, int32


class Layer:
    """Calling a layer runs `forward`, and before that, once, `initialize`."""

    parameter_names: ClassVar[tuple[str, ...]] = ()
    statistic_names: ClassVar[tuple[str, ...]] = ()
    _initialized = False

    def initialize(self, *inputs: Any, **settings: Any) -> None:
        """Create the parameters that depend on the input."""

    def forward(self, *inputs: Any, **settings: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def __call__(self, *inputs: Any, **settings: Any) -> Any:
        if not self._initialized:
            self.initialize(*inputs, **settings)
            self._initialized = True
        return self.forward(*inputs, **settings)

    def device_check(self, x: Tensor, *others: Tensor) -> None:
        """Move the others, in place, to x's device."""
        for other in others:
            other.to_device(x.device)

    def dtype_check(self, x: Tensor, *others: Tensor) -> None:
        for other in others:
            other.to_type(x.dtype)

    def get_params(self) -> dict[str, Tensor]:
        """The live parameters of this layer and those in its attributes, by dotted path."""
        return dict(self._tensors("", statistics=False))

    def get_states(self) -> dict[str, Tensor]:
        """The parameters and the running statistics."""
        return dict(self._tensors("", statistics=True))

    def set_params(self, parameters: Mapping[str, Any] | None = None, **named: Any) -> None:
        copy_by_name(self.get_params(), {**(parameters or {}), **named})

    def set_states(self, states: Mapping[str, Any]) -> None:
        copy_by_name(self.get_states(), states)

    def _tensors(self, prefix: str, statistics: bool) -> Iterator[tuple[str, Tensor]]:
        for name in self.parameter_names + (self.statistic_names if statistics else ()):
            if (own := getattr(self, name, None)) is not None:
                yield prefix + name, own
        for name, value in vars(self).items():
            if isinstance(value, Layer):
                yield from value._tensors(f"{prefix}{name}.", statistics)

    def _follow(self, x: Tensor, *parameters: Tensor | None) -> None:
        """Parameters take the input's device and type, and keep their identity."""
        if not isinstance(x, Tensor):
            return  # The operator says what is wrong.
        raw = x.data
        for parameter in parameters:
            if parameter is not None:
                if parameter.data.backend is not raw.backend:
                    parameter.to_device(x.device)
                if parameter.data.dtype != raw.dtype != int32:
                    parameter.to_type(raw.dtype)

    def _channels(self, x: Tensor, *ranks: int) -> int:
        if not isinstance(x, Tensor):
            raise ArgumentError(f"{type(self).__name__} takes a Tensor, not {type(x).__name__}")
        checks.rank(type(self).__name__, "input", x.data, *ranks)
        return x.shape[1]


def copy_by_name(tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
    """Copy nothing unless every value fits. Names that are not tensors here are ignored."""
    pairs = [(name, tensor, values[name]) for name, tensor in tensors.items() if name in values]
    for name, tensor, value in pairs:
        if not isinstance(value, Tensor | np.ndarray):
            raise ArgumentError(f"{name}: expected a Tensor or array, not {type(value).__name__}")
        if [n for n in value.shape if n != 1] != [n for n in tensor.shape if n != 1]:
            raise ArgumentError(f"{name} has shape {tensor.shape}, not {value.shape}")
    for _, tensor, value in pairs:
        tensor.copy_from(value)


def new_parameter(name: str, dims: Shape, device: Device) -> Tensor:
    """Zeros, laid out as the kernels want them."""
    parameter = from_raw_tensor(empty(device.backend, dims, float32, channels_last(dims)))
    parameter.name, parameter.stores_grad = name, True
    return parameter.set_value(0)


def at_least(minimum: int, what: str, value: Any) -> int:
    try:
        if (number := operator.index(value)) >= minimum:
            return number
    except TypeError:
        pass
    raise ArgumentError(f"{what} must be an integer of at least {minimum}, not {value!r}")


def bind(what: str, names: tuple[str, ...], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Arguments by name, for the layers whose positions differ between SINGA's versions."""
    if len(args) > len(names):
        raise TypeError(f"{what} takes at most {len(names)} positional arguments")
    bound = dict(zip(names, args, strict=False))
    if twice := bound.keys() & kwargs.keys():
        raise TypeError(f"{what} got two values for {min(twice)!r}")
    return bound | kwargs

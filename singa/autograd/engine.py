"""Reverse-mode differentiation of a recorded graph. It knows no operator."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from singa._core import mode
from singa._core.backward import Schedule
from singa._core.tensor import Tensor as Raw
from singa.autograd import lost_gradients
from singa.errors import ArgumentError
from singa.profiling import timing
from singa.tensor import Tensor, from_raw_tensor
from singa.tensor.history import Cut

__all__ = ["backward", "gradients"]

pass_listeners: list[Callable[[Sequence[Tensor]], None]] = []
"""Called with its parameters whenever a backward pass begins."""
gradient_listeners: list[Callable[[Tensor, Raw], None]] = []
"""Called with each parameter and its gradient before `backward` hands them to the program."""


class BackwardPass:
    """The order of one pass from `y`, which is known before anything is differentiated.

    With `only` it differentiates with respect to these parameters, and leaves the rest untouched.
    """

    def __init__(self, y: Tensor, only: Container[Tensor] | None = None) -> None:
        if not isinstance(y, Tensor):
            raise ArgumentError(f"backward: expected a Tensor, not {type(y).__name__}")
        if y.size() != 1:
            raise ArgumentError(f"backward: the loss must have one element, not shape {y.shape}")
        lost_gradients.check_loss(y)
        if isinstance(only, list | tuple):  # They would compare tensors by `==`.
            only = set(only)
        self._y, self._takes_all = y, only is None
        self._schedule = None if y.origin is None else Schedule(y.origin.node, only)
        if self._schedule:
            lost_gradients.check_saved_values(self._schedule)
            if y.origin.node.is_explicit:
                lost_gradients.check_parameters(self._schedule)
        self.parameters = self._schedule.parameters if self._schedule else []
        """In the order that `run` yields them."""

    def run(
        self,
        dy: Tensor | float | None = None,
        slots: Mapping[Tensor, Raw] | None = None,
        retain_graph: bool = True,
    ) -> Iterator[tuple[Tensor, Raw]]:
        """Yield each parameter with its gradient, which has its layout and shares no memory.

        A parameter's gradient is computed in its entry of `slots`, if these are given.
        """
        for listener in pass_listeners:
            listener(self.parameters)
        if self._schedule and self.parameters:
            if self._takes_all and not retain_graph:
                lost_gradients.check_modes(self._schedule)
            yield from self._schedule.run(self._y.origin, self._seed(dy), slots, retain_graph)

    def _seed(self, dy: Tensor | float | None) -> Raw | float:
        y = self._y
        if isinstance(dy, Tensor):
            if dy.size() != 1:
                raise ArgumentError(f"backward: dy must have one element, not shape {dy.shape}")
            seed = y.data.empty_like()
            seed.CopyData(dy.data)
            return seed
        number = 1.0 if dy is None else float(dy)
        if y.creator.takes_number_at_root:
            return number
        seed = y.data.empty_like()
        seed.SetFloatValue(number)
        return seed


def backward(y: Tensor, dy: Tensor | float | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (parameter, gradient) for each tensor with `stores_grad` that `y` depends on.

    Pairs come lazily, roughly last layer first, and the caller may overwrite both at once.
    """
    cut = Cut.here(is_meant=True)._replace(is_gradient=True) if mode.records() else None
    with timing.phase("backward"):
        for parameter, gradient in BackwardPass(y).run(dy):
            for listener in gradient_listeners:
                listener(parameter, gradient)
            result = from_raw_tensor(gradient)
            result._cut = cut
            yield parameter, result


class _Gradients(dict[Any, Tensor]):
    """Keyed by parameter. Programs for SINGA 3.1 and later ask by `id(parameter)`."""

    def __missing__(self, key: Any) -> Tensor:
        for parameter, gradient in self.items():
            if isinstance(key, int) and id(parameter) == key:
                return gradient
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return any(key is each or (type(key) is int and key == id(each)) for each in self)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def gradients(y: Tensor, dy: Tensor | float | None = None) -> dict[Any, Tensor]:
    """All of `backward`, as a dict that answers to a parameter and to its `id`."""
    return _Gradients(backward(y, dy))

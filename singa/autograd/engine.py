"""Reverse-mode differentiation of a recorded graph. It knows no operator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from singa import _profiling
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kInt
from singa.autograd.operator import Node, Origin
from singa.backend.settings import Shape
from singa.errors import ArgumentError, GraphError
from singa.ops import checks
from singa.tensor import Tensor, from_raw_tensor

pass_listeners: list[Callable[[Sequence[Tensor]], None]] = []
"""Called with its parameters whenever a backward pass begins."""

_Flowing = dict[tuple[Node, int], Any]  # By origin: the gradients that wait for their node.


class BackwardPass:
    """The order of one pass from `y`, which is known before anything is differentiated."""

    def __init__(self, y: Tensor) -> None:
        if not isinstance(y, Tensor):
            raise ArgumentError(f"backward: expected a Tensor, not {type(y).__name__}")
        if y.size() != 1:
            raise ArgumentError(f"backward: the loss must have one element, not shape {y.shape}")
        self._y = y
        self._steps = _schedule(y.origin.node) if _learns(y.origin) else []
        self.parameters = [parameter for _, finished in self._steps for parameter in finished]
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
        if not self._steps:
            return
        flowing: _Flowing = {self._y.origin: self._seed(dy)}
        gradients: dict[Tensor, Raw] = {}
        for node, finished in self._steps:
            _pass_over(node, flowing, gradients, slots)
            if not retain_graph:
                node.operator.release()
                node.obstacle = "an optimizer has passed over it without retain_graph=True"
            for parameter in finished:
                yield parameter, gradients.pop(parameter)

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


def _learns(origin: Origin | None) -> bool:
    return origin is not None and origin.node.learns


def _count_uses(root: Node) -> dict[Node | Tensor, int]:
    uses: dict[Node | Tensor, int] = {}
    unvisited = [root]
    while unvisited:
        node = unvisited.pop()
        if node.obstacle:
            raise GraphError(f"cannot differentiate {node.operator.name}: {node.obstacle}")
        for origin, parameter, _, _ in node.edges:
            if parameter is not None:
                uses[parameter] = uses.get(parameter, 0) + 1
            if origin is not None and origin.node.learns:
                if origin.node not in uses:
                    unvisited.append(origin.node)
                uses[origin.node] = uses.get(origin.node, 0) + 1
    return uses


def _schedule(root: Node) -> list[tuple[Node, list[Tensor]]]:
    """Each node after all its consumers, with the parameters whose last use it is."""
    uses = _count_uses(root)
    steps: list[tuple[Node, list[Tensor]]] = []
    computed: list[Tensor] = []
    ready = [root]
    while ready:
        node = ready.pop()
        finished: list[Tensor] = []
        for origin, parameter, _, _ in node.edges:
            if parameter is not None:
                uses[parameter] -= 1
                if not uses[parameter]:
                    (computed if _learns(origin) else finished).append(parameter)
            if origin is not None and origin.node.learns:
                uses[origin.node] -= 1
                if not uses[origin.node]:
                    ready.append(origin.node)
        steps.append((node, finished))
    # The caller may overwrite what it is given, and earlier nodes may still need a computed tensor.
    steps[-1][1].extend(computed)
    return steps


def _pass_over(
    node: Node,
    flowing: _Flowing,
    gradients: dict[Tensor, Raw],
    slots: Mapping[Tensor, Raw] | None,
) -> None:
    """Send the gradients of a node's outputs on to its inputs. Nothing else outlives this call."""
    requests: list[Raw | bool] = []
    for origin, parameter, _, _ in node.edges:
        onward = origin is not None and origin[0].learns
        requests.append(
            onward if parameter is None else _request(parameter, onward, gradients, slots)
        )
    dxs = _differentiate(node, flowing, requests)
    for index, (origin, parameter, dims, _) in enumerate(node.edges):
        request, dx = requests[index], dxs[index]
        if request is False:
            continue
        if dx is not None and (type(dx) is not Raw or dx.dims != dims):
            dx = _shaped(dx, dims, node)
        if parameter is not None:
            _accumulate(gradients, parameter, request, dx)
        if dx is not None and origin is not None and origin[0].learns:
            _pass_on(flowing, origin, dx)


def _request(
    parameter: Tensor,
    onward: bool,
    gradients: dict[Tensor, Raw],
    slots: Mapping[Tensor, Raw] | None,
) -> Raw | bool:
    """A parameter's first contribution gets the tensor that its gradient will be."""
    if parameter in gradients:
        return True
    gradient = parameter.data.empty_like() if slots is None else slots[parameter]
    gradients[parameter] = gradient
    # What also flows on must not be computed in a tensor that later contributions add to.
    if onward:
        gradient.SetFloatValue(0)
        return True
    return gradient


def _accumulate(
    gradients: dict[Tensor, Raw], parameter: Tensor, request: Raw | bool, dx: Raw | None
) -> None:
    gradient = gradients[parameter]
    if request is not gradient:
        if dx is not None:
            gradient += dx
    elif dx is None:
        gradient.SetFloatValue(0)
    elif dx is not gradient:
        gradient.CopyData(dx)


def _pass_on(flowing: _Flowing, origin: Origin, dx: Raw) -> None:
    node, index = origin
    _, backend, dtype = node.outputs[index]
    if dx.backend is not backend:  # The tensor was moved after it was computed.
        dx = Raw(dx)
        dx.ToDevice(backend.device)
    if dx.dtype != dtype != kInt:  # Its consumer mixed float16 with float32.
        dx = dx.AsType(dtype)
    # Never in place: an operator may hand one tensor to several inputs.
    earlier = flowing.get(origin)
    flowing[origin] = dx if earlier is None else backend.add_gradients(earlier, dx)


def _differentiate(node: Node, flowing: _Flowing, requests: Sequence[Raw | bool]) -> Any:
    operator, dys = node.operator, []
    for index, (dims, backend, dtype) in enumerate(node.outputs):
        dy = flowing.pop((node, index), None)
        if dy is None:  # The loss does not depend on this output.
            dy = empty(backend, dims, dtype)
            dy.SetFloatValue(0)
        elif operator.may_overwrite_gradients and isinstance(dy, Raw):
            dy = dy.Clone()
        dys.append(dy)
    operator.requests = requests
    try:
        if _profiling.active:
            with _profiling.operation(f"{type(operator).__name__} backward"):
                dxs = operator.backward(*dys)
        else:
            dxs = operator.backward(*dys)
    finally:
        operator.requests = None
    if not isinstance(dxs, (tuple, list)):
        dxs = (dxs,)
    if len(dxs) != len(requests):
        raise GraphError(
            f"{operator.name}.backward returned {len(dxs)} gradients for {len(requests)} inputs"
        )
    return dxs


def _shaped(dx: Any, dims: Shape, node: Node) -> Raw:
    """Kernels trust shapes, and programs write operators of their own."""
    if isinstance(dx, Raw) and checks.alike(dx.dims, dims):
        return dx.reshaped(dims)
    raise GraphError(
        f"{node.operator.name}.backward returned {dx!r}, where a raw tensor of shape {dims} is due"
    )


def backward(y: Tensor, dy: Tensor | float | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (parameter, gradient) for each tensor with `stores_grad` that `y` depends on.

    Pairs come lazily, roughly last layer first, and the caller may overwrite both at once.
    """
    with _profiling.phase("backward"):
        for parameter, gradient in BackwardPass(y).run(dy):
            yield parameter, from_raw_tensor(gradient)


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

"""Operators, and the graph that calling them records."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, cast

from singa import _profiling
from singa._core.tensor import Tensor as Raw
from singa.backend.array import ArrayBackend
from singa.backend.settings import Shape
from singa.errors import ArgumentError, GraphError
from singa.ops import checks
from singa.tensor import Tensor

_new = tuple.__new__  # A NamedTuple's own constructor is Python, and takes three times as long.


class Mode:
    training = False
    """Behind `autograd.training`: whether operators keep what their backward needs."""


class Origin(NamedTuple):
    """Which output of which node a tensor is."""

    node: Node
    index: int  # type: ignore[assignment]


class Edge(NamedTuple):
    """Where the gradient of one input goes: to the node that made it, to a parameter, or both."""

    origin: Origin | None
    parameter: Tensor | None
    dims: Shape
    source: Tensor | int
    """The input if it is a leaf; otherwise only its `id`, so that its memory can be freed."""


class Node:
    """One call of an operator."""

    __slots__ = "__weakref__", "edges", "learns", "obstacle", "operator", "outputs"

    def __init__(
        self, operator: Operator, edges: list[Edge], outputs: Sequence[Raw], learns: bool
    ) -> None:
        self.operator = operator
        self.edges = edges
        self.outputs: list[tuple[Shape, ArrayBackend, int]] = []
        for y in outputs:  # Before Python 3.12 a comprehension costs a call.
            self.outputs.append((y.dims, y.backend, y.dtype))
        self.learns = learns
        """Whether a gradient flows through here to some parameter."""
        self.obstacle = None if Mode.training else "it ran while autograd.training was False"
        """Why it cannot be differentiated."""


class Operator:
    """A differentiable function. Subclasses give `forward` and `backward`, over raw tensors."""

    op_count: ClassVar = 0
    """How many default names have been given out."""

    takes_number_at_root = True
    """Whether `backward` gets the float 1.0, not a tensor, when this computed the loss."""
    may_overwrite_gradients = True
    """If so `backward` gets copies, since one gradient may flow to several operators."""
    differentiable = True
    """If not, the results are constants, and the engine never calls `backward`."""

    # Class-level defaults, since programs' subclasses may skip `__init__`.
    requires_grad = False
    _name: str | None = None
    _saved: tuple[Any, ...] | None = None
    _last_node: weakref.ref[Node] | None = None
    _edges: Sequence[Edge] = ()
    _outputs: Sequence[tuple[Shape, ArrayBackend, int]] = ()

    requests: Sequence[Raw | bool] | None = None
    """Set by the engine around `backward`. For each input: whether its gradient is wanted, or
    the tensor that it will end up in."""

    def __init__(self, name: str | None = None) -> None:
        self._name = name

    def __getstate__(self) -> dict[str, Any]:
        """A pickled operator has its settings, and not the graph that it was last part of."""
        return vars(self) | {"_last_node": None, "_edges": (), "_outputs": (), "_saved": None}

    def __copy__(self) -> Operator:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _last_node=None)
        return twin

    @property
    def name(self) -> str:
        if self._name is None:
            self._name = f"{type(self).__name__}#{Operator.op_count}"
            Operator.op_count += 1
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def output_name(self, idx: int) -> str:
        return f"{self.name}:{idx}"

    def grad_name(self, idx: int) -> str:
        return f"{self.output_name(idx)}_g"

    def get_params(self) -> Any:
        return []

    @property
    def src(self) -> list[tuple[Operator, int, Tensor | None, bool]]:
        """For each input: its creator, its `id`, itself if it has `stores_grad`, and that flag."""
        return [
            (
                cast(Tensor, source).creator if origin is None else origin.node.operator,
                source if isinstance(source, int) else id(source),
                parameter,
                parameter is not None,
            )
            for origin, parameter, _, source in self._edges
        ]

    def forward(self, *xs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def backward(self, *dys: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no backward")

    def __call__(self, *xs: Tensor) -> tuple[Tensor, ...]:
        if self._last_node is not None and (earlier := self._last_node()) is not None:
            # The earlier call may yet be differentiated, so it keeps the state that it left here.
            earlier.operator = copy.copy(self)
            self._last_node = None
        raws, edges, requires_grad, learns = [], [], False, False
        backend, apart = None, False
        for x in xs:
            if not isinstance(x, Tensor):
                raise ArgumentError(f"{type(self).__name__} takes Tensors, not {type(x).__name__}")
            raw, origin, parameter = x.data, x.origin, x if x._stores_grad else None
            raws.append(raw)
            edges.append(_new(Edge, (origin, parameter, raw.dims, x if origin is None else id(x))))
            requires_grad = requires_grad or x.requires_grad
            learns = learns or parameter is not None or (origin is not None and origin[0].learns)
            if raw.backend is not backend:
                backend, apart = raw.backend, backend is not None
        if apart:
            bring_together(type(self).__name__, *raws)
        self.requires_grad = requires_grad
        self._saved, self._edges = None, ()
        if _profiling.active:
            with _profiling.operation(type(self).__name__, evaluating=not Mode.training):
                results = self.forward(*raws)
        else:
            results = self.forward(*raws)
        results = (results,) if isinstance(results, Raw) else self._several(results)
        node = Node(self, edges, results, learns and requires_grad and self.differentiable)
        self._last_node, self._edges, self._outputs = weakref.ref(node), edges, node.outputs
        ys: list[Tensor] = []
        for result in results:
            # A result gets a handle of its own, so that moving it does not move an input.
            y = Tensor.__new__(Tensor)
            y.data = Raw(result) if result in raws else result
            y.requires_grad = requires_grad
            y.origin = _new(Origin, (node, len(ys)))
            ys.append(y)
        return tuple(ys)

    def _several(self, results: Any) -> Sequence[Raw]:
        if isinstance(results, tuple | list) and all(isinstance(y, Raw) for y in results):
            return results
        raise ArgumentError(
            f"{type(self).__name__}.forward returned {type(results).__name__}, not raw tensors"
        )

    def save(self, *values: Any) -> None:
        """Keep these for `backward`, if training, until an optimizer's pass has used them."""
        if Mode.training:
            # Handles of our own, since `to_device` and `to_type` change a tensor in place.
            self._saved = tuple([Raw(each) if type(each) is Raw else each for each in values])

    @property
    def saved(self) -> tuple[Any, ...]:
        if self._saved is None:
            raise GraphError(
                f"{self.name} has kept nothing for its backward: autograd.training was False,"
                " or an optimizer has passed over it without retain_graph=True"
            )
        return self._saved

    def release(self) -> None:
        self._saved = None

    def wants(self, index: int) -> bool:
        """Whether `backward` must return the gradient of this input."""
        return self.requests is None or self.requests[index] is not False

    def destination(self, index: int) -> Raw | None:
        """Where that gradient will end up. Computing it there saves a copy."""
        request = None if self.requests is None else self.requests[index]
        return request if isinstance(request, Raw) else None


class Builtin(Operator):
    """Our own operators, whose `backward` gets tensors and writes to none of them."""

    what: ClassVar[str]
    """The name of its function, for errors."""

    takes_number_at_root = False
    may_overwrite_gradients = False

    def unshared(self, dx: Raw) -> Raw:
        """The engine writes to no gradient that it is handed, but a program that asks may."""
        return dx.Clone() if self.requests is None else dx

    def checked(self, dy: Raw | float, index: int = 0) -> Raw:
        """The gradient of this output, in its shape. Programs call `backward` by hand too."""
        if not self._outputs:  # The program called `forward` itself.
            return cast(Raw, dy)
        dims, backend, dtype = self._outputs[index]
        if isinstance(dy, Raw) and dy.dims == dims and dy.backend is backend:
            return dy
        output = Raw(dims, backend.device, dtype)
        if isinstance(dy, int | float):
            output.SetFloatValue(dy)
            return output
        if isinstance(dy, Raw) and checks.alike(dy.dims, dims):
            dy = dy.reshaped(dims)
        checks.gradient_of(self.what, dy, dims, output)
        return dy


class NoGradientError(GraphError, AssertionError):
    """`backward` was called on an operator that has no gradient."""


class Constant(Builtin):
    """An operator through which no gradient flows."""

    differentiable = False

    def backward(self, dy: Raw) -> Any:
        raise NoGradientError(f"{self.what} has no gradient")


class Dummy(Operator):
    """The creator of a leaf, whose attributes it shares. Those of one leaf are equal."""

    def __init__(self, tensor: Tensor, name: str | None = None) -> None:
        super().__init__(name or tensor.name)
        self.tensor = tensor

    def __getattr__(self, name: str) -> Any:
        if name == "tensor" or name.startswith("__"):  # Asked while it is being unpickled.
            raise AttributeError(name)
        return getattr(self.tensor, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dummy) and other.tensor is self.tensor

    def __hash__(self) -> int:
        return hash(self.tensor)

    def output_name(self, idx: int) -> str:
        return self.name


Tensor.leaf_creator = Dummy


def bring_together(what: str, *tensors: Raw) -> None:
    """Move host tensors to the GPU that the others are on, as classic programs expect."""
    backend = tensors[0].storage.backend
    for each in tensors:
        if each.storage.backend is not backend:
            break
    else:
        return
    gpus = {each.device() for each in tensors if each.device().id() >= 0}
    if len(gpus) > 1:
        raise ArgumentError(f"{what}: the inputs are on {' and '.join(sorted(map(str, gpus)))}")
    for gpu in gpus:
        for each in tensors:
            each.ToDevice(gpu)


def one_or_tuple(gradients: Sequence[Raw]) -> Raw | tuple[Raw, ...]:
    """As `backward` returns them: bare for one input."""
    return gradients[0] if len(gradients) == 1 else tuple(gradients)


def either_keyword(what: str, x: Tensor | None, classic: Tensor | None) -> Tensor:
    """The input of a function whose first parameter had another name in classic programs."""
    if x is not None and classic is None:
        return x
    if x is None and classic is not None:
        return classic
    raise TypeError(f"{what} takes one input, x")

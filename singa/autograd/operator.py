"""Operators, and the graph that calling them records."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from singa._core.tensor import Tensor as Raw
from singa.backend.settings import Shape
from singa.errors import ArgumentError, GraphError
from singa.tensor import Tensor, from_raw_tensor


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


class Node:
    """One call of an operator."""

    __slots__ = "__weakref__", "edges", "learns", "obstacle", "operator", "outputs"

    def __init__(
        self, operator: Operator, edges: list[Edge], outputs: Sequence[Raw], learns: bool
    ) -> None:
        self.operator = operator
        self.edges = edges
        self.outputs = [(y.dims, y.storage.backend, y.dtype) for y in outputs]
        self.learns = learns
        """Whether a gradient flows through here to some parameter."""
        self.obstacle = None if Mode.training else "it ran while autograd.training was False"
        """Why it cannot be differentiated."""


class Operator:
    """A differentiable function. Subclasses give `forward` and `backward`, over raw tensors."""

    _numbers = itertools.count()

    takes_number_at_root = True
    """Whether `backward` gets the float 1.0, not a tensor, when this computed the loss."""

    # Class-level defaults, since programs' subclasses may skip `__init__`.
    requires_grad = False
    _name: str | None = None
    _saved: tuple[Any, ...] | None = None
    _last_node: weakref.ref[Node] | None = None

    requests: Sequence[Raw | bool] | None = None
    """Set by the engine around `backward`. For each input: whether its gradient is wanted, or
    the tensor that it will end up in."""

    def __init__(self, name: str | None = None) -> None:
        self._name = name

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_node": None}

    @property
    def name(self) -> str:
        if self._name is None:
            self._name = f"{type(self).__name__}#{next(self._numbers)}"
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def output_name(self, idx: int) -> str:
        return f"{self.name}:{idx}"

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
        for x in xs:
            if not isinstance(x, Tensor):
                raise ArgumentError(f"{type(self).__name__} takes Tensors, not {type(x).__name__}")
            raws.append(x.data)
            edges.append(Edge(x.origin, x if x.stores_grad else None, x.data.dims))
            requires_grad = requires_grad or x.requires_grad
            learns = learns or x.stores_grad or (x.origin is not None and x.origin.node.learns)
        if len(raws) > 1:
            bring_together(type(self).__name__, *raws)
        self.requires_grad = requires_grad
        self._saved = None
        results = self.forward(*raws)
        results = (results,) if isinstance(results, Raw) else self._several(results)
        node = Node(self, edges, results, learns and requires_grad)
        self._last_node = weakref.ref(node)
        ys = []
        for index, result in enumerate(results):
            # A result gets a handle of its own, so that moving it does not move an input.
            y = from_raw_tensor(Raw(result) if result in raws else result)
            y.requires_grad = requires_grad
            y.origin = Origin(node, index)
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
    """Our own operators, whose `backward` always gets tensors."""

    takes_number_at_root = False


class Dummy(Operator):
    """The creator of a leaf."""

    def __init__(self, tensor: Tensor, name: str | None = None) -> None:
        super().__init__(name or tensor.name)
        self.tensor = tensor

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

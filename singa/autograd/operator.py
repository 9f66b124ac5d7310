"""Operators. Calling one, which records a node of the graph, is in `src/core/graph.pyx`."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, cast

from singa._core import graph
from singa._core.graph import Edge, Node, Origin, bring_together
from singa._core.lineage import Lineage
from singa._core.tensor import Tensor as Raw
from singa.autograd import lost_gradients
from singa.backend.array import ArrayBackend
from singa.backend.settings import Shape
from singa.errors import GraphError
from singa.ops import checks
from singa.tensor import Tensor

__all__ = [
    "Builtin", "Constant", "Dummy", "Edge", "NoGradientError", "Node", "Operator", "Origin",
    "bring_together", "either_keyword", "one_or_tuple",
]  # fmt: skip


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
    is_product = False
    """If so it saves its first two inputs, and needs each only for the other's gradient."""
    gives_view = False
    """Whether its result may share its input's memory."""
    settings_lineage: Lineage | None = None
    """Of the Tensors that it was given as settings, which are no inputs in the graph."""
    _is_builtin = False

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
            (_creator_of(edge), edge.identity, edge.parameter, edge.parameter is not None)
            for edge in self._edges
        ]

    def forward(self, *xs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def backward(self, *dys: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no backward")

    __call__ = graph.call
    save = graph.save
    release = graph.release
    wants = graph.wants
    destination = graph.destination

    @property
    def saved(self) -> tuple[Any, ...]:
        if self._saved is None:
            raise GraphError(
                f"{self.name} has kept nothing for its backward: it was not recorded,"
                " or an optimizer has passed over it without retain_graph=True"
            )
        return self._saved


class Builtin(Operator):
    """Our own operators, whose `backward` gets tensors and writes to none of them."""

    what: ClassVar[str]
    """The name of its function, for errors."""

    takes_number_at_root = False
    may_overwrite_gradients = False
    _is_builtin = True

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
graph.connect(Tensor, lost_gradients.check_input)


def _creator_of(edge: Edge) -> Operator:
    if edge.origin is not None:
        return edge.origin.node.operator
    return cast(Operator, (edge.leaf or Tensor()).creator)  # An empty one stands for one now freed.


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

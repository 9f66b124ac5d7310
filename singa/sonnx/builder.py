"""An ONNX graph under construction."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from singa._core.tensor import NUMPY_TYPES
from singa._core.tensor import Tensor as Raw
from singa.backend.settings import Shape
from singa.sonnx.names import Names
from singa.sonnx.values import INT64, OPSET, Array, DType


class Wire(NamedTuple):
    """A value in the graph, with the shape that it had when it was recorded."""

    name: str
    dtype: DType
    shape: Shape = ()

    def declaration(self, shape: Sequence[int | str | None] | None = None) -> onnx.ValueInfoProto:
        number = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, number, shape or self.shape)


def _oldest_with(op_type: str) -> int:
    """Later opsets allow more types, which runtimes do not all have."""
    return next(each for each in itertools.count(OPSET) if onnx.defs.has(op_type, each))


class Builder:
    def __init__(self, names: Names, opset: int = OPSET, guesses_batch: bool = True) -> None:
        self.names, self.opset = names, opset
        self.guesses_batch = guesses_batch
        """Whether a setting that equals an input's length is taken to follow that length."""
        self.nodes: list[onnx.NodeProto] = []
        self.values: dict[str, Array | Raw] = {}
        """Of the initializers. Weights are copied only for the finished model."""
        self.literals: dict[str, Array] = {}
        """The values of the Constant nodes."""
        self._stored: dict[int, Wire] = {}

    def array(self, name: str) -> Array:
        value = self.values[name] if name in self.values else self.literals[name]
        if isinstance(value, Raw):
            return np.asarray(value.to_array(), NUMPY_TYPES[value.dtype])
        return value

    def initializers(self) -> Iterator[onnx.TensorProto]:
        return (numpy_helper.from_array(self.array(name), name) for name in self.values)

    def constant(self, name: str, values: ArrayLike, dtype: DTypeLike = INT64) -> Wire:
        array, name = np.asarray(values, dtype), self.names.new(name)
        self.values[name] = array
        return Wire(name, array.dtype, array.shape)

    def stored(self, name: str, raw: Raw) -> Wire:
        """An initializer, once for each tensor."""
        if id(raw) not in self._stored:
            name = self.names.new(name)
            self.values[name] = raw
            self._stored[id(raw)] = Wire(name, NUMPY_TYPES[raw.dtype], raw.dims)
        return self._stored[id(raw)]

    def literal(self, name: str, raw: Raw) -> Wire:
        return self.fixed(name, raw.to_array(), NUMPY_TYPES[raw.dtype])

    def number(self, name: str, value: float) -> Wire:
        return self.fixed(name, value, np.float32)

    def fixed(self, name: str, values: ArrayLike, dtype: DTypeLike) -> Wire:
        """A Constant node, which unlike an initializer does not train when it is imported."""
        array, name = np.asarray(values, dtype), self.names.new(name)
        value, label = numpy_helper.from_array(array), self.names.new(f"Constant_{len(self.nodes)}")
        self.nodes.append(helper.make_node("Constant", [], [name], label, value=value))
        self.literals[name] = array
        return Wire(name, array.dtype, array.shape)

    def is_zero(self, x: Wire) -> bool:
        """Whether it is a Constant node of zeros."""
        return x.name in self.literals and not self.literals[x.name].any()

    def node(
        self, op_type: str, inputs: Sequence[Wire | None], count: int, **attributes: Any
    ) -> list[str]:
        """The names of its outputs. A list of integers is an input if the opset has it as one."""
        for formal in onnx.defs.get_schema(op_type, self.opset).inputs[len(inputs) :]:
            if formal.name in attributes:
                inputs = [*inputs, self.constant(formal.name, attributes.pop(formal.name))]
        name = self.names.new(f"{op_type}_{len(self.nodes)}")
        outputs = [self.names.new(f"{name}:{index}") for index in range(count)]
        sources = [each.name if each else "" for each in inputs]
        while sources and not sources[-1]:
            sources.pop()
        self.nodes.append(helper.make_node(op_type, sources, outputs, name, **attributes))
        return outputs

    def add(
        self, op_type: str, *inputs: Wire | None, gives: DTypeLike | None = None, **attributes: Any
    ) -> Wire:
        """A node with one output, by default of its first input's type."""
        dtype = next(each.dtype for each in inputs if each) if gives is None else np.dtype(gives)
        return Wire(self.node(op_type, inputs, 1, **attributes)[0], dtype)

    def cast(self, x: Wire, dtype: DTypeLike) -> Wire:
        if x.dtype == dtype:
            return x
        number = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.add("Cast", x, gives=dtype, to=number)._replace(shape=x.shape)

    def operands(self, op_type: str, *xs: Wire) -> list[Wire]:
        """In the type that prevails among them, or as floats if the operator takes no integers."""
        dtype = next(each for each in NUMPY_TYPES if each in [x.dtype for x in xs])
        allowed = onnx.defs.get_schema(op_type, _oldest_with(op_type)).inputs[0].types
        if dtype.kind == "i" and "tensor(int32)" not in allowed:
            dtype = np.dtype(np.float32)
        return [self.cast(x, dtype) for x in xs]

    def reshape(self, x: Wire, shape: Sequence[int]) -> Wire:
        return self.add("Reshape", x, self.constant("shape", shape))

    def vector(self, x: Wire) -> Wire:
        return x if len(x.shape) == 1 else self.reshape(x, [-1])

    def where(self, condition: Wire, a: Wire, b: Wire) -> Wire:
        return self.add("Where", condition, a, b, gives=a.dtype)

    def range(self, start: int, limit: int) -> Wire:
        bounds = {"start": start, "limit": limit, "delta": 1}
        return self.add("Range", *(self.constant(*each) for each in bounds.items()))

    def split(self, x: Wire, axis: int, parts: Sequence[int]) -> list[Wire]:
        names = self.node("Split", [x], len(parts), axis=axis, split=parts)
        return [Wire(name, x.dtype) for name in names]

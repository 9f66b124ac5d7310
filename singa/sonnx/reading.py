"""From a ModelProto to checked steps and arrays. Whatever is wrong with a model shows here."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnx

from singa.errors import DataError
from singa.sonnx.errors import UnsupportedError
from singa.sonnx.names import Names
from singa.sonnx.node import OnnxNode
from singa.sonnx.step import BoundNode
from singa.sonnx.values import Array, DType, array_of, numpy_type

NEWEST_OPSET = 29
"""The importers have been checked against the opsets up to this one."""

_MOST_SPARSE_ELEMENTS = 2**31
_CONSTANT_TYPES = {
    "value_float": np.float32, "value_floats": np.float32, "value_int": np.int64,
    "value_ints": np.int64,
}  # fmt: skip


class Port(NamedTuple):
    """An input or output of a graph, with as much as the model declares of it."""

    name: str
    dtype: DType | None = None
    rank: int | None = None


class Parameters(NamedTuple):
    initializers: dict[str, Array]
    constants: dict[str, Array]
    """The values of the Constant nodes."""


class Graph(NamedTuple):
    params: Parameters
    inputs: list[Port]
    outputs: list[Port]
    layers: list[tuple[OnnxNode, BoundNode]]


def read(model: onnx.ModelProto) -> Graph:
    try:
        return _read(model)
    except DataError as error:
        raise DataError(f"cannot import the ONNX model: {error}") from None


def _read(model: onnx.ModelProto) -> Graph:
    graph = model.graph
    if not graph.output:
        raise DataError("it has no graph with outputs")
    opset, nodes = _opset(model), _named_nodes(graph)
    defined = _check_connections(graph, nodes)
    params, lacking = Parameters({}, {}), Counter[str]()
    result = Graph(params, [], [], [])
    for stored in graph.initializer:
        with _noting(lacking):
            params.initializers[stored.name] = array_of(stored)
    for sparse in graph.sparse_initializer:
        with _noting(lacking):
            params.initializers[sparse.values.name] = _dense(sparse)
    for ports, declared in (result.inputs, graph.input), (result.outputs, graph.output):
        for each in declared:
            if ports is result.outputs or each.name not in params.initializers:
                with _noting(lacking):
                    ports.append(_port(each))
    for node in nodes:
        with _noting(lacking):
            if (node.domain, node.op_type) == ("", "Constant"):
                params.constants[node.outputs[0]] = constant_of(node)
            elif _only_copies_initializer(node, params):
                params.initializers[node.outputs[0]] = params.initializers[node.inputs[0]]
            else:
                result.layers.append((node, BoundNode(node, opset)))
    if lacking:
        listed = (
            f"{what} ({count} times)" if count > 1 else what
            for what, count in sorted(lacking.items())
        )
        raise UnsupportedError(
            f"cannot import the ONNX model, which uses what singa lacks: {', '.join(listed)}."
            " docs/onnx.md lists the supported operators and types."
        )
    _separate_statistics(result, Names(defined))
    _note_variables(result)
    return result


@contextmanager
def _noting(lacking: Counter[str]) -> Iterator[None]:
    """Goes on past what is unsupported, so that one error can name all of it."""
    try:
        yield
    except UnsupportedError as error:
        lacking[str(error)] += 1


def _opset(model: onnx.ModelProto) -> int:
    versions = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    needs_one = any(node.domain in ("", "ai.onnx") for node in model.graph.node)
    if needs_one and not versions and model.ir_version not in (1, 2):  # Those imply the first.
        raise DataError("it does not say which opset it is written in")
    opset = max(versions, default=1)
    if opset < 1:
        raise DataError(f"there is no opset {opset}")
    known = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if opset > known:
        warnings.warn(
            f"the model is written in opset {opset}, and singa with onnx {onnx.__version__} knows"
            f" those up to {known}; an operator that has changed since may give wrong results",
            RuntimeWarning,
            stacklevel=5,
        )
    return int(min(opset, onnx.defs.onnx_opset_version()))


def _named_nodes(graph: onnx.GraphProto) -> list[OnnxNode]:
    names, nodes = Names(), []
    for position, each in enumerate(graph.node):
        try:
            nodes.append(node := OnnxNode(each))
        except ValueError as error:
            raise DataError(f"an attribute of node {position} is malformed ({error})") from None
        texts = node.name, node.op_type, node.domain, *node.inputs, *node.outputs, *node.attrs
        if not all(isinstance(text, str) for text in texts):  # Protobuf gives bytes for those.
            raise DataError(f"a name in node {position} is not UTF-8")
        node.name = names.new(node.name or f"{node.op_type}_{position}")
    return nodes


def _check_connections(graph: onnx.GraphProto, nodes: Iterable[OnnxNode]) -> set[str]:
    """Each value is defined once, before it is used. Returns their names."""
    stored = [each.name for each in graph.initializer]
    stored += [each.values.name for each in graph.sparse_initializer]
    given = [each.name for each in graph.input]
    for names in stored, given:
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise DataError(f"it defines {twice[0]!r} twice")
    defined = {*stored, *given}
    if not all(isinstance(name, str) and name for name in defined):
        raise DataError("the name of an input or an initializer is empty, or not text")
    for node in nodes:
        if not any(node.outputs):
            raise DataError(f"the {node} has no output")
        if unknown := [name for name in node.inputs if name and name not in defined]:
            raise DataError(f"the {node} reads {unknown[0]!r}, which nothing before it defines")
        for name in filter(None, node.outputs):
            if name in defined:
                raise DataError(f"it defines {name!r} twice")
            defined.add(name)
    if unknown := [each.name for each in graph.output if each.name not in defined]:
        raise DataError(f"nothing defines its output {unknown[0]!r}")
    return defined


def _port(declared: onnx.ValueInfoProto) -> Port:
    kind, tensor = declared.type.WhichOneof("value"), declared.type.tensor_type
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"values of {kind.replace('_', ' ')}")
    dtype = numpy_type(tensor.elem_type) if tensor.elem_type else None
    return Port(declared.name, dtype, len(tensor.shape.dim) if tensor.HasField("shape") else None)


def constant_of(node: OnnxNode) -> Array:
    attributes: list[tuple[str, Any]] = list(node.attrs.items())
    match attributes:
        case [("value", onnx.TensorProto() as stored)]:
            return array_of(stored)
        case [("sparse_value", onnx.SparseTensorProto() as sparse)]:
            return _dense(sparse)
        case [("value_string" | "value_strings", _)]:
            raise UnsupportedError("the type STRING")
        case [(name, numbers)] if name in _CONSTANT_TYPES and np.array(numbers).dtype.kind in "if":
            return np.array(numbers, _CONSTANT_TYPES[name])
    raise DataError(f"the {node} does not hold one value")


def _dense(sparse: onnx.SparseTensorProto) -> Array:
    values, where, dims = array_of(sparse.values), array_of(sparse.indices), tuple(sparse.dims)
    try:
        if math.prod(dims) > _MOST_SPARSE_ELEMENTS:
            raise ValueError(f"the limit is {_MOST_SPARSE_ELEMENTS} elements")
        dense = np.zeros(dims, values.dtype)
        dense[tuple(where.T) if where.ndim == 2 else np.unravel_index(where, dims)] = values
    except (ValueError, IndexError, TypeError) as error:
        raise DataError(f"{sparse.values.name!r} is no sparse tensor of {dims} ({error})") from None
    return dense


def _only_copies_initializer(node: OnnxNode, params: Parameters) -> bool:
    """PyTorch stores equal weights once and copies them so. They must train apart."""
    is_identity = (node.domain, node.op_type) == ("", "Identity")
    is_sound = len(node.inputs) == len(node.outputs) == 1
    return is_identity and is_sound and node.inputs[0] in params.initializers


def _separate_statistics(graph: Graph, names: Names) -> None:
    """Each batch norm gets running statistics that nothing else reads, for training to update."""
    initializers, constants = graph.params
    uses = Counter(name for node, _ in graph.layers for name in node.inputs)
    for node, step in graph.layers:
        for position in step.statistics:
            name = node.inputs[position]
            if name in constants or (name in initializers and uses[name] > 1):
                uses[name] -= 1
                node.inputs[position] = names.new(f"{node.name}.{step.roles[position]}")
                initializers[node.inputs[position]] = (
                    constants if name in constants else initializers
                )[name]


def _note_variables(graph: Graph) -> None:
    """Tells each step which values depend on the inputs' elements, and not just on their shapes."""
    variables = {each.name for each in graph.inputs}
    for node, step in graph.layers:
        step.note_variables(variables)
        read = {"Shape": [], "CastLike": node.inputs[:1]}.get(node.op_type, node.inputs)
        if variables.intersection(read):
            variables.update(filter(None, node.outputs))

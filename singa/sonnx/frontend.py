"""Exporting a recorded computation."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx
from onnx import helper

from singa._core.tensor import NUMPY_TYPES
from singa.autograd.operator import Node, Operator, Origin
from singa.errors import ArgumentError
from singa.sonnx import batch
from singa.sonnx.builder import Builder, Wire
from singa.sonnx.errors import UnsupportedError
from singa.sonnx.exporters import exporter_of, opset_of
from singa.sonnx.names import Names
from singa.sonnx.recording import Source, Trace, source_of
from singa.sonnx.values import OPSET
from singa.tensor import Tensor

_LARGEST_LITERAL = 2**24  # In elements. By default only initializers can become external data.


class SingaFrontend:
    _target_opset_version = OPSET

    @classmethod
    def singa_to_onnx_model(
        cls,
        inputs: Sequence[Any],
        y: Sequence[Tensor],
        model_name: str = "sonnx",
        *,
        keep_order: bool | None = None,
    ) -> onnx.ModelProto:
        """A model for inference that computes the tensors `y` as they were computed from `inputs`.

        Parameters, running statistics and tensors that are not listed are stored with today's
        values, and surplus inputs are ignored. With `keep_order` the inputs are in the order of the
        list. Otherwise they are in that of their first use, as in SINGA, and if the two differ,
        the default warns.
        """
        for role, each in ("inputs", inputs), ("outputs", y):
            if not isinstance(each, list | tuple):
                raise ArgumentError(f"to_onnx takes a list of {role}, not {type(each).__name__}")
        require_tensors("to_onnx", y)
        trace = Trace([each for each in inputs if isinstance(each, Tensor)], y)
        translation = translate(trace, _input_order(trace, keep_order), y)
        for flaw in dict.fromkeys(trace.flaws):
            warnings.warn(f"to_onnx: {flaw}", RuntimeWarning, stacklevel=2)
        model = model_of(translation, model_name)
        batch.free_the_batch(model, translation.inputs, translation.outputs)
        return checked(model)

    @classmethod
    def singa_to_onnx_graph(
        cls,
        inputs: Sequence[Any],
        y: Sequence[Tensor],
        model_name: str = "sonnx",
        *,
        keep_order: bool | None = None,
    ) -> onnx.GraphProto:
        return cls.singa_to_onnx_model(inputs, y, model_name, keep_order=keep_order).graph

    @classmethod
    def singa_op_to_onnx_node(cls, op: Operator, op_t: Tensor) -> list[onnx.NodeProto]:
        """The nodes for the call of `op` that gave `op_t`, between values with SINGA's names."""
        if not isinstance(op_t, Tensor) or op_t.origin is None or op_t.creator is not op:
            raise ArgumentError(
                "singa_op_to_onnx_node: the tensor must be a result of the operator"
            )
        return _alone(op_t.origin.node).nodes

    @classmethod
    def handle_special_ops(
        cls, op: Operator, X: list[onnx.ValueInfoProto], W: list[onnx.TensorProto]
    ) -> None:
        """Append the settings that those nodes take as inputs to W, and declare them in X."""
        call = op._last_node() if op._last_node else None
        if call is None:
            raise ArgumentError(f"handle_special_ops: {op.name} has no results")
        for each in _alone(call).initializers():
            W.append(each)
            X.append(helper.make_tensor_value_info(each.name, each.data_type, each.dims))


class Translation(NamedTuple):
    graph: Builder
    inputs: list[Wire]
    outputs: list[Wire]


def require_tensors(function: str, outputs: Sequence[Any]) -> None:
    if not outputs or not all(isinstance(each, Tensor) for each in outputs):
        kinds = [type(each).__name__ for each in outputs]
        raise ArgumentError(f"{function}: the outputs must be one or more Tensors, not {kinds}")


def translate(
    trace: Trace, order: Sequence[Source], y: Sequence[Tensor], guesses_batch: bool = True
) -> Translation:
    """Its nodes, in the oldest opset that has them all. `order` is that of its inputs."""
    _require_exporters(trace.calls)
    opset = max((opset_of(call.operator) for call in trace.calls), default=OPSET)
    graph, wires = Builder(Names(), opset, guesses_batch), dict[Source, Wire]()
    for source in order:
        leaf = trace.inputs[source]
        wires[source] = _wire(graph.names.new(own_name(leaf, "input")), leaf)
    taken = list(wires.values())
    given = [_wire(graph.names.new(own_name(each, "output")), each) for each in y]
    for source, leaf in trace.constants.items():
        store = graph.literal if _is_literal(leaf) else graph.stored
        wires[source] = store(own_name(leaf, "constant"), leaf.data)
    for call in trace.calls:
        results = _export(graph, call, [wires[source_of(edge)] for edge in call.edges])
        for index, result in enumerate(results):
            wires.setdefault(Origin(call, index), result)
    _name_outputs(graph, [wires[source_of(each)] for each in y], given)
    return Translation(graph, taken, given)


def model_of(translation: Translation, name: str) -> onnx.ModelProto:
    graph, *ports = translation
    read = {name for node in graph.nodes for name in node.input}
    nodes = [each for each in graph.nodes if each.op_type != "Constant" or each.output[0] in read]
    inputs, outputs = ([each.declaration() for each in wires] for wires in ports)
    opsets = [helper.make_opsetid("", graph.opset)]
    model = helper.make_model(
        helper.make_graph(nodes, name, inputs, outputs),
        producer_name="sonnx",
        ir_version=helper.find_min_ir_version_for(opsets),  # So that old runtimes open it.
        opset_imports=opsets,
    )
    model.graph.initializer.extend(graph.initializers())
    return model


def checked(model: onnx.ModelProto) -> onnx.ModelProto:
    onnx.checker.check_model(batch.skeleton(model), full_check=True)
    return model


def _input_order(recording: Trace, keep_order: bool | None) -> list[Source]:
    used = list(recording.inputs)
    listed = sorted(used, key=recording.places.__getitem__)
    places = [recording.places[each] for each in used]
    if keep_order is None and places != sorted(places):
        warnings.warn(
            f"to_onnx: the model takes the listed inputs in the order {places}, that of their first"
            " use; pass keep_order=True for the list's order, or keep_order=False for this one",
            RuntimeWarning,
            stacklevel=3,
        )
    return listed if keep_order else used


def own_name(tensor: Tensor, otherwise: str) -> str:
    """The name that a program or a layer gave it."""
    is_default = tensor.origin and tensor.name == tensor.creator.output_name(tensor.origin.index)
    return otherwise if is_default or tensor.is_dummy() or not tensor.name else tensor.name


def _is_literal(leaf: Tensor) -> bool:
    """An exponent, a mask or the like: no parameter, and either one number or without a name."""
    if leaf.stores_grad or leaf.serial is not None or leaf.size() > _LARGEST_LITERAL:
        return False
    return leaf.size() == 1 or not own_name(leaf, "")


def _wire(name: str, tensor: Tensor) -> Wire:
    return Wire(name, NUMPY_TYPES[tensor.dtype], tensor.shape or (0,))


def _require_exporters(calls: Sequence[Node]) -> None:
    lacking = {type(call.operator).__name__ for call in calls if not exporter_of(call.operator)}
    if lacking:
        raise UnsupportedError(
            f"to_onnx cannot export {', '.join(sorted(lacking))}. Export the network's output"
            " rather than its loss, and build it from the operators that docs/onnx.md lists."
        )


def _export(graph: Builder, call: Node, inputs: Sequence[Wire]) -> list[Wire]:
    export = exporter_of(call.operator)
    assert export is not None
    results = export(graph, call.operator, *inputs)
    return [
        graph.cast(result, NUMPY_TYPES[dtype])._replace(shape=dims)
        for result, (dims, _, dtype) in zip(
            results if isinstance(results, list) else [results], call.outputs, strict=True
        )
    ]


def _name_outputs(graph: Builder, results: Sequence[Wire], outputs: Sequence[Wire]) -> None:
    """A node's output is renamed. An input, a constant or a repeated output is copied."""
    computed = {name for node in graph.nodes for name in node.output} - graph.literals.keys()
    renamed: dict[str, str] = {}
    for result, output in zip(results, outputs, strict=True):
        result = graph.cast(result, output.dtype)
        if result.name not in computed or result.name in renamed:
            result = graph.add("Identity", result)
        renamed[result.name] = output.name
    for node in graph.nodes:
        for names in node.input, node.output:
            names[:] = [renamed.get(name, name) for name in names]


def _alone(call: Node) -> Builder:
    _require_exporters([call])
    inputs = []
    for edge in call.edges:
        if isinstance(source := source_of(edge), Tensor):
            inputs.append(_wire(source.name, source))
        else:
            dtype = NUMPY_TYPES[source.node.outputs[source.index][2]]
            inputs.append(Wire(source.node.operator.output_name(source.index), dtype, edge.dims))
    taken = Names((each.name for each in inputs), f"{call.operator.name}/")
    graph = Builder(taken, opset_of(call.operator))
    results = _export(graph, call, inputs)
    names = map(call.operator.output_name, range(len(results)))
    _name_outputs(
        graph, results, [Wire(name, each.dtype) for name, each in zip(names, results, strict=True)]
    )
    return graph

"""Declaring an export's first axis as free, if its graph works for any length of that axis."""

import math
from collections.abc import Sequence

import onnx
from onnx import TensorProto, helper, numpy_helper

from singa.sonnx.builder import Wire

BATCH = "batch"
Lengths = Sequence[int | str | None]


def skeleton(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that has inputs in place of the weights, which is quick to check at any size."""
    graph, settings, weights = model.graph, [], []
    for each in graph.initializer:
        if each.data_type == TensorProto.INT64 or math.prod(each.dims) <= 32:
            settings.append(each)
        else:
            weights.append(helper.make_tensor_value_info(each.name, each.data_type, each.dims))
    bare = helper.make_graph(
        graph.node, graph.name, [*graph.input, *weights], graph.output, settings
    )
    return helper.make_model(bare, ir_version=model.ir_version, opset_imports=model.opset_import)


def free_the_batch(model: onnx.ModelProto, inputs: Sequence[Wire], outputs: Sequence[Wire]) -> None:
    """The batch is the first axis of each input that is as long there as the first input is."""
    recorded = inputs[0].shape[0] if inputs else 0
    batched = [index for index, each in enumerate(inputs) if each.shape[0] == recorded]
    trials = [recorded + 1, 2 * recorded + 5]
    found = [_output_shapes(model, batched, batch) for batch in trials]
    if None in found or _reshapes_to(model.graph, recorded):
        batched, trials, found = [], [recorded], [_output_shapes(model, [], recorded)]
    for index in batched:
        model.graph.input[index].type.tensor_type.shape.dim[0].dim_param = BATCH
    for index, output in enumerate(outputs):
        declared: list[int | str | None] = []
        for axis, length in enumerate(output.shape):
            seen = [shapes[index][axis] if shapes and shapes[index] else None for shapes in found]
            is_batch = batched and length == recorded and seen == trials
            declared.append(BATCH if is_batch else length if set(seen) == {length} else None)
        model.graph.output[index].CopyFrom(output.declaration(declared))


def _reshapes_to(graph: onnx.GraphProto, batch: int) -> bool:
    """Whether it spells out that batch in a shape, whose -1 would hide that another is wrong."""
    names = {node.input[1] for node in graph.node if node.op_type == "Reshape"}
    shapes = (numpy_helper.to_array(each) for each in graph.initializer if each.name in names)
    return any(shape[0] == batch and -1 in shape for shape in shapes)


def _output_shapes(model: onnx.ModelProto, batched: list[int], batch: int) -> list[Lengths] | None:
    """For that batch, or None if the shapes within the graph do not fit then."""
    trial = skeleton(model)
    for index in batched:
        trial.graph.input[index].type.tensor_type.shape.dim[0].dim_value = batch
    for each in trial.graph.output:
        each.type.tensor_type.ClearField("shape")
    try:
        graph = onnx.shape_inference.infer_shapes(trial, strict_mode=True).graph
    except onnx.shape_inference.InferenceError:
        return None
    shapes: dict[str, list[int | None]] = {
        each.name: [
            dim.dim_value if dim.HasField("dim_value") else None
            for dim in each.type.tensor_type.shape.dim
        ]
        for each in (*graph.input, *graph.value_info, *graph.output)
    }
    for node in graph.node:
        if node.op_type == "Reshape":  # onnx does not count its elements.
            before, after = (shapes.get(name) or [None] for name in (node.input[0], node.output[0]))
            is_known = None not in before + after
            if is_known and math.prod(filter(None, before)) != math.prod(filter(None, after)):
                return None
        elif node.op_type in ("LSTM", "GRU", "RNN"):  # Nor does it look at their first states.
            x, *states = (shapes.get(name) for name in (node.input[0], *node.input[5:7]))
            if x and any(state and state[1] != x[1] for state in states):
                return None
    return [shapes[each.name] for each in graph.output]

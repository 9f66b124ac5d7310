"""Writing small ONNX models, and running them in onnxruntime."""

import numpy as np
from onnx import helper, numpy_helper

from support.devices import require_module

node = helper.make_node


def model_of(nodes, inputs, outputs=("y",), opset=11, **initializers):
    """`inputs` has an example array for each name. The outputs' types are left to be inferred."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "test", declared, results, stored)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


def in_onnxruntime(model, inputs):
    runtime = require_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))

"""What is exported gives our outputs in onnxruntime, and again when it is imported."""

import numpy as np
import onnx
import pytest
from support.arrays import assert_close, normal, parameter, spaced
from support.onnx_models import in_onnxruntime, model_of, node
from support.operators import OPS, given

from singa import autograd, layer, model, opt, singa_wrap, sonnx, tensor, zoo
from singa.errors import ArgumentError

LOSSES = "loss", "cross entropy", "mse"
WHOLE = np.array([[3, -2, 0], [7, 1, -5]], np.int32)
OTHERS = {
    **{
        f"{name} of {x.dtype}": (getattr(autograd, name), x, x[:1])
        for name in ("less", "greater", "equal", "_and", "_or", "_xor", "max", "sum", "mean", "mul")
        for x in (WHOLE, WHOLE.astype("f"))
    },
    **{
        f"{name} of integers": (getattr(autograd, name), WHOLE)
        for name in ("_not", "abs", "erf", "exp", "floor", "nonzero", "reduce_mean", "reduce_sum",
                     "relu", "round", "shape", "sign")
    },
    "mixed types": (autograd.add, WHOLE, normal(3)),
    "mixed floats": (autograd.add, normal(3).astype("e"), normal(3)),
    "float16": (autograd.matmul, np.float16([[1, 2]]), np.float16([[0.5], [3]])),
    "integer division": (autograd.div, WHOLE, np.int32([2])),
    "halves": (autograd.round, np.float32([0.5, -2.5, 0.49999997, 3])),
    "cast": (given(autograd.cast, tensor.int32), spaced(5)),
    "clip of integers": (given(autograd.clip, -1, 2), WHOLE),
    "constant_of_shape": (given(autograd.constant_of_shape, 1.5), np.float32([2, 3])),
    "onehot": (lambda x: autograd.onehot(1, x, 4, (2, 5)), np.float32([[0, -1], [3, 9]])),
    "unsqueeze past the end": (given(autograd.unsqueeze, [2, 4, 5]), normal(3, 2)),
    "squeeze everything": (autograd.squeeze, normal(1, 1)),
    "gather a number": (given(autograd.gather, 0, 2), normal(4)),
    "slice from before the front": (given(autograd.slice, [-9], [-20], [0], [-1]), normal(4)),
    "one input twice": (lambda x: autograd.mul(x, x), normal(4)),
    "input as output": (lambda x: (x, autograd.relu(x), x), normal(4)),
}  # fmt: skip
CALLS = OTHERS | {
    name: (op.ours, *op.inputs())
    for name, op in OPS.items()
    if not any(word in name for word in LOSSES)
}

NEWER = {"Einsum": 12, "LayerNormalization": 17, "Gelu": 20}
# These are written otherwise in the opset that a Gelu brings.
CHANGED_SINCE = {
    "BatchNormalization", "Dropout", "ReduceMax", "ReduceMean", "ReduceSum", "Resize", "Softmax",
    "Split", "Squeeze", "Unsqueeze",
}  # fmt: skip


def check(exported, inputs, expected):
    onnx.checker.check_model(exported, full_check=True)
    autograd.training = False
    for found in in_onnxruntime(exported, inputs), sonnx.prepare(exported).run(inputs):
        for ours, due in zip(found, map(tensor.to_numpy, expected), strict=True):
            assert ours.dtype == due.dtype
            assert_close(ours, due)


def lengths(port):
    return [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim]


@pytest.mark.parametrize("name", CALLS)
def test_an_operator(name):
    autograd.training = False
    function, *arrays = CALLS[name]
    inputs = [tensor.from_numpy(each) for each in arrays]
    y = function(*inputs)
    outputs = y if isinstance(y, tuple) else [y]
    exported = sonnx.to_onnx(inputs, outputs)
    check(exported, arrays, outputs)
    kinds = {each.op_type for each in exported.graph.node}
    assert exported.opset_import[0].version == max(NEWER.get(each, 11) for each in kinds)
    if kinds & CHANGED_SINCE:
        outputs = [*outputs, autograd.gelu(autograd.cast(inputs[0], tensor.float32))]
        check(sonnx.to_onnx(inputs, outputs), arrays, outputs)


class Residual(model.Model):
    def __init__(self):
        self.conv, self.bn = layer.Conv2d(4, 3, padding=(1, 2), bias=False), layer.BatchNorm2d()
        self.pool = layer.MaxPool2d(3, 2, pad_mode="SAME_UPPER")
        self.block = layer.Sequential(layer.Conv2d(4, 3, padding=1), layer.BatchNorm2d())
        self.drop, self.fc = layer.Dropout(0.3), layer.Linear(3)

    def forward(self, x):
        y = self.pool(autograd.relu(self.bn(self.conv(x))))
        y = autograd.relu(autograd.add(self.block(y), y))
        return self.fc(self.drop(autograd.reshape(y, (x.shape[0], -1))))


class ClassicResidual(autograd.Layer):
    def __init__(self):
        self.conv, self.bn = autograd.Conv2d(3, 3, 3, padding=1), autograd.BatchNorm2d(3)
        self.pool, self.fc = autograd.AvgPool2d(4, 4), autograd.Linear(12, 3)

    def __call__(self, x):
        y = autograd.relu(autograd.add(self.bn(self.conv(x)), x))
        return self.fc(autograd.flatten(self.pool(y)))


def check_after_training(network, dev, side, recorded_in_training):
    x, labels = tensor.from_numpy(normal(4, 3, side, side), dev), np.int32([0, 1, 2, 1])
    forward = network.forward if isinstance(network, model.Model) else network
    y = forward(x)
    opt.SGD(0.01)(autograd.softmax_cross_entropy(y, tensor.from_numpy(labels, dev)))
    autograd.training = False
    exported = sonnx.to_onnx([x], [y if recorded_in_training else forward(x)])
    assert lengths(exported.graph.input[0]) == ["batch", 3, side, side]
    assert lengths(exported.graph.output[0]) == ["batch", 3]
    other = normal(3, 3, side, side)
    check(exported, [other], [forward(tensor.from_numpy(other, dev))])
    return exported


@pytest.mark.parametrize("recorded_in_training", [True, False])
@pytest.mark.parametrize("network", [Residual, ClassicResidual])
def test_a_residual_network(network, recorded_in_training, dev):
    check_after_training(network(), dev, 8, recorded_in_training)


def test_a_network_of_the_zoo_with_frozen_layers():
    network = zoo.ResNet(zoo.resnet.BasicBlock, (1, 1, 1, 1), 3)
    for each in network.conv1, network.bn1, network.layer1, network.layer4:
        each.freeze()
    exported = check_after_training(network, None, 32, recorded_in_training=True)
    assert {each.name for each in exported.graph.initializer} == set(network.get_states())


def test_the_form_is_that_of_singa():
    x, net = tensor.from_numpy(normal(4, 3, 8, 8)), ClassicResidual()
    inputs, outputs = [x], [net(x)]
    exported = sonnx.to_onnx(inputs, outputs, "mine")
    assert len(inputs) == len(outputs) == 1
    assert (exported.graph.name, exported.producer_name) == ("mine", "sonnx")
    assert (exported.ir_version, exported.opset_import[0].version) == (6, 11)
    due = "Conv BatchNormalization Add Relu AveragePool Flatten MatMul Add"
    assert [each.op_type for each in exported.graph.node] == due.split()
    assert [each.name for each in (*exported.graph.input, *exported.graph.output)] == [
        "input",
        "output",
    ]


def test_inputs_go_by_first_use_and_surplus_ones_are_ignored():
    autograd.training = False
    arrays = normal(2, 3, 2, 2), normal(3), normal(3, seed=1)
    x, scale, bias = map(tensor.from_numpy, arrays)
    mean, variance = tensor.random((3,)), tensor.ones((3,))
    y = autograd.batchnorm_2d(
        singa_wrap.BatchNormHandle(0.1, x.data), x, scale, bias, mean, variance
    )
    check(
        sonnx.to_onnx([bias, x, scale, mean, variance, 0.5, (1, 2)], [y], keep_order=False),
        arrays,
        [y],
    )


def test_an_export_keeps_the_order_of_its_inputs_or_warns():
    arrays = [np.float32([[1, 2]]), np.float32([[10, 20]]), np.float32([[3, 3]])]
    a, b, c = inputs = [tensor.from_numpy(each) for each in arrays]
    early = autograd.sub(b, c)
    outputs = [autograd.sub(early, a), early]  # Not in the order in which they were computed.
    check(sonnx.to_onnx(inputs, outputs, keep_order=True), arrays, outputs)
    with pytest.warns(RuntimeWarning, match=r"order \[1, 2, 0\].*keep_order=True") as said:
        exported = sonnx.to_onnx(inputs, outputs)
    assert said[0].filename == __file__
    check(exported, arrays[1:] + arrays[:1], outputs)
    check(sonnx.to_onnx([b, c, a], outputs), arrays[1:] + arrays[:1], outputs)


def test_unlisted_tensors_are_stored_and_namesakes_kept_apart():
    x, first, second = tensor.from_numpy(normal(2, 2)), layer.Linear(2), layer.Linear(2)
    y = second(first(first(autograd.sub(x, tensor.from_numpy(normal(2, 2, seed=1))))))
    exported = sonnx.to_onnx([x], [y])
    assert [each.name for each in exported.graph.initializer] == ["W", "b", "W_1", "b_1"]
    assert exported.graph.node[0].output == ["constant"]
    assert lengths(exported.graph.input[0]) == [2, 2]
    check(exported, [normal(2, 2)], [y])


@pytest.mark.parametrize(
    ("function", "taken", "made"),
    [
        (given(autograd.reshape, (3, 4)), [2, 6], [3, 4]),
        (given(autograd.reshape, (-1, 3)), ["batch", 6], [0, 3]),
        (lambda x: autograd.reshape(autograd.reshape(x, (-1, 3)), (2, -1)), [2, 6], [2, 6]),
        (given(autograd.transpose, (1, 0)), ["batch", 6], [6, "batch"]),
        (given(autograd.reduce_sum, [0]), ["batch", 6], [1, 6]),
        (lambda x: autograd.matmul(parameter(normal(5, 2)), x), [2, 6], [5, 6]),
    ],
)
def test_the_batch_is_free_only_if_the_graph_allows(function, taken, made):
    x = tensor.from_numpy(normal(2, 6))
    graph = sonnx.to_onnx([x], [function(x)]).graph
    assert (lengths(graph.input[0]), lengths(graph.output[0])) == (taken, made)


def test_a_slice_of_the_whole_batch_takes_any_batch():
    x, other = tensor.from_numpy(normal(2, 6)), normal(5, 6)
    exported = sonnx.to_onnx([x], [autograd.slice(x, [0, 1], [x.shape[0], 3])])
    assert_close(in_onnxruntime(exported, [other])[0], other[:, 1:3])


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("nodes", "setting"),
    [
        ([node("Pad", ["x", "c"], ["y"])], [0, -1, 1, 0, 0, -2]),
        ([node("Unsqueeze", ["x", "c"], ["y"])], [0]),
        ([node("Unsqueeze", ["x", "c"], ["a"]), node("Squeeze", ["a", "c"], ["y"])], [0]),
    ],
)
def test_an_imported_model_is_exported_for_any_batch(nodes, setting, batch):
    x, other = tensor.from_numpy(normal(batch, 3, 4)), normal(5, 3, 4)
    original = model_of(nodes, {"x": other}, opset=13, c=setting)
    exported = sonnx.to_onnx([x], sonnx.prepare(original).run([x]))
    (found,), (due,) = (in_onnxruntime(each, [other]) for each in (exported, original))
    np.testing.assert_array_equal(found, due, strict=True)


def test_the_graph_may_start_in_the_middle():
    features = autograd.tanh(tensor.from_numpy(normal(2, 4)))
    y = layer.Linear(3)(features)
    check(sonnx.to_onnx([features], [y]), [tensor.to_numpy(features)], [y])


def test_a_long_chain_and_a_recurrent_layer():
    xs, rnn = [tensor.from_numpy(normal(2, 3, seed=step)) for step in range(3)], layer.LSTM(3, 4)
    _, y, _ = rnn(xs, (tensor.zeros((2, 4)), tensor.zeros((2, 4))))
    for _ in range(1100):
        y = autograd.negative(y)
    arrays = list(map(tensor.to_numpy, xs))
    check(sonnx.to_onnx(xs, [y], keep_order=True), arrays, [y])
    # The last step's input is used first, from the left.
    check(sonnx.to_onnx(xs, [y], keep_order=False), arrays[::-1], [y])


def test_a_branch_that_was_not_recorded_is_noticed():
    x = tensor.from_numpy(normal(2, 3))
    y = autograd.add(x, autograd.relu(x) * 2 + 1)
    with pytest.warns(RuntimeWarning, match="exported as a constant") as caught:
        sonnx.to_onnx([x], [y])
    assert caught[0].filename == __file__


def test_what_was_not_recorded_is_noticed():
    x = tensor.from_numpy(normal(2, 3))
    with pytest.warns(RuntimeWarning, match="not recorded") as caught:
        exported = sonnx.to_onnx([x], [autograd.relu(x * 2)])
    assert caught[0].filename == __file__
    assert (len(exported.graph.input), len(exported.graph.initializer)) == (1, 0)
    with pytest.raises(ArgumentError, match="do not depend on the inputs"):
        sonnx.to_onnx([x], [autograd.relu(x[0])])


def test_all_operators_that_cannot_be_exported_are_named():
    class Leaky(autograd.ReLU):
        def forward(self, x):
            return x

    x = tensor.from_numpy(normal(2, 3))
    with pytest.raises(sonnx.UnsupportedError, match="Leaky, MeanSquareError"):
        sonnx.to_onnx([x], [autograd.mse_loss(Leaky()(x)[0], x)])


def test_arguments_are_lists():
    x = tensor.ones((2,))
    for inputs, outputs in (x, [x]), ([x], x), ([x], []), ([x], [np.ones(2)]):
        with pytest.raises(ArgumentError, match="to_onnx"):
            sonnx.to_onnx(inputs, outputs)


def test_one_operator_by_itself():
    x = autograd.relu(tensor.ones((2, 3)))
    y, declared, stored = autograd.reshape(x, (3, 2)), [], []
    (node,) = sonnx.SingaFrontend.singa_op_to_onnx_node(y.creator, y)
    sonnx.SingaFrontend.handle_special_ops(y.creator, declared, stored)
    assert (node.input, node.output) == ([x.name, stored[0].name], [y.name])
    assert declared[0].name == stored[0].name
    assert onnx.numpy_helper.to_array(stored[0]).tolist() == [3, 2]

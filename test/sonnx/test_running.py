"""The ways to run an imported model."""

from pathlib import Path

import numpy as np
import pytest
from support.arrays import assert_close, normal
from support.devices import require_gpu
from support.onnx_models import in_onnxruntime, model_of, node

from singa import autograd, device, sonnx, tensor
from singa.errors import ArgumentError

GOLDEN = Path(__file__).parents[1] / "golden"
X = normal(2, 3)
CHAIN = model_of(
    [
        node("Neg", ["x"], ["a"], "same"),
        node("Constant", [], ["two"], value_float=2.0),
        node("Mul", ["a", "two"], ["b"], "same"),
        node("Relu", ["b"], ["c"]),
        node("Add", ["c", "w"], ["y"]),
    ],
    {"x": X},
    opset=13,
    w=np.float32([1, 2, 3]),
)
VALUES = {"a": -X, "b": -2 * X, "c": np.maximum(-2 * X, 0)}
VALUES["y"] = VALUES["c"] + [1, 2, 3]


def test_a_model_that_singa_exported(dev):
    autograd.training = False
    expected = dict(np.load(GOLDEN / "resnet_onnx_expected.npz"))
    rep = sonnx.prepare(sonnx.load(GOLDEN / "resnet.onnx"), device=dev, init_inputs=None)
    assert_close(rep.run([expected["x"]])[0], expected["logits"])
    assert_close(rep.run([expected["x"][1:2]])[0], expected["logits"][1:2])
    assert len(rep.tensor_map) == 14
    assert sum(each.stores_grad for each in rep.tensor_map.values()) == 10


def test_arrays_give_arrays_and_tensors_tensors(dev):
    rep, given = sonnx.prepare(CHAIN), [tensor.from_numpy(X, dev)]
    for found in rep.run([X.astype(float)]), rep.run({"x": X}), rep.run(inputs=(X,)):
        assert [each.dtype for each in found] == [np.float32]
        assert_close(found[0], VALUES["y"])
    (y,) = rep.run(given)
    assert len(given) == 1
    assert y.device is rep.tensor_map["w"].device is dev
    assert_close(autograd.gradients(autograd.reduce_sum(y))[rep.tensor_map["w"]], [2, 2, 2])
    assert_close(sonnx.SingaBackend.run_model(CHAIN, [X])[0], VALUES["y"])


@pytest.mark.parametrize(
    ("last_layers", "classic", "current"),
    [(1, "a", "b"), (3, "c", "y"), (-1, "c", "c"), (-2, "b", "y"), (-3, "a", "c")],
)
def test_last_layers(last_layers, classic, current):
    assert_close(sonnx.prepare(CHAIN).run([X], last_layers=last_layers)[0], VALUES[classic])
    (y,) = sonnx.SONNXModel(CHAIN).forward(tensor.from_numpy(X), last_layers=last_layers)
    assert_close(y, VALUES[current])


def test_intermediate_values():
    rep = sonnx.prepare(CHAIN)
    assert [each.name for each, _ in rep.layers] == ["same", "same_1", "Relu_3", "Add_4"]
    assert_close(rep.run([X], aux_output=["b", "same"]), [VALUES[name] for name in "yba"])
    assert_close(sonnx.SONNXModel(CHAIN).forward(X, aux_output=["c"])[1], VALUES["c"])
    everything = rep.run([X], all_outputs=True)
    assert list(everything) == list(VALUES)
    assert_close(list(everything.values()), list(VALUES.values()))
    assert_close(rep.layers[0][1](tensor.from_numpy(X))[0], -X)


def test_one_node_in_either_era():
    clip = node("Clip", ["x", "", "max"], ["y"])
    named = {"x": tensor.from_numpy(X), "max": tensor.from_numpy(np.float32([0.5]))}
    for found in (
        sonnx.run_node(sonnx.OnnxNode(clip), named, 11),
        sonnx.run_node(onnx_node=sonnx.OnnxNode(clip), inputs=named),
        sonnx.run_node(clip, [X, np.float32(0.5)], "CPU"),
    ):
        assert list(found) == ["y"]
        assert_close(tensor.to_numpy(found["y"]), np.minimum(X, 0.5))


def test_a_classic_node_takes_floats_for_shapes_and_indices():
    def run(op_type, *arrays, **attributes):
        named = {f"x{i}": tensor.from_numpy(np.float32(each)) for i, each in enumerate(arrays)}
        return sonnx.run_node(sonnx.OnnxNode(node(op_type, named, ["y"], **attributes)), named)["y"]

    assert_close(run("Reshape", X, [3, -1]), X.reshape(3, 2))
    assert_close(run("Gather", X, [2, -3], axis=1), X[:, [2, 0]])
    assert_close(run("Slice", X, [1], [2**63], [1]), X[:, 1:])
    assert_close(run("OneHot", [1, 0], [2], [0, 3]), [[0, 3], [3, 0]])
    assert_close(run("Where", [0, 1, 0], X, [7]), np.where([0, 1, 0], X, 7))
    assert_close(run("ScatterElements", X, [[1]], [[9]])[1], [[9, *X[1, 1:]]])


def test_a_node_in_python():
    found = sonnx.OnnxNode(node("Pad", ["x", "pads"], ["y"], "mine", mode="edge"))
    assert (found.name, found.op_type, found.outputs) == ("mine", "Pad", ["y"])
    assert (found.getattr("mode"), found.getattr("value", 3)) == (b"edge", 3)
    sonnx.get_op(found)
    assert found.attr_inputs == {"pads": "pads"}


def test_results_are_the_callers_own():
    rep = sonnx.prepare(model_of([node("Constant", [], ["y"], value_ints=[4])], {}, opset=13))
    rep.run([])[0][0] = 5
    rep.is_graph = True
    rep.run([])[0].set_value(6)
    assert_close(rep.run([])[0], [4])


def test_indices_and_conditions_stay_inputs_when_exported_again():
    nodes = [
        node("Gather", ["table", "ids"], ["rows"]),
        node("Where", ["keep", "rows", "low"], ["y"]),
    ]
    arrays = {"ids": np.int32([0, 1]), "keep": np.array([True, False, True])}
    rep = sonnx.prepare(model_of(nodes, arrays, table=normal(4, 3), low=np.float32(-np.inf)))
    given = [tensor.from_numpy(each) for each in arrays.values()]
    (y,) = in_onnxruntime(
        sonnx.to_onnx(given, rep.run(given)), [np.int32([-1, 2]), np.float32([0, 1, 1])]
    )
    assert_close(y, np.where([0, 1, 1], normal(4, 3)[[3, 2]], -np.inf))


@pytest.mark.parametrize("ids", [np.int32([[2, -3]]), np.array(np.int32(2))])
def test_a_lookup_of_integers_is_exported_again(ids):
    table, x = np.int32([[5, 2**24 + 1, 7], [1, 2, 3]]), tensor.from_numpy(np.zeros_like(ids))
    nodes = [node("Gather", ["table", "ids"], ["y"], axis=1)]
    rep = sonnx.prepare(model_of(nodes, {"ids": ids}, table=table))
    np.testing.assert_array_equal(rep.run([ids])[0], table[:, ids], strict=True)
    (y,) = in_onnxruntime(sonnx.to_onnx([x], rep.run([x])), [np.atleast_1d(ids)])
    np.testing.assert_array_equal(y, table[:, ids], strict=True)


@pytest.mark.parametrize(
    ("last", "lost"),
    [
        (node("Clip", ["x", "mean"], ["y"]), "min of the Clip"),
        (node("ScatterElements", ["x", "signs", "x"], ["y"], axis=2), "indices of the Scatter"),
        (node("MaxPool", ["x"], ["top", "y"], kernel_shape=[2]), "indices of the MaxPool"),
    ],
)
def test_an_export_names_what_it_cannot_follow(last, lost):
    nodes = [
        node("ReduceMean", ["x"], ["mean"], keepdims=0),
        node("Sign", ["x"], ["sign"]),
        node("Cast", ["sign"], ["signs"], to=7),
        last,
        node("Cast", ["y"], ["floats"], to=1),
    ]
    x = tensor.from_numpy(normal(1, 1, 4))
    rep = sonnx.prepare(model_of(nodes, {"x": normal(1, 1, 4)}, ["floats", "mean"]))
    with pytest.warns(RuntimeWarning, match=lost) as caught:
        sonnx.to_onnx([x], rep.run([x]))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        (X, {}, "a list of inputs, not ndarray"),
        ([X, X], {}, r"inputs are \['x'\], but 2"),
        ({"z": X}, {}, r"inputs are \['x'\], not \['z'\]"),
        ([X[0]], {}, "'x' must have 2 axes"),
        (["text"], {}, "'x' must be numeric"),
        ([normal(2, 4)], {}, r"Add node 'Add_4' cannot take .*\(2, 4\), \(3,\)"),
        ([X], {"last_layers": 5}, "5 of the model's 4 nodes"),
        ([X], {"last_layers": -4}, "0 of the model's 4 nodes"),
        ([X], {"aux_output": ["c"], "last_layers": 2}, r"\['c'\], which this run does not"),
    ],
)
def test_bad_calls(inputs, settings, message):
    with pytest.raises(ArgumentError, match=message):
        sonnx.prepare(CHAIN).run(inputs, **settings)


def test_integers_that_do_not_fit_are_refused():
    rep = sonnx.prepare(model_of([node("Neg", ["x"], ["y"])], {"x": np.int64([1])}))
    with pytest.raises(ArgumentError, match="are not int32"):
        rep.run([np.int64([2**40])])
    with pytest.raises(ArgumentError, match="are not int64"):
        rep.run([np.float32([0.5])])


def test_devices_by_name():
    assert sonnx.prepare(CHAIN, "CPU").dev is device.create_cpu_device()
    assert sonnx.SingaBackend.supports_device("CPU")
    assert not sonnx.SingaBackend.supports_device("CUDA:999")
    with pytest.raises(ArgumentError, match="the device is 'CPU'"):
        sonnx.prepare(CHAIN, None)


@pytest.mark.gpu
def test_any_other_name_is_a_gpu():
    require_gpu()
    rep, x = sonnx.prepare(CHAIN, "GPU"), tensor.from_numpy(X)
    assert rep.run([x])[0].device is device.create_cuda_gpu()


def test_an_import_keeps_the_declared_order_of_inputs_and_outputs():
    nodes = [node("Neg", ["a"], ["first"]), node("Sub", ["a", "z"], ["second"])]
    model = model_of(nodes, {"z": X, "a": X})
    del model.graph.output[:]
    for name in "second", "first":
        model.graph.output.add(name=name)
    for given in [X, 3 * X], {"a": 3 * X, "z": X}:
        assert_close(np.array(sonnx.prepare(model).run(given)), np.array([2 * X, -3 * X]))


@pytest.mark.parametrize(
    ("call", "keyword"),
    [
        (lambda _: sonnx.prepare(CHAIN, devcie="CUDA"), "devcie"),
        (lambda _: sonnx.SingaBackend.is_compatible(CHAIN, opset=9), "opset"),
        (lambda _: sonnx.run_node(node("Neg", ["x"], ["y"]), [X], opset=9), "opset"),
        (lambda _: sonnx.prepare(CHAIN).run([X], inputs=[-X]), "inputs"),
        (lambda folder: sonnx.save(CHAIN, folder / "a.onnx", location="weights"), "location"),
    ],
)
def test_a_keyword_that_does_nothing_is_named(call, keyword, tmp_path):
    with pytest.warns(RuntimeWarning, match=f"ignores {keyword}") as said:
        call(tmp_path)
    assert said[0].filename == __file__

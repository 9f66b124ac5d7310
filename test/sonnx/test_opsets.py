"""Each model is read by its own opset. onnx's cases have only the newest form of an operator."""

import numpy as np
import onnx
import pytest
from support.arrays import assert_close, gradients, normal, parameter, spaced
from support.onnx_models import in_onnxruntime, model_of, node

from singa import autograd, sonnx, tensor

X = spaced(2, 3, 4, 5)
END = np.iinfo(np.int64).max
f = np.float32


def one(op_type, opset, *inputs, x=X, outputs=("y",), **attributes):
    """A model of one node, whose further inputs are stored."""
    stored = {f"c{i}": each for i, each in enumerate(inputs) if each is not None}
    names = ["x", *("" if each is None else f"c{i}" for i, each in enumerate(inputs))]
    nodes = [node(op_type, names, outputs, **attributes)]
    made = model_of(nodes, {"x": x}, outputs, opset, **stored)
    return pytest.param(made, x, id=f"{op_type}-{opset}")


def norm(*shape):
    return (
        normal(*shape),
        normal(*shape, seed=1),
        normal(*shape, seed=2),
        1 + np.abs(normal(*shape)),
    )


TWO = "y", "z"
KNOWN_TO_ONNXRUNTIME = [
    *(one("Softmax", opset, axis=1) for opset in (7, 11, 12, 13)),
    *(one("Softmax", opset) for opset in (11, 13)),
    *(one(name, 11, axes=[1, -1], keepdims=0) for name in ("ReduceSum", "ReduceMean")),
    one("ReduceSum", 13, [1]),
    one("ReduceMean", 13, axes=[1]),
    one("ReduceMean", 18, [1]),
    one("ReduceMean", 11, keepdims=0),
    one("Squeeze", 11, x=X[:1, :, :1], axes=[2]),
    one("Squeeze", 11, x=X[:1, :1, :1, :1]),
    one("Unsqueeze", 11, axes=[-1, 0]),
    one("Unsqueeze", 13, [0], x=np.array(f(2))),
    one("Split", 11, outputs=TWO, axis=3, split=[1, 4]),
    one("Split", 11, outputs=TWO),
    one("Split", 13, [1, 4], outputs=TWO, axis=-1),
    one("Clip", 7, min=-0.5),
    one("Clip", 11, None, f(0.5)),
    one("Pad", 10, pads=[0, 0, 1, -2, 0, 1, 0, 3], value=1.5),
    one("Pad", 11, [0, 0, 1, 2, 0, 0, -1, 1], mode="reflect"),
    one("Slice", 9, starts=[1, -3], ends=[END, -1], axes=[1, 3]),
    one("Slice", 10, [-9], [-END], [2], [-1]),
    one("Dropout", 7, ratio=0.3),
    one("Dropout", 12, f(0.3)),
    one("Selu", 7),
    one("Upsample", 7, scales=[1.0, 1.0, 2.0, 1.5]),
    one("Upsample", 9, f([1, 1, 2, 3]), mode="linear"),
    one("Resize", 10, f([1, 1, 2, 2])),
    one("Resize", 11, f([]), f([]), [2, 3, 7, 3], mode="linear"),
    one("Resize", 13, None, f([1, 1, 2, 0.5]), mode="linear",
        coordinate_transformation_mode="align_corners"),
    one("BatchNormalization", 7, *norm(3, 4, 5), spatial=0),
    one("BatchNormalization", 9, *norm(3), x=X[..., 0], epsilon=0.1),
    one("BatchNormalization", 15, *norm(3), x=X[..., None]),
    one("Conv", 7, normal(6, 1, 2), normal(6), x=X[:, :, 0], group=3, pads=[1, 0], dilations=[2]),
    one("Conv", 11, normal(2, 3, 3, 2), pads=[2, 0, 1, 3], strides=[1, 2]),
    one("Conv", 11, normal(4, 2, 2, 3, 2), normal(4), x=spaced(2, 2, 5, 4, 3),
        strides=[2, 1, 1], pads=[1, 0, 1, 0, 2, 0], dilations=[2, 1, 1]),
    one("MaxPool", 10, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1),
    one("MaxPool", 12, outputs=TWO, kernel_shape=[2, 3], pads=[1, 0, 0, 2], storage_order=1),
    one("MaxPool", 12, x=X[..., 0], outputs=TWO, kernel_shape=[2], dilations=[2]),
    one("AveragePool", 7, kernel_shape=[3, 3], pads=[1, 2, 0, 1], count_include_pad=1),
    one("AveragePool", 19, kernel_shape=[2, 2], pads=[1, 1, 1, 1], dilations=[2, 3]),
    one("MatMul", 9, normal(2, 1, 1, 5, 2)),
    one("MatMul", 13, np.int32([[1], [3]]), x=np.int32([[2**24 + 1, 2]])),
    one("Gemm", 9, normal(2, 3), normal(2), x=normal(3, 4), transA=1, transB=1, alpha=0.5),
    one("Gather", 11, np.array(-1), axis=2),
    one("ScatterElements", 11, [[1, 0, -1]], normal(1, 3), x=normal(3, 3)),
    one("ScatterElements", 18, [[1, 1, 1]], normal(1, 3), x=normal(2, 3), axis=1, reduction="mul"),
    one("Add", 14, np.uint8([200]), x=np.uint8([3, 100])),
    one("Cast", 13, x=np.int32([-1, 300]), to=onnx.TensorProto.INT8),
    one("Cast", 13, x=f([0, -0.2, 3]), to=onnx.TensorProto.BOOL),
    one("Div", 14, [2], x=np.array([-7, 7])),
]  # fmt: skip


@pytest.mark.parametrize(("model", "x"), KNOWN_TO_ONNXRUNTIME)
def test_against_onnxruntime(model, x):
    autograd.training = False
    rep, expected = sonnx.prepare(model), in_onnxruntime(model, [x])
    for ours, due in zip(rep.run([x]), expected, strict=True):
        np.testing.assert_allclose(ours, due, 1e-4 * (due.dtype.kind == "f"), 1e-5, strict=True)
    given = tensor.from_numpy(x)
    y = rep.run([given])[0]
    if y.origin:  # It can be exported again.
        again = in_onnxruntime(sonnx.to_onnx([given], [y]), [tensor.to_numpy(given)])
        assert_close(again[0], np.atleast_1d(expected[0]))


@pytest.mark.parametrize(
    ("model", "x"),
    [
        each
        for each in KNOWN_TO_ONNXRUNTIME
        if each.values[1].dtype == f and "Cast" not in each.id and "Dropout" not in each.id
    ],
)
def test_gradients_against_finite_differences(model, x):
    rep, given = sonnx.prepare(model), parameter(x)
    learned = [given, *(each for each in rep.tensor_map.values() if each.stores_grad)]
    y = rep.run([given])[0]
    dy = normal(*y.shape, seed=5)
    for each, gradient in zip(learned, gradients(y, dy, *learned), strict=True):
        start, direction, sums = tensor.to_numpy(each), np.sign(normal(*each.shape, seed=6)), []
        for step in 0.004, -0.004, 0:
            each.copy_from_numpy(start + step * direction)
            sums.append((tensor.to_numpy(rep.run([given])[0]) * dy).sum(dtype=float))
        assert (gradient * direction).sum() == pytest.approx(
            (sums[0] - sums[1]) / 0.008, 5e-3, 5e-3
        )


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (one("Add", 6, normal(3, 4), broadcast=1, axis=1), X + normal(3, 4)[..., None]),
        (one("Mul", 1, normal(5), broadcast=1, consumed_inputs=[0]), X * normal(5)),
        (one("Less", 1, normal(2), broadcast=1, axis=0), normal(2)[:, None, None, None] > X),
        (one("PRelu", 6, normal(3)), np.where(X < 0, X * normal(3)[:, None, None], X)),
        (one("Reshape", 1, shape=[0, -1]), X.reshape(2, -1)),
        (one("Cast", 1, to="INT32"), X.astype(np.int32)),
        (one("Concat", 1, X), np.concatenate([X, X], 1)),
        (one("Pad", 1, x=X[0, 0, 0], paddings=[1, 2]), np.pad(X[0, 0, 0], (1, 2))),
        (one("Tile", 1, f(2), f(1)), np.tile(X, (1, 2, 1, 1))),
        (one("Upsample", 1, height_scale=2.0, width_scale=1.0), X.repeat(2, 2)),
        (one("Dropout", 6, is_test=1), X),
        # SINGA's own exports have these, though their opset does not.
        (one("Upsample", 11, f([1, 1, 1, 2])), X.repeat(2, 3)),
        (one("Unsqueeze", 11, x=X[0, 0], axes=[2, 4, 5]), X[0, 0, ..., None, None, None]),
    ],
)
def test_forms_that_onnxruntime_has_dropped(case, expected):
    autograd.training = False
    model, x = case.values
    np.testing.assert_array_equal(sonnx.prepare(model).run([x])[0], expected, strict=True)


LINE = np.arange(30, dtype=f).reshape(1, 1, 1, -1)


@pytest.mark.parametrize("scale", [0.1, 1 / 3, 0.6, 0.7, 1.1])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor"])
def test_the_nearest_cell_for_a_scale_that_float32_rounds(scale, coordinates, rounding):
    modes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    model, x = one("Resize", 13, None, f([1, 1, 1, scale]), x=LINE, **modes).values
    np.testing.assert_array_equal(sonnx.prepare(model).run([x])[0], in_onnxruntime(model, [x])[0])


def test_the_nearest_cell_for_a_size():
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for size in range(1, 50):
        model, x = one("Resize", 13, None, None, [1, 1, 1, size], x=LINE[..., :14], **modes).values
        (y,) = sonnx.prepare(model).run([x])
        np.testing.assert_array_equal(y.ravel(), np.arange(size) * 14 // size)


def test_arithmetic_on_shapes(dev):
    """As PyTorch writes x[:, 1:].view(x.size(0), -1), with scalars and the end of int64."""
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Constant", [], ["zero"], value_int=0),
        node("Gather", ["shape", "zero"], ["batch"]),
        node("Unsqueeze", ["batch", "front"], ["rows"]),
        node("Constant", [], ["rest"], value_ints=[-1]),
        node("Concat", ["rows", "rest"], ["target"], axis=0),
        node("Unsqueeze", ["end", "front"], ["ends"]),
        node("Slice", ["x", "one", "ends", "one"], ["cut"]),
        node("Reshape", ["cut", "target"], ["y"]),
    ]
    rep = sonnx.prepare(model_of(nodes, {"x": X}, opset=13, front=[0], one=[1], end=END), dev)
    for x in X, X[:1]:
        assert_close(rep.run([x])[0], x[:, 1:].reshape(len(x), -1))


def test_a_newer_opset_only_warns():
    with pytest.warns(RuntimeWarning, match="opset 1000") as caught:
        rep = sonnx.prepare(model_of([node("Neg", ["x"], ["y"])], {"x": X}, opset=1000))
    assert caught[0].filename == __file__
    assert_close(rep.run([X])[0], -X)

"""The low-level calls, against NumPy and against the operators, which are tested elsewhere."""

import math
import re

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal

from singa import autograd, device, tensor
from singa import singa_wrap as sw
from singa.errors import ArgumentError

M, ROW, COLUMN = np.abs(normal(3, 4)) + 0.5, normal(4), normal(3)
IMAGE = normal(2, 4, 5, 4)
SQUARE = (2, 2), (1, 1), (0, 0)


@pytest.fixture
def raw(dev):
    return lambda array: tensor.from_numpy(array, dev).data


def assert_all_close(raws, expected):
    for actual, other in zip(raws, expected, strict=True):
        assert_close(actual.to_array(), other.to_array() if isinstance(other, sw.Tensor) else other)


def test_the_raw_tensor(dev):
    t = sw.Tensor([2, 3], dev)
    assert t and not t.initialized()
    t.CopyFloatDataFromHostPtr([0.5, 1, 2, 3, 4, -5])
    assert (t.shape(), t.shape(1), t.nDim(), t.Size(), t.MemSize()) == ((2, 3), 3, 2, 6, 24)
    assert (t.initialized(), t.data_type(), t.device()) == (True, sw.kFloat32, dev)
    assert (t.L1(), t.L2()) == pytest.approx((15.5 / 6, math.sqrt(55.25) / 6))
    view = sw.DefaultTranspose(t)
    assert view.transpose() and not sw.Contiguous(view).transpose()
    assert_equal(view.GetFloatValue(3), [0.5, 3, 1])
    assert_equal(t.Repeat([2], 9999).GetFloatValue(4), [0.5, 0.5, 1, 1])
    assert t.Repeat([1, 2], 0).shape() == (3, 3)
    t *= 2.0
    assert_equal(sw.Tensor(t).GetFloatValue(2), [1, 2])


@pytest.mark.parametrize(
    ("kind", "code", "dtype"), [("Int", sw.kInt, np.int32), ("HalfFloat", sw.kFloat16, np.float16)]
)
def test_raw_tensors_of_other_types(dev, kind, code, dtype):
    t = sw.Tensor((3,), dev, code)
    getattr(t, f"Copy{kind}DataFromHostPtr")([1, -2, 3])
    values = getattr(t, f"Get{kind}Value")(2)
    assert (values.tolist(), values.dtype, sw.SizeOf(code)) == ([1, -2], dtype, values.itemsize)


def test_unary_functions(raw):
    expected = {"Square": np.square, "ReLU": lambda x: x * (x > 0), "RoundE": np.rint}
    expected |= {"Sigmoid": lambda x: 1 / (1 + np.exp(-x)), "Erf": np.vectorize(math.erf)}
    for name in [
        "Abs",
        "Exp",
        "Log",
        "Sqrt",
        "Sign",
        "Ceil",
        "Floor",
        "Round",
        "Sin",
        "Cos",
        "Tan",
        "Sinh",
        "Cosh",
        "Tanh",
    ]:
        expected[name] = getattr(np, name.lower())
    for name in ["Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"]:
        expected[name] = getattr(np, f"arc{name[1:]}")
    for name, function in expected.items():
        x = M + 1 if name in ("Log", "Sqrt", "Acosh") else np.tanh(normal(3, 4))
        assert_close(getattr(sw, name)(raw(x)).to_array(), function(x), name)


@pytest.mark.parametrize(
    ("names", "function"),
    [
        ("__add__ AddFloat Add AddFloatWithRet", np.add),
        ("__sub__ SubFloat Sub SubFloatWithRet", np.subtract),
        ("__mul__ MultFloat EltwiseMult EltwiseMultFloatWithRet", np.multiply),
        ("__div__ DivFloat Div DivFloatWithRet", np.divide),
        ("Pow PowFloat PowWithRet PowFloatWithRet", np.power),
        ("__lt__ LTFloat", np.less),
        ("__le__ LEFloat", np.less_equal),
        ("__gt__ GTFloat", np.greater),
        ("__ge__ GEFloat", np.greater_equal),
        ("__eq__ EQFloat", np.equal),
    ],
)
def test_binary_functions(raw, names, function):
    for position, name in enumerate(names.split()):
        other = M[1, 1] if position % 2 else M[1]
        operands = sw.DefaultTranspose(raw(M.T)), float(other) if position % 2 else raw(other)
        if position < 2:
            result = getattr(sw, name)(*operands)
        else:
            getattr(sw, name)(*operands, result := raw(M * 0))
        assert_close(result.to_array(), function(M, other), name)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (sw.SumAll, [M.sum()]),
        (lambda m: sw.Sum(m, 0), M.sum(0)),
        (lambda m: sw.Average(m, 1), M.mean(1)),
        (lambda m: sw.Mult(m, sw.Transpose(m, (1, 0))), M @ M.T),
        (lambda m: sw.Reshape(m, [2, 6]), M.reshape(2, 6)),
        (lambda m: sw.SliceOn(m, 1, 3, 1), M[:, 1:3]),
        (lambda m: sw.ConcatOn(sw.VecTensor([m, m]), 0), np.vstack([M, M])),
        (sw.SoftMax, np.exp(M) / np.exp(M).sum(1, keepdims=True)),
        (lambda m: sw.SoftMax(m, 0), np.exp(M) / np.exp(M).sum()),
        (lambda m: sw.ReLUBackward(m, sw.SubFloat(m, 1)), M * (M > 1)),
    ],
)
def test_functions_of_a_matrix(raw, call, expected):
    assert_close(call(raw(M)).to_array(), expected)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("AddRow", [ROW], M + ROW),
        ("SubRow", [ROW], M - ROW),
        ("MultRow", [ROW], M * ROW),
        ("DivRow", [ROW], M / ROW),
        ("AddColumn", [COLUMN], (M.T + COLUMN).T),
        ("SubColumn", [COLUMN], (M.T - COLUMN).T),
        ("MultColumn", [COLUMN], (M.T * COLUMN).T),
        ("DivColumn", [COLUMN], (M.T / COLUMN).T),
        ("AddRowWithScale", [2, 3, ROW], 2 * ROW + 3 * M),
        ("AddColumnWithScale", [2, 3, COLUMN], (2 * COLUMN + 3 * M.T).T),
        ("MultWithRet", [M[:, :3], M], M[:, :3] @ M),
        ("MultWithScale", [2, M[:, :3], M, 3], 2 * M[:, :3] @ M + 3 * M),
        ("Axpy", [2, M], 3 * M),
        ("Axpy", [np.float32([2]), M], 3 * M),
        ("Gaussian", [2, 0], M * 0 + 2),
        ("Uniform", [3, 3], M * 0 + 3),
        ("Bernoulli", [0], M * 0),
    ],
)
def test_calls_that_write_their_last_argument(raw, name, arguments, expected):
    getattr(sw, name)(*(raw(each) if np.ndim(each) else each for each in arguments), m := raw(M))
    assert_close(m.to_array(), expected)


def test_sums_and_copies_into_vectors(raw):
    row, column, part = raw(ROW), raw(COLUMN), raw(np.zeros(4))
    sw.SumRows(raw(M), row)
    sw.SumColumns(raw(M), column)
    sw.CopyDataToFrom(part, raw(M), 2, 1, 4)
    assert_all_close([row, column, part], [M.sum(0), M.sum(1), [0, *M[1, :2], 0]])
    assert sw.SumAsFloat(raw(np.full(3, 60000, np.float16))) == 180000


@pytest.mark.parametrize("target", [np.int32([2, 0, 3]), 5 * np.eye(4)[[2, 0, 3]]])
def test_the_steps_of_softmax_cross_entropy(raw, target):
    p, hot = M / M.sum(1, keepdims=True), np.eye(4)[[2, 0, 3]]
    assert_close(sw.CrossEntropyFwd(raw(p), raw(target)).to_array(), -np.log(p[hot == 1]))
    assert_close(sw.SoftmaxCrossEntropyBwd(raw(p), raw(target)).to_array(), p - hot)
    assert_close(sw.SoftMaxBackward(raw(-hot / p), 1, raw(p)).to_array(), p - hot)


def through_operator(operator, *raws):
    """y, a dy, and the gradients for that."""
    (y,) = operator(*map(tensor.from_raw_tensor, raws))
    dy = tensor.from_numpy(normal(*y.shape), y.device).data
    return y.data, dy, operator.backward(dy)


@pytest.mark.parametrize("form", ["Cpu", "Gpu"])
@pytest.mark.parametrize("bias", [True, False])
def test_convolution(raw, form, bias):
    x, w, b = raw(IMAGE), raw(normal(6, 2, 3, 2)), raw(normal(6))
    h = sw.CudnnConvHandle(x, [3, 2], [2, 1], [1, 0], 4, 6, bias, 2)
    assert (h.batchsize, h.channels, h.num_filters, h.group, h.bias_term) == (2, 4, 6, 2, bias)
    assert (h.kernel_h, h.kernel_w, h.stride_h, h.stride_w, h.pad_h, h.pad_w) == (3, 2, 2, 1, 1, 0)
    y, dy, (dx, dw, *_) = through_operator(autograd._Conv2d(h), x, w, *[b] * bias)
    calls = {
        "Forward": (x, w, b),
        "Backwardx": (dy, w, x),
        "BackwardW": (dy, x, w),
        "Backwardb": (dy, b),
    }
    results = [getattr(sw, f"{form}Conv{step}")(*given, h) for step, given in calls.items()]
    assert_all_close(results, [y, dx, dw, dy.to_array().sum((0, 2, 3))])


@pytest.mark.parametrize("form", ["Cpu", "Gpu"])
@pytest.mark.parametrize("is_max", [True, False])
def test_pooling(raw, form, is_max):
    x = raw(IMAGE)
    h = sw.PoolingHandle(x, (3, 2), (1, 2), (2, 0), is_max)
    assert (h.pooled_height, h.pooled_width, h.is_max_pooling) == (7, 2, is_max)
    y, dy, dx = through_operator(autograd._Pooling2d(h), x)
    autograd.training = False
    forward, backward = (getattr(sw, f"{form}Pooling{step}") for step in ("Forward", "Backward"))
    assert_all_close([forward(h, x), backward(h, dy, x, y)], [y, dx])


@pytest.mark.parametrize("form", ["Cpu", "Gpu"])
@pytest.mark.parametrize(("array", "shape"), [(IMAGE, (1, 4, 1, 1)), (M, (4,))])
def test_batch_norm(raw, form, array, shape):
    x, scale, bias = raw(array), raw(ROW.reshape(shape)), raw(M[0].reshape(shape))
    h = sw.BatchNormHandle(0.25, x)
    assert (h.factor, h.batchsize) == (0.25, len(array))
    running, expected_running = ([raw(np.ones(shape)) for _ in range(2)] for _ in range(2))
    y, dy, dxs = through_operator(autograd._BatchNorm2d(h, *expected_running), x, scale, bias)
    by_channel = array.swapaxes(0, 1).reshape(4, -1)
    mean, var = by_channel.mean(1).reshape(shape), by_channel.var(1).reshape(shape)
    spread = var if form == "Cpu" else 1 / np.sqrt(var + 1e-5)

    autograd.training = False
    results = getattr(sw, f"{form}BatchNormForwardTraining")(h, x, scale, bias, *running)
    assert_all_close([*results, *running], [y, mean, spread, *expected_running])
    infer = getattr(sw, f"{form}BatchNormForwardInference")
    assert_all_close([infer(h, x, scale, bias, raw(mean), raw(var))], [y])
    if form == "Cpu":
        assert_all_close(sw.CpuBatchNormBackwardx(h, y, dy, x, scale, bias, *results[1:]), dxs)
    else:
        assert_all_close(sw.GpuBatchNormBackward(h, dy, x, scale, *results[1:]), dxs)


def test_the_platform_has_the_device_modules_devices():
    assert sw.Platform.GetDefaultDevice() is device.get_default_device()
    assert sw.Platform.CreateCudaGPUsOn([]) == []


def conv_handle(x):
    return sw.ConvHandle(x, *SQUARE, 1, 1, False, 1)


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda x: sw.Exp(tensor.from_raw_tensor(x)), "exp: expected a raw tensor"),
        (lambda x: sw.SumAll([1]), "SumAll: expected a tensor, not list"),
        (lambda x: x.GetFloatValue(5), "GetFloatValue: (1, 1, 2, 2) does not have 5 elements"),
        (lambda x: x.CopyFloatDataFromHostPtr([1]), "has 1 elements but the tensor"),
        (lambda x: x.ToDevice("cuda"), "'cuda' is not a device"),
        (lambda x: x.Repeat([1], 4), "repeat: shape (1, 1, 2, 2) has no axis 4"),
        (lambda x: sw.Sum(x, 0), "Sum: the matrix must have 2 axes"),
        (lambda x: sw.SliceOn(x, 1, 3, 2), "SliceOn: 1:3 is empty or outside axis 2"),
        (lambda x: sw.Axpy(x, x, x), "Axpy: the factor must be one number"),
        (lambda x: sw.ReLUBackward(sw.SumAll(x), x), "the shapes (1,) and (1, 1, 2, 2) must be"),
        (lambda x: sw.ConvHandle(x, [2], *SQUARE[1:], 1, 1, 0), "kernel must be 2 integers"),
        (lambda x: sw.CpuConvBackwardx(x, x, x, conv_handle(x)), "the gradient is (1, 1, 2, 2)"),
        (lambda x: sw.CpuConvBackwardW(x, x, x, conv_handle(x)), "the output was (1, 1, 1, 1)"),
        (lambda x: sw.CpuConvBackwardb(x, x, conv_handle(x)), "bias must have shape (1,)"),
        (lambda x: sw.CpuPoolingBackward(sw.PoolingHandle(x, *SQUARE), x, x, x), "the gradient is"),
        (lambda x: sw.CpuPoolingForward(conv_handle(x), x), "a PoolingHandle, not ConvHandle"),
        (lambda x: sw.BatchNormHandle(2, x), "the momentum must be from 0 to 1, not 2"),
        (
            lambda x: sw.GpuBatchNormBackward(sw.BatchNormHandle(1, x), x, x, x, x, x),
            "the scale for (1, 1, 2, 2) must have shape (1,)",
        ),
    ],
)
def test_bad_arguments(raw, misuse, complaint):
    with pytest.raises(ArgumentError, match=re.escape(complaint)):
        misuse(raw(np.ones((1, 1, 2, 2))))


@pytest.mark.gpu
@pytest.mark.parametrize("dev", ["cuda"], indirect=True)
def test_no_kernel_gets_the_memory_of_another_device(raw):
    x, w = raw(np.ones((1, 1, 2, 2))), tensor.ones((1, 1, 2, 2)).data
    for misuse in sw.CpuConvForward, lambda x, w, b, h: autograd._Conv2d(h).forward(x, w):
        with pytest.raises(ArgumentError, match="move one with to_device"):
            misuse(x, w, None, conv_handle(x))

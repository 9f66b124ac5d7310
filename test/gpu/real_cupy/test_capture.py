"""What the real CuPy lets a graph capture."""

import warnings

import numpy as np
import pytest
from gpu.transformer import TinyGpt, tokens
from support.arrays import normal, parameter
from support.operators import OPS

from singa import autograd, device, layer, model, opt, tensor, zoo
from singa.backend.array import ArrayBackend
from singa.backend.settings import Window
from singa.zoo.resnet import Bottleneck


def fallback_of(driver, step, *arguments):
    """Why the step runs eagerly, or None if a later call is one launch and no wait."""
    graphed = model.graph(step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(5):
            launches, waits = driver.graph_launches, driver.waits
            graphed(*arguments)
    if caught:
        return str(caught[0].message)
    assert (driver.graph_launches, driver.waits) == (launches + 1, waits)
    return None


def differentiate(results):
    results = results if isinstance(results, tuple | list) else [results]
    total = autograd.sum(*(autograd.reduce_sum(each, keepdims=0) for each in results))
    return [gradient for _, gradient in autograd.backward(total)]


CUBLAS, READS = "calling cuBLAS API during stream capture", "reads a value back"
# docs/graphs.md lists these. The table's dropout seeds its device, which a layer does not.
UNCAPTURED = {
    "conv by handle": CUBLAS,
    "conv uneven padding": CUBLAS,
    "attention with a bias": CUBLAS,
    "dropout": "it seeds a device",
}


def assert_falls_back(reason, expected):
    assert reason is None if expected is None else expected in (reason or "it is replayed")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", OPS)
def test_an_operator_is_captured_with_its_gradient(driver, gpu, name, dtype):
    operator = OPS[name].ours
    inputs = [parameter(each.astype(dtype), gpu) for each in OPS[name].inputs()]
    reason = fallback_of(driver, lambda: differentiate(operator(*inputs)))
    half_product = dtype == np.float16 and name.startswith(("conv", "matmul", "gemm", "attention"))
    assert_falls_back(reason, CUBLAS if half_product else UNCAPTURED.get(name))


def diagonal_with_gradient(x):
    with autograd.record():
        square = autograd.reshape(x, (6, 6))
        return differentiate(tensor.einsum("ii,ij->ij", square, square))


FUNCTIONS = {
    "cat of many": (lambda x: differentiate(autograd.cat([x] * 20, 1)), None),
    "split into many": (lambda x: differentiate(autograd.split(x, 1, None, 12)), None),
    "concatenate of many": (lambda x: tensor.concatenate([x] * 20, 0), None),
    "repeat": (lambda x: tensor.repeat(x, 10, 0), None),
    "onehot": (lambda x: autograd.onehot(-1, x, 3, [0, 1]), None),
    "comparisons": (lambda x: [x < 0, x >= x, autograd.equal(x, x), autograd._not(x)], None),
    "logic": (lambda x: [f(x, x) for f in (autograd._and, autograd._or, autograd._xor)], None),
    "integers": (lambda x: x.as_type(tensor.int32) / x.as_type(tensor.int32), None),
    "average": (lambda x: [tensor.average(x, 0), tensor.sum(x, 1)], None),
    "dropout": (lambda x: differentiate(autograd.dropout(x, 0.25)), None),
    "element-wise einsum": (lambda x: tensor.einsum("ij,ij->ij", x, x), None),
    "einsum": (lambda x: tensor.einsum("ij,kj->ik", x, x), CUBLAS),
    "the gradient of a diagonal": (diagonal_with_gradient, CUBLAS),
    "tensordot": (lambda x: tensor.tensordot(x, x, ([1], [1])), None),
    "mult": (lambda x: tensor.mult(x, x.transpose()), None),
    "batched mult": (lambda x: x.reshape((3, 3, 4)) @ x.reshape((3, 4, 3)), None),
    "mult by a vector": (lambda x: tensor.mult(x, tensor.sum(x, 0)), None),
    "a norm": (lambda x: x * x.l2(), READS),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_captured(driver, gpu, name):
    (function, expected), x = FUNCTIONS[name], parameter(normal(3, 12), gpu)
    assert_falls_back(fallback_of(driver, lambda: function(x)), expected)


def test_the_plain_pooling_that_our_kernels_replace_is_captured(driver, gpu):
    def step(x):
        y, winners = ArrayBackend.max_pool(gpu.backend, x.data, window := Window((2, 2)))
        ArrayBackend.max_pool_grad(gpu.backend, y, winners, x.shape, window)

    assert fallback_of(driver, step, tensor.ones((2, 3, 4, 4), gpu)) is None


@pytest.mark.parametrize("mode", ["relu", "tanh", "lstm", "gru"])
def test_a_long_recurrent_stack_is_captured(driver, gpu, mode):
    stack = layer.CudnnRNN(4, num_layers=2, rnn_mode=mode, bidirectional=True)
    x = tensor.from_numpy(normal(2, 10, 3), gpu)
    assert fallback_of(driver, lambda x: differentiate(stack(x)), x) is None


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("make", [opt.SGD, opt.RMSProp, opt.AdaGrad, opt.Adam, opt.AdamW])
def test_an_optimizer_is_captured(driver, gpu, make, dtype):
    weight, optimizer = parameter(normal(3).astype(dtype), gpu), make(0.1, clip_norm=1)
    step = lambda: optimizer(autograd.reduce_sum(weight))  # noqa: E731
    assert fallback_of(driver, step) is None


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_a_residual_network_is_captured(driver, gpu, precision):
    def step(x, labels):
        sgd(autograd.softmax_cross_entropy(network(x), labels))

    device.set_precision(precision)
    network, sgd = zoo.ResNet(Bottleneck, (1, 1, 1, 1), 10), opt.SGD(0.1, momentum=0.9)
    batch = tensor.Tensor((2, 3, 32, 32), gpu), tensor.Tensor((2,), gpu, tensor.int32)
    assert fallback_of(driver, step, *batch) is None


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
@pytest.mark.parametrize("llama", [False, True])
def test_a_transformer_is_captured_and_never_waits(driver, gpu, precision, llama):
    def step(ids, targets):
        adam(autograd.softmax_cross_entropy(network(ids), targets, ignore_index=-100))

    device.set_precision(precision)
    network, adam = TinyGpt(llama, 0.1, vocabulary=4096), opt.AdamW(1e-3, clip_norm=1)
    batch = tokens(gpu, length=300)
    assert fallback_of(driver, step, *batch) is None
    waits = driver.waits
    step(*batch)
    assert driver.waits == waits


def test_attentions_memory_grows_with_the_length_and_not_its_square(driver, gpu, held):
    def peak(length):
        q, before = parameter(np.zeros((1, 4, length, 64), np.float32), gpu), held()
        differentiate(autograd.attention(q, q, q))
        return driver.device_bytes - before  # The pool keeps all that it has needed.

    peak(8)
    assert peak(8192) < 4.4 * peak(2048)


def test_the_driver_notices_work_beside_a_capture_and_a_wait_in_one(driver, cupy):
    x, stream, escaped = cupy.ones(3), cupy.cuda.Stream(non_blocking=True), driver.escaped
    stream.begin_capture()
    x += 1  # On the current stream, which is another.
    with pytest.raises(RuntimeError, match="capturing"):
        cupy.cuda.runtime.streamSynchronize(stream.ptr)
    with pytest.raises(RuntimeError, match="spoiled"):
        stream.end_capture()
    assert driver.escaped == escaped + 1
    driver.escaped = escaped

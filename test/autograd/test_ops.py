"""Every operator against PyTorch, and against finite differences, which need no PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, gradients, normal, parameter, spaced
from support.devices import require_module

from singa import autograd, tensor
from singa.autograd.normalization import BatchNorm
from singa.autograd.spatial import Convolution, Pooling
from singa.backend.settings import Window


class Op(NamedTuple):
    ours: Callable
    theirs: Callable  # Its first argument is torch.nn.functional.
    shapes: list


def padded(F, x, window, value=0.0):
    top, bottom, left, right = window.padding
    return F.pad(x, (left, right, top, bottom), value=value)


def conv(x, outputs, kernel, groups=1, bias=True, **geometry):
    window = Window(kernel, **geometry)
    return Op(
        lambda *inputs: Convolution(window, groups)(*inputs)[0],
        lambda F, x, w, b=None: F.conv2d(
            padded(F, x, window), w, b, window.stride, 0, window.dilation, groups
        ),
        [x, (outputs, x[1] // groups, *kernel)] + [(outputs,)] * bias,
    )


def max_pool(x, *geometry):
    window = Window(*geometry)
    return Op(
        lambda x: Pooling(window, True)(x)[0],
        lambda F, x: F.max_pool2d(padded(F, x, window, -np.inf), *window[:2]),
        [x],
    )


def avg_pool(x, *geometry):
    window = Window(*geometry)

    def theirs(F, x):
        total, cells = (
            F.avg_pool2d(padded(F, each, window), *window[:2]) for each in (x, x * 0 + 1)
        )
        return total / cells

    return Op(lambda x: Pooling(window, False)(x)[0], theirs, [x])


def batch_norm(*x):
    def ours(x, scale, bias):
        running = (tensor.zeros_like(scale).data for _ in range(2))
        return BatchNorm(*running, 0.9)(x, scale, bias)[0]

    return Op(
        ours,
        lambda F, x, scale, bias: F.batch_norm(x, None, None, scale, bias, training=True),
        [x, x[1:2], x[1:2]],
    )


def softmax_loss(target, shares):
    return Op(
        lambda x: autograd.softmax_cross_entropy(x, tensor.from_numpy(target, x.device)),
        lambda F, x: F.cross_entropy(x, x.new_tensor(shares)).reshape(1),
        [shares.shape],
    )


def add(*shapes):
    return Op(autograd.add, lambda F, a, b: a + b, shapes)


def mul(*shapes):
    return Op(autograd.mul, lambda F, a, b: a * b, shapes)


def matmul(*shapes):
    return Op(autograd.matmul, lambda F, a, b: a @ b, shapes)


IMAGE = (2, 3, 6, 5)
LABELS = np.array([2, 0, 3])
WEIGHTS = np.abs(normal(3, 4))
ONES = (1, 1, 1, 1)

OPS = {
    "relu": Op(autograd.relu, lambda F, x: F.relu(x), [IMAGE]),
    "softmax": Op(autograd.softmax, lambda F, x: x.softmax(1), [(3, 4)]),
    "softmax of a vector": Op(autograd.softmax, lambda F, x: x.softmax(0), [(4,)]),
    "softmax over two axes": Op(
        lambda x: autograd.softmax(x, -2), lambda F, x: x.flatten(2).softmax(2).view(IMAGE), [IMAGE]
    ),
    "add": add(IMAGE, IMAGE),
    "add both broadcast": add((2, 1, 4), (3, 1)),
    "add one number": add((1,), IMAGE),
    "mul": mul((3, 4), (3, 4)),
    "mul per channel": mul(IMAGE, (3, 1, 1)),
    "matmul": matmul((3, 4), (4, 5)),
    "matmul outer": matmul((3, 1), (1, 5)),
    "matmul inner": matmul((1, 4), (4, 1)),
    "matmul batch by matrix": matmul((2, 3, 4), (4, 5)),
    "matmul broadcast": matmul((2, 1, 3, 4), (3, 4, 2)),
    "add_bias": Op(autograd.add_bias, lambda F, x, b: x + b, [(3, 4), (4,)]),
    "add_bias of a row": Op(autograd.add_bias, lambda F, x, b: x + b, [(3, 4), (1, 4)]),
    "add_bias to columns": Op(
        lambda x, b: autograd.add_bias(x, b, 1), lambda F, x, b: x + b[:, None], [(3, 4), (3,)]
    ),
    "reshape": Op(
        lambda x: autograd.reshape(x, (0, -1, 2)), lambda F, x: x.reshape(2, -1, 2), [IMAGE]
    ),
    "flatten": Op(autograd.flatten, lambda F, x: x.flatten(1), [IMAGE]),
    "flatten all": Op(lambda x: autograd.flatten(x, 0), lambda F, x: x.reshape(1, -1), [IMAGE]),
    "flatten from the end": Op(
        lambda x: autograd.flatten(x, -1), lambda F, x: x.reshape(-1, 5), [IMAGE]
    ),
    "conv": conv(IMAGE, 4, (3, 3)),
    "conv strided": conv(IMAGE, 4, (3, 2), stride=(2, 3), padding=(1, 1, 0, 0), bias=False),
    "conv pointwise strided": conv(IMAGE, 4, (1, 1), stride=(2, 2)),
    "conv uneven padding": conv(IMAGE, 2, (2, 4), padding=(0, 1, 2, 1)),
    "conv padding beyond the kernel": conv((1, 2, 3, 3), 2, (1, 2), padding=(2, 2, 3, 3)),
    "conv dilated": conv(IMAGE, 2, (3, 2), dilation=(2, 3), padding=ONES),
    "conv grouped": conv((2, 4, 5, 5), 6, (3, 3), groups=2, stride=(2, 2), padding=ONES),
    "conv depthwise": conv(IMAGE, 3, (3, 3), groups=3, padding=ONES, bias=False),
    "conv depthwise doubling": conv(IMAGE, 6, (3, 3), groups=3),
    "conv of one pixel": conv((3, 4, 1, 1), 5, (3, 3), padding=ONES),
    "conv to four pixels": conv((3, 2, 4, 3), 5, (3, 3), stride=(2, 2), padding=ONES),
    "max pool": max_pool(IMAGE, (2, 2), (2, 2)),
    "max pool overlapping": max_pool(IMAGE, (3, 3), (2, 2), ONES),
    "max pool uneven padding": max_pool(IMAGE, (3, 2), (1, 3), (2, 0, 0, 1)),
    "avg pool": avg_pool(IMAGE, (2, 2), (2, 2)),
    "avg pool overlapping": avg_pool(IMAGE, (3, 3), (2, 2), ONES),
    "avg pool uneven padding": avg_pool(IMAGE, (3, 2), (1, 3), (2, 0, 0, 1)),
    "global pool": Op(autograd.globalaveragepool, lambda F, x: x.mean((2, 3), True), [IMAGE]),
    "global pool of sequences": Op(
        autograd.globalaveragepool, lambda F, x: x.mean(2, True), [(2, 3, 4)]
    ),
    "global pool channels last": Op(
        lambda x: autograd.globalaveragepool(x, "channels_last"),
        lambda F, x: x.mean((1, 2), True),
        [IMAGE],
    ),
    "global pool of volumes channels last": Op(
        lambda x: autograd.globalaveragepool(x, "channels_last"),
        lambda F, x: x.mean((1, 2, 3), True),
        [(2, 2, 3, 2, 4)],
    ),
    "batch norm": batch_norm(*IMAGE),
    "batch norm of rows": batch_norm(6, 4),
    "batch norm of one image": batch_norm(1, 2, 3, 3),
    "loss of labels": softmax_loss(LABELS, np.eye(4)[LABELS]),
    "loss of float labels": softmax_loss(LABELS.astype("f"), np.eye(4)[LABELS]),
    "loss of weights": softmax_loss(WEIGHTS, WEIGHTS / WEIGHTS.sum(1, keepdims=True)),
    "cross entropy": Op(
        lambda x: autograd.cross_entropy(autograd.softmax(x), tensor.from_numpy(WEIGHTS, x.device)),
        lambda F, x: F.cross_entropy(x, x.new_tensor(WEIGHTS)).reshape(1),
        [(3, 4)],
    ),
}


@pytest.fixture(params=OPS)
def op(request):
    return OPS[request.param]


def inputs_of(op):
    return [spaced(*shape, seed=seed) for seed, shape in enumerate(op.shapes)]


def differentiate(op, inputs):
    y = op.ours(*inputs)
    dy = normal(*y.shape)
    return tensor.to_numpy(y), dy, gradients(y, dy, *inputs)


def test_against_torch(dev, op):
    torch = require_module("torch")
    y, dy, dxs = differentiate(op, [parameter(each, dev) for each in inputs_of(op)])
    twins = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in inputs_of(op)]
    expected = op.theirs(torch.nn.functional, *twins)
    assert_close(y, expected.detach().numpy())
    expected.backward(torch.tensor(dy, dtype=torch.float64))
    for dx, twin in zip(dxs, twins, strict=True):
        assert_close(dx, twin.grad.numpy())


def test_against_finite_differences(dev, op):
    step = 4e-3  # Too short to carry a `spaced` value past another, or past zero.
    arrays = inputs_of(op)
    _, dy, dxs = differentiate(op, [parameter(each, dev) for each in arrays])

    def moved(index, shift):
        inputs = [each + shift if i == index else each for i, each in enumerate(arrays)]
        y = op.ours(*(tensor.from_numpy(each, dev) for each in inputs))
        return np.sum(tensor.to_numpy(y) * dy.astype(np.float64))

    for index, dx in enumerate(dxs):
        for seed in range(2):
            direction = np.sign(normal(*dx.shape, seed=seed + 1))
            slope = (moved(index, step * direction) - moved(index, -step * direction)) / (2 * step)
            # A random direction's slope is about the gradient's norm.
            assert abs(slope - np.sum(dx * direction)) < 2e-3 * np.linalg.norm(dx)


def test_layout_of_the_inputs_does_not_matter(dev, op):
    y, _, dxs = differentiate(op, [parameter(each, dev) for each in inputs_of(op)])
    views = [tensor.from_numpy(each.T, dev).T() for each in inputs_of(op)]
    for view in views:
        view.stores_grad = True
    y_of_views, _, dxs_of_views = differentiate(op, views)
    for actual, expected in zip([y_of_views, *dxs_of_views], [y, *dxs], strict=True):
        assert_close(actual, expected)


def test_float16_is_kept(dev, op):
    halves = [each.astype(np.float16) for each in inputs_of(op)]
    y, _, dxs = differentiate(op, [parameter(each, dev) for each in halves])
    exact_y, _, exact_dxs = differentiate(op, [parameter(each.astype("f"), dev) for each in halves])
    for actual, expected in zip([y, *dxs], [exact_y, *exact_dxs], strict=True):
        assert actual.dtype == np.float16
        assert_close(
            actual, expected, rtol=0, atol=8 * np.finfo(np.float16).eps * abs(expected).max()
        )


def test_backward_by_hand_gives_every_gradient_and_writes_to_nothing(dev, op):
    inputs = [tensor.from_numpy(each, dev) for each in inputs_of(op)]
    y = op.ours(*inputs)
    dy, y_before = tensor.from_numpy(normal(*y.shape), dev), tensor.to_numpy(y)
    dxs = y.creator.backward(dy.data)
    dxs = dxs if isinstance(dxs, tuple | list) else [dxs]
    assert [dx.shape() for dx in dxs] == list(op.shapes)
    for now, before in zip(
        [y, dy, *inputs], [y_before, normal(*y.shape), *inputs_of(op)], strict=True
    ):
        assert_equal(now, before)

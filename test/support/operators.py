"""A table of calls of every differentiable operator, each with its equivalent in PyTorch."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singa import autograd, singa_wrap, tensor
from singa.autograd.normalization import BatchNorm
from singa.autograd.spatial import Convolution, Pooling
from singa.backend.settings import Window
from support.arrays import normal, spaced


class Op(NamedTuple):
    ours: Callable
    theirs: Callable  # Its first argument is torch.nn.functional.
    shapes: list
    domain: Callable = lambda *arrays: arrays  # Moves the inputs, which are in (-2, 2).

    def inputs(self):
        arrays = self.domain(*(spaced(*shape, seed=seed) for seed, shape in enumerate(self.shapes)))
        return [np.asarray(each, np.float32) for each in arrays]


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


def unary(ours, name=None, domain=lambda x: x):
    return Op(
        ours, lambda F, x: getattr(x, name or ours.__name__)(), [SMALL], lambda x: [domain(x)]
    )


def given(function, *settings, **named):
    return lambda *inputs: function(*inputs, *settings, **named)


def positive(x):
    return x + 2.5


def apart(*arrays):
    """So that no two tie."""
    return [np.round(each) + index / 4 for index, each in enumerate(arrays)]


def gemm(*shapes, alpha=1.0, beta=1.0, transA=0, transB=0):
    return Op(
        given(autograd.gemm, alpha=alpha, beta=beta, transA=transA, transB=transB),
        lambda F, a, b, c=0: alpha * (a.T if transA else a) @ (b.T if transB else b) + beta * c,
        shapes,
    )


def supervised(loss, target, theirs, domain=lambda x: [x], shape=None):
    return Op(
        lambda x: loss(x, tensor.from_numpy(target, x.device)),
        lambda F, x: theirs(F, x, x.new_tensor(target)).reshape(1),
        [shape or target.shape],
        domain,
    )


def attention(q, k, v=None, bias=None, causal=False, mask=None, scale=None):
    def ours(q, k, v, bias=None):
        return autograd.attention(q, k, v, causal, mask, scale=scale, bias=bias)

    def theirs(F, q, k, v, bias=0):
        seen = np.ones((q.shape[2], k.shape[2]))
        seen = np.tril(seen, k.shape[2] - q.shape[2]) if causal else seen
        addend = q.new_tensor(np.where(seen * (1 if mask is None else mask), 0, -np.inf)) + bias
        return F.scaled_dot_product_attention(q, k, v, addend, scale=scale, enable_gqa=True)

    return Op(ours, theirs, [q, k, v or k] + [bias] * bool(bias))


def rotary(shape, angles, **settings):
    def theirs(F, x):
        n = angles.shape[-1]
        turned = (x[..., :n] + 1j * x[..., n : 2 * n]) * (1j * x.new_tensor(angles)).exp()
        y = x.clone()
        y[..., :n], y[..., n : 2 * n] = turned.real, turned.imag
        return y

    return Op(given(autograd.rotary, **settings), theirs, [shape])


def token_loss(target, **settings):
    target = np.array(target, np.float32)
    dense = target.ndim == 3

    def theirs(F, x):
        t = x.new_tensor(target / target.sum(2, keepdims=True) if dense else target).flatten(0, 1)
        named = {k: x.new_tensor(v) if k == "weight" else v for k, v in settings.items()}
        return F.cross_entropy(x.flatten(0, 1), t if dense else t.long(), **named).reshape(1)

    return Op(
        lambda x: autograd.softmax_cross_entropy(
            x, tensor.from_numpy(target, x.device), **settings
        ),
        theirs,
        [(*target.shape[:2], 4)],
    )


def rearranged(ours, numpys, shape):
    """An operator that copies elements, where NumPy says from which positions."""
    sources = np.array(numpys(np.arange(np.prod(shape)).reshape(shape)), ndmin=1)
    return Op(ours, lambda F, x: x.flatten()[x.new_tensor(sources).long()], [shape])


def pad(mode, pads, shape):
    widths = np.reshape(pads, (2, -1)).T
    return rearranged(given(autograd.pad, mode, pads), lambda x: np.pad(x, widths, mode), shape)


def gather(axis, indices):
    return rearranged(given(autograd.gather, axis, indices), given(np.take, indices, axis), SMALL)


def tile(repeats, shape):
    from_the_front = *np.atleast_1d(repeats), *[1] * (len(shape) - np.size(repeats))
    return rearranged(given(autograd.tile, repeats), given(np.tile, from_the_front), shape)


def dropout(x):
    dropout.device = x.device  # For `dropped_out`: a GPU's masks are not the CPU's.
    x.device.SetRandSeed(3)
    return autograd.dropout(x, 0.25)


def dropped_out(F, x):
    kept = np.asarray(dropout(tensor.ones(x.shape, dropout.device))) != 0
    return x * x.new_tensor(kept) / 0.75


def handled_conv(x, w, b):
    handle = singa_wrap.ConvHandle(x.data, (3, 2), (2, 1), (1, 0), 3, 4, True, 1)
    return autograd.conv2d(handle, x, w, b, (0, 1, 1, 0))


def handled_pool(x):
    handle = singa_wrap.CudnnPoolingHandle(x.data, (3, 2), (2, 1), (1, 0))
    return autograd.pooling_2d(handle, x, (0, 1, 1, 0))


def handled_norm(x, scale, bias):
    running = tensor.zeros_like(scale), tensor.ones_like(scale)
    return autograd.batchnorm_2d(singa_wrap.BatchNormHandle(0.1, x.data), x, scale, bias, *running)


def by_pixel_to_by_channel(x):
    """From the channel order of mode DCR to PyTorch's, for blocks of 2x2."""
    return x.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2)


DEFINED_EVERYWHERE = (
    "abs", "asinh", "atan", "ceil", "cos", "cosh", "erf", "exp", "floor", "negative", "round",
    "sigmoid", "sign", "sin", "sinh", "tanh",
)  # fmt: skip
SMALL = (2, 3, 1, 2)
ROWS = np.array([[3, 0], [3, 1]])
PLACES = np.array([[2, 0], [-2, 1]])
CONDITION = np.array([[1, 0, 2.5], [0, 0, -1]])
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
    "binary cross entropy": supervised(
        autograd.binary_cross_entropy,
        WEIGHTS / WEIGHTS.max(),
        lambda F, p, t: -(t * (p + 1e-4).log() + (1 - t) * (1.0001 - p).log()).sum() / 3,
        lambda x: [0.5 + x / 5],
    ),
    "mse": supervised(autograd.mse_loss, normal(*SMALL), lambda F, x, t: F.mse_loss(x, t)),
    "mse of a broadcast target": supervised(
        lambda x, t: autograd.MeanSquareError(t)(x)[0],
        normal(2, 1),
        lambda F, x, t: (x - t).square().mean(),
        shape=(2, 4),
    ),
    "ranking loss": Op(
        given(autograd.ranking_loss, 0.5),
        lambda F, a, b: (0.5 - a + b).relu().sum().reshape(1) / 3,
        [(3, 4), (3, 4)],
        apart,
    ),
    **{name: unary(getattr(autograd, name)) for name in DEFINED_EVERYWHERE},
    **{
        name: unary(getattr(autograd, name), domain=positive)
        for name in ("log", "reciprocal", "sqrt")
    },
    **{
        name: unary(getattr(autograd, name), domain=lambda x: x / 3)
        for name in ("acos", "asin", "atanh", "tan")
    },
    "acosh": unary(autograd.acosh, domain=lambda x: x + 3.5),
    "rounde": unary(autograd.rounde, "round"),
    "identity": unary(autograd.identity, "clone"),
    "cast": Op(lambda x: autograd.cast(x, x.dtype), lambda F, x: x, [SMALL]),
    "clip": Op(given(autograd.clip, -1, 0.5), lambda F, x: x.clamp(-1, 0.5), [SMALL]),
    "clip above": Op(given(autograd.clip, max=0.5), lambda F, x: x.clamp(max=0.5), [SMALL]),
    "softplus": Op(autograd.softplus, lambda F, x: F.softplus(x), [SMALL]),
    "softsign": Op(autograd.softsign, lambda F, x: F.softsign(x), [SMALL]),
    "leakyrelu": Op(given(autograd.leakyrelu, 0.3), lambda F, x: F.leaky_relu(x, 0.3), [SMALL]),
    "elu": Op(given(autograd.elu, 0.7), lambda F, x: F.elu(x, 0.7), [SMALL]),
    "selu": Op(autograd.selu, lambda F, x: F.selu(x), [SMALL]),
    "hardsigmoid": Op(
        given(autograd.hardsigmoid, 0.5, 0.3), lambda F, x: (x / 2 + 0.3).clamp(0, 1), [SMALL]
    ),
    "prelu": Op(autograd.prelu, lambda F, x, a: x.where(x > 0, a * x), [SMALL, (3, 4, 1)]),
    "dropout": Op(dropout, dropped_out, [SMALL]),
    "sub": Op(autograd.sub, lambda F, a, b: a - b, [(3, 4, 1), SMALL]),
    "div": Op(autograd.div, lambda F, a, b: a / b, [SMALL, (4, 1)], lambda a, b: [a, positive(b)]),
    "pow": Op(autograd.pow, lambda F, a, b: a**b, [SMALL, (4, 1)], lambda a, b: [positive(a), b]),
    "sum": Op(autograd.sum, lambda F, a, b, c: a + b + c, [SMALL, (2,), (4, 1)]),
    "mean": Op(autograd.mean, lambda F, a, b, c: (a + b + c) / 3, [SMALL, (2,), (4, 1)]),
    "mean of one": Op(autograd.mean, lambda F, x: x, [SMALL]),
    "max": Op(
        autograd.max, lambda F, a, b, c: a.maximum(b).maximum(c), [SMALL, (2,), (4, 1)], apart
    ),
    "min": Op(autograd.min, lambda F, a, b: a.minimum(b), [SMALL, SMALL], apart),
    "where": Op(
        given(autograd.where, CONDITION),
        lambda F, a, b: a.where(a.new_tensor(CONDITION) != 0, b),
        [(2, 2, 1, 3), (2, 1)],
    ),
    "gemm": gemm((3, 4), (4, 5)),
    "gemm scaled": gemm((3, 4), (5, 4), (1, 5), alpha=0.5, beta=2, transB=1),
    "gemm transposed": gemm((4, 3), (5, 4), (1,), transA=1, transB=1),
    "gemm plus a matrix": gemm((4, 3), (4, 5), (3, 5), transA=1),
    "cossim": Op(autograd.cossim, lambda F, a, b: F.cosine_similarity(a, b), [(3, 4), (3, 4)]),
    "reduce_sum": Op(
        given(autograd.reduce_sum, [1, -1]), lambda F, x: x.sum((1, 3), True), [SMALL]
    ),
    "reduce_sum of all": Op(
        given(autograd.reduce_sum, keepdims=0),
        lambda F, x: x.sum().reshape(1),
        [SMALL],
        lambda x: [x + 1],
    ),
    "reduce_mean": Op(given(autograd.reduce_mean, [1], 0), lambda F, x: x.mean(1), [SMALL]),
    "reduce_mean of all": Op(
        autograd.reduce_mean, lambda F, x: x.mean().reshape(1, 1), [(3, 4)], lambda x: [x + 1]
    ),
    "transpose": rearranged(
        given(autograd.transpose, (1, -1, 0, 2)), given(np.transpose, (1, 3, 0, 2)), SMALL
    ),
    "squeeze": rearranged(autograd.squeeze, np.squeeze, (1, 3, 1, 2)),
    "squeeze one": rearranged(given(autograd.squeeze, -2), given(np.squeeze, 2), (1, 3, 1, 2)),
    "unsqueeze": rearranged(
        given(autograd.unsqueeze, [-1, 0]), lambda x: x[None, ..., None], SMALL
    ),
    "depth_to_space": Op(
        given(autograd.depth_to_space, 2),
        lambda F, x: F.pixel_shuffle(by_pixel_to_by_channel(x), 2),
        [(2, 8, 1, 3)],
    ),
    "depth_to_space by channel": Op(
        given(autograd.depth_to_space, 2, "CRD"), lambda F, x: F.pixel_shuffle(x, 2), [(2, 8, 1, 3)]
    ),
    "space_to_depth": Op(
        given(autograd.space_to_depth, 2),
        lambda F, x: F.pixel_unshuffle(x, 2).unflatten(1, (3, 4)).transpose(1, 2).flatten(1, 2),
        [(1, 3, 2, 4)],
    ),
    "space_to_depth by channel": Op(
        given(autograd.space_to_depth, 2, "CRD"),
        lambda F, x: F.pixel_unshuffle(x, 2),
        [(1, 3, 2, 4)],
    ),
    "cat": Op(
        lambda *xs: autograd.cat(xs, -3),
        lambda F, a, b: F.pad(a, (0, 0, 0, 0, 0, 1)) + F.pad(b, (0, 0, 0, 0, 3, 0)),
        [SMALL, (2, 1, 1, 2)],
    ),
    "split": Op(given(autograd.split, 1, [2, 1]), lambda F, x: x.split([2, 1], 1), [SMALL]),
    "split equally": Op(given(autograd.split, -1, None, 2), lambda F, x: x.chunk(2, -1), [(3, 4)]),
    "slice": rearranged(
        given(autograd.slice, [1, -2], [2.0**63, 9]), operator.itemgetter(np.s_[1:, -2:]), SMALL
    ),
    "slice backwards": rearranged(
        given(autograd.slice, [20, 1], [-99, 3], [-1, 0], [-2, 1]),
        operator.itemgetter(np.s_[1:3, ::-2]),
        (4, 5),
    ),
    "gather": gather(1, [2, 0, -1, 2]),
    "gather nested": gather(-1, [[0, 1], [1, 1], [-2, 0]]),
    "gelu": Op(autograd.gelu, lambda F, x: F.gelu(x), [SMALL]),
    "gelu by tanh": Op(
        given(autograd.gelu, "tanh"), lambda F, x: F.gelu(x, approximate="tanh"), [SMALL]
    ),
    "silu": Op(autograd.silu, lambda F, x: F.silu(x), [SMALL]),
    "layer_norm": Op(
        autograd.layer_norm, lambda F, x, *p: F.layer_norm(x, (19,), *p), [(2, 3, 19), (19,), (19,)]
    ),
    "rms_norm": Op(
        autograd.rms_norm, lambda F, x, w: F.rms_norm(x, (5,), w, 1e-6), [(2, 3, 2, 5), (5,)]
    ),
    "group_norm": Op(
        lambda x, *p: autograd.group_norm(x, 2, *p),
        lambda F, x, *p: F.group_norm(x, 2, *p),
        [(2, 6, 3, 2), (6,), (6,)],
    ),
    "conv_transpose2d": Op(
        given(autograd.conv_transpose2d, (2, 3), (1, 0), (1, 2), (1, 2), 2),
        lambda F, *xs: F.conv_transpose2d(*xs, (2, 3), (1, 0), (1, 2), 2, (1, 2)),
        [(2, 4, 3, 2), (4, 3, 3, 2), (6,)],
    ),
    "attention": attention((2, 4, 3, 5), (2, 2, 6, 5), (2, 2, 6, 3), causal=True),
    "attention with a bias": attention((2, 2, 3, 4), (2, 2, 4, 4), bias=(2, 3, 4), scale=0.3),
    "rotary": rotary((2, 3, 4, 6), np.outer(range(2, 6), [1, 0.1, 0.01]), base=1000, offset=2),
    "matmul on leading axes": matmul((2, 1, 3, 2, 4), (4, 5)),
    "add_bias on leading axes": Op(autograd.add_bias, lambda F, x, b: x + b, [SMALL, SMALL[-1:]]),
    "loss on tokens": token_loss([[0, 3, 1], [2, 2, 0]]),
    "loss that ignores and weighs": token_loss(
        [[0, -100, 1], [3, 2, -100]], ignore_index=-100, weight=[1, 2, 0.5, 3], label_smoothing=0.2
    ),
    "loss that weighs shares": token_loss(abs(normal(2, 3, 4)), weight=[1, 2, 0.5, 3]),
    "gather one": gather(0, 1),
    "embedding": rearranged(
        lambda w: autograd.embedding(tensor.from_numpy(ROWS, w.device), w),
        lambda w: w[ROWS],
        (4, 3),
    ),
    "scatter_elements": Op(
        given(autograd.scatter_elements, PLACES, PLACES / 2, 1),
        lambda F, x: x.scatter(1, x.new_tensor(PLACES % 3).long(), x.new_tensor(PLACES / 2)),
        [(3, 3)],
    ),
    "tile": tile(2, SMALL),
    "tile with more axes": tile((2, 1, 3), (2, 2)),
    "expand": rearranged(
        given(autograd.expand, (2, 1, 4)), given(np.broadcast_to, (2, 3, 4)), (3, 1)
    ),
    "upsample": rearranged(
        given(autograd.upsample, "nearest", [1.0, 1.0, 2.0, 3.0]),
        lambda x: x.repeat(2, 2).repeat(3, 3),
        SMALL,
    ),
    "pad": Op(
        given(autograd.pad, "constant", [0, 1, 0, 2, 0, 0, 3, 1], 1.5),
        lambda F, x: F.pad(x, (2, 1, 0, 3, 1, 0), value=1.5),
        [SMALL],
    ),
    "pad reflecting": pad("reflect", [0, 1, 0, 2, 0, 2, 0, 2], SMALL),
    "pad with the edge": pad("edge", [1, 2, 0, 3], (2, 3)),
    "conv by handle": Op(
        handled_conv,
        lambda F, x, w, b: F.conv2d(F.pad(x, (1, 0, 1, 2)), w, b, (2, 1)),
        [IMAGE, (4, 3, 3, 2), (4,)],
    ),
    "pool by handle": Op(
        handled_pool,
        lambda F, x: F.max_pool2d(F.pad(x, (1, 0, 1, 2), value=-np.inf), (3, 2), (2, 1)),
        [IMAGE],
    ),
    "batch norm by handle": Op(
        handled_norm,
        lambda F, x, a, b: F.batch_norm(x, None, None, a.flatten(), b.flatten(), training=True),
        [IMAGE, (1, 3, 1, 1), (1, 3, 1, 1)],
    ),
}

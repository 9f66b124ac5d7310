"""The GPU's operations for transformers against the plain NumPy ones."""

import numpy as np
import pytest
from gpu.comparing import BFLOAT16_ERROR, LAYOUTS, PLAIN, agree, call, raw, rounded
from support.arrays import assert_close, assert_equal, normal

from singa import autograd, tensor
from singa._core.tensor import widened
from singa.backend.cuda import attention
from singa.backend.settings import Attending, Key, Weighing
from singa.errors import ArgumentError

pytestmark = pytest.mark.gpu


def on_both(gpu, compute):
    """`compute` takes a device, and gives raw tensors or Nones."""
    return [[each.to_array() for each in compute(dev) if each] for dev in (gpu, PLAIN)]


def assert_all_near(actual, expected, error=1e-5):
    for ours, plain in zip(actual, expected, strict=True):
        assert_close(ours, plain, rtol=0, atol=error * max(abs(plain).max(), 0.1))


def flipped(x):
    """The same values, with each matrix stored by columns."""
    axes = (*range(len(x.dims) - 2), -1, -2)
    return x.permuted(axes).as_row_major().permuted(axes)


@pytest.mark.parametrize("flips", [(0, 0), (0, 1), (1, 0)])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 4, 5), (3, 5, 2)),
        ((2, 3, 4, 5), (5, 6)),
        ((4, 5), (2, 3, 5, 6)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((2, 3, 1, 5), (2, 3, 5, 4)),
        ((3, 4, 1), (3, 1, 5)),
        ((1, 4, 5), (2, 5, 1)),
    ],
)
def test_batched_products(gpu, left, right, flips):
    arrays = normal(*left), normal(*right, seed=1)
    a, b = (flipped(raw(x, gpu)) if f else raw(x, gpu) for x, f in zip(arrays, flips, strict=True))
    assert_close(gpu.backend.matmul(a, b).to_array(), arrays[0] @ arrays[1], atol=1e-5)


@pytest.mark.parametrize(("left", "right"), [((5,), (5,)), ((2, 3, 5), (5,)), ((5,), (2, 5, 3))])
def test_products_with_vectors(gpu, left, right):
    agree(gpu, "full_precision_matmul", normal(*left), normal(*right, seed=1))


def test_mixed_precision_rounds_the_factors_of_a_batch_but_not_of_mult(mixed):
    a, b = normal(3, 4, 5), normal(3, 5, 2, seed=1)
    assert_close(call(mixed, "matmul", a, b)[0], rounded(a) @ rounded(b), rtol=0, atol=1e-5)
    agree(mixed, "full_precision_matmul", a, b)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("dims", [(2, 4, 9, 16), (3, 7)])
def test_activations(gpu, dims, name, layout):
    x = normal(*dims) * 3
    agree(gpu, "pointwise", name, x, layout=layout)
    agree(gpu, "pointwise_grad", name, normal(*dims, seed=1), x, layout=layout)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu"])
def test_activations_far_from_zero(gpu, name):
    x = np.float32([-1e30, -100, 100, 1e30, np.nan])
    (y,), (slopes,) = call(gpu, "pointwise", name, x), call(gpu, "pointwise_grad", name, x**0, x)
    assert_close([y[:4], slopes[:4]], [[0, 0, 100, 1e30], [0, 0, 1, 1]])
    assert np.isnan([y[4], slopes[4]]).all()


@pytest.mark.parametrize("width", [12, 6])
def test_an_activation_takes_in_the_bias_before_it(gpu, monkeypatch, width):
    def compute(dev):
        x = dev.backend.add_bias(raw(normal(6, width), dev), raw(normal(width), dev, "misaligned"))
        x, dy = x.reshaped((2, 3, width)), raw(normal(2, 3, width), dev)
        results = dev.backend.pointwise("gelu", x), dev.backend.pointwise_grad("gelu", dy, x)
        assert x.storage.settled == (dev is PLAIN)
        return results

    monkeypatch.setattr(gpu.backend, "fuses", True)
    assert_all_near(*on_both(gpu, compute))


def layer_norm(dims, centred, layout="row-major"):
    def compute(dev):
        x, dy = raw(normal(*dims) + 30, dev, layout), raw(normal(*dims, seed=1), dev, layout)
        scale, bias = (raw(normal(dims[-1], seed=seed), dev, layout) for seed in (2, 3))
        y, *statistics = dev.backend.layer_norm(x, scale, bias if centred else None, 1e-2, centred)
        return y, *statistics, *dev.backend.layer_norm_grad(dy, x, *statistics, scale)

    return compute


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize(
    ("dims", "layout"),
    [((2, 3, 5, 136), each) for each in LAYOUTS] + [((7,), "row-major"), ((260, 33), "row-major")],
)
def test_layer_norm(gpu, dims, layout, centred):
    assert_all_near(*on_both(gpu, layer_norm(dims, centred, layout)))


@pytest.mark.parametrize("width", [24, 12])
def test_mixed_precision_rounds_only_the_results_that_products_read(mixed, width):
    (y, *rest), (expected, *others) = on_both(mixed, layer_norm((5, width), True))
    assert_close(y, expected, rtol=BFLOAT16_ERROR, atol=1e-5)
    assert_equal(y, rounded(y))
    assert_all_near(rest, others)
    agree(mixed, "pointwise", "gelu", y, rtol=BFLOAT16_ERROR)
    dx = mixed.backend.pointwise_grad("gelu", raw(y, mixed), raw(expected, mixed))
    dbias = mixed.backend.channel_sum(dx)
    assert not dx.storage.settled  # It has not been widened.
    assert_close(dbias.to_array(), dx.to_array().sum(0), atol=1e-5)


def projected(dev, width, seed=0):
    """A sequence's rows, which on a GPU are only in bfloat16, and on the host have those values."""
    a, b = normal(6, 8, seed=seed), normal(8, width, seed=1)
    if dev is PLAIN:
        return raw(rounded(np.float32(np.double(rounded(a)) @ rounded(b))), dev)
    return dev.backend.project(raw(a, dev), raw(b, dev))


@pytest.mark.parametrize("width", [2056, 2052])
def test_what_follows_a_sequences_product_reads_it_unwidened(mixed, monkeypatch, width):
    def compute(dev):
        backend, x, dy = dev.backend, projected(dev, width), projected(dev, width, seed=2)
        bias, scale = (raw(normal(width, seed=seed), dev) for seed in (3, 4))
        residual, labels = raw(normal(6, width), dev), raw(np.arange(6, dtype=np.int32), dev)
        total = backend.binary("add", backend.add_bias(x, bias), residual, x.dims, None)
        y, *statistics = backend.layer_norm(total, scale, bias, 1e-2, True)
        loss, dlogits = backend.softmax_cross_entropy(x, labels)
        narrow[dev] = [y, dlogits, backend.add_bias(x, bias)]
        narrow[dev] += [backend.pointwise_grad("gelu", dy, backend.add_bias(x, bias))]
        narrow[dev] = [each.to_array() for each in narrow[dev]]
        wide = [total, loss, *backend.layer_norm_grad(dy, total, *statistics, scale)]
        wide += [backend.binary("subtract", *pair, x.dims, None) for pair in [(x, dy), (2, x)]]
        assert x.storage.settled == dy.storage.settled == (dev is PLAIN)
        return *wide, x

    narrow = {}
    monkeypatch.setattr(mixed.backend, "fuses", True)
    assert_all_near(*on_both(mixed, compute))
    for actual, expected in zip(narrow[mixed], narrow[PLAIN], strict=True):
        assert_close(actual, expected, rtol=BFLOAT16_ERROR + 1e-5, atol=1e-5)


@pytest.mark.parametrize("residual", [False, True])
def test_layer_norm_takes_in_the_sum_before_it(gpu, residual):
    def compute(dev):
        x = dev.backend.add_bias(raw(normal(5, 140), dev), raw(normal(140), dev, "misaligned"))
        if residual:
            x = dev.backend.binary("add", x, raw(normal(5, 140, seed=1), dev), x.dims, None)
        return *dev.backend.layer_norm(x, raw(normal(140, seed=2), dev), None, 1e-2, True), x

    assert_all_near(*on_both(gpu, compute))


@pytest.mark.parametrize("width", [12, 7])
@pytest.mark.parametrize("terms", [1, 2])
def test_a_biass_gradient_rounds_dy_for_the_products(mixed, monkeypatch, terms, width):
    arrays = [normal(2, 35, width, seed=seed) for seed in range(terms)]
    dy, *others = (raw(each, mixed, "whole") for each in arrays)
    dy = (mixed.backend.add_gradients(dy, *others) if others else dy).as_rows()
    exact = sum(arrays).reshape(-1, width)
    assert_close(mixed.backend.channel_sum(dy).to_array(), exact.sum(0), atol=1e-5)
    assert_equal(dy.to_array(), exact)
    with monkeypatch.context() as patch:
        patch.setattr(mixed.backend, "convert", None)  # It would take a pass of its own.
        twin = dy.as_bf16()
    assert_equal(widened(twin).to_array(), rounded(exact))


def attend(queries, keys, how, bias=None, widths=(8, 8), key_heads=2, layout="row-major"):
    def compute(dev):
        q, dy = (raw(normal(2, 4, queries, n, seed=i), dev, layout) for i, n in enumerate(widths))
        k, v = (
            raw(normal(2, key_heads, keys, n, seed=i), dev, layout) for i, n in enumerate(widths, 2)
        )
        k = k.with_strides(attention.heads_inside(k.dims))
        addend = None if bias is None else raw(bias, dev, layout)
        y, statistics = dev.backend.attention(q, k, v, addend, how)
        return y, *dev.backend.attention_grad(dy, q, k, v, addend, y, statistics, how)

    return compute


def hiding(*dims):
    """A bias that hides some keys, and from the last example all."""
    bias = np.where(normal(*dims, seed=5) > 0.5, -np.inf, normal(*dims, seed=6)).astype(np.float32)
    bias[1:] = -np.inf
    return bias


CAUSAL, FULL = Attending(True, 0.4), Attending(False, 0.4)
ATTENTIONS = {
    "causal": attend(9, 9, CAUSAL, key_heads=4),
    "one key head": attend(5, 11, FULL, key_heads=1, layout="misaligned"),
    "odd widths": attend(6, 7, FULL, widths=(3, 5), layout="channels-last"),
    "a cache of many keys": attend(1, 300, CAUSAL),
    "queries before any key": attend(11, 2, CAUSAL),
    "padding": attend(5, 10, FULL, hiding(2, 1, 1, 10)),
    "a bias for each head": attend(6, 10, CAUSAL, hiding(1, 4, 6, 10), layout="channels-last"),
    "a bias for each query": attend(6, 3, FULL, hiding(1, 1, 6, 1)),
    "dropout": attend(6, 9, Attending(True, 0.4, 0.3, Key(-(2**62) + 12345))),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(gpu, monkeypatch, name):
    monkeypatch.setattr(attention, "TILE", 4)
    assert_all_near(*on_both(gpu, ATTENTIONS[name]))


@pytest.mark.parametrize("name", ["causal", "odd widths", "padding"])
def test_attention_in_mixed_precision(mixed, name):
    """The factors of two products in a row are rounded, and then the result."""
    assert_all_near(*on_both(mixed, ATTENTIONS[name]), error=5 * BFLOAT16_ERROR)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("tables", "pairs"), [(1, 35), (2, 2)])
def test_rotation(gpu, tables, pairs, layout):
    x, angles = normal(2, 3, 5, 70), normal(tables, 5, pairs)
    for backwards in False, True:
        agree(gpu, "rotate", x, np.cos(angles), np.sin(angles), backwards, layout=layout)


def class_loss(classes, labels, weighted=False, ignored=None, smoothing=0.0):
    def compute(dev):
        x = normal(len(labels), classes) * 4
        x[0, 1] = -np.inf
        weights = raw(abs(normal(classes, seed=1)), dev) if weighted else None
        how = Weighing(weights, ignored, smoothing)
        return dev.backend.weighted_softmax_cross_entropy(raw(x, dev), raw(labels, dev), how)

    return compute


@pytest.mark.parametrize("classes", [5, 1028])
@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        (np.int32([0, -100, 4, 2]), {"ignored": -100}),
        (np.float32([3, 2, 2]), {"ignored": 2, "weighted": True, "smoothing": 0.1}),
        (np.int32([1, 0]), {"weighted": True}),
        (np.int32([4, 0]), {"smoothing": 0.2}),
        (np.int32([2, 2]), {"ignored": 2}),
    ],
)
def test_weighted_loss(gpu, classes, labels, settings):
    assert_all_near(*on_both(gpu, class_loss(classes, labels, **settings)))


def test_the_loss_over_a_vocabulary(gpu):
    agree(gpu, "softmax_cross_entropy", normal(3, 2051) * 5, np.int32([2050, 0, 77]))


def test_mixed_precision_rounds_a_vocabularys_gradient_but_not_the_loss(mixed):
    (loss, dx), (expected, exact) = on_both(mixed, class_loss(2056, np.int32([5, 2055])))
    assert_close(loss, expected, rtol=1e-5)
    assert_close(dx, exact, rtol=BFLOAT16_ERROR + 1e-5, atol=0)


def test_a_bad_label_beside_ignored_ones_is_reported_late(gpu):
    _, dx = class_loss(5, np.int32([0, -1, 7]), ignored=-1)(gpu)
    with pytest.raises(ArgumentError, match="label 7 in row 2 is not one of the 5 classes"):
        gpu.Sync()
    assert not dx.to_array()[1:].any()


@pytest.mark.parametrize("deterministic", ["0", "1"])
@pytest.mark.parametrize(
    ("indices", "message"),
    [
        (np.int32([3, 2**24 + 1, 3, 0]), "index 16777217 is not from 0 to 3"),
        (np.int32([3, -1, 3, 0]), "index -1 is not"),
        (np.float32([3, 1.5, 3, 0]), "must be whole, not 1.5"),
    ],
)
def test_a_bad_index_is_reported_late_and_trains_nothing(
    gpu, monkeypatch, indices, message, deterministic
):
    monkeypatch.setenv("SINGA_DETERMINISTIC", deterministic)
    values, operator = normal(4, 35), autograd.Embedding()
    y = operator.forward(tensor.from_numpy(indices, gpu).data, raw(values, gpu))
    with pytest.raises(ArgumentError, match=message):
        gpu.Sync()
    assert_equal(y.to_array(), values[[3, 0, 3, 0]] * np.float32([[1], [0], [1], [1]]))
    rows = operator.saved[0]
    dw = gpu.backend.embedding_grad(tensor.ones((4, 35), gpu).data, rows, (4, 35))
    assert_equal(dw.to_array(), np.float32([[1], [0], [0], [2]]).repeat(35, 1))

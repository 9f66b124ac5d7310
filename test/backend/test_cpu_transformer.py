"""The CPU's kernels for transformers against the plain back end, or against float64."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import assert_close, assert_equal, gradients, normal, parameter

from singa import autograd, device, tensor
from singa._core import pointwise, products
from singa._core.recipes import Affine, Columns
from singa._runtime import cores
from singa.backend.cpu import products as cpu_products
from singa.backend.cpu.backend import NumpyBackend
from singa.backend.formulas import FORMULAS
from singa.backend.settings import Attending, Key, Weighing

TUNED, PLAIN = device.create_cpu_device(), device.Device(-1, NumpyBackend)
orders = st.permutations(range(4))


def raw(array, dev=TUNED, order=range(4)):
    """Stored with its axes in this order."""
    order = [axis for axis in order if axis < array.ndim]
    stored = tensor.from_numpy(array.transpose(order), dev)
    return stored.transpose(np.argsort(order).tolist()).data


def agree(program):
    """The program takes a device, and returns raw tensors or Nones."""
    for actual, expected in zip(program(TUNED), program(PLAIN), strict=True):
        assert (actual is None) == (expected is None)
        if expected is not None:
            scale = max(1, abs(expected.to_array()).max())
            assert_close(actual.to_array(), expected.to_array(), rtol=0, atol=1e-5 * scale)


@pytest.fixture(params=products.VECTOR_WIDTHS, scope="module")
def lanes(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "VECTOR_WIDTHS", (request.param,))
        yield


def attend(dev, q, k, v, bias, how, order=range(4)):
    dy = normal(*q.shape[:3], v.shape[3], seed=3)
    q, k, v, dy = (raw(each, dev, order) for each in (q, k, v, dy))
    bias = None if bias is None else raw(bias, dev, order)
    y, statistics = dev.backend.attention(q, k, v, bias, how)
    return y, *dev.backend.attention_grad(dy, q, k, v, bias, y, statistics, how)


lengths = st.sampled_from([1, 2, 15, 17, 33, 64, 97, 200])
widths = st.sampled_from([1, 5, 16, 23, 80])


@settings(max_examples=60)
@given(
    st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)]), lengths, lengths, widths, widths,
    st.booleans(), st.sampled_from([0, 0, 0.3, 1]), st.none() | st.tuples(*[st.booleans()] * 4),
    st.sampled_from([-np.inf, np.finfo("f").min]), orders,
)  # fmt: skip
def test_attention(lanes, heads, queries, keys, width, wide, causal, ratio, spans, hidden, order):
    q = normal(2, heads[0], queries, width)
    k, v = normal(2, heads[1], keys, width, seed=1), normal(2, heads[1], keys, wide, seed=2)
    bias = None
    if spans:
        bias = normal(*np.where(spans, (2, heads[0], queries, keys), 1))
        bias[bias < 0] = hidden
    how = Attending(causal, width**-0.5, ratio, Key(-(3**39)) if ratio else None)
    agree(lambda dev: attend(dev, q, k, v, bias, how, order))


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys", "causal"),
    [(1, (1, 1), 800, 800, True), (2, (8, 2), 150, 100, True), (1, (9, 1), 60, 200, False)],
)
def test_attention_with_few_key_heads(monkeypatch, lanes, batch, heads, queries, keys, causal):
    """Backward then divides the queries among the threads."""
    q = normal(batch, heads[0], queries, 20)
    k, v = normal(batch, heads[1], keys, 20, seed=1), normal(batch, heads[1], keys, 7, seed=2)
    how, found = Attending(causal, 0.2, 0.3, Key(5)), []
    for threads in 1, 3:
        monkeypatch.setattr(cores, "_threads", threads)
        found.append(attend(TUNED, q, k, v, None, how))
    agree(lambda dev: found[0] if dev is TUNED else attend(dev, q, k, v, None, how))
    for one, three in zip(found[0][:4], found[1][:4], strict=True):
        assert_equal(one.to_array(), three.to_array())


@settings(max_examples=40)
@given(
    st.sampled_from([((), ()), ((3,), (3,)), ((2, 1), (3,)), ((), (2,)), ((2, 5), (2, 5))]),
    st.tuples(*[st.sampled_from([1, 7, 16, 101, 150])] * 3) | st.just((13, 800, 1700)),
    orders, orders,
)  # fmt: skip
def test_products(lanes, batches, sizes, first, second):
    batches = batches if max(sizes) < 800 else ((), ())
    a, b = normal(*batches[0], *sizes[:2]), normal(*batches[1], *sizes[1:], seed=1)
    expected = a.astype("d") @ b
    results = []
    for threads in 1, 4:
        out = raw(np.full(expected.shape, np.nan, "f"))
        factors = raw(a, order=first), raw(b, order=second)
        products.multiply(*factors, out, products.VECTOR_WIDTHS[0], threads)
        results.append(out.to_array())
    assert_close(results[0], expected, rtol=0, atol=1e-5 * math.sqrt(sizes[1]))
    assert_equal(*results)


@pytest.mark.parametrize("transposed", [False, True])
def test_threads_that_help_with_a_product_change_no_bit(lanes, transposed):
    """There are more threads than cores, so some finish long before the others."""
    a, b = raw(normal(500, 1000), order=(1, 0) if transposed else (0, 1)), raw(normal(1000, 800))
    found = []
    for threads in 1, 3, 7, 7:
        out = raw(np.full((500, 800), np.nan, "f"))
        products.multiply(a, b, out, products.VECTOR_WIDTHS[0], threads)
        found.append(out.to_array())
        assert_equal(found[-1], found[0])
    assert_close(found[0], a.to_array().astype("d") @ b.to_array(), rtol=0, atol=3e-4)


@pytest.mark.parametrize("shapes", [((4, 90, 70), (70, 80)), ((2, 3, 70, 64), (3, 64, 70))])
def test_a_large_product_has_the_same_bits_in_record(shapes):
    a, b = (normal(*shape) for shape in shapes)
    with autograd.record():
        recorded = parameter(a) @ parameter(b)
    assert_equal(recorded, tensor.to_numpy(tensor.from_numpy(a) @ tensor.from_numpy(b)))
    assert_close(recorded, a.astype("d") @ b, atol=1e-4)


def _below(x):
    return np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


EXACT = {
    "exp": (np.exp, 0),
    "tanh": (np.tanh, 0),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 0),
    "erf": (np.vectorize(math.erf), 3e-7),
    "gelu": (lambda x: x * _below(x), 5e-7),
    "gelu_tanh": (
        lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        1e-7,
    ),
    "silu": (lambda x: x / (1 + np.exp(-x)), 1e-25),
}


@pytest.mark.parametrize("name", pointwise.FUNCTIONS)
def test_smooth_functions(name):
    tiny = np.geomspace(1e-30, 1, 500)
    x = np.concatenate([np.linspace(-87, 88, 20001), np.linspace(-6, 6, 20001), tiny, -tiny])
    x, (exact, atol) = x.astype("f"), EXACT[name]
    y = TUNED.backend.pointwise(name, raw(x))
    assert_close(y.to_array(), exact(x.astype("d")), rtol=4e-7, atol=atol)
    at, dy = y.to_array() if FORMULAS[name].slope_from_result else x, normal(x.size)
    found = (d.backend.pointwise_grad(name, raw(dy, d), raw(at, d)) for d in (TUNED, PLAIN))
    assert_close(*(each.to_array() for each in found), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", pointwise.FUNCTIONS)
def test_smooth_functions_at_the_extremes(name):
    x = np.tile(np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 89, -200, 0]), 5000)
    found = (dev.backend.pointwise(name, raw(x, dev)).to_array() for dev in (TUNED, PLAIN))
    np.testing.assert_allclose(*found, rtol=1e-6, atol=1e-30)


@settings(max_examples=30)
@given(st.sampled_from([1, 5, 16, 47, 1100]), st.booleans(), st.booleans(), orders)
def test_layer_norm(width, centred, biased, order):
    def program(dev):
        x, dy = (raw(normal(3, 45, width, seed=seed) + 2, dev, order) for seed in (0, 1))
        scale, bias = (raw(normal(width, seed=seed), dev) for seed in (2, 3))
        y, *moments = dev.backend.layer_norm(x, scale, bias if biased else None, 0.1, centred)
        return y, *moments, *dev.backend.layer_norm_grad(dy, x, *moments, scale)

    agree(program)


@settings(max_examples=25)
@given(
    st.sampled_from([(3, 6), (2, 18, 5), (3, 36, 20, 17)]),
    st.sampled_from([1, 3, 6]),
    st.booleans(),
    orders,
)
def test_group_norm(dims, groups, biased, order):
    def program(dev):
        x, dy = (raw(normal(*dims, seed=seed) + 2, dev, order) for seed in (0, 1))
        scale, bias = (raw(normal(dims[1], seed=seed), dev) for seed in (2, 3))
        y, *moments = dev.backend.group_norm(x, groups, scale, bias if biased else None, 0.1)
        return y, *moments, *dev.backend.group_norm_grad(dy, x, groups, *moments, scale)

    agree(program)


def test_four_axes_are_not_taken_for_an_image(dev):
    x = parameter(normal(2, 3, 4, 5), dev)
    with autograd.record():
        scores = x @ x.transpose((0, 1, 3, 2)) * 2
        results = scores, autograd.relu(scores), autograd.softmax(scores, 3), autograd.gelu(x)
    total = dev.backend.sum_to(x.data, (1, 3, 4, 5))
    assert all(each.is_row_major() for each in (total, *(y.data for y in results)))


def test_layer_norm_of_a_large_mean():
    x = normal(4, 300) + np.float32(1e4)
    y = autograd.layer_norm(tensor.from_numpy(x), tensor.ones((300,)))
    centred = x - x.mean(1, "d", keepdims=True)
    assert_close(y, centred / centred.std(1, keepdims=True), atol=1e-3)


@settings(max_examples=30)
@given(
    st.sampled_from([2, 17, 1100]), st.booleans(), st.sampled_from([None, -100, 1]),
    st.sampled_from([0, 0.1, 1]), orders,
)  # fmt: skip
def test_losses_and_softmax(classes, weighs, ignored, smoothing, order):
    labels = np.arange(40) * 7 % classes
    labels[::3] = 0 if ignored is None else ignored

    def program(dev):
        # NumPy's sums along an axis with gaps are the less exact.
        x, backend = (
            raw(normal(40, classes) * 5, dev, order if dev is TUNED else (0, 1)),
            dev.backend,
        )
        how = Weighing(raw(abs(normal(classes)), dev) if weighs else None, ignored, smoothing)
        y = backend.softmax(x)
        loss, dx = backend.weighted_softmax_cross_entropy(x, raw(labels, dev), how)
        return loss, dx, y, backend.softmax_grad(x, y)

    agree(program)


def test_a_large_softmax_keeps_the_tiny_shares_whose_logarithms_are_a_loss():
    logits = np.tile(np.float32([0, -70, -85, -100, -110, -np.inf]), (6000, 1))
    x = parameter(logits)
    shares = autograd.softmax(x, 1)
    assert_close(shares, np.exp(logits.astype("d")), rtol=1e-6, atol=2e-45)
    target = np.tile(np.float32([0, 1, 0, 0, 0, 0]), (6000, 1))
    with autograd.record():
        loss = autograd.cross_entropy(autograd.softmax(x, 1), tensor.from_numpy(target))
    assert_close(loss, [70])
    assert_close(autograd.gradients(loss)[x], (np.exp(logits) - target) / 6000, atol=1e-9)


@settings(max_examples=15)
@given(st.sampled_from([1, 3]), st.sampled_from([1, 9, 10]), st.booleans(), orders)
def test_rotation(batch, turned, backwards, order):
    x, angles = normal(3, 2, 5, 20), normal(batch, 5, turned)
    arrays = x, np.cos(angles), np.sin(angles)
    agree(lambda dev: [dev.backend.rotate(*(raw(a, dev, order) for a in arrays), backwards)])


def block(x, w, b, scale):
    """Everything that fuses, and the tensors that may stay deferred."""
    qkv = autograd.split(autograd.add_bias(x, b), 2, [32, 16, 16])
    q, k, v = (autograd.transpose(autograd.reshape(t, (0, 0, -1, 8)), (0, 2, 1, 3)) for t in qkv)
    y = autograd.reshape(
        autograd.transpose(autograd.attention(q, k, v, True), (0, 2, 1, 3)), (0, 0, -1)
    )
    biased = autograd.add_bias(autograd.matmul(y, w), b)
    total = autograd.add(x, autograd.add_bias(autograd.gelu(biased), b))
    waiting = type(total.data.storage.recipe)
    y = autograd.add(autograd.layer_norm(total, scale, b), total)
    return y, [waiting, *(type(each.data.storage.recipe) for each in (biased, q, k, v, total))]


def run_block(dev):
    arrays = normal(5, 130, 64), normal(32, 64), normal(64), normal(64, seed=1)
    inputs = [parameter(each, dev) for each in arrays]
    y, recipes = block(*inputs)
    return [tensor.to_numpy(y), *gradients(y, normal(*y.shape, seed=2), *inputs)], recipes


def test_fusion_and_threads_change_no_bit(monkeypatch):
    monkeypatch.setattr(cpu_products, "team", lambda _: 1)  # oneDNN's sums follow its threads.
    found = []
    for fuses, threads in (False, 1), (True, 1), (True, 3):
        monkeypatch.setattr(TUNED.backend, "fuses", fuses)
        monkeypatch.setattr(cores, "_threads", threads)
        results, recipes = run_block(TUNED)
        found.append(results)
    if products.VECTOR_WIDTHS:
        assert recipes == [Affine, Affine, Columns, Columns, Columns, type(None)]
    for actual, expected in zip(results, run_block(PLAIN)[0], strict=True):
        assert_close(actual, expected, rtol=0, atol=2e-5 * abs(expected).max())
    for other in found[1:]:
        for actual, expected in zip(other, found[0], strict=True):
            assert_equal(actual, expected)


def test_the_gradients_of_split_heads_are_joined_without_a_copy(monkeypatch):
    monkeypatch.setattr(TUNED.backend, "fuses", True)
    if products.VECTOR_WIDTHS:
        monkeypatch.setattr(TUNED.backend, "concatenate", None)
    assert np.isfinite(run_block(TUNED)[0][1]).all()


def test_deferred_parts_are_copies_to_a_program(monkeypatch):
    monkeypatch.setattr(TUNED.backend, "fuses", True)
    values = normal(2, 4, 12)
    x = tensor.from_numpy(values)
    first, second = autograd.split(x, 2, None, 2)
    # This view's rows straddle those of the matrix.
    odd = autograd.reshape(first, (1, 1, 12, 4))
    expected = tensor.from_numpy(values[..., :6].reshape(odd.shape))
    assert_equal(
        autograd.attention(*[odd] * 3), tensor.to_numpy(autograd.attention(*[expected] * 3))
    )
    first.set_value(7)
    assert_equal(x, values)
    x.set_value(0)
    assert_equal(second, values[..., 6:])


@settings(max_examples=30)
@given(
    st.sampled_from([np.random.PCG64, np.random.PCG64, np.random.PCG64DXSM]), st.integers(0, 2**70),
    st.integers(0, 1), st.sampled_from([2, 3]), st.sampled_from([1e-9, 0.1, 0.5, 1]), orders,
)  # fmt: skip
def test_dropout_draws_what_numpy_does(kind, seed, earlier, batch, ratio, order):
    mask = raw(np.full((batch, 5, 61, 77), np.nan, "f"), order=order)
    ours, numpys = (np.random.Generator(kind(seed)) for _ in range(2))
    for generator in ours, numpys:
        generator.random(earlier, "f")  # It may leave half of a draw, which outlasts a whole one.
        generator.random()
    TUNED.backend.draw_dropout_mask(mask, ours, ratio)
    kept = numpys.random(mask.dims, "f") < 1 - ratio
    assert_equal(mask.to_array(), kept / np.float32(1 - ratio or 1))
    assert_equal(ours.random(5, "f"), numpys.random(5, "f"))


def test_embedding_gradient():
    dy, indices = normal(300, 150), np.arange(300, dtype=np.int32) ** 2 % 41
    agree(lambda dev: [dev.backend.embedding_grad(raw(dy, dev), raw(indices, dev), (43, 150))])

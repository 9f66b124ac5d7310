"""cuDNN's attention against PyTorch's in float64.

cuDNN picks its kernels by shape, so there are published networks' shapes for a real GPU, beside
tiny ones that the simulator can afford.
"""

from typing import NamedTuple

import numpy as np
import pytest
from gpu.comparing import BFLOAT16_ERROR, assert_within, rounded
from support.arrays import assert_equal, normal
from support.devices import require_module

from singa import autograd, tensor
from singa._core.cudnn_graph import Graph
from singa.backend.cuda import flash
from singa.errors import DeviceError

pytestmark = pytest.mark.gpu

# The weights or their gradient are rounded, as are y, the result, and each head's share of a key's.
ERRORS = {np.float32: 2 * BFLOAT16_ERROR, np.float16: 2 * 2.0**-11}
both_types = pytest.mark.parametrize("dtype", ERRORS, ids=["bfloat16", "float16"])


class Case(NamedTuple):
    batch: int = 2
    heads: int = 2
    key_heads: int = 2
    queries: int = 5
    keys: int = 5
    width: int = 8
    value_width: int = 8
    causal: bool = False
    mask: tuple | None = None
    split: bool = False


def real(name, *sizes, **settings):
    return pytest.param(Case(*sizes, **settings), id=name, marks=pytest.mark.real_gpu)


CASES = [
    pytest.param(Case(causal=True, split=True), id="split"),
    pytest.param(Case(heads=4, causal=True, split=True), id="split with fewer key heads"),
    pytest.param(Case(1, 3, 1, 4, 11, 8, 16), id="one key head"),
    pytest.param(Case(queries=12, keys=12, causal=True, mask=(2, 1, 1, 12)), id="padding"),
    pytest.param(Case(keys=9, mask=(1, 2, 5, 9)), id="a mask for each head"),
    pytest.param(Case(mask=(2, 2, 5, 1)), id="a mask of queries"),
    real("GPT-2", 8, 12, 12, 1024, 1024, 64, 64, causal=True, split=True),
    real("GPT-2 padded", 2, 12, 12, 333, 333, 64, 64, causal=True, mask=(2, 1, 1, 333), split=True),
    real("Llama", 1, 32, 8, 1024, 1024, 128, 128, causal=True),
    real("ViT", 4, 12, 12, 197, 197, 64, 64),
    real("MiniLM", 4, 12, 12, 128, 128, 32, 32, mask=(4, 1, 1, 128)),
]


@pytest.fixture
def launches(mixed, monkeypatch):
    """Has an entry for each pass that cuDNN ran."""
    if mixed.backend.cudnn.version < flash.OLDEST_CUDNN:
        pytest.skip("this cuDNN is too old")
    monkeypatch.setenv("SINGA_FUSE", "1")
    monkeypatch.setenv("SINGA_DETERMINISTIC", "0")
    monkeypatch.setattr(mixed.backend, "fuses", True)
    monkeypatch.setattr(mixed.backend, "odd_attention_shapes", set())
    monkeypatch.setattr(autograd, "training", True)
    made, launch = [], flash._Call.launch

    def noted(call, graph, **addresses):
        made.append(call.problem)
        launch(call, graph, **addresses)

    monkeypatch.setattr(flash._Call, "launch", noted)
    return made


def arrays_for(case, dtype=np.float32):
    """q, k, v and dy, with values that both narrow types hold."""
    shapes = (
        (case.heads, case.queries, case.width),
        (case.key_heads, case.keys, case.width),
        (case.key_heads, case.keys, case.value_width),
        (case.heads, case.queries, case.value_width),
    )
    return [rounded(normal(case.batch, *s, seed=i)).astype(dtype) for i, s in enumerate(shapes)]


def mask_for(case):
    """It hides the first keys from some queries, and from others all."""
    if case.mask is None:
        return None
    mask = normal(*case.mask, seed=7) < 0.5
    mask[0, 0, 0, : case.keys // 4 + 1] = False
    mask[-1, -1, -1] = False
    return mask


def ours(gpu, case, arrays, **settings):
    """y, dq, dk and dv."""
    *inputs, dy = arrays
    if case.split:
        rows = [x.transpose(0, 2, 1, 3).reshape(case.batch, case.keys, -1) for x in inputs]
        inputs, widths = [np.concatenate(rows, 2)], [each.shape[2] for each in rows]
    leaves = heads = [tensor.from_numpy(x, gpu) for x in inputs]
    for each in leaves:
        each.requires_grad = each.stores_grad = True
    if case.split:
        heads = [
            autograd.transpose(autograd.reshape(each, (0, 0, -1, case.width)), (0, 2, 1, 3))
            for each in autograd.split(leaves[0], 2, widths)
        ]
    y = autograd.attention(*heads, case.causal, mask_for(case), **settings)
    loss = autograd.reduce_sum(autograd.mul(y, tensor.from_numpy(dy, gpu)), None, 0)
    found = {id(x): tensor.to_numpy(dx) for x, dx in autograd.backward(loss)}
    gradients = [found[id(each)] for each in leaves]
    if case.split:
        parts = np.split(gradients[0], np.cumsum(widths)[:2], 2)
        gradients = [x.reshape(*x.shape[:2], -1, case.width).transpose(0, 2, 1, 3) for x in parts]
    return tensor.to_numpy(y), *gradients


def pytorchs(case, arrays, factors=None):
    """`factors` are dropout's, which PyTorch's own attention cannot be given."""
    torch = require_module("torch")
    *inputs, dy = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays)
    visible = torch.ones(case.queries, case.keys, dtype=torch.bool)
    visible = visible.tril() if case.causal else visible
    if case.mask:
        visible = visible & torch.tensor(mask_for(case))
    q, k, v = inputs
    if factors is None:
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    else:
        k, v = (x.repeat_interleave(case.heads // case.key_heads, 1) for x in (k, v))
        scores = (q @ k.mT / case.width**0.5).masked_fill(~visible, -np.inf)
        y = scores.softmax(3) * torch.tensor(factors) @ v
    return [each.detach().numpy() for each in (y, *torch.autograd.grad(y, inputs, dy))]


def assert_agree(actual, expected, error):
    for name, found, exact in zip(["y", "dq", "dk", "dv"], actual, expected, strict=True):
        assert_within(error, found, exact, name)


@both_types
@pytest.mark.parametrize("case", CASES)
def test_both_passes(gpu, launches, case, dtype):
    arrays = arrays_for(case, dtype)
    actual, expected = ours(gpu, case, arrays), pytorchs(case, arrays)
    assert len(launches) == 2
    assert {each.dtype for each in actual} == {np.dtype(dtype)}
    assert_agree(actual, expected, ERRORS[dtype])
    blind = ~expected[0].any(3)
    assert blind.any() == bool(case.mask)
    assert not actual[0][blind].any() and not actual[1][blind].any()


@pytest.mark.parametrize(("dtype", "other"), [(np.float32, np.float16), (np.float16, np.float32)])
def test_backward_by_hand_takes_a_gradient_of_the_other_type(gpu, launches, dtype, other):
    *inputs, dy = arrays = arrays_for(Case(), dtype)
    operator = autograd.Attention()
    (y,) = operator(*(tensor.from_numpy(x, gpu) for x in inputs))
    gradients = operator.backward(tensor.from_numpy(dy.astype(other), gpu).data)
    actual = [each.to_array() for each in (y.data, *gradients)]
    assert len(launches) == 2
    assert_agree(actual, pytorchs(Case(), arrays), ERRORS[dtype])


def test_split_heads_are_read_where_they_are(gpu, launches):
    case = Case(causal=True, split=True)
    ours(gpu, case, arrays_for(case))
    assert {each.k.strides for each in launches} == {(5 * 48, 8, 48, 1)}


@both_types
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case(2, 4, 2, 16, 16, 8, 16, causal=True), id="tiny"),
        real("real", 4, 12, 4, 128, 128, 128, 128, causal=True),
    ],
)
def test_both_passes_drop_the_same_weights(gpu, launches, case, dtype):
    def run(arrays, seed=0):
        gpu.SetRandSeed(seed)
        return ours(gpu, case, arrays, dropout=0.25)

    arrays = q, k, v, dy = arrays_for(case, dtype)
    showing = q * 0, k, v * 0 + np.eye(case.keys, dtype=dtype), dy  # Its result is the weights.
    kept, visible = run(showing)[0] != 0, np.tri(case.keys, dtype=bool)
    assert abs(kept[..., visible].mean() - 0.75) < 0.05
    assert (kept[0, 0] != kept[0, 1]).any() and (kept[0] != kept[1]).any()
    assert (kept != (run(showing, seed=1)[0] != 0)).any()
    assert_agree(run(arrays), pytorchs(case, arrays, kept / 0.75), ERRORS[dtype])
    assert len(launches) == 6


@pytest.mark.parametrize(
    ("case", "variables"),
    [
        (Case(), {"SINGA_FUSE": "0"}),
        (Case(), {"SINGA_DETERMINISTIC": "1"}),
        (Case(width=12), {}),
        (Case(value_width=136), {}),
        (Case(queries=1), {}),
    ],
)
def test_the_tiles_take_the_rest(gpu, launches, monkeypatch, case, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    arrays = arrays_for(case)
    assert_agree(ours(gpu, case, arrays), pytorchs(case, arrays), ERRORS[np.float32])
    assert launches == []


def test_a_bias_or_a_cache_of_keys_goes_to_the_tiles(gpu, launches):
    q, k, v, _ = (tensor.from_numpy(x, gpu) for x in arrays_for(Case(keys=7)))
    autograd.attention(q, k, v, causal=True)
    autograd.attention(q, k, v, bias=tensor.from_numpy(normal(5, 7), gpu))
    assert launches == []


def test_lengths_that_keep_changing_are_not_all_compiled(gpu, launches, monkeypatch):
    monkeypatch.setattr(flash, "MOST_ODD_SHAPES", 1)
    monkeypatch.setattr(flash, "ROUND_LENGTH", 4)
    for length in 5, 6, 8, 5:
        q, k, v, _ = arrays_for(Case(queries=length, keys=length))
        autograd.attention(*(tensor.from_numpy(x, gpu) for x in (q, k, v)))
    assert [each.q.dims[2] for each in launches] == [5, 8, 5]


@pytest.mark.parametrize(("lacking", "dropout", "count"), [(0, 0, 0), (1, 0, 1), (1, 0.5, 0)])
def test_the_tiles_take_a_pass_that_has_no_plan(
    gpu, launches, monkeypatch, lacking, dropout, count
):
    """With dropout they take both, since they drop other weights than cuDNN."""

    class Refused(Graph):
        def build(self, problem):
            raise DeviceError("it is unsupported")

    def run():
        gpu.SetRandSeed(0)
        return ours(gpu, Case(), arrays_for(Case()), dropout=dropout)

    monkeypatch.setattr(flash, "_graph", flash._graph.__wrapped__)
    monkeypatch.setattr(
        flash.flash_graphs, ["forward", "backward"][lacking], lambda cudnn, *_: Refused(cudnn)
    )
    with pytest.warns(RuntimeWarning, match="slower tiles: it is unsupported"):
        actual = run()
    assert len(launches) == count
    monkeypatch.setenv("SINGA_FUSE", "0")
    assert_equal(actual[1:], run()[1:])

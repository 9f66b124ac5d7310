"""Attention's masks and dropout, the transformer's layers, and a small model in every mode."""

import copy
import re
import tracemalloc

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, gradients, normal, parameter
from support.devices import require_module
from support.operators import attention, rotary
from support.ranks import worlds

from singa import autograd, checkpoint, device, layer, model, opt, tensor
from singa.backend.cpu import NumpyBackend
from singa.errors import ArgumentError

PADDING = np.reshape([1, 1, 0, 1, 0, 1, 1, 0], (2, 1, 1, 4))
POSITIONS = np.array([[0, 1, 5], [7, 7, 2]])
CASES = {
    "padding": attention((2, 2, 3, 4), (2, 1, 4, 4), mask=PADDING),
    "all three": attention((2, 2, 3, 4), (2, 2, 4, 4), bias=(2, 1, 4), causal=True, mask=PADDING),
    "several tiles": attention((1, 1, 150, 4), (1, 1, 170, 4), bias=(150, 170), causal=True),
    "positions": rotary(
        (2, 2, 3, 5), POSITIONS[:, None, :, None] * [1, 0.3], frequencies=[1, 0.3],
        positions=POSITIONS,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_operators_against_torch(dev, name):
    torch, op = require_module("torch"), CASES[name]
    inputs = [parameter(each, dev) for each in op.inputs()]
    twins = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in op.inputs()]
    y, expected = op.ours(*inputs), op.theirs(torch.nn.functional, *twins)
    assert_close(y, expected.detach().numpy())
    expected.backward(torch.tensor(dy := normal(*y.shape), dtype=torch.float64))
    for dx, twin in zip(gradients(y, dy, *inputs), twins, strict=True):
        assert_close(dx, twin.grad.numpy())


def test_a_query_that_sees_no_key_gives_zeros(dev):
    q, k, v = (parameter(normal(2, 1, n, 4, seed=i), dev) for i, n in enumerate((3, 2, 2)))
    y = autograd.attention(q, k, v, True, np.reshape([True, False], (2, 1, 1, 1)))
    dq, dk, dv = gradients(y, normal(*y.shape), q, k, v)
    values = tensor.to_numpy(y)
    assert_close(values[0, 0, 1], tensor.to_numpy(v)[0, 0, 0])
    for each in values[1], values[0, 0, 0], dq[1], dq[0, 0, 0], dk[1], dv[1]:
        assert_equal(each, np.zeros(each.shape))


def test_dropout_drops_the_same_weights_in_both_passes(dev):
    zeros, v = (
        tensor.Tensor((1, 2, 64, 1), dev),
        parameter(np.tile(np.eye(64, dtype="f"), (1, 2, 1, 1)), dev),
    )
    y = autograd.attention(zeros, zeros, v, dropout=0.25)
    weights, dy = tensor.to_numpy(y), normal(*y.shape)
    assert_close(np.unique(weights), [0, 1 / 48])
    assert abs((weights == 0).mean() - 0.25) < 0.025
    assert len(np.unique(weights.reshape(128, 64), axis=0)) == 128
    assert_close(gradients(y, dy, v)[0], weights.swapaxes(2, 3) @ dy)
    assert (tensor.to_numpy(autograd.attention(zeros, zeros, v, dropout=0.25)) != weights).any()
    autograd.training = False
    assert_close(autograd.attention(zeros, zeros, v, dropout=0.25), np.full(y.shape, 1 / 64))


def test_plain_attention_does_not_hold_all_the_scores():
    q = parameter(normal(1, 1, 2048, 2), device.Device(-1, NumpyBackend))
    tracemalloc.start()
    gradients(autograd.attention(q, q, q), normal(*q.shape), q)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2048 * 2048 * 4 / 2


def test_a_loss_with_nothing_to_count_is_zero(dev):
    x = parameter(normal(2, 3, 4), dev)
    loss = autograd.softmax_cross_entropy(
        x, tensor.from_numpy(np.full((2, 3), -1), dev), ignore_index=-1
    )
    assert loss.item() == 0
    assert_equal(autograd.gradients(loss)[x], np.zeros(x.shape))


def test_a_target_learns_through_class_weights(dev):
    torch, weight = require_module("torch"), [1, 2, 0.5, 3]
    x, t = normal(2, 3, 4), abs(normal(2, 3, 4, seed=1))
    target, twin = parameter(t, dev), torch.tensor(t, requires_grad=True)
    with autograd.record():
        loss = layer.SoftMaxCrossEntropy(weight=weight)(tensor.from_numpy(x, dev), target)
    shares = (twin / twin.sum(2, keepdim=True)).flatten(0, 1)
    torch.nn.functional.cross_entropy(
        torch.tensor(x).flatten(0, 1), shares, torch.tensor(weight)
    ).backward()
    assert_close(autograd.gradients(loss)[target], twin.grad.numpy())


def test_multi_head_attention_against_torch(dev):
    torch = require_module("torch")
    theirs, ours = (
        torch.nn.MultiheadAttention(8, 2, batch_first=True),
        layer.MultiHeadAttention(8, 2),
    )
    weights = *theirs.in_proj_weight.chunk(3), theirs.out_proj.weight
    for linear, w in zip((ours.query, ours.key, ours.value, ours.output), weights, strict=True):
        linear.W.copy_from_numpy(w.detach().numpy().T)
    x, context, seen = normal(2, 3, 8), normal(2, 4, 8), np.tri(3, 4, 1)
    expected, _ = theirs(
        *map(torch.tensor, (x, context, context, PADDING[:, 0, 0] == 0)),
        attn_mask=torch.tensor(seen == 0),
    )
    inputs = tensor.from_numpy(x, dev), tensor.from_numpy(context, dev)
    assert_close(ours(*inputs, mask=seen, key_mask=PADDING[:, 0, 0]), expected.detach().numpy())


def test_the_last_position_alone_attends_as_in_the_whole(dev):
    attend = layer.MultiHeadAttention(8, 4, key_heads=2, causal=True, rotary_base=100)
    x = tensor.from_numpy(normal(2, 5, 8), dev)
    assert_close(attend(x[:, 4:], x), tensor.to_numpy(attend(x))[:, 4:])


def test_layers_against_torch(dev):
    nn, x = require_module("torch").nn, normal(2, 4, 3, 6)
    up, twin = layer.ConvTranspose2d(4, 6, 3, 2, 1, 1), nn.ConvTranspose2d(4, 6, 3, 2, 1, 1)
    up.set_params(W=twin.weight.detach().numpy(), b=twin.bias.detach().numpy())
    for ours, theirs in (
        (up, twin),
        (layer.LayerNorm(6, 0.1), nn.LayerNorm(6, 0.1)),
        (layer.RMSNorm(6, 0.1), nn.RMSNorm(6, 0.1)),
        (layer.GroupNorm(2, 4, 0.1, bias=False), nn.GroupNorm(2, 4, 0.1)),
        (layer.GELU("tanh"), nn.GELU("tanh")),
        (layer.SiLU(), nn.SiLU()),
    ):
        expected = theirs(twin.weight.new_tensor(x)).detach().numpy()
        assert_close(ours(tensor.from_numpy(x, dev)), expected)


def ones(*shape):
    return tensor.ones(shape)


HEADS = 1, 2, 3, 4


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda q: autograd.attention(q, q, q, mask=[0, -np.inf, 0]), "pass what is to be added"),
        (lambda q: autograd.attention(q, q, q, mask=[1, 1]), "do not broadcast"),
        (lambda q: autograd.attention(q, q, q, ones(3, 3)), "pass a mask as mask="),
        (lambda q: autograd.attention(q, *[ones(1, 3, 3, 4)] * 2), "3 key heads do not divide 2"),
        (lambda q: autograd.attention(q, ones(1, 2, 3, 5), q), "q and k one width"),
        (lambda q: autograd.rotary(q, frequencies=[1, 1, 1]), "up to 2 frequencies"),
        (lambda q: autograd.rotary(q, positions=[0, 1]), "positions must be (3,)"),
        (lambda q: autograd.gelu(q, "fast"), "'none' or 'tanh'"),
        (lambda q: layer.LayerNorm(3)(q), "the scale must be (4,)"),
        (lambda q: layer.GroupNorm(3, 4), "3 groups must divide"),
        (lambda q: layer.MultiHeadAttention(8, 3), "heads=3 must divide"),
        (lambda q: layer.MultiHeadAttention(4, 2)(ones(1, 3, 4), ones(1, 3, 5)), "not 4 wide"),
        (lambda q: layer.ConvTranspose2d(2, 2, 3, output_padding=1)(q), "less than the stride"),
        (lambda q: autograd.softmax_cross_entropy(q, ones(1, 3, 4)), "are its last axis"),
        (lambda q: autograd.softmax_cross_entropy(q, q, ignore_index=0), "needs class indices"),
        (lambda q: autograd.softmax_cross_entropy(q, q, weight=[1, 2]), "weight must be (4,)"),
        (
            lambda q: autograd.softmax_cross_entropy(q, ones(1, 2, 3) * -1, ignore_index=-100),
            "label -1",
        ),
    ],
)
def test_bad_arguments(call, complaint):
    with pytest.raises(ArgumentError, match=re.escape(complaint)):
        call(ones(*HEADS))


# Embeddings.


def test_a_table_is_drawn_in_the_order_of_use(dev):
    """Seeded programs from when it was made at the first call get the same weights."""
    table, before, after = layer.Embedding(5, 3), layer.Linear(2), layer.Linear(2)
    held = table.W
    dev.SetRandSeed(3)
    before(tensor.ones((1, 4), dev))
    after(table(tensor.Tensor((1,), dev)))
    dev.SetRandSeed(3)
    for each, deviation in (before.W, (2 / 6) ** 0.5), (held, 1), (after.W, (2 / 5) ** 0.5):
        assert_equal(each, tensor.to_numpy(tensor.Tensor(each.shape, dev).gaussian(0, deviation)))
    assert table.W is held


def test_a_view_from_before_the_first_call_is_of_the_table():
    table = layer.Embedding(5, 3)
    view = table.W.detach()
    table(tensor.Tensor((1,)))
    assert_equal(view, tensor.to_numpy(table.W))


def test_a_table_that_is_read_first_keeps_its_values_and_disturbs_no_draw():
    host = device.get_default_device()
    host.SetRandSeed(1)
    first, second = layer.Embedding(50, 40), layer.Embedding(50, 40, "uniform")
    values, twin = tensor.to_numpy(first.W), copy.deepcopy(second)
    assert abs(values.std() - 1) < 0.1
    assert 0.99 < abs(tensor.to_numpy(second.W)).max() <= 1
    assert host.random.random() == np.random.default_rng(1).random()
    assert_equal(first(tensor.Tensor((1,))), values[:1])
    assert_equal(twin.W, tensor.to_numpy(second.W))


class Tiny(model.Model):
    def __init__(self, dropout=0.0):
        super().__init__()
        device.get_default_device().SetRandSeed(0)
        self.table, self.norm = layer.Embedding(7, 8), layer.LayerNorm(8)
        self.table.W.gaussian(0, 0.5)
        self.attend = layer.MultiHeadAttention(8, 2, causal=True, dropout=dropout, rotary_base=100)

    def forward(self, ids):
        x = self.table(ids)
        return self.table.attend(self.norm(autograd.add(x, autograd.gelu(self.attend(x)))))

    def train_one_batch(self, ids):
        loss = autograd.softmax_cross_entropy(self.forward(ids), ids, ignore_index=-100)
        self.optimizer(loss)
        return loss


IDS = np.arange(20, dtype=np.int32).reshape(4, 5) ** 2 % 7


def trained(optimizer, ids=IDS, dev=None, graph=False, steps=6):
    net, x = Tiny(), tensor.from_numpy(ids, dev)
    net.optimizer = optimizer
    net.compile([x], is_train=True, use_graph=graph)
    for _ in range(steps):
        net(x)
    return {name: tensor.to_numpy(each) for name, each in net.get_params().items()}


def test_a_tied_table_gets_both_gradients(dev):
    table, w, ids = layer.Embedding(7, 8), normal(7, 8), tensor.from_numpy(IDS, dev)
    table.W.copy_from_numpy(w)
    y, dy = table.attend(table(ids)), normal(4, 5, 7)
    expected = np.einsum("btv,btc->vc", dy, w[IDS])
    np.add.at(expected, IDS, dy @ w)
    assert_close(gradients(y, dy, table.W)[0], expected)


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_a_graph_and_record_train_alike(dev):
    net, ids, sgd = Tiny(), tensor.from_numpy(IDS, dev), opt.SGD(0.1)
    autograd.training = False
    for _ in range(6):
        with autograd.record():
            sgd(autograd.softmax_cross_entropy(net.forward(ids), ids))
    for name, expected in trained(opt.SGD(0.1), dev=dev, graph=True).items():
        assert_close(net.get_params()[name], expected, name)


def test_evaluation_and_freezing(dev):
    net, ids = Tiny(dropout=0.5), tensor.from_numpy(IDS, dev)
    net.attend.eval()
    net.table.freeze()
    with autograd.record():
        logits = net.forward(ids)
        learning = autograd.gradients(autograd.softmax_cross_entropy(logits, ids))
    assert set(learning) == set(net.get_params().values()) - {net.table.W}
    assert_close(logits, tensor.to_numpy(Tiny().forward(ids)))


@worlds(2, transports=["shm"])
def test_two_ranks_train_as_one_on_both_batches(ranks):
    found = ranks(lambda rank: trained(rank.optimizer(opt.SGD(0.1)), IDS[2 * rank.index :][:2]))
    for name, expected in trained(opt.SGD(0.1)).items():
        assert_close(found[0][name], expected, name)
        assert_equal(found[1][name], found[0][name], name)


def test_files_from_before_an_unused_table_existed_still_load(tmp_path):
    old, new = Tiny(), Tiny()
    old.norm.bias.set_value(3)
    old.save_states(tmp_path / "states.zip")
    checkpoint.save(tmp_path / "checkpoint", old, opt.SGD())
    for load in (
        lambda: new.load_states(tmp_path / "states.zip"),
        lambda: checkpoint.load(tmp_path / "checkpoint", new, opt.SGD()),
    ):
        new.spare = layer.Embedding(3, 2)
        new.norm.bias.set_value(0)
        with pytest.warns(RuntimeWarning, match="lacks spare.W"):
            load()
        assert_equal(new.norm.bias, np.full(8, 3))

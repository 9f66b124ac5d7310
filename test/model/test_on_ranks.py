"""What the ranks must hold alike, beside the parameters that they train."""

import copy
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.ranks import worlds

from singa import autograd, checkpoint, layer, model, opt, snapshot, tensor, zoo
from singa.errors import ArgumentError

pytestmark = worlds(2, transports=["shm"])


def values(net):
    return np.concatenate([each.ravel() for each in zoo.get_weights(net).values()])


def seeded(seed):
    """As if only one rank had loaded a file: the statistics differ too."""
    body = layer.Sequential(layer.Linear(3, 3), layer.BatchNorm2d(3))
    parts, random = [body, layer.Linear(3, 2)], np.random.RandomState(seed)
    zoo.set_weights(parts, {k: random.rand(*v.shape) for k, v in zoo.get_weights(parts).items()})
    return parts


def data(seed):
    random = np.random.RandomState(seed + 10)
    return random.randn(4, 3).astype("f"), random.randn(4, 2).astype("f")


class Net(model.Model):
    def __init__(self, parts, optimizer):
        self.parts, self.optimizers = parts, {"only": optimizer}

    def forward(self, x):
        return self.parts[1](self.parts[0](x))

    def train_one_batch(self, x, y):
        self.optimizers["only"](autograd.mse_loss(self.forward(x), y))


def quietly(step, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(*arguments)
    return sum("adopted rank 0's" in str(each.message) for each in caught)


@pytest.mark.parametrize("how", ["tree", "apart", "by flag", "update", "unsynchronised"])
def test_frozen_layers_become_rank_0s(ranks, how):
    def run(rank):
        body, head = seeded(rank.index)
        sgd = rank.optimizer(sync_params=how != "unsynchronised")
        if how == "by flag":
            body = body[0]
            body.W.stores_grad = body.b.stores_grad = False
        else:
            body.freeze()
        net = layer.Sequential(body, head) if how == "tree" else lambda x: head(body(x))
        (x, y), before = map(rank.tensor, data(rank.index)), values(body)
        loss = autograd.mse_loss(net(x), y)
        if how == "update":
            said = quietly(lambda: [sgd.update(*pair) for pair in autograd.backward(loss)])
        else:
            said = quietly(sgd, loss)
        return before, values(body), said

    (first, kept, said), (second, after, _) = ranks(run)
    assert_array_equal(kept, first)
    assert_array_equal(after, second if how == "unsynchronised" else first)
    assert said == (how != "unsynchronised")


def test_a_frozen_network_of_one_rank_alone_is_left_alone(ranks):
    def run(rank):
        (body, head), sgd = seeded(rank.index), rank.optimizer()
        net, (x, y) = layer.Sequential(body, head), map(rank.tensor, data(rank.index))
        body.freeze()
        net(x)
        own = copy.deepcopy(net) if rank.index else None
        before = values(body)
        quietly(sgd, autograd.mse_loss(net(x), y))
        return values(net), own and np.array_equal(values(own[0]), before)

    (first, _), (second, untouched) = ranks(run)
    assert_array_equal(first, second)
    assert untouched


def test_a_models_first_step_is_as_if_all_had_begun_as_rank_0(ranks):
    def run(rank):
        results = []
        for seed in rank.index, 0:
            net = Net(seeded(seed), rank.optimizer(opt.SGD(0.1, 0.9)))
            net.compile([rank.tensor(data(0)[0])])
            said = quietly(net, *map(rank.tensor, data(rank.index)))
            results.append((values(net), said))
        return results

    for index, ((apart, said), (alike, silence)) in enumerate(ranks(run)):
        assert_array_equal(apart, alike)
        assert (said, silence) == (index == 0, 0)


def test_one_rank_may_keep_a_copy_of_a_model_with_its_optimizer(ranks):
    def run(rank):
        net = Net(seeded(0), rank.optimizer(opt.SGD(0.1, 0.9)))
        net(*(batch := [*map(rank.tensor, data(rank.index))]))
        best, then = copy.deepcopy(net) if rank.index == 0 else None, values(net)
        net(*batch)
        return (best is None or np.array_equal(values(best), then)), np.array_equal(
            values(net), then
        )

    assert ranks(run) == [(True, False)] * 2


def test_synchronised_statistics_are_the_last_ranks_after_join(ranks):
    def run(rank):
        net = layer.Sequential(seeded(0)[1], norm := layer.SyncBatchNorm2d(2))
        with (sgd := rank.optimizer(opt.SGD(0.1))).join():
            for step in range(1 + 2 * rank.index):
                x, y = map(rank.tensor, data(step + rank.index))
                sgd(autograd.mse_loss(net(x), y))
            own = values(norm)
        return own, values(norm)

    (stale, first), (latest, second) = ranks(run)
    assert not np.array_equal(stale, latest)
    assert_array_equal([first, second], [latest, latest])


def test_buffers_stay_each_ranks_own(ranks, tmp_path):
    class Tagged(Net):
        def __init__(self, index, optimizer):
            super().__init__(seeded(0), optimizer)
            self.tag = tensor.ones((1 + index,)) * index

    def run(rank):
        net = Tagged(rank.index, sgd := rank.optimizer())
        net(*map(rank.tensor, data(rank.index)))
        sgd.average(net)
        checkpoint.save(tmp_path / "c", net, sgd)
        net.tag.set_value(9)
        checkpoint.load(tmp_path / "c", net, sgd)
        return tensor.to_numpy(net.tag).tolist()

    assert ranks(run) == [[0], [1, 1]]


def test_all_ranks_may_write_one_file(ranks, tmp_path):
    def run(rank):
        net, sgd = Net(seeded(0), None), rank.optimizer()
        for step in range(15):
            checkpoint.save(tmp_path / "checkpoint", net, None)
            checkpoint.load(tmp_path / "checkpoint", net, None)
            zoo.save_weights(net, tmp_path / "weights")
            zoo.load_weights(net, tmp_path / "weights")
            with snapshot.Snapshot(str(tmp_path / "snapshot"), True) as writer:
                for name, each in net.get_params().items():
                    writer.write(name, each)
            net.set_params(snapshot.Snapshot(str(tmp_path / "snapshot"), False).read())
            net.save_states(tmp_path / str(step))
            net.load_states(tmp_path / str(step))
        with pytest.raises(ArgumentError, match="already exists"):
            net.save_states(tmp_path / "0")
        if rank.index == 0:
            net.save_states(tmp_path / "last")
        sgd.average(net)
        if rank.index == 1:
            with pytest.warns(RuntimeWarning, match="another rank has just saved other values"):
                Net(seeded(1), None).save_states(tmp_path / "last")
        return values(net)

    assert_allclose(ranks(run), [values(seeded(0))] * 2)
    assert len(list(tmp_path.iterdir())) == 20

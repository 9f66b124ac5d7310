"""What an owner declares is saved, resized, synchronised and sharded as it says."""

import os
import shutil
import zipfile
from collections.abc import MutableMapping

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.ranks import Ranks, worlds

from singa import autograd, checkpoint, datasets, dist, layer, opt, state, tensor
from singa.errors import ArgumentError, DataError


@pytest.fixture(scope="module")
def three():
    ranks = Ranks("shm", 3)
    yield ranks
    ranks.close()


class Owner:
    def __init__(self, value):
        self.count, self.mean = value, np.float32([value])
        self.own = self.reset = value
        self.errors = state.PerParameter()

    def declare_state(self):
        return {
            "count": state.Shared(),
            "mean": state.PerRank(),
            "own": state.PerRank("own"),
            "reset": state.PerRank("reset"),
            "errors": state.PerRank(),
        }


@worlds(2, transports=["shm"])
def test_each_kind_on_as_many_ranks_and_on_more(ranks, three, tmp_path):
    def save(rank):
        dense, owner = layer.Linear(1, 1), Owner(1 + 2 * rank.index)
        owner.errors.zeros(dense.W).set_value(10 * rank.index)
        checkpoint.save(tmp_path / "c", dense, rank.optimizer(), it=owner)

    def load(rank):
        dense, it = layer.Linear(1, 1), Owner(-1)
        assert checkpoint.load(tmp_path / "c", dense, rank.optimizer(), it=it) == {}
        return it.count, *it.mean, it.own, it.reset, it.errors.zeros(dense.W).l1()

    ranks(save)
    assert ranks(load) == [(1, 1, 1, 1, 0), (3, 3, 3, 3, 10)]
    assert three(load) == [(1, 2, own, -1, 5) for own in (1, 3, -1)]


class Holder:
    """It may lack its attribute until a step has made it."""

    def declare_state(self):
        return {"held": state.PerRank("own")}


@worlds(2, transports=["shm"])
def test_an_owner_that_each_rank_has_its_own_of_keeps_its_kinds(ranks, three, tmp_path):
    def run(rank, method, value):
        it = Holder()
        it.held = Owner(value)
        method(tmp_path / "c", layer.Linear(1, 1), rank.optimizer(), it=it)
        return *it.held.mean, it.held.own, it.held.reset

    def load(rank):
        return run(rank, checkpoint.load, -1)

    ranks(lambda rank: run(rank, checkpoint.save, 1 + 2 * rank.index))
    assert ranks(load) == [(1, 1, 1), (3, 3, 3)]
    assert three(load) == [(1, 1, -1), (3, 3, -1), (-1, -1, -1)]


class Table(MutableMapping):
    def __init__(self, **entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


def test_an_attribute_may_be_missing_or_a_mapping_of_the_programs_own(tmp_path):
    dense, it, fresh = layer.Linear(1, 1), Holder(), Holder()
    it.held = table = Table(a=1)
    checkpoint.save(tmp_path / "c", dense, None, it=it)
    table.update(a=2, b=3)
    checkpoint.load(tmp_path / "c", dense, None, it=it)
    checkpoint.load(tmp_path / "c", dense, None, it=fresh)
    assert it.held is table
    assert table.entries == fresh.held == {"a": 1}


def test_state_without_a_place_is_named(tmp_path):
    class More(Owner):
        more = 5

        def declare_state(self):
            return {"more": state.Shared()}

    dense, sgd = layer.Linear(1, 1), opt.SGD()
    checkpoint.save(tmp_path / "c", dense, sgd, it=Owner(1))
    with pytest.warns(RuntimeWarning, match="also has the state of it"):
        checkpoint.load(tmp_path / "c", dense, sgd)
    with pytest.warns(RuntimeWarning, match="lacks the state of other"):
        checkpoint.load(tmp_path / "c", dense, None, other=Owner(0))
    with pytest.warns(RuntimeWarning, match="More.more stays as the program has it, 5"):
        checkpoint.load(tmp_path / "c", dense, None, it=(more := More(0)))
    assert more.count == 1
    more.more = print
    with pytest.raises(ArgumentError, match=r"More\.more holds a builtin_function"):
        checkpoint.save(tmp_path / "c", dense, None, it=more)
    More.declare_state = lambda self: {"more": state.Shared}
    with pytest.raises(ArgumentError, match=r"more must be state\.Shared\(\)"):
        checkpoint.save(tmp_path / "c", dense, None, it=more)


class Projecting(layer.Layer):
    def __init__(self, value):
        self.dense, self.calls = layer.Linear(1, 1), 0
        self.common, self.mine = (tensor.ones((1, 1)) * value for _ in range(2))

    def forward(self, x):
        self.calls += 1
        return self.dense(x) * self.common

    def declare_state(self):
        return {"common": state.Shared(), "mine": state.PerRank(), "calls": state.Shared()}


@worlds(2, transports=["shm"])
def test_a_layer_declares_its_state(ranks, tmp_path):
    def work(rank):
        net, sgd = Projecting(1 + rank.index), rank.optimizer()
        with (
            autograd.record(),
            pytest.warns(RuntimeWarning) if not rank.index else sgd.accumulate(False),
        ):
            sgd(autograd.mse_loss(net(tensor.ones((1, 1))), tensor.ones((1, 1))))
        checkpoint.save(tmp_path / "c", [net], sgd)
        return net.common.l1(), net.mine.l1()

    assert ranks(work) == [(1, 1), (1, 2)]
    checkpoint.load(tmp_path / "c", [net := Projecting(0)], None)
    assert (net.calls, net.common.l1(), net.mine.l1()) == (1, 1, 1.5)


class Counting(opt.SGD):
    def __init__(self):
        super().__init__(0.1)
        self.common = self.mine = 0

    def step(self):
        super().step()
        self.common += self.busy
        self.mine += self.busy

    def declare_state(self):
        return {"common": state.Shared(), "mine": state.PerRank(), "busy": state.PerRank()}


@worlds(2, transports=["shm"])
def test_join_copies_only_what_is_shared(ranks):
    def work(rank):
        p, sgd = rank.parameter([0.0]), rank.optimizer(Counting())
        with autograd.record(), sgd.accumulate():  # No checkpoint could be saved now.
            sgd(autograd.mse_loss(p, tensor.ones((1,))))
        with autograd.record(), sgd.join():
            sgd.opt.busy = 1
            for _ in range(1 + 2 * rank.index):
                sgd(autograd.mse_loss(p, tensor.ones((1,))))
            sgd.opt.busy = 0
        return sgd.opt.common, sgd.opt.mine

    assert ranks(work) == [(3, 1), (3, 3)]


def convolution():
    """Its weights are channels-last, so their memory order is not NumPy's."""
    conv = layer.Conv2d(3, 4, 2)
    for each in conv.W, conv.b:
        each.copy_from_numpy(np.ones(each.shape))
    assert not conv.W.data.is_row_major()
    return conv, opt.AdamW(0.1, clip_norm=0.5, params=conv)


def step(conv, adam, rank=None, ranks=1):
    """With a rank it updates a share, and takes the others' from a sum. Rank 0 has none of b."""
    random, pairs, squares = np.random.default_rng(adam.iter), [], 0
    for p in conv.W, conv.b:
        gradient = tensor.from_numpy(random.normal(size=p.shape)).data.with_strides(p.data.strides)
        squares += (gradient.read() ** 2).sum()
        if rank is None:
            pairs.append((p, gradient))
            continue
        ends = np.linspace(0, p.size(), ranks + 1).astype(int).tolist()
        ends[1] *= p is conv.W
        start, stop = ends[rank : rank + 2]
        pairs.append((adam.shard(p, start, stop), gradient.window(start, (stop - start,))))
    adam.update_all(pairs, norm=tensor.from_numpy(np.sqrt([squares])).data)
    adam.step()
    for p, (view, _) in zip((conv.W, conv.b), pairs, strict=True) if rank is not None else ():
        own = view.clone()
        p.set_value(0)
        view.data.CopyData(own.data)
        dist.all_reduce(p)
    return np.append(tensor.to_numpy(conv.W), tensor.to_numpy(conv.b))


def sharded(path):
    def work(rank):
        conv, adam = convolution()
        sgd, adam.sharded = rank.optimizer(adam), True
        if path.exists():
            checkpoint.load(path, conv, sgd)
        loaded = {type(each).__name__ for each in adam.m.values()}
        values = step(conv, adam, rank.index, sgd.world_size)
        checkpoint.save(path, conv, sgd)
        return values, loaded, sum(each.values.size() for each in adam.m.values())

    return work


@worlds(2, transports=["shm"])
def test_sharded_state_moves_between_any_numbers_of_ranks(ranks, three, tmp_path):
    path, dense = tmp_path / "c", convolution()
    step(*dense)
    checkpoint.save(path, *dense)
    for job, kind in (ranks, "Tensor"), (ranks, "Shard"), (three, "Tensor"), (ranks, "Tensor"):
        values, loaded, sizes = zip(*job(sharded(path)), strict=True)
        assert_allclose(values, [step(*dense)] * job.size, rtol=1e-6)
        assert (loaded, sum(sizes), len(os.listdir(tmp_path))) == (
            ({kind},) * job.size,
            52,
            job.size,
        )
    checkpoint.load(path, *(resumed := convolution()))
    assert_allclose(step(*resumed), step(*dense), rtol=1e-6)

    (shards,) = tmp_path.glob("*.shards")
    with zipfile.ZipFile(path) as first, zipfile.ZipFile(shards) as second:
        assert len(second.namelist()) == 4 and not {*first.namelist()} & {*second.namelist()}
    shutil.copy(path, tmp_path / "best")
    ranks(sharded(path))
    checkpoint.load(tmp_path / "best", *convolution())
    shards.unlink()
    with pytest.raises(DataError, match="are not beside it"):
        checkpoint.load(tmp_path / "best", *convolution())


def test_what_shards_cannot_serve_is_refused():
    conv, adam = convolution()
    adam.update_all([(adam.shard(conv.b, 0, 2), tensor.ones((2,)).data)])
    assert_array_equal(tensor.to_numpy(conv.b) < 1, [True, True, False, False])
    with pytest.raises(ArgumentError, match="lacks the elements 1 to 3"):
        adam.shard(conv.b, 1, 3)
    with pytest.raises(ArgumentError, match="only a shard of the state"):
        step(conv, adam)
    with pytest.raises(ArgumentError, match="use a built-in optimizer"):
        opt.Optimizer(0.1).shard(conv.b, 0, 2)


def test_the_place_of_another_kind_of_loader_changes_nothing(tmp_path):
    images = datasets.Loader((np.zeros((4, 1, 1, 1), np.uint8), np.arange(4)), 2)
    checkpoint.save(tmp_path / "c", dense := layer.Linear(1, 1), None, loader=images)
    dense.W.set_value(7)
    with pytest.raises(DataError, match="get_states did not give"):
        checkpoint.load(tmp_path / "c", dense, None, loader=datasets.DataLoader(range(4), 2))
    assert dense.W.l1() == 7

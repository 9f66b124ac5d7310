"""Several batches with one exchange equal one big batch."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.arrays import computed
from support.exchange import flat, loss_with, normal, values
from support.ranks import worlds

from singa import autograd, checkpoint, layer, model, opt, tensor
from singa.errors import ArgumentError

BATCH, PARTS, STEPS = 2, 3, 3
MODES = {
    "dense": ("backward_and_update", {}),
    "clipped half": ("backward_and_update_half", {"clipping": True, "clip_Value": 0.1}),
    "partial": ("backward_and_partial_update", {}),
    "top": ("backward_and_sparse_update", {"spars": 0.3, "topK": True}),
    "threshold": ("backward_and_sparse_update", {"spars": 0.1}),
}


class Network(model.Model):
    def __init__(self, update):
        super().__init__()
        self.conv, self.dense, self.update = layer.Conv2d(2, 3, 3), layer.Linear(12, 5), update

    def forward(self, x):
        return self.dense(autograd.flatten(autograd.tanh(self.conv(x))))

    def train_one_batch(self, x, y):
        self.update(autograd.softmax_cross_entropy(self.forward(x), y))


def train(rank, mode, parts):
    method, options = MODES[mode]
    sgd = rank.optimizer(opt.SGD(0.1, 0.9, weight_decay=0.01))
    network = Network(partial(getattr(sgd, method), threshold=20, **options))
    network.compile([rank.tensor(np.zeros((1, 2, 4, 4), np.float32))])
    parameters = list(network.get_params().values())
    for each, start in zip(parameters, normal([p.shape for p in parameters], 0), strict=True):
        each.copy_from_numpy(start / 3)
    before = flat(values(parameters))
    for step in range(STEPS):
        (images,) = normal([(PARTS * BATCH, 2, 4, 4)], step, rank.index)
        labels = np.random.default_rng([step, rank.index]).integers(5, size=len(images))
        for part, batch in enumerate(
            zip(np.split(images, parts), np.split(labels, parts), strict=True), 1
        ):
            with sgd.accumulate(part < parts):
                network(*map(rank.tensor, batch))
    return computed(flat(values(parameters)) - before), (sgd.stats()["exchanges"], sgd.opt.iter)


@worlds(1, 2, transports=["shm", "nccl"])
@pytest.mark.parametrize("mode", MODES)
def test_accumulated_batches_equal_one_big_batch(ranks, mode):
    for (parts, counts), (whole, whole_counts) in ranks(
        lambda rank: (train(rank, mode, PARTS), train(rank, mode, 1))
    ):
        assert_allclose(parts, whole, rtol=0, atol=1e-4 if "half" in mode else 1e-6)
        assert counts == whole_counts


def test_a_batch_that_misses_a_parameter_counts_as_zeros():
    sgd = opt.DistOpt(opt.SGD(1.0))
    both, early, late = (tensor.Tensor((1,), stores_grad=True) for _ in range(3))
    with sgd.accumulate():
        sgd(loss_with([both, early], np.float32([[2], [6]])))
    assert_array_equal(values([both, early]), 0)
    sgd(loss_with([late, both], np.float32([[10], [12]])))
    assert flat(values([both, early, late])).tolist() == [-7, -3, -5]
    assert not sgd.accumulating


def test_float16_gradients_accumulate_beyond_float16():
    sgd, p = opt.DistOpt(opt.SGD(1.0)), tensor.Tensor((1,), dtype=tensor.float16, stores_grad=True)
    for more in True, True, True, False:
        with sgd.accumulate(more):
            sgd(loss_with([p], [np.float16([40000])]))
    assert tensor.to_numpy(p) == -40000


def test_a_pass_that_raises_adds_nothing():
    sgd = opt.DistOpt(opt.SGD(1.0))
    p, q = (tensor.Tensor((1,), stores_grad=True) for _ in range(2))
    with pytest.raises(ZeroDivisionError), sgd.accumulate():
        sgd(loss_with([p, q], np.float32([[2], [2]])))
        sgd(loss_with([p, q], [np.float32([100]), lambda: 1 / 0]))
    sgd(loss_with([p, q], np.float32([[4], [4]])))
    assert_array_equal(values([p, q]), -3)


@worlds(2, transports=["shm", "mpi"])
def test_within_join_each_rank_gives_the_mean_of_its_own_batches(ranks):
    def uneven(rank):
        sgd, p = rank.optimizer(), rank.parameter([0.0])
        batches = [[1, 3, 5, 7, 100], [2, 4, 12]][rank.index]
        with sgd.join():
            for number, gradient in enumerate(batches, 1):
                with sgd.accumulate(number % 2 and number < len(batches)):
                    sgd(loss_with([p], [np.float32([gradient])]))
        trained = tensor.to_numpy(p).item(), sgd.opt.iter
        with pytest.raises(ArgumentError, match="accumulated batches on rank 1"), sgd.join():
            if rank.index:
                with sgd.accumulate():
                    sgd(loss_with([p], [np.float32([1])]))
        return trained

    assert ranks(uneven) == [(-(2 + 3) / 2 - (6 + 12) / 2 - 100, 3)] * 2


@worlds(2, transports=["shm"])
def test_saving_refuses_accumulated_batches_and_loading_drops_them(ranks, tmp_path):
    def refusals(rank):
        sgd, p, path = rank.optimizer(), rank.parameter([0.0]), tmp_path / "checkpoint"
        checkpoint.save(path, [p], sgd)
        outcomes = []
        for loads in False, True:
            if rank.index:
                with sgd.accumulate():
                    sgd(loss_with([p], [np.float32([6])]))
                with pytest.raises(ArgumentError, match=r"cannot serve accumulate\(\)"):
                    sgd.update(p, p)
            with pytest.raises(ArgumentError, match="1 accumulated batch is not yet applied"):
                checkpoint.save(path, [p], sgd)
            if loads:
                checkpoint.load(path, [p], sgd)
            sgd(loss_with([p], [np.float32([2])]))
            outcomes.append(tensor.to_numpy(p).item())
        return outcomes

    assert ranks(refusals) == [[-3, -2]] * 2

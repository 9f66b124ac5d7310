"""Clipping by the global norm comes after the exchange, and is held to PyTorch's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.exchange import flat, groups_of, loss_with, normal, selected, values
from support.ranks import worlds

from singa import opt, tensor
from singa.errors import ArgumentError

SHAPES, THRESHOLD, LIMIT = [(7,), (30,), (4, 3), (25,), (2,)], 20, 3.0
SCALES = 1, 0.1, 4  # The second step is not clipped.
MODES = {
    "update": {},
    "update_half": {},
    "partial_update": {},
    "sparse_update": {"spars": 0.5, "topK": True, "corr": False},
}


def gradients(step, index):
    return [each * SCALES[step] for each in normal(SHAPES, step, index)]


def by_pytorch(mode, size):
    torch = pytest.importorskip("torch")
    sizes = [np.prod(shape) for shape in SHAPES]
    groups, copies = groups_of(sizes, THRESHOLD), torch.zeros(size, sum(sizes))
    optimizers = [torch.optim.SGD([each], 0.5, 0.9) for each in copies]
    for step in range(len(SCALES)):
        own = np.array([flat(gradients(step, index)) for index in range(size)])
        if mode == "sparse_update":
            for row, group in ((row, group) for row in own for group in groups):
                row[group] = selected(row[group], 0.5, top=True)
        for sgd, row in zip(optimizers, own, strict=True):
            (p,) = sgd.param_groups[0]["params"]
            p.grad = torch.tensor(row if mode == "partial_update" else own.mean(0))
            torch.nn.utils.clip_grad_norm_(p, LIMIT)
            sgd.step()
        if mode == "partial_update":
            turn = groups[step % len(groups)]
            copies[:, turn] = copies[:, turn].mean(0)
    return copies.numpy()


@worlds(1, 2, 3, transports=["shm", "nccl"])
@pytest.mark.parametrize("mode", MODES)
def test_clipping_spans_all_buckets(ranks, mode):
    def train(rank):
        sgd = rank.optimizer(opt.SGD(0.5, 0.9))
        sgd.set_clip_norm(LIMIT)
        parameters = [rank.parameter(np.zeros(shape)) for shape in SHAPES]
        for step in range(len(SCALES)):
            loss = loss_with(parameters, gradients(step, rank.index))
            getattr(sgd, f"backward_and_{mode}")(loss, THRESHOLD, **MODES[mode])
        return flat(values(parameters))

    tolerance = 2**-9 if mode == "update_half" else 1e-5
    assert_allclose(ranks(train), by_pytorch(mode, ranks.size), rtol=0, atol=tolerance)


def test_update_refuses_to_clip_one_gradient():
    sgd, p = opt.DistOpt(opt.SGD(clip_norm=1)), tensor.ones((1,))
    with pytest.raises(ArgumentError, match="cannot serve clip_norm"):
        sgd.update(p, p)


def test_a_subclass_keeps_a_clip_norm_of_its_own():
    class Own(opt.DistOpt):
        def __init__(self):
            self.clip_norm = 1
            super().__init__(opt.SGD(1))

    sgd, p = Own(), tensor.zeros((1,))
    sgd.update(p, tensor.ones((1,)) * 5)
    assert values([p]) == [-5]

"""Ten steps written in `record()` end with PyTorch's parameters, on one rank and on two."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.arrays import normal
from support.ranks import worlds

from singa import autograd, layer, model, opt, tensor

STEPS, BATCH, WIDTH = 10, 8, 6
everywhere = worlds(1, 2, transports=["shm", "nccl"])


def batch(step, index, seed=0):
    return normal(2, BATCH, WIDTH, seed=100 * seed + step)[index]


def whole_batch(torch, size, step, seed=0):
    return torch.tensor(np.concatenate([batch(step, index, seed) for index in range(size)]))


def weights(seed):
    return normal(WIDTH, WIDTH, seed=seed) / 3


def dense(seed):
    result = layer.Linear(WIDTH, WIDTH)
    result.W.copy_from_numpy(weights(seed))
    return result


def their_dense(torch, seed):
    result = torch.nn.Linear(WIDTH, WIDTH)
    result.load_state_dict({"weight": torch.tensor(weights(seed).T), "bias": torch.zeros(WIDTH)})
    return result


def values(layers):
    return np.array([np.vstack([np.asarray(each.W), np.asarray(each.b)]) for each in layers])


def check(results, layers):
    expected = [np.vstack([each.weight.detach().T, each.bias.detach()]) for each in layers]
    for result in results:
        assert_allclose(result, expected, rtol=1e-4, atol=1e-5)
    moved = np.abs(np.array(expected)[:, -1]).max(axis=1)
    assert (moved > 1e-3).all()


def descend(sgd, loss):
    sgd.zero_grad()
    loss.backward()
    sgd.step()


@everywhere
def test_a_residual_network_written_with_plus(ranks):
    def train(rank):
        autograd.training = False
        blocks, sgd = [dense(seed) for seed in range(3)], rank.optimizer(opt.SGD(0.05, 0.9))
        for step in range(STEPS):
            h, y = (rank.tensor(batch(step, rank.index, seed)) for seed in (0, 1))
            with autograd.record():
                for block in blocks:
                    h = h + autograd.relu(block(h)) / 2
                sgd(tensor.sum((h - y)[:, ::2] ** 2) / len(y) / 4)
        return values(blocks)

    torch = pytest.importorskip("torch")
    blocks = torch.nn.ModuleList(their_dense(torch, seed) for seed in range(3))
    sgd = torch.optim.SGD(blocks.parameters(), 0.05, 0.9)
    for step in range(STEPS):
        h, y = (whole_batch(torch, ranks.size, step, seed) for seed in (0, 1))
        for block in blocks:
            h = h + block(h).relu() / 2
        descend(sgd, ((h - y)[:, ::2] ** 2).sum() / len(y) / 4)
    check(ranks(train), blocks)


@everywhere
def test_a_gan_with_two_optimizers(ranks):
    def train(rank):
        autograd.training = False
        layers = [dense(seed) for seed in range(4)]
        forger, critic = (layer.Sequential(a, tensor.tanh, b) for a, b in (layers[:2], layers[2:]))
        for_forger = rank.optimizer(opt.Adam(0.01, params=forger))
        for_critic = rank.optimizer(opt.SGD(0.1, 0.5, params=critic))

        def mean_softplus(x):
            return autograd.reduce_mean(autograd.softplus(x))

        for step in range(STEPS):
            noise, real = (rank.tensor(batch(step, rank.index, seed)) for seed in (0, 1))
            with autograd.record():
                fake = forger(noise)
                for_critic(mean_softplus(critic(fake)) + mean_softplus(-critic(real)))
                for_forger(mean_softplus(-critic(fake)))
        return values(layers)

    torch = pytest.importorskip("torch")
    layers, softplus = [their_dense(torch, n) for n in range(4)], torch.nn.functional.softplus
    forger, critic = (
        torch.nn.Sequential(a, torch.nn.Tanh(), b) for a, b in (layers[:2], layers[2:])
    )
    for_forger = torch.optim.Adam(forger.parameters(), 0.01)
    for_critic = torch.optim.SGD(critic.parameters(), 0.1, 0.5)
    for step in range(STEPS):
        noise, real = (whole_batch(torch, ranks.size, step, seed) for seed in (0, 1))
        fake = forger(noise)
        descend(for_critic, softplus(critic(fake.detach())).mean() + softplus(-critic(real)).mean())
        descend(for_forger, softplus(-critic(fake)).mean())
    check(ranks(train), layers)


@everywhere
def test_distillation_from_a_frozen_teacher(ranks):
    def train(rank):
        class Teacher(model.Model):
            def __init__(self):
                self.net = layer.Sequential(dense(9), layer.BatchNorm2d(WIDTH), layer.Dropout(0.5))

            def forward(self, x):
                return self.net(x)

        teacher, layers = Teacher(), [dense(0), dense(1)]
        student, sgd = layer.Sequential(layers[0], autograd.relu, layers[1]), opt.SGD(0.1, 0.9)
        sgd = rank.optimizer(sgd)
        teacher.freeze()
        teacher.eval()
        for step in range(STEPS):
            x = rank.tensor(batch(step, rank.index))
            with autograd.record():
                soft = tensor.softmax(teacher(x) / 2)
                sgd(4 * autograd.softmax_cross_entropy(student(x) / 2, soft))
        return values(layers)

    torch = pytest.importorskip("torch")
    teacher = torch.nn.Sequential(their_dense(torch, 9), torch.nn.BatchNorm1d(WIDTH)).eval()
    layers = [their_dense(torch, 0), their_dense(torch, 1)]
    student = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1])
    sgd = torch.optim.SGD(student.parameters(), 0.1, 0.9)
    for step in range(STEPS):
        x = whole_batch(torch, ranks.size, step)
        soft = (teacher(x) / 2).softmax(-1).detach()
        descend(sgd, 4 * torch.nn.functional.cross_entropy(student(x) / 2, soft))
    check(ranks(train), layers)

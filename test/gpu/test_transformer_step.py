"""Whole steps of a small language model on a GPU."""

import numpy as np
import pytest
from gpu.transformer import TinyGpt, tokens
from support.arrays import assert_close, normal

from singa import autograd, device, model, opt, tensor

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("llama", [False, True])]


@pytest.fixture(params=["fp32", "bf16"])
def precision(request, gpu, monkeypatch):
    if request.param == "bf16" and gpu.backend.capability < 80:
        pytest.skip("this GPU has no bfloat16")
    monkeypatch.setattr(gpu.backend, "precision", request.param)
    monkeypatch.setattr(autograd, "training", True)
    return request.param


def same_network(dev, llama, dropout=0.0):
    network = TinyGpt(llama, dropout)
    network(tokens(dev)[0])
    for seed, each in enumerate(network.get_params().values()):
        each.copy_from_numpy(normal(*each.shape, seed=seed) * 0.3)
    dev.SetRandSeed(0)
    return network


def loss_of(network, ids, targets):
    return autograd.softmax_cross_entropy(network(ids), targets, ignore_index=-100)


def test_the_loss_and_gradients_are_the_cpus(gpu, precision, llama):
    def run(dev):
        loss = loss_of(network := same_network(dev, llama), *tokens(dev))
        found = {id(each): tensor.to_numpy(dx).ravel() for each, dx in autograd.backward(loss)}
        return tensor.to_numpy(loss), np.concatenate(
            [found[id(p)] for p in network.get_params().values()]
        )

    (loss, gradient), (expected, exact) = run(gpu), run(device.create_cpu_device())
    error = 0.03 if precision == "bf16" else 1e-5
    assert_close(loss, expected, rtol=error)
    assert np.linalg.norm(gradient - exact) < error * np.linalg.norm(exact)


def test_a_graph_gives_the_eager_losses_with_dropout(gpu, precision, replays, llama):
    def losses(wrap):
        def step(ids, targets):
            adam(loss := loss_of(network, ids, targets))
            return loss

        network, adam = same_network(gpu, llama, 0.2), opt.AdamW(0.01, clip_norm=1)
        take = wrap(step)
        return [tensor.to_numpy(take(*tokens(gpu, seed=seed))) for seed in range(6)]

    graphed, eager = losses(model.graph), losses(lambda step: step)
    assert len(replays) >= 2
    assert_close(graphed, eager, rtol=1e-5)

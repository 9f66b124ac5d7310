"""A bfloat16 step of the benchmark's GPT against PyTorch in float64, with GPT-2's shapes on a real
GPU and tiny ones on the simulator."""

import importlib

import numpy as np
import pytest
from gpu.simulation import ROOT
from support.devices import require_module

from singa import autograd, tensor
from singa._core.tensor import kBFloat16

ERROR = 0.03  # Of each parameter's gradient, which has been through some twenty roundings.


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((2, 768, 12, 1024, 50304), id="real", marks=pytest.mark.real_gpu),
        pytest.param((2, 16, 2, 6, 2056), id="tiny"),
    ],
)
def test_the_gradients_are_pytorchs_and_only_weights_are_converted(mixed, monkeypatch, sizes):
    torch = require_module("torch")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    ours, peer = (importlib.import_module(f"workloads.{side}_gpt") for side in ("ours", "peer"))
    sizes = ours.GptSizes(*sizes)
    ids, targets = np.random.default_rng(0).integers(sizes.vocabulary, size=(2, 2, sizes.length))

    reference = peer.Gpt(sizes).double()
    for name, each in reference.named_parameters():
        each.data = torch.tensor(ours.first_gpt_value(name, tuple(each.shape))).double()
    expected = reference(torch.tensor(ids), torch.tensor(targets))
    expected.backward()

    def convert(target, source):
        converted.append((source.dims, target.dtype))
        type(mixed.backend).convert(mixed.backend, target, source)

    converted, network = [], ours.Gpt(sizes)
    monkeypatch.setenv("SINGA_FUSE", "1")
    monkeypatch.setenv("SINGA_DETERMINISTIC", "0")
    monkeypatch.setattr(mixed.backend, "fuses", True)
    monkeypatch.setattr(mixed.backend, "odd_attention_shapes", set())
    monkeypatch.setattr(mixed.backend, "convert", convert)
    with autograd.record():
        ids, targets = (tensor.from_numpy(np.int32(each), mixed) for each in (ids, targets))
        loss = autograd.softmax_cross_entropy(network(ids), targets)
    gradients = autograd.gradients(loss)

    assert [dtype for _, dtype in converted] == [kBFloat16] * (4 * sizes.layers + 1), converted
    assert tensor.to_numpy(loss)[0] == pytest.approx(expected.item(), rel=1e-3)
    for path, parameter in network.get_params().items():
        owner, _, attribute = path.rpartition(".")
        exact = reference.get_parameter(f"{owner}.{ours._NAMES[attribute]}").grad.numpy()
        exact = exact.T if attribute == "W" and owner.startswith("blocks") else exact
        miss = np.linalg.norm(tensor.to_numpy(gradients[parameter]) - exact)
        assert miss < ERROR * np.linalg.norm(exact), path

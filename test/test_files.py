"""Writers that meet at one path leave a whole file, and none of them breaks another."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.devices import require_module

from singa import autograd, checkpoint, layer, model, sonnx, tensor, zoo
from singa._io.atomic import replacing
from singa.errors import ArgumentError
from singa.model import safetensors_file


def test_a_writer_spares_a_live_draft_and_removes_an_abandoned_one(tmp_path):
    with replacing(tmp_path / "f") as slow:
        slow.write(b"slow")
        open(slow.name.replace(".part", "0.part"), "w").close()
        with replacing(tmp_path / "f") as fast:
            fast.write(b"fast")
    assert (os.listdir(tmp_path), (tmp_path / "f").read_bytes()) == (["f"], b"slow")


def filled(value):
    net = model.Model()
    net.dense = layer.Linear(40, 40)
    net.dense.set_params(W=np.full((40, 40), value), b=np.full(40, value))
    return net


def together(work, nets):
    start = threading.Barrier(len(nets))
    with ThreadPoolExecutor(len(nets)) as pool:
        return list(pool.map(lambda net: (start.wait(), work(net))[1], nets))


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda net, path: (checkpoint.save(path, net, None), checkpoint.load(path, net, None)),
        lambda net, path: (zoo.save_weights(net, path), zoo.load_weights(net, path)),
    ],
    ids=["checkpoint", "safetensors"],
)
def test_each_reads_what_one_of_them_wrote(tmp_path, round_trip):
    for _ in range(10):
        nets = [filled(value) for value in (1, 2, 3)]
        together(lambda net: round_trip(net, tmp_path / "f"), nets)
        assert all(net.dense.W.l1() == net.dense.b.l1() in (1, 2, 3) for net in nets)


def test_of_jobs_that_save_states_at_once_one_succeeds(tmp_path):
    def save(net):
        try:
            net.save_states(tmp_path / "f")
        except ArgumentError:
            return 0
        return net.dense.b.l1()

    (winner,) = filter(None, together(save, [filled(value) for value in (1, 2, 3)]))
    (net := filled(0)).load_states(tmp_path / "f")
    assert (net.dense.W.l1(), os.listdir(tmp_path)) == (winner, ["f"])


def test_onnx_models_with_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(autograd, "training", True)
    x, options = tensor.ones((1, 40)), {"location": "data", "size_threshold": 0}
    protos = [sonnx.to_onnx([x], [filled(value).dense(x)]) for value in (1, 2, 3)]
    path = tmp_path / "f.onnx"
    together(lambda proto: sonnx.save(proto, path, save_as_external_data=True, **options), protos)
    (y,) = sonnx.prepare(sonnx.load(path)).run([np.ones((1, 40), "f")])
    assert np.unique(y).tolist() in ([41], [82], [123])
    assert sorted(os.listdir(tmp_path)) == ["data", "f.onnx"]


def test_weights_that_are_replaced_while_they_are_read(tmp_path):
    torch = require_module("torch")
    from safetensors.torch import save_file

    save_file({"w": torch.ones(2, dtype=torch.bfloat16)}, tmp_path / "f")
    with safetensors_file.opened(tmp_path / "f") as arrays:
        zoo.save_weights(filled(0), tmp_path / "f")
        assert_array_equal(arrays["w"], [1, 1])

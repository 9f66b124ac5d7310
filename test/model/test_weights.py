"""Weights under PyTorch's names, and safetensors files."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from support.arrays import normal
from support.devices import require_module

from singa import autograd, layer, tensor, zoo
from singa.errors import ArgumentError, DataError

torch = require_module("torch")
theirs = require_module("safetensors.torch")
nn = torch.nn

IMAGES = normal(2, 3, 4, 4)


def our_net():
    convolution = layer.Conv2d(3, 2, 3), layer.BatchNorm2d(2)
    return layer.Sequential(*convolution, layer.Flatten(), layer.Linear(8, 8), layer.Linear(8, 3))


def their_net():
    torch.manual_seed(0)
    convolution = nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2, momentum=0.5)
    net = nn.Sequential(*convolution, nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 3))
    net(torch.tensor(IMAGES))
    return net.eval()


def assert_same_outputs(ours, other, dev):
    autograd.training = False
    found = tensor.to_numpy(ours(tensor.from_numpy(IMAGES, dev)))
    assert_allclose(found, other.float()(torch.tensor(IMAGES)).detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_pytorch_s_file_loads(tmp_path, dev, dtype):
    ours, other = our_net(), their_net().to(dtype)
    theirs.save_file(other.state_dict(), tmp_path / "w", {"note": "é"})
    assert zoo.load_weights(ours, tmp_path / "w") == {"note": "é"}
    assert_same_outputs(ours, other, dev)


def test_pytorch_loads_our_file(tmp_path, dev):
    ours, other = our_net(), their_net()
    ours(tensor.from_numpy(IMAGES, dev))
    zoo.save_weights(ours, tmp_path / "w")
    other.load_state_dict(theirs.load_file(tmp_path / "w"))
    assert_same_outputs(ours, other, dev)


def test_any_holder_of_parameters_goes_there_and_back(tmp_path):
    def build():
        bare = tensor.Tensor((2, 3), stores_grad=True).gaussian(0, 1)
        return {"W": bare, "blocks": [layer.Linear(2, 3, False)], "cell": layer.RNN(2, 2)}

    saved, loaded = build(), build()
    for each in saved, loaded:
        each["cell"]([tensor.Tensor((1, 2))], tensor.Tensor((1, 2)))
    zoo.save_weights(saved, tmp_path / "w")
    zoo.load_weights(loaded, tmp_path / "w")
    weights = zoo.get_weights(loaded)
    assert_equal(weights, zoo.get_weights(saved))
    assert (weights["W"].shape, weights["blocks.0.weight"].shape) == ((2, 3), (3, 2))
    assert any(name.startswith("cell.") for name in weights)


def test_all_that_does_not_fit_is_listed_and_nothing_changes():
    net = our_net()
    before = zoo.get_weights(net)
    weights = {name: each + 1 for name, each in before.items()}
    with pytest.raises(DataError, match=r"<U1 in 4\.bias"):
        zoo.set_weights(net, weights | {"4.bias": np.array(list("abc"))})
    weights["4.weight"], weights["stray"] = weights["4.weight"].T, weights.pop("1.bias")
    with pytest.raises(DataError) as error:
        zoo.set_weights(net, weights)
    assert str(error.value) == (
        "the weights do not fit the Sequential: 1 misshapen (4.weight is (8, 3) and not (3, 8));"
        " 1 missing (1.bias); 1 unexpected (stray)"
    )
    with pytest.raises(DataError, match="1 unexpected"):
        zoo.set_weights(net, {"other.0.bias": before["0.bias"]}, strict=False)
    assert_equal(zoo.get_weights(net), before)

    zoo.set_weights(net, {"0.bias": [5, 6], "stray": 0}, strict=False)
    assert_equal(zoo.get_weights(net), before | {"0.bias": [5, 6]})


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "network."])
def test_a_wrapper_on_either_side_is_passed_over(prefix):
    weights = {name: each + 1 for name, each in zoo.get_weights(our_net()).items()}
    given = {prefix + name: each for name, each in weights.items()}
    plain, wrapped = our_net(), zoo.Classifier(our_net())
    for model, net in (plain, plain), (wrapped, wrapped.network):
        zoo.set_weights(model, given)
        assert_equal(zoo.get_weights(net), weights)


def test_the_normalization_layers_have_pytorch_s_names():
    net = [layer.LayerNorm(2), layer.RMSNorm(2), layer.GroupNorm(1, 2)]
    assert list(zoo.get_weights(net)) == ["0.weight", "0.bias", "1.weight", "2.weight", "2.bias"]


def test_bad_files_are_named(tmp_path):
    net, path = our_net(), tmp_path / "w"
    zoo.save_weights(net, path)
    whole = path.read_bytes()
    with pytest.raises(ArgumentError, match="text to text"):
        zoo.save_weights(net, path, {"epoch": 3})
    with pytest.raises(ArgumentError, match="lazy, run it first"):
        zoo.save_weights(layer.Linear(3), path)
    assert path.read_bytes() == whole
    torch.save(their_net().state_dict(), path)
    for content in path.read_bytes(), b"", whole[:-1], b"\xff" * 8 + whole[8:]:
        path.write_bytes(content)
        with pytest.raises(DataError, match="w: not a whole safetensors file"):
            zoo.load_weights(net, path)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"pip install '.\[finetune\]'"):
        zoo.load_weights(our_net(), "w")

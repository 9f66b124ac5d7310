"""The zoo's ResNets, against the same networks in PyTorch."""

import numpy as np
import pytest
from support.arrays import normal
from support.devices import missing, require_module

from singa import autograd, opt, tensor, zoo
from singa.errors import ArgumentError, DataError

torch = require_module("torch")
safetensors = require_module("safetensors.numpy")
F = torch.nn.functional


def their_logits(weights, images):
    """From the published structure; the names in `weights` give the depths."""
    weights = {name: torch.tensor(each) for name, each in weights.items()}

    def conv_bn(x, conv, norm, stride=1):
        w = weights[f"{conv}.weight"]
        own = [weights[f"{norm}.{k}"] for k in ("running_mean", "running_var", "weight", "bias")]
        return F.batch_norm(F.conv2d(x, w, None, stride, w.shape[2] // 2), *own)

    x = F.max_pool2d(conv_bn(torch.tensor(images), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in sorted({name[:8] for name in weights if name.startswith("layer")}):
        stride = 2 if at.endswith(".0") and at != "layer1.0" else 1
        strides = (1, stride, 1) if f"{at}.conv3.weight" in weights else (stride, 1)
        y = x
        for i, each in enumerate(strides, 1):
            y = conv_bn(y.relu(), f"{at}.conv{i}", f"{at}.bn{i}", each)
        if f"{at}.downsample.0.weight" in weights:
            x = conv_bn(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_pretrained_networks_give_pytorch_s_logits(name):
    hub, repository = require_module("huggingface_hub"), f"timm/{name}.a1_in1k"
    try:
        path = hub.hf_hub_download(repository, "model.safetensors")
    except OSError:
        missing(f"Hugging Face's {repository}")
    coarse = torch.tensor(normal(2, 3, 14, 14))
    images = F.interpolate(coarse, 224, mode="bicubic").numpy()
    autograd.training = False
    ours = tensor.to_numpy(zoo.RESNETS[name](weights=repository)(tensor.from_numpy(images)))
    theirs = their_logits(safetensors.load_file(path), images)
    assert np.abs(theirs[0] - theirs[1]).max() > 0.5
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def weights():
    return zoo.get_weights(zoo.resnet18(7))


@pytest.fixture(scope="module")
def saved(weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("poids é") / "model.safetensors"
    safetensors.save_file(weights, path)
    return path


def differing(network, weights):
    ours = zoo.get_weights(network)
    return {name for name in ours if not np.array_equal(ours[name], weights.get(name))}


def test_the_head_is_that_of_the_weights_unless_another_is_asked_for(weights, saved):
    assert not differing(zoo.resnet18(weights=saved), weights)
    assert not differing(zoo.resnet18(7, weights=str(saved.parent)), weights)
    swapped = zoo.resnet18(3, weights=weights)
    assert differing(swapped, weights) == {"fc.weight", "fc.bias"}
    assert swapped(tensor.from_numpy(normal(2, 3, 8, 8))).shape == (2, 3)


def test_weights_without_a_head_need_a_number_of_classes(weights):
    trunk = {name: each for name, each in weights.items() if not name.startswith("fc.")}
    assert differing(zoo.resnet18(3, weights=trunk), trunk) == {"fc.weight", "fc.bias"}
    with pytest.raises(DataError, match=r"2 missing \(fc.weight, fc.bias\)"):
        zoo.resnet18(weights=trunk)


def test_weights_of_another_depth_are_refused(saved):
    with pytest.raises(DataError, match=r"model.safetensors do not fit.* 80 missing \(layer1.2"):
        zoo.resnet34(weights=saved)


def test_only_names_go_to_the_hub(monkeypatch, tmp_path):
    asked = []

    def download(*what, revision):
        asked.append((*what, revision))
        raise OSError("404 Client Error.\n\nNot Found")

    monkeypatch.setattr(require_module("huggingface_hub"), "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    for path in "runs/best.safetensors", "runs/best.pth", "./runs/best", "best", tmp_path:
        with pytest.raises(DataError, match="there is no such file"):
            zoo.resnet18(weights=path)
    with pytest.raises(DataError, match=r"me/net is not a file here.*404 Client Error. Not Found"):
        zoo.resnet18(weights="me/net@v2")
    with pytest.raises(ArgumentError, match=r"Hugging Face name .* not True"):
        zoo.resnet18(weights=True)
    assert asked == [("me/net", "model.safetensors", "v2")]


def test_it_trains_alike_as_a_model_and_by_the_classic_calls(weights):
    x, y = tensor.from_numpy(normal(4, 3, 8, 8)), tensor.from_numpy(np.arange(4))
    classic, model = zoo.resnet18(weights=weights), zoo.Classifier(zoo.resnet18(weights=weights))
    opt.SGD().backward_and_update(autograd.softmax_cross_entropy(classic(x), y))
    with pytest.raises(ArgumentError, match="give it an optimizer"):
        model(x, y)
    model.optimizer = opt.SGD()
    model.compile([x])
    model(x, y)
    assert not differing(model.network, zoo.get_weights(classic))
    assert differing(classic, weights) == set(weights)

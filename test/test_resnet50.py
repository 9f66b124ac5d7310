"""One training step of the examples' ResNet-50 agrees with PyTorch.

The truth is PyTorch in float64, and the yardstick is how far PyTorch in float32 falls from it.

Among a million ReLUs a few inputs are within rounding of zero, and one that lands on the other
side changes gradients by a percent. So the twin takes our side at each kink, having checked that
its own value there is next to it. What is left is smooth.
"""

import importlib
from pathlib import Path

import numpy as np
import pytest
from support.arrays import normal
from support.devices import require_module

from singa import autograd, device, opt, tensor

torch = require_module("torch")
F = torch.nn.functional

# The last stage is 2x2, so that each batch norm sees at least 16 values.
IMAGES, LABELS = normal(4, 3, 64, 64), np.array([3, 0, 7, 3])
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-2}
NEAR_A_KINK = 1e-4


def twin(states, our_relus):
    """The logits, from the published structure of the network."""
    ours = map(torch.tensor, our_relus)

    def relu(x, our_y=None):
        on = (next(ours) if our_y is None else our_y) > 0
        assert (x[on != (x > 0)].abs() < NEAR_A_KINK).all()
        return x * on

    def conv_bn(x, conv, norm, stride=1):
        w = states[f"{conv}.W"]
        own = [states[f"{norm}.{key}"] for key in ("running_mean", "running_var", "scale", "bias")]
        y = F.conv2d(x, w, None, stride, w.shape[2] // 2)
        return F.batch_norm(y, *own, training=True, momentum=0.9)

    our_stem = next(ours)
    stem = relu(conv_bn(torch.tensor(IMAGES).to(states["fc.W"]), "conv1", "bn1", 2), our_stem)
    _, winners = F.max_pool2d(our_stem, 3, 2, 1, return_indices=True)
    x = stem.flatten(2).gather(2, winners.flatten(2)).view(winners.shape)
    assert (F.max_pool2d(stem, 3, 2, 1) - x).max() < NEAR_A_KINK
    for stage, depth in enumerate((3, 4, 6, 3), 1):
        for block in range(depth):
            at, stride = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
            y = relu(conv_bn(x, f"{at}.conv1", f"{at}.bn1"))
            y = relu(conv_bn(y, f"{at}.conv2", f"{at}.bn2", stride))
            if not block:
                x = conv_bn(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
            x = relu(conv_bn(y, f"{at}.conv3", f"{at}.bn3") + x)
    return x.mean((2, 3)) @ states["fc.W"] + states["fc.b"]


def their_step(start, our_relus, dtype):
    states = {name: torch.tensor(array, dtype=dtype) for name, array in start.items()}
    learned = {
        name: each.requires_grad_() for name, each in states.items() if "running" not in name
    }
    logits = twin(states, our_relus)
    loss = F.cross_entropy(logits, torch.tensor(LABELS))
    loss.backward()
    torch.optim.SGD(learned.values(), **SGD).step()
    results = {"logits": logits, "loss": loss.reshape(1), **states}
    results |= {f"gradient of {name}": each.grad for name, each in learned.items()}
    return {name: each.detach().numpy() for name, each in results.items()}


def our_step(net, dev):
    logits = net(tensor.from_numpy(IMAGES, dev))
    loss = autograd.softmax_cross_entropy(logits, tensor.from_numpy(LABELS, dev))
    found = autograd.gradients(loss)
    opt.SGD(**SGD)(loss)
    results = {"logits": logits, "loss": loss, **net.get_states()}
    results |= {f"gradient of {name}": found[each] for name, each in net.get_params().items()}
    return {name: tensor.to_numpy(each) for name, each in results.items()}


def errors(results, truth):
    return {
        name: np.linalg.norm(results[name] - exact) / np.linalg.norm(exact)
        for name, exact in truth.items()
    }


@pytest.mark.parametrize(
    "dev",
    ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu])],
    indirect=True,
)
def test_one_step(dev, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples" / "autograd")
    device.get_default_device().SetRandSeed(0)
    net = importlib.import_module("resnet").resnet50(num_classes=10)
    for name, each in net.get_params().items():
        if name.endswith("scale"):
            # Weak residual branches keep 16 blocks from amplifying the rounding errors.
            each.uniform(*((0.1, 0.3) if "bn3" in name else (0.5, 1.5)))
        elif name.endswith(("bias", ".b")):
            each.gaussian(0, 0.1)
    start = {name: tensor.to_numpy(each) for name, each in net.get_states().items()}
    assert sum(each.size() for each in net.get_params().values()) == 23_528_522

    relus, plain_relu = [], autograd.relu

    def recorded_relu(x):
        y = plain_relu(x)
        relus.append(tensor.to_numpy(y))
        return y

    monkeypatch.setattr(autograd, "relu", recorded_relu)
    results = our_step(net, dev)
    truth = their_step(start, relus, torch.float64)
    assert results.keys() == truth.keys()
    yardstick = max(errors(their_step(start, relus, torch.float32), truth).values())
    assert yardstick < 1e-4, "the comparison is ill conditioned"
    # Another order of summation gives an error of the same size, but not the same error.
    assert not {name: e for name, e in errors(results, truth).items() if not e < 4 * yardstick}

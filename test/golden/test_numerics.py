"""Single layers and losses give what Apache SINGA gave."""

from pathlib import Path

import numpy as np
import pytest
from support.arrays import assert_close, gradients, parameter

from singa import autograd, layer, tensor

LAYERS = {
    "bn_backward": layer.BatchNorm2d,
    "avgpool_pad": lambda: layer.AvgPool2d(3, 2, 1),
    "avgpool_floor": lambda: layer.AvgPool2d(2),
    "maxpool_pad": lambda: layer.MaxPool2d(3, 2, 1),
    "avgpool_same_upper_k3s1": lambda: layer.AvgPool2d(3, 1, pad_mode="SAME_UPPER"),
}
SAME_LAYERS = {
    "conv_{}_k2s1": lambda mode: layer.Conv2d(3, 2, stride=1, pad_mode=mode),
    "conv_{}_k3s2": lambda mode: layer.Conv2d(3, 3, stride=2, pad_mode=mode),
    "conv_{}_k4x3s1": lambda mode: layer.Conv2d(3, (4, 3), stride=1, pad_mode=mode),
    "maxpool_{}_k3s2": lambda mode: layer.MaxPool2d(3, 2, pad_mode=mode),
    "avgpool_{}_k2s1": lambda mode: layer.AvgPool2d(2, 1, pad_mode=mode),
}
SOFTMAX_LOSSES = "index", "index_column", "onehot_int", "onehot_float", "multihot_int"
LOSSES = {
    "ce": autograd.cross_entropy,
    **{f"sce_{kind}": autograd.softmax_cross_entropy for kind in SOFTMAX_LOSSES},
    **{f"mse_{kind}": autograd.mse_loss for kind in ("2d", "3d")},
    **{f"bce_{kind}": autograd.binary_cross_entropy for kind in ("1d", "2d", "saturated")},
}


def recorded(case):
    with np.load(Path(__file__).with_name("numerics.npz")) as file:
        return {key.split("/")[1]: file[key] for key in file if key.startswith(f"{case}/")}


def check_layer(dev, subject, golden):
    x = parameter(golden["x"], dev)
    subject(x)
    subject.set_params(golden)
    y = subject(x)
    assert_close(y, golden["y"])
    if "target" in golden:
        inputs = {"x": x, **subject.get_params()}
        dy = 2 * (tensor.to_numpy(y) - golden["target"]) / y.size()
        for name, gradient in zip(inputs, gradients(y, dy, *inputs.values()), strict=True):
            assert_close(gradient, golden[f"d{name}"], name)


@pytest.mark.parametrize("case", LAYERS)
def test_layer(dev, case):
    check_layer(dev, LAYERS[case](), recorded(case))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("case", SAME_LAYERS)
def test_same_padding(dev, case, mode):
    check_layer(dev, SAME_LAYERS[case](mode), recorded(case.format(mode.lower())))


@pytest.mark.parametrize(
    ("case", "settings"), [("bn_default", {}), ("bn_momentum_0.25", {"momentum": 0.25})]
)
def test_running_statistics(dev, case, settings):
    golden = recorded(case)
    norm = layer.BatchNorm2d(len(golden["scale"]), **settings)
    norm.set_params(golden)
    for step, batch in enumerate(golden["x"]):
        assert_close(norm(tensor.from_numpy(batch, dev)), golden["y"][step])
        assert_close(norm.running_mean, golden["running_mean"][step])
        assert_close(norm.running_var, golden["running_var"][step])
    autograd.training = False
    assert_close(norm(tensor.from_numpy(golden["x_eval"], dev)), golden["y_eval"])


@pytest.mark.parametrize("case", LOSSES)
def test_loss(dev, case):
    golden = recorded(case)
    x = parameter(golden["x"], dev)
    loss = LOSSES[case](x, tensor.from_numpy(golden["t"], dev))
    assert_close(loss, golden["loss"])
    if not case.startswith("bce"):  # SINGA's gradient of that is wrong, and was not recorded.
        assert_close(autograd.gradients(loss)[x], golden["dx"])


def test_norms(dev):
    golden = recorded("norms")
    x = tensor.from_numpy(golden["x"], dev)
    assert_close([x.l1(), x.l2()], [golden["l1"].item(), golden["l2"].item()])

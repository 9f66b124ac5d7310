"""How layers are built, in either era's form, and what they own."""

import pickle
import re

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, gradients, normal, parameter
from support.devices import require_module

from singa import autograd, device, layer, tensor
from singa.errors import ArgumentError
from singa.layer import AvgPool2d, BatchNorm2d, Conv2d, Linear, MaxPool2d, SeparableConv2d

IMAGE, ROWS = (2, 4, 7, 7), (2, 4)
CONV = {"W": (6, 4, 3, 3), "b": (6,)}
DENSE = {"W": (4, 6), "b": (6,)}
NORM = {"scale": (4,), "bias": (4,)}
SEPARABLE = {"depthwise_conv.W": (4, 1, 3, 3), "point_conv.W": (6, 4, 1, 1)}
SEPARABLE_BIASES = {"depthwise_conv.b": (4,), "point_conv.b": (6,)}


def shapes_of(subject):
    return {name: each.shape for name, each in subject.get_params().items()}


@pytest.mark.parametrize(
    ("make", "x", "y", "shapes"),
    [
        (lambda: Linear(4, 6), ROWS, (2, 6), DENSE),
        (lambda: Linear(4, 6, False), ROWS, (2, 6), {"W": (4, 6)}),
        (lambda: Linear(in_features=4, out_features=6), ROWS, (2, 6), DENSE),
        (lambda: BatchNorm2d(4), IMAGE, IMAGE, NORM),
        (lambda: Conv2d(4, 6, 3), IMAGE, (2, 6, 5, 5), CONV),
        (lambda: Conv2d(4, 6, kernel_size=3, cudnn_prefer="fastest"), IMAGE, (2, 6, 5, 5), CONV),
        (lambda: Conv2d(4, 6, 3, 2, 1, 1, 2, False), IMAGE, (2, 6, 4, 4), {"W": (6, 2, 3, 3)}),
        (lambda: SeparableConv2d(4, 6, 3), IMAGE, (2, 6, 5, 5), SEPARABLE),
        (lambda: SeparableConv2d(4, 6, kernel_size=3, padding=1), IMAGE, (2, 6, 7, 7), SEPARABLE),
        (
            lambda: SeparableConv2d(4, 6, 3, 2, 1, True),
            IMAGE,
            (2, 6, 4, 4),
            SEPARABLE | SEPARABLE_BIASES,
        ),
    ],
)
def test_classic_forms_have_their_parameters_at_once(dev, make, x, y, shapes):
    subject = make()
    assert shapes_of(subject) == shapes
    assert subject(tensor.ones(x, dev)).shape == y


@pytest.mark.parametrize(
    ("make", "x", "y", "shapes"),
    [
        (lambda: Linear(6), ROWS, (2, 6), DENSE),
        (lambda: Linear(6, bias=False), ROWS, (2, 6), {"W": (4, 6)}),
        (BatchNorm2d, ROWS, ROWS, NORM),
        (lambda: Conv2d(6, 3, padding=(1, 0)), IMAGE, (2, 6, 7, 5), CONV),
        (lambda: Conv2d(nb_kernels=6, kernel_size=3, dilation=2), IMAGE, (2, 6, 3, 3), CONV),
        (lambda: SeparableConv2d(6, 3, stride=2), IMAGE, (2, 6, 3, 3), SEPARABLE),
        (lambda: MaxPool2d(3, 2, 2), IMAGE, (2, 4, 5, 5), {}),
        (lambda: AvgPool2d(7, stride=1), IMAGE, (2, 4, 1, 1), {}),
        (lambda: AvgPool2d(2, 2, 0, (0, 0, 0, 0)), IMAGE, (2, 4, 3, 3), {}),
    ],
)
def test_current_forms_take_their_sizes_from_the_input(dev, make, x, y, shapes):
    subject = make()
    assert not shapes_of(subject)
    assert subject(tensor.ones(x, dev)).shape == y
    assert shapes_of(subject) == shapes


@pytest.mark.parametrize(
    ("make", "x", "shapes"),
    [
        (lambda: Linear(9, 6), ROWS, DENSE),
        (lambda: BatchNorm2d(9), IMAGE, NORM),
        (lambda: Conv2d(9, 6, 3), IMAGE, CONV),
        (lambda: SeparableConv2d(9, 6, 3), IMAGE, SEPARABLE),
    ],
)
def test_the_first_input_overrules_a_declared_size_and_binds_the_rest(make, x, shapes):
    subject = make()
    subject(tensor.ones(x))
    assert shapes_of(subject) == shapes
    other = (2, 5, *x[2:])
    with pytest.raises(ArgumentError, match=re.escape(str(other))):
        subject(tensor.ones(other))


def test_same_padding_follows_each_inputs_size(dev):
    conv = Conv2d(2, 3, stride=2, pad_mode="SAME_UPPER")
    assert conv(tensor.ones((1, 1, 4, 5), dev)).shape == (1, 2, 2, 3)
    assert conv(tensor.ones((3, 1, 7, 2), dev)).shape == (3, 2, 4, 1)


def test_conv_can_end_in_a_relu(dev):
    conv = Conv2d(1, 1, 1, activation="RELU")
    conv.W.set_value(2)
    assert_close(conv(tensor.from_numpy(np.array([[[[-1.0, 3.0]]]]), dev)), [[[[0, 6]]]])


def test_separable_conv_against_torch(dev):
    torch = require_module("torch")
    subject, x, dy = (
        SeparableConv2d(4, 6, 3, 2, 1),
        parameter(normal(*IMAGE), dev),
        normal(2, 6, 4, 4),
    )
    y, inputs = subject(x), [x, *subject.get_params().values()]
    twins = [torch.tensor(tensor.to_numpy(each), requires_grad=True) for each in inputs]
    expected = torch.conv2d(torch.conv2d(*twins[:2], stride=2, padding=1, groups=4), twins[2])
    expected.backward(torch.tensor(dy))
    assert_close(y, expected.detach().numpy())
    for gradient, twin in zip(gradients(y, dy, *inputs), twins, strict=True):
        assert_close(gradient, twin.grad.numpy())


@pytest.mark.parametrize(
    ("make", "fans"),
    [(lambda: Linear(100, 300), 400), (lambda: Conv2d(80, 100, 3, group=2), 9 * 40 + 100)],
)
def test_initial_weights(make, fans):
    device.create_cpu_device().SetRandSeed(0)
    subject = make()
    assert tensor.to_numpy(subject.W).std() == pytest.approx((2 / fans) ** 0.5, rel=0.02)
    assert not tensor.to_numpy(subject.b).any()


@pytest.mark.parametrize("kind", [Conv2d, SeparableConv2d])
def test_a_seed_gives_the_same_weights_on_every_device(dev, kind):
    def weights(where):
        where.SetRandSeed(5)
        subject = kind(6, 3)
        subject(tensor.ones(IMAGE, where))
        return np.concatenate([tensor.to_numpy(p).ravel() for p in subject.get_params().values()])

    assert_equal(weights(device.create_cpu_device()), weights(dev))


def test_parameters_take_the_inputs_type(dev):
    subject = Linear(4, 6)
    assert subject(tensor.ones(ROWS, dev).as_type(tensor.float16)).dtype == tensor.float16
    assert subject.W.dtype == subject.b.dtype == tensor.float16


def network(base):
    net = base()
    net.norm, net.dense = BatchNorm2d(4), Linear(4, 6)
    return net


def test_current_layers_name_their_states_by_path():
    net = network(layer.Layer)
    assert list(net.get_params()) == ["norm.scale", "norm.bias", "dense.W", "dense.b"]
    assert net.get_states().keys() - net.get_params() == {"norm.running_mean", "norm.running_var"}
    live = net.dense.W
    net.set_params({"dense.W": normal(4, 6), "dense.b": normal(6), "unknown": None})
    assert_equal(live, normal(4, 6))


def test_classic_layers_nest_their_parameters():
    net, other = network(autograd.Layer), network(autograd.Layer)
    assert net.get_params()["dense"]["W"] is net.dense.W
    other.set_params(**net.get_params())
    assert_equal(other.dense.W, tensor.to_numpy(net.dense.W))


def test_nothing_is_set_unless_everything_fits():
    net = network(layer.Layer)
    with pytest.raises(ArgumentError, match=re.escape("dense.W has shape (4, 6), not (6, 4)")):
        net.set_params(net.get_params() | {"norm.scale": np.zeros(4), "dense.W": np.zeros((6, 4))})
    assert_equal(net.norm.scale, np.ones(4))


def test_a_used_layer_pickles():
    subject, x = SeparableConv2d(6, 3), tensor.from_numpy(normal(*IMAGE))
    y = subject(x)
    assert_equal(pickle.loads(pickle.dumps(subject))(x), tensor.to_numpy(y))


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda: Linear(0), "out_features must be an integer of at least 1, not 0"),
        (lambda: Conv2d(4, 6, 2.5), "kernel_size must be an integer of at least 1, not 2.5"),
        (lambda: Conv2d(4, 6, 3, 0), "stride must be an integer of at least 1, not 0"),
        (lambda: Conv2d(4, 6, 3, 1, -1), "padding must be an integer of at least 0, not -1"),
        (lambda: Conv2d(4, 6, (3, 3, 3)), "kernel_size must be an integer or a pair"),
        (lambda: Conv2d(4, 6, 3, group=4), "group=4 must divide both the 4 input and the 6 output"),
        (lambda: Conv2d(6, 3, activation="TANH"), "not 'TANH'"),
        (lambda: SeparableConv2d(6, 3, padding=-1), "SeparableConv2d: padding"),
        (lambda: BatchNorm2d(4, 1.5), "momentum must be from 0 to 1, not 1.5"),
        (lambda: Linear(6)(tensor.ones((3,))), "Linear: the input must have 2 axes"),
        (lambda: Linear(6)(np.ones(ROWS)), "Linear takes a Tensor, not ndarray"),
        (lambda: Conv2d(6, 3)(tensor.ones(ROWS)), "Conv2d: the input must have 4 axes"),
        (lambda: Conv2d(6, 3)(tensor.ones((0, 4, 7, 7))), "empty"),
        (lambda: Conv2d(6, 3)(tensor.ones(IMAGE).as_type("int")), "not int32, float32"),
        (lambda: Conv2d(6, 3, dilation=4)(tensor.ones(IMAGE)), "kernel of 9x9 does not fit"),
        (lambda: AvgPool2d(8)(tensor.ones(IMAGE)), "kernel of 8x8 does not fit"),
        (lambda: MaxPool2d(2, 1, 2)(tensor.ones(IMAGE)), "must be less than the kernel (2, 2)"),
        (lambda: BatchNorm2d()(tensor.ones((2, 3, 4))), "input must have 2 or 4 axes"),
    ],
)
def test_bad_arguments(misuse, complaint):
    with pytest.raises(ArgumentError, match=re.escape(complaint)):
        misuse()


@pytest.mark.parametrize("kind", [Linear, Conv2d, SeparableConv2d])
def test_an_unknown_keyword_is_blamed_on_the_layer(kind):
    with pytest.raises(TypeError, match=f"{kind.__name__}.*'colour'"):
        kind(4, 6, 3, colour="red")


@pytest.mark.parametrize(
    ("make", "w", "x"),
    [(lambda: Linear(1), (4, 1), ROWS), (lambda: Conv2d(1, 1), (1, 4, 1, 1), IMAGE)],
)
def test_weights_assigned_before_the_first_call_are_kept(make, w, x):
    subject = make()
    subject.W = tensor.ones(w)
    assert set(tensor.to_numpy(subject(tensor.ones(x))).flat) == {4}

"""A keyword or attribute of a layer takes effect, or says that it does not."""

import numpy as np
import pytest
from support.arrays import assert_equal, normal

from singa import autograd, layer, tensor
from singa.errors import ArgumentError

X = normal(2, 2, 6, 6)


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (lambda **given: layer.Conv2d(2, 3, 3, **given), "stride", 2),
        (lambda **given: layer.Conv2d(2, 3, 3, **given), "padding", (1, 0)),
        (lambda **given: layer.Conv2d(2, 3, 3, **given), "dilation", 2),
        (lambda **given: layer.Conv2d(2, 3, 3, **given), "bias", False),
        (lambda kernel_size=2: layer.MaxPool2d(kernel_size, 1), "kernel_size", 3),
        (lambda **given: layer.AvgPool1d(2, **given), "stride", 1),
    ],
)
def test_an_assignment_is_as_good_as_the_keyword(make, name, value):
    assigned, given, x = make(), make(**{name: value}), tensor.from_numpy(X)
    for each in *assigned.get_params().values(), *given.get_params().values():
        each.set_value(0.5)
    assigned(x)
    setattr(assigned, name, value)
    assert_equal(assigned(x), tensor.to_numpy(given(x)))


def test_label_smoothing_can_be_assigned():
    loss, x, t = (
        layer.SoftMaxCrossEntropy(),
        tensor.random((2, 3)),
        tensor.from_numpy(np.int32([0, 2])),
    )
    loss.label_smoothing = 0.3
    assert float(loss(x, t)) == float(autograd.softmax_cross_entropy(x, t, label_smoothing=0.3))


@pytest.mark.parametrize(
    ("target", "name", "cure"),
    [
        (layer.Linear(2, 2), "weight", "its weights are W"),
        (layer.Linear(2, 2), "bias", "the tensor is b"),
        (layer.Conv2d(2, 2), "trainable", "freeze"),
        (layer.BatchNorm2d(), "eps", "always 1e-5"),
        (layer.Dropout(), "p", "ratio"),
    ],
)
def test_other_libraries_attributes_are_refused(target, name, cure):
    with pytest.raises(AttributeError, match=cure):
        setattr(target, name, tensor.ones((2,)))


def ran(net, *shape):
    net(tensor.ones(shape))
    return net


@pytest.mark.parametrize(
    ("act", "said"),
    [
        (lambda: setattr(layer.Linear(2, 2), "out_features", 5), "out_features has no effect"),
        (lambda: setattr(layer.Linear(2, 2, False), "bias", True), "bias has no effect"),
        (lambda: setattr(layer.SeparableConv2d(2, 2, 1), "stride", 2), "stride has no effect"),
        (lambda: setattr(ran(layer.CudnnRNN(2), 1, 1, 2), "dropout", 0.5), "dropout has no effect"),
        (lambda: layer.Conv2d(2, 3, pad_mode="same"), "ignores pad_mode='same'"),
        (lambda: layer.MaxPool2d(2, 2, 0, (0, 1, 0, 1)), "ignores odd_padding"),
        (lambda: layer.RNN(2, 2, bias=False, batch_first=True), "ignores bias and batch_first"),
        (lambda: layer.LSTM(2, 2, "relu"), "ignores nonlinearity"),
        (lambda: layer.CudnnRNN(2, "relu"), "ignores activation"),
        (
            lambda: layer.CudnnRNN(2)(tensor.ones((1, 1, 2)), seq_lengths=tensor.ones((1,))),
            "ignores seq_lengths",
        ),
    ],
)
def test_what_does_nothing_says_so(act, said):
    with pytest.warns(Warning, match=said):
        act()


def test_an_unknown_initializer():
    with pytest.raises(ArgumentError, match="not 'xavier'"):
        layer.Embedding(2, 2, "xavier")


def test_harmless_assignments_are_quiet():
    class Causal(layer.Conv2d):
        def __init__(self):
            super().__init__(2, 2, 3)
            self.padding = self.weight = 2  # For its own code.

    assert Causal()(tensor.from_numpy(X)).shape == (2, 2, 4, 4)
    dense = layer.Linear(2, 2)
    dense.W, dense.b = layer.Linear(2, 5).get_params().values()
    dense.out_features, dense.weight, dense.note = 5, dense.W, 1
    assert list(dense.get_params()) == ["W", "b"]
    layer.MaxPool2d(2, 2, 0, (0, 0, 0, 0))
    layer.Conv2d(2, 3, pad_mode="VALID")

"""Extreme values give the right numbers, and bad arguments an exception that names them."""

import re

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, gradients, normal, parameter

from singa import autograd, layer, tensor
from singa.errors import ArgumentError


def test_relu_has_no_gradient_at_zero(dev):
    x = parameter([-1.0, 0.0, 1.0], dev)
    assert_equal(gradients(autograd.relu(x), np.ones(3), x)[0], [0, 0, 1])


@pytest.mark.parametrize("function", [autograd.relu, layer.MaxPool2d(2), layer.AvgPool2d(2)])
def test_nan_is_not_hidden(dev, function):
    x = tensor.from_numpy(np.array([[[[1, np.nan], [2, 3]]]]), dev)
    assert np.isnan(tensor.to_numpy(function(x))).sum() == 1


def test_a_tied_maximum_sends_its_gradient_to_the_first_pixel(dev):
    x = parameter(np.ones((1, 1, 2, 2)), dev)
    assert_equal(gradients(layer.MaxPool2d(2)(x), [1.0], x)[0], [[[[1, 0], [0, 0]]]])


def test_large_logits_do_not_overflow(dev):
    x = parameter([[10000.0, 10001.0]], dev)
    p = 1 / (1 + np.e)
    assert_close(autograd.softmax(x), [[p, 1 - p]])
    loss = autograd.softmax_cross_entropy(x, tensor.from_numpy(np.array([0]), dev))
    assert_close(loss, [-np.log(p)])


def test_a_hopeless_prediction_costs_a_finite_loss(dev):
    x = parameter([[0.0, 1000.0]], dev)
    loss = autograd.softmax_cross_entropy(x, tensor.from_numpy(np.array([0]), dev))
    assert_close(loss, [-np.log(np.finfo(np.float32).tiny)])
    assert_close(autograd.gradients(loss)[x], [[-1, 1]])


def test_a_large_mean_does_not_swamp_the_variance(dev):
    x = normal(4, 3, 9, 9) + 10000
    norm = layer.BatchNorm2d(3, momentum=1)
    norm(tensor.from_numpy(x, dev))
    assert_close(norm.running_var, x.var((0, 2, 3), np.float64, ddof=1))


@pytest.mark.parametrize("shape", [(1, 2), (3, 2, 4, 4)])
def test_a_constant_channel_becomes_the_bias(dev, shape):
    norm = layer.BatchNorm2d(2)
    norm.bias.set_value(0.5)
    assert_close(norm(tensor.Tensor(shape, dev).set_value(0.25)), np.full(shape, 0.5))
    assert_close(norm.running_var, [0.1, 0.1])


@pytest.mark.parametrize(
    ("function", "shapes", "complaint"),
    [
        (autograd.matmul, [(2, 3), (4, 5)], "(2, 3) has 3 columns but (4, 5) has 4 rows"),
        (autograd.matmul, [(3,), (3, 5)], "left factor must have 2 or 3 or 4 axes"),
        (autograd.matmul, [(2, 2, 3), (3, 3, 5)], "leading axes of (2, 2, 3) and (3, 3, 5)"),
        (autograd.matmul, [(0, 3), (3, 5)], "empty, with shape (0, 3)"),
        (autograd.add, [(2, 3), (2,)], "(2, 3) and (2,) do not broadcast"),
        (autograd.mul, [(2, 3), (3, 2)], "(2, 3) and (3, 2) do not broadcast"),
        (autograd.add_bias, [(2, 3), (2,)], "must have shape (3,), not (2,)"),
        (autograd.add_bias, [(2, 3, 4), (3,)], "input must have 2 axes"),
        (lambda x, b: autograd.add_bias(x, b, 2), [(2, 3), (3,)], "axis must be 0 or 1, not 2"),
        (lambda x: autograd.softmax(x, 2), [(2, 3)], "(2, 3) has no axis 2"),
        (lambda x: autograd.flatten(x, -3), [(2, 3)], "(2, 3) has no axis -3"),
        (lambda x: autograd.reshape(x, (4, -1)), [(2, 3)], "(2, 3) cannot become (4, -1)"),
        (lambda x: autograd.reshape(x, (-1, -1)), [(1, 1)], "cannot become (-1, -1)"),
        (autograd.globalaveragepool, [(2, 3)], "input must have 3 or 4 or 5 axes"),
        (autograd.softmax_cross_entropy, [(2, 3), (3,)], "must be (2,) class indices"),
        (autograd.softmax_cross_entropy, [(2, 3), (2, 4)], "(2, 3) weights, not (2, 4)"),
        (autograd.softmax_cross_entropy, [(2, 3, 1), (2,)], "input must have 2 axes"),
        (autograd.cross_entropy, [(2, 3), (2,)], "input is (2, 3) but the target (2,)"),
        (lambda x: autograd.matmul(x, x.as_type("int")), [(2, 2)], "not float32, int32"),
        (lambda x: autograd.relu(np.ones(3)), [(1,)], "takes Tensors, not ndarray"),
        (lambda x: autograd.softmax_cross_entropy(x, [0]), [(1, 2)], "must be a Tensor, not list"),
    ],
)
def test_bad_arguments(dev, function, shapes, complaint):
    with pytest.raises(ArgumentError, match=re.escape(complaint)):
        function(*(tensor.Tensor(shape, dev) for shape in shapes))


@pytest.mark.parametrize("label", [3, -1, 0.5, np.nan, np.inf])
def test_a_label_outside_the_classes(dev, label):
    x, labels = tensor.ones((2, 3), dev), tensor.from_numpy(np.array([0, label]), dev)
    with pytest.raises(ArgumentError, match=f"label {label} in row 1 is not one of the 3 classes"):
        tensor.to_numpy(autograd.softmax_cross_entropy(x, labels))  # A GPU says so when read.


@pytest.mark.parametrize(
    "make",
    [
        layer.ReLU,
        layer.BatchNorm2d,
        lambda: layer.Conv2d(2, 1),
        lambda: layer.MaxPool2d(2),
        lambda: layer.AvgPool2d(2),
        lambda: autograd.globalaveragepool,
    ],
)
def test_a_gradient_of_the_wrong_shape(dev, make):
    y = make()(tensor.ones((1, 2, 4, 4), dev))
    with pytest.raises(ArgumentError, match=re.escape("the gradient is (1, 2, 3, 3)")):
        y.creator.backward(tensor.ones((1, 2, 3, 3), dev).data)

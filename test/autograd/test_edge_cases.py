"""Extreme values give the right numbers, and bad arguments an exception that names them."""

import math
import re

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, gradients, normal, parameter
from support.operators import given

from singa import autograd, layer, singa_wrap, tensor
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


@pytest.mark.parametrize(
    ("function", "x", "y", "dx"),
    [
        (autograd.reciprocal, [0], [np.inf], [-np.inf]),
        (autograd.log, [0], [-np.inf], [np.inf]),
        (autograd.sigmoid, [-1e4, 1e4], [0, 1], [0, 0]),
        (autograd.softplus, [-1e4, 1e4], [0, 1e4], [0, 1]),
        (autograd.elu, [-1e4, 1e4], [-1, 1e4], [0, 1]),
        (autograd.erf, [-np.inf, 1e30], [-1, 1], [0, 0]),
        (autograd.leakyrelu, [0], [0], [1]),
        (given(autograd.clip, -1, 1), [-2, -1, 1, 2], [-1, -1, 1, 1], [0, 1, 1, 0]),
        (autograd.round, [-2.5, 0.49999997, 0.5, 2**23 + 1], [-3, 0, 1, 2**23 + 1], [0] * 4),
        (autograd.rounde, [-2.5, 0.5, 1.5, 3], [-2, 0, 2, 3], [0] * 4),
        (lambda x: autograd.pow(x, x.detach() * 0), [0, 2], [1, 1], [0, 0]),
        (lambda x: autograd.pow(x.detach() * 0, x), [0, 2], [1, 0], [0, 0]),
        (given(autograd.dropout, 1.0), [3], [0], [0]),
    ],
)
def test_values_at_the_edges(dev, function, x, y, dx):
    x = parameter(np.float32(x), dev)
    result = function(x)
    assert_equal(result, y)
    assert_equal(autograd.gradients(autograd.reduce_sum(result))[x], dx)


def test_the_root_and_logarithm_of_a_negative_number_are_nan(dev):
    x = tensor.ones((1,), dev) * -1
    assert math.isnan(autograd.sqrt(x)) and math.isnan(autograd.log(x))


def test_erf_is_as_exact_as_float32(dev):
    x = np.float32([*np.linspace(-5, 5, 201), 1e-20, 1e-4])
    expected = [math.erf(each) for each in x]
    assert_close(autograd.erf(tensor.from_numpy(x, dev)), expected, rtol=4e-7, atol=0)


def test_an_empty_slice_has_a_zero_gradient(dev):
    x = parameter(normal(2, 3), dev)
    y = autograd.slice(x, [1000], [1000], [1])
    assert y.shape == (2, 0)
    assert_equal(y.creator.backward(y.data).to_array(), np.zeros((2, 3)))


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
        (autograd.add_bias, [(2, 3, 4), (3,)], "must have shape (4,), not (3,)"),
        (lambda x, b: autograd.add_bias(x, b, 2), [(2, 3), (3,)], "axis must be 0 or 1, not 2"),
        (lambda x: autograd.softmax(x, 2), [(2, 3)], "(2, 3) has no axis 2"),
        (lambda x: autograd.flatten(x, -3), [(2, 3)], "(2, 3) has no axis -3"),
        (lambda x: autograd.reshape(x, (4, -1)), [(2, 3)], "(2, 3) cannot become (4, -1)"),
        (lambda x: autograd.reshape(x, (-1, -1)), [(1, 1)], "cannot become (-1, -1)"),
        (autograd.globalaveragepool, [(2, 3)], "input must have 3 or 4 or 5 axes"),
        (autograd.softmax_cross_entropy, [(2, 3), (3,)], "must be (2,) class indices"),
        (autograd.softmax_cross_entropy, [(2, 3), (2, 4)], "(2, 3) weights, not (2, 4)"),
        (autograd.softmax_cross_entropy, [(2, 3, 1), (2,)], "must be (2, 3) class indices"),
        (autograd.cross_entropy, [(2, 3), (2,)], "input is (2, 3) but the target (2,)"),
        (lambda x: autograd.matmul(x, x.as_type("int")), [(2, 2)], "not float32, int32"),
        (lambda x: autograd.relu(np.ones(3)), [(1,)], "takes Tensors, not ndarray"),
        (lambda x: autograd.softmax_cross_entropy(x, [0]), [(1, 2)], "must be a Tensor, not list"),
        (autograd.sub, [(2, 3), (2,)], "sub: (2, 3) and (2,) do not broadcast"),
        (autograd.max, [(3,), (1,), (2,)], "max: (3,) and (1,) and (2,) do not broadcast"),
        (autograd.less, [(3,), (2,)], "less: (3,) and (2,) do not broadcast"),
        (autograd.mean, [], "mean: expected one tensor or more"),
        (autograd.gemm, [(2, 3), (2, 3)], "gemm: (2, 3) has 3 columns but (2, 3) has 2 rows"),
        (autograd.gemm, [(1, 3), (3, 2), (4, 2)], "addend of shape (4, 2) does not fit in (1, 2)"),
        (autograd.cossim, [(2, 3), (1, 3)], "cossim: the shapes (2, 3) and (1, 3) must be equal"),
        (autograd.mse_loss, [(2, 4), (2, 1)], "mse_loss: the shapes (2, 4) and (2, 1) must be"),
        (autograd.ranking_loss, [(2, 4), (2, 1)], "ranking_loss: the shapes (2, 4) and (2, 1)"),
        (autograd.binary_cross_entropy, [(2, 2), (2,)], "input is (2, 2) but the target (2,)"),
        (autograd.softmax_cross_entropy, [(2, 3), (2, 3, 1)], "weights, not (2, 3, 1)"),
        (autograd.MeanSquareError(), [(2,)], "mse_loss: give the target once"),
        (given(autograd.elu, "big"), [(2,)], "elu: the alpha must be numeric, not 'big'"),
        (given(autograd.clip, [0, 1]), [(2,)], "clip: the min must be one number"),
        (given(autograd.dropout, 1.5), [(2,)], "dropout: the ratio must be from 0 to 1, not 1.5"),
        (given(autograd.transpose, (0,)), [(2, 3)], "(0,) is not an order of the axes of (2, 3)"),
        (given(autograd.squeeze, 0), [(2, 1)], "the axes (0,) of (2, 1) must have length 1"),
        (given(autograd.unsqueeze, [1, 1]), [(2,)], "(2,) cannot take the new axes (1, 1)"),
        (given(autograd.reshape, (1.5, 4)), [(2, 3)], "reshape: the shape must be whole, not 1.5"),
        (given(autograd.reduce_sum, [0, -2]), [(2, 3)], "name one axis of (2, 3) twice"),
        (lambda *xs: autograd.cat(xs), [(2, 3), (2, 4)], "(2, 3), (2, 4) may differ only along"),
        (lambda: autograd.cat([]), [], "cat: there is no tensor to join"),
        (autograd.cat, [(2, 3)], "cat: expected a list of Tensors"),
        (given(autograd.split, 0, [1, 1]), [(3,)], "axis 0 of (3,) does not divide into (1, 1)"),
        (given(autograd.split, 0, None, 2), [(3,)], "does not divide into 2 equal parts"),
        (given(autograd.split, 0, None), [(3,)], "split: expected parts or num_output"),
        (given(autograd.slice, [0], [1], [0], [0]), [(3,)], "and no step 0"),
        (given(autograd.gather, 0, [0, -4]), [(3,)], "gather: index -4 is not from -3 to 2"),
        (given(autograd.gather, 0, [0, [1]]), [(3,)], "gather: the indices must be numeric"),
        (lambda x, w: autograd.embedding(x + 3, w), [(2,), (3, 2)], "index 3 is not from 0 to 2"),
        (lambda x, w: autograd.embedding(x + 0.5, w), [(2,), (3, 2)], "must be whole, not 0.5"),
        (given(autograd.scatter_elements, [3], [1]), [(3,)], "index 3 is not from -3 to 2"),
        (given(autograd.scatter_elements, [0], [1, 2]), [(3,)], "(1,) and the updates (2,)"),
        (given(autograd.where, [1, 0]), [(3,), (3,)], "where: (3,) and (3,) and (2,) do not"),
        (given(autograd.tile, -1), [(3,)], "tile: the repeats must be at least 0, not -1"),
        (given(autograd.expand, (2,)), [(3,)], "expand: (3,) and (2,) do not broadcast"),
        (given(autograd.upsample, "linear", [2]), [(3,)], "must be 'nearest', not 'linear'"),
        (given(autograd.upsample, "nearest", [1.5]), [(3,)], "scales must be whole, not 1.5"),
        (given(autograd.pad, "wrap", [1, 1]), [(3,)], "or 'edge', not 'wrap'"),
        (given(autograd.pad, "edge", [1, 1]), [(3, 2)], "(3, 2) needs 4 pads, not (1, 1)"),
        (given(autograd.depth_to_space, 2), [(1, 6, 2, 2)], "4 must divide the channels of"),
        (given(autograd.space_to_depth, 2), [(1, 1, 2, 3)], "2 must divide the height and width"),
        (lambda x: autograd.onehot(0, x, 0, [0, 1]), [(2,)], "the depth must be at least 1"),
        (lambda x: autograd.onehot(2, x, 3, [0, 1]), [(2,)], "result for (2,) has no axis 2"),
        (lambda x: autograd.constant_of_shape(x - 1), [(2,)], "the lengths must be at least 0"),
        (lambda x: autograd.pooling_2d(None, x), [(2,)], "expected a PoolingHandle, not NoneType"),
        (
            lambda x: singa_wrap.PoolingHandle(x.data, (2, 2), (0, 1), (0, 0)),
            [(1, 1, 2, 2)],
            "PoolingHandle: the stride must be at least 1, not (0, 1)",
        ),
    ],
)
def test_bad_arguments(dev, function, shapes, complaint):
    def call():
        function(*(tensor.Tensor(shape, dev) for shape in shapes))
        dev.Sync()  # A GPU reports a bad index late.

    with pytest.raises(ArgumentError, match=re.escape(complaint)):
        call()
    assert_equal(autograd.exp(tensor.zeros((1,), dev)), [1])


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

"""Losses with given gradients, and the definitions that the exchange modes are held to."""

import math

import numpy as np

from singa import autograd, tensor


class _Given(autograd.Operator):
    def __init__(self, gradient):
        super().__init__()
        self.gradient = gradient

    def forward(self, loss, parameter):
        self.loss = loss
        return loss

    def backward(self, dy):
        gradient = self.gradient() if callable(self.gradient) else self.gradient
        return self.loss, tensor.from_numpy(gradient, self.loss.device()).data


def loss_with(parameters, gradients):
    """Backward yields these gradients, in this order. One may be a function, called in its turn."""
    loss = tensor.Tensor((1,), parameters[0].device)
    for parameter, gradient in reversed(list(zip(parameters, gradients, strict=True))):
        (loss,) = _Given(gradient)(loss, parameter)
    return loss


def normal(shapes, *seed):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def values(tensors):
    return [tensor.to_numpy(each) for each in tensors]


def flat(arrays):
    return np.concatenate([np.ravel(each) for each in arrays])


def groups_of(sizes, threshold):
    """Each group, as the positions of its elements in the flat vector of all tensors."""
    groups, small = [], np.arange(0)
    for positions in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]):
        if positions.size > threshold:
            groups.append(positions)
        elif (small := np.append(small, positions)).size > threshold:
            groups.append(small)
            small = np.arange(0)
    return groups + [small] * bool(small.size)


def selected(vector, spars, top):
    if not top:
        return np.where(np.abs(vector) >= spars, vector, 0)
    largest = np.argsort(-np.abs(vector), kind="stable")[: math.ceil(spars * vector.size)]
    return np.where(np.isin(np.arange(vector.size), largest), vector, 0)


def assert_identical(results):
    assert len({flat(result).tobytes() for result in results}) == 1, "the ranks' bits differ"

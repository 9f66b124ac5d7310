import copy
import operator
import pickle
import re

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal, parameter

from singa import autograd, device, tensor
from singa.errors import ArgumentError
from singa.tensor import Tensor, float16, float32, from_numpy, int32, to_numpy


def test_a_new_tensor_is_zeros_even_in_used_memory(dev):
    tensor.ones((2, 3), dev)
    t = Tensor([2, 3], dev)
    assert_equal(t, np.zeros((2, 3)))
    assert (t.shape, t.ndim(), t.size(), t.memsize(), t.device) == ((2, 3), 2, 6, 24, dev)
    assert (t.dtype, t.requires_grad, t.stores_grad, t.is_dummy()) == (float32, True, False, True)


def test_an_empty_tensor_is_built_up_by_assignment(dev):
    t, source = Tensor(), from_numpy(np.arange(3), dev)
    assert (t.is_empty(), t.size(), to_numpy(t).size) == (True, 0, 0)
    t.shape, t.device, t.dtype = source.shape, dev, int32
    assert (t.shape, t.device, t.dtype) == ((3,), dev, int32)
    t.data = source.data
    assert_equal(t, [0, 1, 2])


@pytest.mark.parametrize(
    ("given", "kept"), [("f8", "f4"), ("f4", "f4"), ("f2", "f2"), ("i8", "i4"), ("u1", "i4")]
)
def test_arrays_are_copied_both_ways(dev, given, kept):
    array = np.arange(6, dtype=given).reshape(2, 3).T
    t = from_numpy(array, dev)
    array[...] = to_numpy(t)[...] = 9
    assert_equal(t, [[0, 3], [1, 4], [2, 5]])
    assert to_numpy(t).dtype == kept


def test_views_share_storage_and_clones_do_not(dev):
    t = tensor.zeros((2, 3), dev)
    shared = t.copy(), t.reshape((6,)), t.T(), Tensor(data=t.data)
    apart = t.clone(), t.as_type(float32), t.T().contiguous(), tensor.to_host(t), copy.deepcopy(t)
    t += 1
    assert all(to_numpy(each).all() for each in shared)
    assert not any(to_numpy(each).any() for each in apart)


def test_a_transposed_view_keeps_its_logical_order(dev):
    array, axes = normal(2, 3, 1, 2, 4, 2), (4, 0, 5, 2, 1, 3)
    view, expected = from_numpy(array, dev).transpose(axes), array.transpose(axes)
    assert view.is_transpose() and not view.contiguous().is_transpose()
    assert to_numpy(view).flags.c_contiguous
    assert_equal(view.reshape((8, 12)), expected.reshape(8, 12))
    assert_equal(view.as_type(int32), expected.astype(np.int32))
    view.to_host()
    assert_equal(view, expected)
    view.to_device(dev)
    view.copy_from_numpy(np.arange(96))
    assert_equal(view, np.arange(96).reshape(expected.shape))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq"])
def test_operators_broadcast_as_numpys(dev, name):
    apply, a = getattr(operator, name), np.array([[1.5], [-2], [3.45]], np.float32)
    b, number = a[:2, 0], np.float32(3.45)
    assert_close(apply(from_numpy(a, dev), from_numpy(b, dev)), apply(a, b))
    assert_close(apply(from_numpy(a, dev), 3.45), apply(a, number))
    assert_close(apply(number, from_numpy(a, dev)), apply(number, a))


@pytest.mark.parametrize("apply", [operator.iadd, operator.isub, operator.imul, operator.itruediv])
def test_in_place_operators(dev, apply):
    expected = normal(3, 3)
    t = from_numpy(expected, dev)
    for ours, numpys in (2, 2), (from_numpy(normal(3), dev), normal(3)), (t.T(), expected.T):
        assert apply(t, ours) is t
        assert_close(t, apply(expected, numpys))


def test_integer_arithmetic(dev):
    a, b = from_numpy(np.array([-7, 2**30 + 1]), dev), from_numpy(np.array([2, 1]), dev)
    assert_equal(a / b, [-3, 2**30 + 1])
    assert [each.dtype for each in (a + b, a < b, a + 1, a * b.as_type("float"))] == [
        int32,
        int32,
        float32,
        float32,
    ]
    assert (a.as_type(float32) * b.as_type(float16)).dtype == float32


def test_division_by_zero_follows_ieee(dev):
    assert_equal(from_numpy(np.array([1.0, -1.0]), dev) / 0, [np.inf, -np.inf])


def test_tensors_are_true_and_hashed_by_identity():
    a, b = tensor.zeros((1,)), tensor.zeros((1,))
    assert a and len({a, b}) == 2
    assert operator.eq(a, None) is False


def test_random_fills(dev):
    dev.SetRandSeed(1)
    t = Tensor((10000,), dev)
    values = to_numpy(t.gaussian(3, 2))
    assert_close([values.mean(), values.std()], [3, 2], atol=0.08)  # Four standard errors.
    flat = to_numpy(t.uniform(-1, 3))
    assert -1 <= flat.min() < -0.99 and 2.99 < flat.max() <= 3
    assert_close(np.bincount(to_numpy(t.bernoulli(0.2)).astype(int)), [8000, 2000], atol=160)
    dev.SetRandSeed(1)
    assert_equal(t.gaussian(3, 2), values)


def test_a_pickled_tensor_is_a_leaf_with_the_same_values():
    y = pickle.loads(pickle.dumps(autograd.relu(parameter([-1.0, 2.0]))))
    assert repr(y) == "[0. 2.], float32"
    assert isinstance(y.creator, autograd.Dummy)
    assert y.device is device.create_cpu_device()


def test_pending_work_is_waited_for_once_before_any_access(dev):
    t = tensor.zeros((2,), dev)

    class Work:
        def wait(self):
            operator.iadd(t, 1)

    t.data.storage.defer(Work())
    assert_equal(t.reshape((1, 2)) * 3, [[3, 3]])
    assert_equal(t, [1, 1])


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda t: Tensor((2, -1)), "shape (2, -1) has a negative length"),
        (lambda t: Tensor((2.5,)), "sequence of integers, not (2.5,)"),
        (lambda t: Tensor((2,), "cuda"), "'cuda' is not a device"),
        (lambda t: t.to_device(0), "0 is not a device"),
        (lambda t: t.reshape((4,)), "(2, 3) has 6 elements but (4,) has 4"),
        (lambda t: t.transpose((0, 0)), "(0, 0) is not an order of the axes of (2, 3)"),
        (lambda t: t.copy_from_numpy(np.ones(5)), "has 5 elements but the tensor (2, 3) has 6"),
        (lambda t: t.copy_from_numpy(np.full(6, "a")), "cannot copy <U1 values"),
        (lambda t: t.copy_data(tensor.ones((5,))), "(5,) and (2, 3) differ in size"),
        (lambda t: t.copy_from([1] * 6), "expected a Tensor, not list"),
        (lambda t: from_numpy(np.array([2**31])), "are not int32"),
        (lambda t: t.as_type(int32).copy_from_numpy(np.full(6, np.nan)), "are not int32"),
        (lambda t: t + t.T(), "(2, 3) and (3, 2) do not broadcast"),
        (lambda t: operator.iadd(t, tensor.ones((2, 2, 3), t.device)), "does not fit in (2, 3)"),
        (lambda t: to_numpy(np.ones(1)), "expected a Tensor, not ndarray"),
    ],
)
def test_bad_arguments(dev, misuse, complaint):
    with pytest.raises(ArgumentError, match=re.escape(complaint)):
        misuse(Tensor((2, 3), dev))


def test_bad_types():
    with pytest.raises(TypeError, match=r"is not tensor\.float32"):
        Tensor((1,), dtype=np.float32)
    with pytest.raises(TypeError, match="a tensor or a number, not str"):
        Tensor((1,)) + "1"

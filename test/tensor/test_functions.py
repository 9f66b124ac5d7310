"""The functions and operators of `singa.tensor`, against NumPy."""

import operator
import pickle
import re

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal

from singa import singa_wrap, tensor
from singa.errors import ArgumentError
from singa.tensor import Tensor, float16, float32, from_numpy, int32

VECTOR, MATRIX, CUBE = normal(4), normal(3, 4), normal(2, 3, 4)
POSITIVE = np.abs(MATRIX) + 0.5


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


FUNCTIONS = {
    **{
        name: (getattr(tensor, name), getattr(np, name), [MATRIX])
        for name in ("abs", "ceil", "exp", "sign", "square", "tanh", "zeros_like", "ones_like")
    },
    "log": (tensor.log, np.log, [POSITIVE]),
    "sqrt": (tensor.sqrt, np.sqrt, [POSITIVE]),
    "sigmoid": (tensor.sigmoid, lambda x: 1 / (1 + np.exp(-x)), [MATRIX]),
    "softmax": (tensor.softmax, softmax, [MATRIX]),
    "softmax of a vector": (tensor.softmax, softmax, [VECTOR]),
    **{
        name: (getattr(tensor, name), getattr(operator, name), [POSITIVE, VECTOR])
        for name in ("add", "sub", "pow", "lt", "le", "gt", "ge", "eq")
    },
    "eltwise_mult": (tensor.eltwise_mult, operator.mul, [VECTOR, MATRIX]),
    "div": (tensor.div, operator.truediv, [VECTOR, POSITIVE]),
    "-x": (operator.neg, operator.neg, [MATRIX]),
    "x ** y": (operator.pow, operator.pow, [POSITIVE, VECTOR]),
    "2 ** x": (lambda x: 2**x, np.exp2, [MATRIX]),
    "x // y": (operator.floordiv, operator.floordiv, [CUBE, POSITIVE]),
    "x @ y": (operator.matmul, operator.matmul, [CUBE, MATRIX.T]),
    "mult by a vector": (tensor.mult, operator.matmul, [MATRIX, VECTOR]),
    "mult broadcast": (tensor.mult, operator.matmul, [normal(2, 1, 3, 4), normal(5, 4, 2)]),
    "mult unscaled": (lambda a, b: tensor.mult(a, b, alpha=2), np.matmul, [MATRIX, VECTOR]),
    "sum": (tensor.sum, lambda x: x.sum().reshape(1, 1), [CUBE]),
    "sum of a vector": (lambda x: tensor.sum(x, 0), lambda x: x.sum().reshape(1, 1), [VECTOR]),
    "sum of an axis": (lambda x: tensor.sum(x, -1), lambda x: x.sum(-1), [CUBE]),
    "sum of two": (lambda x: tensor.sum(x, (0, 2)), lambda x: x.sum((0, 2)), [CUBE]),
    "sum_rows": (tensor.sum_rows, lambda x: x.sum(0, keepdims=True), [MATRIX]),
    "sum_columns": (tensor.sum_columns, lambda x: x.sum(1, keepdims=True), [MATRIX]),
    "average": (lambda x: tensor.average(x, 1), lambda x: x.mean(1), [MATRIX]),
    "einsum": (
        lambda *xs: tensor.einsum("kij,ij->jk", *xs),
        lambda *xs: np.einsum("kij,ij->jk", *xs),
        [CUBE, MATRIX],
    ),
    "tensordot": (tensor.tensordot, np.tensordot, [CUBE, normal(3, 4, 5)]),
    "tensordot of all": (tensor.tensordot, lambda a, b: [[np.vdot(a, b)]], [MATRIX, POSITIVE]),
    "tensordot of none": (lambda x: tensor.tensordot(x, x, 0), lambda x: np.outer(x, x), [VECTOR]),
    "tensordot of pairs": (
        lambda *xs: tensor.tensordot(*xs, ([2, 0], [0, -1])),
        lambda *xs: np.tensordot(*xs, ([2, 0], [0, -1])),
        [CUBE, normal(4, 5, 2)],
    ),
    "repeat": (lambda x: tensor.repeat(x, 2), lambda x: x.repeat(2), [MATRIX]),
    "repeat each": (lambda x: x.repeat((2, 0, 1), -2), lambda x: x.repeat((2, 0, 1), 1), [CUBE]),
    "concatenate": (
        lambda *xs: tensor.concatenate(xs, -1),
        lambda *xs: np.hstack(xs),
        [MATRIX, normal(3, 1)],
    ),
    "contiguous": (tensor.contiguous, np.copy, [CUBE]),
    "an integer keeps its axis": (lambda x: x[-1, np.int64(1)], lambda x: x[1:, 1:2], [CUBE]),
    "slices": (lambda x: x[:, 1:, :-1], lambda x: x[:, 1:, :-1], [CUBE]),
    "a stop of 0 and a step": (lambda x: x[1:0, ::2], lambda x: x[1:, ::2], [MATRIX]),
    "backwards": (lambda x: x[::-1, -1:0:-2], lambda x: x[::-1, -1:0:-2], [MATRIX]),
    "dots and a new axis": (lambda x: x[None, ..., 1], lambda x: x[None, :, 1:2], [MATRIX]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(dev, name):
    ours, numpys, arrays = FUNCTIONS[name]
    result = ours(*(from_numpy(each.T, dev).T() for each in arrays))
    assert_close(result, numpys(*arrays))
    assert (result.dtype, result.device, result.origin) == (float32, dev, None)
    assert ours(*(from_numpy(each.astype(np.float16), dev) for each in arrays)).dtype == float16


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda m, v, out: tensor.add(m, v, out), MATRIX + VECTOR),
        (lambda m, v, out: tensor.div(m, 2, ret=out), MATRIX / 2),
        (lambda m, v, out: tensor.pow(m, 2, out), MATRIX**2),
        (lambda m, v, out: tensor.softmax(m, out), softmax(MATRIX)),
        (lambda m, v, out: tensor.sum(m.reshape((1, 3, 4)), 0, out), MATRIX),
        (lambda m, v, out: tensor.axpy(2, m, out), POSITIVE + 2 * MATRIX),
        (lambda m, v, out: tensor.add_row(2, v, 3, out), 2 * VECTOR + 3 * POSITIVE),
        (
            lambda m, v, out: tensor.add_column(2, v[:3], 0, out),
            2 * VECTOR[:3, None] * [1, 1, 1, 1],
        ),
        (
            lambda m, v, out: tensor.mult(m[:, :3], m, out, 2, 3),
            2 * MATRIX[:, :3] @ MATRIX + 3 * POSITIVE,
        ),
        (
            lambda m, v, out: tensor.mult(m[:, :3], m, out.set_value(np.nan)),
            MATRIX[:, :3] @ MATRIX,
        ),
        (lambda m, v, out: tensor.bernoulli(1, out), np.ones((3, 4))),
        (lambda m, v, out: tensor.gaussian(2, 0, out), np.full((3, 4), 2)),
        (lambda m, v, out: tensor.uniform(3, 3, out), np.full((3, 4), 3)),
    ],
)
def test_a_destination_is_written_and_returned(dev, call, expected):
    out = from_numpy(POSITIVE.T, dev).T()
    assert call(from_numpy(MATRIX, dev), from_numpy(VECTOR, dev), out) is out
    assert_close(out, expected)


@pytest.mark.parametrize(
    ("verb", "apply"), [("add", np.add), ("mult", np.multiply), ("div", np.divide)]
)
def test_rows_and_columns(dev, verb, apply):
    m = from_numpy(MATRIX, dev)
    assert getattr(m, f"{verb}_row")(from_numpy(VECTOR.reshape(2, 2), dev)) is None
    getattr(m, f"{verb}_column")(from_numpy(VECTOR[:3], dev))
    assert_close(m, apply(apply(MATRIX, VECTOR), VECTOR[:3, None]))


def test_copying_a_range(dev):
    target = tensor.zeros((3, 2), dev).T()
    tensor.copy_data_to_from(target, from_numpy(np.arange(6).reshape(2, 3)).T(), 3, 2, 1)
    assert_equal(target, [[0, 0, 3], [1, 4, 0]])


def test_integers(dev):
    a, b = from_numpy([-7, 2**30 + 1], dev), from_numpy([2, 2**30], dev)
    exact = -a, tensor.abs(a), tensor.sum(a), a[1], a.repeat(2, 0), a @ (b > a)
    assert {each.dtype for each in exact} == {int32}
    assert [np.asarray(each).flat[-1] for each in exact] == [
        -(2**30) - 1, 2**30 + 1, 2**30 - 6, 2**30 + 1, 2**30 + 1, -7,
    ]  # fmt: skip
    assert {each.dtype for each in (a // b, a // 2, a**2, tensor.sqrt(b))} == {float32}
    assert_equal(a // b, [-4, 1])


def test_pythons_protocols(dev):
    m = from_numpy(MATRIX, dev)
    assert (len(m), len(Tensor()), bool(Tensor())) == (3, 0, True)
    assert [row.shape for row in m] == [(1, 4)] * 3
    assert float(m[1, 2]) == MATRIX[1, 2]
    assert np.asarray(m, np.float64).dtype == np.float64
    np.asarray(m)[...] = 0
    assert_equal(np.asarray(m), MATRIX)
    average = tensor.average(from_numpy(VECTOR, dev))
    assert type(average) is float and average == pytest.approx(VECTOR.mean())


@pytest.mark.parametrize("dtype", [float32, float16, int32])
def test_pickling_keeps_values_type_device_and_flags(dev, dtype):
    t = Tensor(device=dev, dtype=dtype, data=np.arange(6).reshape(2, 3)).T()
    t.name, t.requires_grad, t.stores_grad = "w", False, True
    twin = pickle.loads(pickle.dumps(t))
    assert_equal(twin, [[0, 3], [1, 4], [2, 5]])
    assert (twin.dtype, twin.device.id()) == (dtype, dev.id())
    assert (twin.name, twin.requires_grad, twin.stores_grad) == ("w", False, True)


def test_random_is_uniform_below_one(dev):
    dev.SetRandSeed(0)
    values = np.asarray(tensor.random((1000,), dev))
    assert 0 <= values.min() < 0.01 and 0.99 < values.max() < 1


def test_a_raw_result_is_wrapped_and_shared(dev):
    t = tensor.ones((2, 3), dev)
    view = tensor._call_singa_func(singa_wrap.DefaultTranspose, t.data)
    t += 1
    assert_equal(view, np.full((3, 2), 2))


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda t: t[2], "indexing: 2 is empty or outside an axis of (2, 3)"),
        (lambda t: t[-3], "-3 is empty or outside"),
        (lambda t: t[:, 1:1], "slice(1, 1, None) is empty"),
        (lambda t: t[:3], "slice(None, 3, None) is empty or outside"),
        (lambda t: t[0, 0, 0], "(2, 3) does not have 3 axes"),
        (lambda t: t[[0]], "an integer or a slice of them, not [0]"),
        (lambda t: t[[0]], "an integer or a slice of them, not [0]"),
        (lambda t: t[::0], "is empty or outside"),
        (float, "float: the tensor must be one number, not of shape (2, 3)"),
        (lambda t: np.asarray(t, np.float64, copy=False), "without a copy"),
        (lambda t: t @ t, "matmul: (2, 3) has 3 columns but (2, 3) has 2 rows"),
        (lambda t: t.reshape((-1, 2)), "has a negative length"),
        (lambda t: t.transpose((0,)), "(0,) is not an order of the axes"),
        (lambda t: t.repeat(-1, 0), "each an integer from 0, not -1"),
        (lambda t: t.repeat((1, 2), 1), "expected one count or 3"),
        (lambda t: tensor.repeat(t, (1, 2)), "the counts (1, 2) need an axis"),
        (lambda t: t.add_row(t), "add_row: the vector for (2, 3) must have 3 elements"),
        (lambda t: t.set_value("1"), "set_value: the value must be numeric, not '1'"),
        (lambda t: t.gaussian(0, -1), "gaussian: the std must be at least 0, not -1"),
        (lambda t: t.bernoulli(2), "bernoulli: the p must be from 0 to 1, not 2"),
        (lambda t: tensor.exp(np.ones(1)), "exp: expected a Tensor, not ndarray"),
        (lambda t: tensor.sum(t, 2), "sum: shape (2, 3) has no axis 2"),
        (lambda t: tensor.sum(t, 0, t), "sum: the result of shape (3,) does not fit in (2, 3)"),
        (tensor.average, "average: shape (2, 3) needs an axis"),
        (lambda t: tensor.mult(t, t.T(), t), "mult: a product of shape (2, 2) does not fit"),
        (lambda t: tensor.axpy(1, t, t[0]), "axpy: the addend of shape (2, 3) does not fit"),
        (lambda t: tensor.einsum("ij,ij", t, t), "subscripts with '->' and two tensors"),
        (lambda t: tensor.einsum("ij->i", t), "not 'ij->i' and 1"),
        (lambda t: tensor.einsum("ij,jk->ik", t, t), "does not suit (2, 3) and (2, 3)"),
        (lambda t: tensor.tensordot(t, t, 1), "axes (1,) of (2, 3) and (0,) of (2, 3) do not"),
        (lambda t: tensor.concatenate([t, t.T()], 0), "(2, 3), (3, 2) may differ only along"),
        (lambda t: tensor.copy_data_to_from(t, t, 4, 3), "(2, 3) has no 4 elements from 3 on"),
        (tensor.from_raw_tensor, "from_raw_tensor: expected a raw tensor"),
    ],
)
def test_bad_arguments(dev, misuse, complaint):
    t = tensor.ones((2, 3), dev)
    with pytest.raises(ArgumentError, match=re.escape(complaint)):
        misuse(t)
    assert_equal(t + 1, np.full((2, 3), 2))


@pytest.mark.parametrize(
    "function", [operator.add, operator.floordiv, tensor.mult, tensor.tensordot, Tensor.add_row]
)
@pytest.mark.parametrize(
    "dev", ["numpy", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_operands_on_two_devices(dev, function):
    with pytest.raises(ArgumentError, match="move one with to_device"):
        function(tensor.ones((1, 1), dev), tensor.ones((1, 1)))


def test_what_singa_refuses_with_other_exceptions():
    t = tensor.ones((2,))
    with pytest.raises(TypeError, match="'double' is not"):
        t.as_type("double")
    with pytest.raises(TypeError, match="item assignment"):
        t[0] = 1
    with pytest.raises(NotImplementedError, match="inplace=False"):
        t.uniform(0, 1, inplace=False)


def test_a_comparison_of_one_element_has_its_value():
    zero, one = tensor.zeros((1,)), tensor.ones((1, 1))
    assert zero and zero < one and zero <= 0 and zero == 0 and zero != 1 and tensor.gt(one, 0)
    assert not (zero > one or zero >= 1 or zero == 1 or zero != 0 or tensor.lt(one, 0))
    assert min(zero, one) is zero is min(one, zero)


def test_not_equal_gives_a_mask():
    ids = tensor.from_numpy(np.int32([5, 0, 2]))
    assert tensor.to_numpy(ids != 0).tolist() == [1, 0, 1]
    assert tensor.to_numpy(ids != tensor.from_numpy(np.int32([5, 1, 2]))).tolist() == [0, 1, 0]
    assert ids != tensor.zeros((2,)) and (ids != ids) is False

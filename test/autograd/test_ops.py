"""Every operator against PyTorch, and against finite differences, which need no PyTorch."""

import itertools

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, computed, gradients, normal, parameter
from support.devices import require_module
from support.operators import OPS, given

from singa import autograd, tensor
from singa.errors import ArgumentError

A, B = np.array([[0, 1, -2], [3, 0, 0]], np.float32), np.array([0, 1, 4], np.float32)
CONSTANTS = {
    "less": (autograd.less, [A, B], A < B),
    "greater": (autograd.greater, [A, B], A > B),
    "equal": (autograd.equal, [A, B], A == B),
    "and": (autograd._and, [A, B], np.logical_and(A, B)),
    "or": (autograd._or, [A, B], np.logical_or(A, B)),
    "xor": (autograd._xor, [A, B], np.logical_xor(A, B)),
    "not": (autograd._not, [A], A == 0),
    "shape": (autograd.shape, [A], np.int32([2, 3])),
    "nonzero": (autograd.nonzero, [A], np.int32([[0, 0, 1], [1, 2, 0]])),
    "constant_of_shape": (given(autograd.constant_of_shape, 1.5), [[2, 1]], [[1.5], [1.5]]),
    "cast to integers": (given(autograd.cast, tensor.int32), [[-1.7, 2.9]], np.int32([-1, 2])),
    "onehot": (
        lambda x: autograd.onehot(-1, x, np.float32([3]), [2, 5]),
        [[0.0, -1.0, 7.0]],
        [[5, 2, 2], [2, 2, 5], [2, 2, 2]],
    ),
    "onehot inside": (
        lambda x: autograd.onehot(1, x, 2, [0, 1]),
        [[[0, 1, 1]]],
        [[[1, 0, 0], [0, 1, 1]]],
    ),
}


@pytest.fixture(params=OPS)
def op(request):
    return OPS[request.param]


def several(results):
    return results if isinstance(results, tuple) else (results,)


def run(op, inputs):
    """One tensor, even of an operator that has several outputs."""
    y = op.ours(*inputs)
    return autograd.cat([autograd.reshape(each, (-1,)) for each in y]) if type(y) is tuple else y


def differentiate(op, inputs):
    y = run(op, inputs)
    dy = normal(*y.shape)
    return computed(y), dy, gradients(y, dy, *inputs)


def test_the_tables_have_every_operator():
    calls = [(op.ours, op.inputs()) for op in OPS.values()]
    calls += [(function, inputs) for function, inputs, _ in CONSTANTS.values()]
    tested = {
        type(several(function(*map(tensor.from_numpy, inputs)))[0].creator)
        for function, inputs in calls
    }
    public = [getattr(autograd, name) for name in autograd.__all__]
    operators = {each for each in public if type(each) is type and hasattr(each, "backward")}
    # The recurrent operator has tests of its own.
    assert operators - tested == {autograd.Operator, autograd.Dummy, autograd._RNN}


@pytest.mark.parametrize("name", CONSTANTS)
def test_operators_without_a_gradient(dev, name):
    function, inputs, expected = CONSTANTS[name]
    y = function(*(parameter(each, dev) for each in inputs))
    assert_equal(y, expected)
    assert y.dtype == (tensor.int32 if np.asarray(expected).dtype == np.int32 else tensor.float32)
    weight = parameter([2.0], dev)
    assert list(autograd.gradients(autograd.reduce_sum(autograd.mul(y, weight)))) == [weight]


def test_against_torch(dev, op):
    torch = require_module("torch")
    y, dy, dxs = differentiate(op, [parameter(each, dev) for each in op.inputs()])
    twins = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in op.inputs()]
    expected = op.theirs(torch.nn.functional, *twins)
    if isinstance(expected, tuple):
        expected = torch.cat([each.flatten() for each in expected])
    assert_close(y, expected.detach().numpy())
    expected.backward(torch.tensor(dy, dtype=torch.float64))
    for dx, twin in zip(dxs, twins, strict=True):
        assert_close(dx, twin.grad.numpy())


def test_against_finite_differences(dev, op):
    step = 4e-3  # Too short to carry a `spaced` value past another, or past zero.
    arrays = op.inputs()
    _, dy, dxs = differentiate(op, [parameter(each, dev) for each in arrays])

    def moved(index, shift):
        inputs = [each + shift if i == index else each for i, each in enumerate(arrays)]
        y = run(op, [tensor.from_numpy(each, dev) for each in inputs])
        return np.sum(tensor.to_numpy(y) * dy.astype(np.float64))

    for index, dx in enumerate(dxs):
        for seed in range(2):
            direction = np.sign(normal(*dx.shape, seed=seed + 1))
            slope = (moved(index, step * direction) - moved(index, -step * direction)) / (2 * step)
            # A random direction's slope is about the gradient's norm.
            assert abs(slope - np.sum(dx * direction)) <= 2e-3 * np.linalg.norm(dx)


def transposed(array, dev):
    return tensor.from_numpy(array.T, dev).T()


def channels_last(array, dev):
    axes = np.roll(range(array.ndim), 1) if array.ndim != 4 else (0, 3, 1, 2)
    return tensor.from_numpy(array.transpose(np.argsort(axes)), dev).transpose(axes)


@pytest.mark.parametrize("layout", [transposed, channels_last])
def test_layout_of_the_inputs_does_not_matter(dev, op, layout):
    y, _, dxs = differentiate(op, [parameter(each, dev) for each in op.inputs()])
    views = [layout(each, dev) for each in op.inputs()]
    for view in views:
        view.stores_grad = True
    y_of_views, _, dxs_of_views = differentiate(op, views)
    for actual, expected in zip([y_of_views, *dxs_of_views], [y, *dxs], strict=True):
        assert_close(actual, expected)


def test_float16_is_kept(dev, op):
    halves = [each.astype(np.float16) for each in op.inputs()]
    y, _, dxs = differentiate(op, [parameter(each, dev) for each in halves])
    exact_y, _, exact_dxs = differentiate(op, [parameter(each.astype("f"), dev) for each in halves])
    for actual, expected in zip([y, *dxs], [exact_y, *exact_dxs], strict=True):
        assert actual.dtype == np.float16
        assert_close(
            actual, expected, rtol=0, atol=8 * np.finfo(np.float16).eps * abs(expected).max()
        )


def test_backward_by_hand_gives_every_gradient_and_writes_to_nothing(dev, op):
    inputs = [tensor.from_numpy(each, dev) for each in op.inputs()]
    ys = several(op.ours(*inputs))
    dys = [tensor.from_numpy(normal(*y.shape), dev) for y in ys]
    before = [computed(each) for each in (*ys, *dys, *inputs)]
    operator = ys[0].creator
    dxs = operator.backward(*(dy.data for dy in dys))
    if isinstance(operator, autograd.Embedding):
        indices, dxs = dxs
        assert indices.shape() == ys[0].shape[:-1]
    assert isinstance(dxs, tuple) == (len(inputs) > 1)
    assert [dx.shape() for dx in several(dxs)] == list(op.shapes)
    for now, earlier in zip([*ys, *dys, *inputs], before, strict=True):
        assert_equal(now, earlier)


def test_a_gradient_of_the_wrong_shape_is_refused(op):
    ys = several(op.ours(*map(tensor.from_numpy, op.inputs())))
    with pytest.raises(ArgumentError, match=r"the gradient is \(7, 11\)"):
        ys[0].creator.backward(*(tensor.ones((7, 11)).data for _ in ys))


def test_an_odd_input_gives_a_result_or_our_own_error(op):
    shapes = (), (0,), (2, 0), (2, 0, 3, 3), (7,), (2, 1, 2, 1, 2)
    for shape, index in itertools.product(shapes, range(len(op.shapes))):
        inputs = [parameter(each) for each in op.inputs()]
        inputs[index] = tensor.Tensor(shape, stores_grad=True)
        try:
            ys = several(op.ours(*inputs))
        except ArgumentError:
            continue
        dxs = several(ys[0].creator.backward(*(y.data for y in ys)))
        assert [dx.Size() for dx in dxs] == [each.size() for each in inputs]

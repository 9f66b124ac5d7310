"""Views, in-place writes and broadcasting, on drawn shapes and layouts, against NumPy."""

import operator

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.arrays import assert_close, assert_equal, gradients, normal

from singa import autograd, tensor

drawn = settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
shapes = arrays.array_shapes(max_dims=5, max_side=3)
pairs = arrays.mutually_broadcastable_shapes(num_shapes=2, min_dims=1, max_dims=4, max_side=3)
IN_PLACE = st.sampled_from([operator.iadd, operator.isub, operator.imul])


def orders(rank):
    return st.permutations(range(rank))


def in_any_layout(data, array, dev):
    order = data.draw(orders(array.ndim))
    return tensor.from_numpy(array.transpose(order), dev).transpose(np.argsort(order))


@drawn
@given(shapes, st.data())
def test_a_write_shows_in_every_view_and_in_no_copy(dev, shape, data):
    """NumPy's views of one array stand beside ours of one tensor, through any steps."""
    base = normal(*shape)
    twins = [(tensor.from_numpy(base, dev), base)]
    for seed in range(6):
        ours, numpys = twins[data.draw(st.integers(0, len(twins) - 1))]
        match data.draw(st.sampled_from(["transpose", "reshape", "index", "update", "refill"])):
            case "transpose":
                order = data.draw(orders(numpys.ndim))
                twins.append((ours.transpose(order), numpys.transpose(order)))
            case "reshape":
                dims = data.draw(st.permutations(numpys.shape))
                twins.append((ours.reshape(dims), np.ascontiguousarray(numpys).reshape(dims)))
            case "index":
                start = data.draw(st.integers(-len(numpys), len(numpys) - 1))
                twins.append((tensor.contiguous(ours[start:]), numpys[start:].copy()))
            case "update":
                update, operand = data.draw(IN_PLACE), normal(numpys.shape[-1], seed=seed)
                update(ours, tensor.from_numpy(operand, dev))
                update(numpys, operand)
            case "refill":
                values = normal(numpys.size, seed=seed)
                ours.copy_from_numpy(values)
                numpys[...] = values.reshape(numpys.shape)
    for ours, numpys in twins:
        assert_equal(ours, numpys)


@drawn
@given(st.integers(1, 4), st.integers(1, 3), IN_PLACE, st.data())
def test_an_operand_may_be_a_view_of_the_target(dev, rank, side, update, data):
    array, order = normal(*[side] * rank), data.draw(orders(rank))
    t = in_any_layout(data, array, dev)
    assert_equal(update(t, t.transpose(order)), update(array, array.transpose(order).copy()))


@drawn
@given(pairs, st.sampled_from(["add", "sub", "mul", "truediv", "lt", "ge"]), st.data())
def test_operators_broadcast_both_ways(dev, pair, name, data):
    apply = getattr(operator, name)
    a, b = (normal(*shape, seed=seed) for seed, shape in enumerate(pair.input_shapes))
    assert_close(apply(in_any_layout(data, a, dev), in_any_layout(data, b, dev)), apply(a, b))


@drawn
@given(pairs, st.data())
def test_a_gradient_sums_over_every_place_that_an_element_was_broadcast_to(dev, pair, data):
    values = [normal(*shape, seed=seed) for seed, shape in enumerate(pair.input_shapes)]
    inputs, dy = [in_any_layout(data, each, dev) for each in values], normal(*pair.result_shape)
    for each in inputs:
        each.stores_grad = True
    found = gradients(autograd.mul(*inputs), dy, *inputs)
    for dx, own, other in zip(found, values, values[::-1], strict=True):
        places = np.broadcast_to(np.arange(own.size).reshape(own.shape), dy.shape)
        assert_close(dx, np.bincount(places.ravel(), (dy * other).ravel()).reshape(own.shape))

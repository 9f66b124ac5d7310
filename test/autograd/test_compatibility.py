"""What programs of either era count on, and the faults of SINGA's that are not reproduced."""

import pickle

import cloudpickle
import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, gradients, normal, parameter

from singa import autograd, layer, singa_wrap, tensor
from singa.tensor import from_numpy, from_raw_tensor, to_numpy

# The module.


def test_the_module_travels_by_name():
    assert pickle.loads(cloudpickle.dumps(autograd)) is autograd


def test_the_module_lists_and_serves_all_its_names():
    assert {"training", "Layer", "LSTM", "relu"} <= set(dir(autograd))
    assert all(hasattr(autograd, name) for name in dir(autograd))
    assert (autograd.MaxPool1d, autograd.RNN_Base) == (layer.MaxPool1d, layer.RNN_Base)
    imported = {}
    exec("from singa.autograd import *", imported)
    assert (imported["gemm"], imported["Conv2d"]) == (autograd.gemm, layer.Conv2d)
    assert "operator" not in imported


# The graph.


def test_src_describes_each_input():
    autograd.training = False
    x, w = tensor.ones((1, 1)), parameter([[2.0]])
    h = autograd.matmul(x, w)
    operator = autograd.add(h, x).creator
    assert operator.src == [(h.creator, id(h), None, False), (x.creator, id(x), None, False)]
    leaf, identity, stored, stores_grad = h.creator.src[1]
    assert (identity, stores_grad) == (id(w), True) and stored is w
    assert (type(leaf), leaf.src, leaf.shape, leaf.name) == (autograd.Dummy, [], (1, 1), w.name)
    operator_uses, tensor_uses = autograd.infer_dependency(operator)
    assert operator_uses == {h.creator: 1, x.creator: 2, w.creator: 1}
    assert tensor_uses == {id(h): 1, id(x): 2, id(w): 1}


def test_names():
    count = autograd.Operation.op_count
    _, y = autograd.split(tensor.ones((2,)), 0, [1, 1])
    assert (y.name, y.creator.grad_name(1)) == (f"Split#{count}:1", f"Split#{count}:1_g")
    assert autograd.Operation.op_count == count + 1


def test_an_operator_used_twice_keeps_both_calls(dev):
    x, exp = parameter([0.5], dev), autograd.Exp()
    (inner,) = exp(x)
    (outer,) = exp(inner)
    assert_close(autograd.gradients(outer)[x], np.exp([0.5 + np.exp(0.5)]))
    assert [each.creator.src[0][1] for each in (inner, outer)] == [id(x), id(inner)]


def test_a_pickled_operator_keeps_its_settings_and_no_graph():
    elu = autograd.Elu(0.5)
    elu(parameter([1.0]))
    twin = pickle.loads(pickle.dumps(elu))
    assert (twin.alpha, twin.src) == (0.5, [])


def test_gradients_hold_a_parameter_and_its_id():
    a = parameter([3.0])
    found = autograd.gradients(autograd.exp(a))
    assert a in found and id(a) in found and found.get(id(a)) is found[a]
    assert found.get(tensor.ones((1,))) is None


class Double(autograd.Operator):
    """In SINGA's manner: on raw tensors, and writing to the gradient that it is given."""

    def forward(self, x):
        return singa_wrap.MultFloat(x, 2.0)

    def backward(self, dy):
        dy *= 2.0
        return dy


def test_a_programs_operator_may_overwrite_a_shared_gradient(dev):
    a, b = parameter([1.0], dev), parameter([1.0], dev)
    found = autograd.gradients(autograd.add(Double()(a)[0], Double()(b)[0]))
    assert [float(found[each]) for each in (a, b)] == [2, 2]


def test_an_operator_may_be_driven_without_a_graph(dev):
    x, tanh = from_numpy(normal(3), dev), autograd.Tanh()
    y = tanh.forward(x.data).to_array()
    assert_close(tanh.backward(x.data).to_array(), (1 - y * y) * normal(3))


def test_backward_by_hand_takes_a_number_or_other_unit_axes(dev):
    y = autograd.reduce_mean(tensor.ones((2, 2), dev))
    for dy in 2.0, tensor.ones((1,), dev).set_value(2).data:
        assert_equal(y.creator.backward(dy).to_array(), np.full((2, 2), 0.5))


def test_gradients_pass_between_float16_and_float32(dev):
    half, single = parameter(np.float16([2]), dev), parameter([3.0], dev)
    as_bf16 = autograd.cast(single, tensor.float16)
    loss = autograd.mul(autograd.mul(autograd.relu(half), as_bf16), single)
    found = autograd.gradients(loss)
    assert (loss.dtype, found[half].dtype) == (tensor.float32, tensor.float16)
    assert [float(found[half]), float(found[single])] == [9, 12]


@pytest.mark.gpu
@pytest.mark.parametrize("dev", ["cuda"], indirect=True)
def test_an_operator_moves_host_inputs_to_the_gpu(dev):
    on_host = tensor.ones((2,))
    assert_equal(autograd.sub(on_host, tensor.ones((2,), dev)), [0, 0])
    assert on_host.device is dev


def test_broadcasting_helpers(dev):
    assert autograd.axis_helper((2, 3, 1, 4), (3, 1, 1)) == (0, 3)
    summed = autograd.back_broadcast((2, 3, 4), (3, 1), tensor.ones((2, 3, 4), dev).data)
    assert_equal(autograd.ctensor2numpy(summed), np.full((3, 1), 8))


# Single operators.


@pytest.mark.parametrize("name", ["less", "greater", "equal", "_and", "_or", "_xor"])
def test_logic_has_no_gradient(name):
    x = tensor.ones((1,))
    with pytest.raises(AssertionError, match="has no gradient"):
        getattr(autograd, name)(x, x).creator.backward(x.data)


def test_the_backward_of_shape_is_a_list():
    assert autograd.shape(tensor.ones((4,))).creator.backward(tensor.ones((3, 2)).data) == [3, 2]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("add", [-5, 2**30 + 2]), ("sub", [-9, 2**30]), ("mul", [-14, 2**30 + 1]),
     ("div", [-3, 2**30 + 1]), ("pow", [49, 2**30 + 1]), ("max", [2, 2**30 + 1])],
)  # fmt: skip
def test_integers_stay_exact_integers(dev, name, expected):
    y = getattr(autograd, name)(from_numpy([-7, 2**30 + 1], dev), from_numpy([2, 1], dev))
    assert y.dtype == tensor.int32
    assert_equal(y, expected)


@pytest.mark.parametrize("extremum", [autograd.max, autograd.min])
def test_a_tie_goes_to_the_earliest_argument(dev, extremum):
    xs = [parameter([1.0], dev) for _ in range(3)]
    assert_equal(gradients(extremum(*xs), [5.0], *xs), [[5], [0], [0]])


@pytest.mark.parametrize(
    ("call", "shape", "expected"),
    [
        (lambda x: autograd.unsqueeze(x, [2, 4, 5]), (3, 2), (3, 2, 1, 1, 1)),
        (lambda x: autograd.unsqueeze(x, axis=[0]), (3,), (1, 3)),
        (lambda x: autograd.unsqueeze(x, 1), (3, 2), (3, 1, 2)),
        (autograd.unsqueeze, (3,), (3, 1)),
        (lambda x: autograd.squeeze(x, []), (1, 1), (1,)),
        (lambda x: autograd.Flatten(start_axis=2)(x)[0], (2, 3, 4), (6, 4)),
        (lambda x: autograd.reshape(a=x, shape=[3, 2]), (6,), (3, 2)),
        (lambda x: autograd.reshape(x=x, shape=np.float32([-1, 2])), (6,), (3, 2)),
        (lambda x: autograd.add_all(x, x, x), (2,), (2,)),
    ],
)
def test_shapes(call, shape, expected):
    assert call(tensor.ones(shape)).shape == expected


@pytest.mark.parametrize("function", [autograd.add, autograd.sum])
def test_the_gradients_of_a_sum_are_apart(dev, function):
    y = function(tensor.ones((1,), dev), tensor.ones((1,), dev))
    first, second = y.creator.backward(y.data)
    first.SetFloatValue(9)
    assert [float(y), second.to_array().item()] == [2, 2]


def test_add_bias_leaves_its_input_alone(dev):
    x = tensor.zeros((2, 3), dev)
    autograd.add_bias(x, tensor.ones((3,), dev))
    assert_equal(x, np.zeros((2, 3)))


def test_an_unused_piece_of_a_split_has_a_zero_gradient(dev):
    x = parameter([1.0, 2.0, 3.0], dev)
    assert_equal(autograd.gradients(autograd.split(x, 0, [1, 1, 1])[1])[x], [0, 1, 0])


def test_a_frozen_embedding_is_not_yielded(dev):
    table, weight = parameter([[1.0], [2.0]], dev), parameter([3.0], dev)
    table.requires_grad = False
    loss = autograd.mul(autograd.embedding(from_numpy([1], dev), table), weight)
    assert [id(each) for each, _ in autograd.backward(loss)] == [id(weight)]


def test_an_embeddings_indices_may_be_refilled_before_backward(dev):
    table, indices = parameter([[1.0], [2.0]], dev), from_numpy([1.0], dev)
    loss = autograd.embedding(indices, table)
    indices.set_value(0)
    assert_equal(autograd.gradients(loss)[table], [[0], [1]])


def test_a_handle_serves_an_input_of_another_shape(dev):
    x = from_numpy(normal(6, 2), dev)
    handle = singa_wrap.BatchNormHandle(0.25, tensor.ones((1, 2, 3, 3)).data)
    scale, bias, mean, var = (tensor.ones((2,), dev) for _ in range(4))
    y = autograd.batchnorm_2d(handle, x, scale, bias, mean, var)
    assert len(y.creator.src) == 3
    assert_close(mean, 0.75 + 0.25 * normal(6, 2).mean(0))
    assert_close(var, 0.75 + 0.25 * normal(6, 2).var(0, ddof=1))


@pytest.mark.parametrize("shapes", [[(4, 64), (64, 5)], [(2, 3, 32, 64), (2, 3, 64, 48)]])
@pytest.mark.parametrize("product", [autograd.matmul, tensor.mult])
def test_the_hosts_products_round_as_numpys(product, shapes):
    a, b = (normal(*shape) for shape in shapes)
    assert_close(product(from_numpy(a), from_numpy(b)), a @ b, rtol=0, atol=1.5e-6)


# Dropout.


@pytest.mark.parametrize(
    ("arguments", "named", "ratio"),
    [((), {}, 0.5), ((0.2,), {}, 0.2), ((np.float32(0.25),), {}, 0.25), ((7,), {}, 0.5),
     ((7, 0.1), {}, 0.1), ((7.0, 0.5), {}, 0.5), ((), {"ratio": 0.3}, 0.3)],
)  # fmt: skip
def test_a_lone_float_is_dropouts_ratio(arguments, named, ratio):
    assert autograd.Dropout(*arguments, **named).ratio == ratio
    assert autograd.dropout(tensor.ones((1,)), *arguments, **named).creator.ratio == ratio


def test_dropout_keeps_the_mean_and_draws_fresh_masks(dev):
    x = tensor.ones((2500,), dev)
    dev.SetRandSeed(1)
    first, second = (to_numpy(autograd.dropout(x, 5, 0.2)) for _ in range(2))
    assert set(first) == {0, 1.25}
    assert_close(first.mean(), 1, atol=0.04)  # Four standard errors.
    assert (first != second).any()
    dev.SetRandSeed(1)
    assert_equal(autograd.dropout(x, 5, 0.2), first)
    autograd.training = False
    assert_equal(autograd.dropout(x, 0.2), np.ones(2500))


# Losses.


def test_the_classic_form_of_a_loss_takes_the_target_in_the_call(dev):
    x, t = parameter(np.full((2, 3), 0.5), dev), tensor.ones((2, 3), dev)
    (loss,) = autograd.MeanSquareError()(x, t)
    dx, dt = loss.creator.backward()
    assert (float(loss), dt) == (6 * 0.25 / (2 * 2), None)
    assert_equal(from_raw_tensor(dx), np.full((2, 3), -0.25))
    for loss in autograd.CrossEntropy()(x, t)[0], autograd.cross_entropy(y=x, t=t):
        assert_close(loss, [3 * np.log(2)])
        assert_close(autograd.gradients(loss)[x], np.full((2, 3), -1))


@pytest.mark.parametrize(
    "name",
    ["softmax_cross_entropy", "cross_entropy", "binary_cross_entropy", "mse_loss", "ranking_loss"],
)
def test_a_loss_gives_its_gradient_again_and_scaled(dev, name):
    x = parameter([[0.25, 0.75], [0.5, 0.5]], dev)
    loss = getattr(autograd, name)(x, from_numpy([[1.0, 0.0], [0.0, 1.0]], dev))
    by_hand = loss.creator.backward()
    by_hand = by_hand[0] if name == "ranking_loss" else by_hand
    expected = by_hand.to_array()
    assert expected.any()
    by_hand.SetFloatValue(9)
    for dy in 1, 3, from_numpy([3.0], dev):
        assert_close(autograd.gradients(loss, dy)[x], expected * float(dy))


def test_a_row_without_a_target_contributes_nothing(dev):
    x = parameter(np.zeros((2, 2)), dev)
    loss = autograd.softmax_cross_entropy(x, from_numpy([[0, 0], [0, 3]], dev))
    assert_close(loss, [np.log(2) / 2])
    assert_close(autograd.gradients(loss)[x], [[0, 0], [0.25, -0.25]])


def test_binary_cross_entropy_pushes_a_saturated_error_the_right_way(dev):
    x = parameter([1.0], dev)
    loss = autograd.binary_cross_entropy(x, tensor.zeros((1,), dev))
    assert_close(autograd.gradients(loss)[x], [1e4])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("Reshape", [(2,)]), ("HardSigmoid", []), ("SeLU", []), ("Clip", [0, 1]), ("Gemm", [])],
)
def test_an_operators_constructor_calls_that_of_a_programs_mixin(name, arguments):
    class Counting(autograd.Operator):
        def __init__(self):
            super().__init__()
            self.calls = 0

    class Counted(getattr(autograd, name), Counting):
        pass

    assert Counted(*arguments).calls == 0

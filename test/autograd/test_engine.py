"""What `backward` yields, in which order, and for operators that programs write."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, parameter

from singa import autograd, layer, opt, tensor
from singa.autograd import add, mul
from singa.autograd.engine import BackwardPass
from singa.errors import ArgumentError, GradientWarning, GraphError


def values(loss, *parameters, dy=None):
    found = autograd.gradients(loss, dy)
    return [tensor.to_numpy(found[each]).item() for each in parameters]


def test_uses_of_one_tensor_are_summed(dev):
    a, b = parameter([3.0], dev), parameter([5.0], dev)
    h, k = mul(a, a), mul(a, b)
    assert values(add(add(h, k), h), a, b) == [4 * 3 + 5, 3]


def test_parameters_come_once_each_from_last_to_first(dev):
    conv, norm, dense = layer.Conv2d(1, 2, 1), layer.BatchNorm2d(2), layer.Linear(8, 1)
    loss = dense(autograd.flatten(norm(conv(tensor.ones((1, 1, 2, 2), dev)))))
    order = [id(each) for each in (dense.b, dense.W, norm.scale, norm.bias, conv.W, conv.b)]
    assert [id(each) for each in BackwardPass(loss).parameters] == order
    assert [id(each) for each, _ in autograd.backward(loss)] == order


def test_gradients_share_no_memory(dev):
    a, b = parameter([1.0], dev), parameter([2.0], dev)
    seen = []
    for _, gradient in autograd.backward(add(a, b)):
        seen.append(tensor.to_numpy(gradient).item())
        gradient.set_value(9)
    assert seen == [1, 1]


def test_a_computed_tensor_may_store_its_gradient(dev):
    a = parameter([3.0], dev)
    h = mul(a, a)
    h.stores_grad = True
    assert values(mul(h, h), h, a) == [18, 108]


def test_dy_scales_the_gradient(dev):
    x = parameter([[0.0, 0.0]], dev)
    loss = autograd.softmax_cross_entropy(x, tensor.from_numpy(np.array([0]), dev))
    for dy in 4, tensor.from_numpy(np.array([4.0]), dev):
        assert_close(autograd.gradients(loss, dy)[x], [[-2, 2]])
    scaled = mul(loss, tensor.from_numpy(np.array([4.0]), dev))
    assert_close(autograd.gradients(scaled)[x], [[-2, 2]])


def test_gradients_answer_to_a_parameter_and_to_its_id():
    a = parameter([3.0])
    found = autograd.gradients(mul(a, a))
    assert found[id(a)] is found[a]
    with pytest.raises(KeyError):
        found[id(found)]


def test_nothing_is_yielded_without_requires_grad():
    a = parameter([3.0])
    a.requires_grad = False
    assert not list(autograd.backward(mul(a, a)))


def test_gradients_are_computed_in_the_slots_given(dev):
    a, b = parameter([[3.0]], dev), parameter([[5.0]], dev)
    slots = {each: tensor.ones((1, 1), dev).data for each in (a, b)}
    yielded = dict(BackwardPass(add(autograd.matmul(a, b), a)).run(slots=slots))
    assert all(yielded[each] is slots[each] for each in (a, b))
    assert [slots[each].to_array().item() for each in (a, b)] == [6, 3]


def test_an_optimizer_frees_the_graph_unless_told_to_retain_it():
    a = parameter([3.0])
    loss, sgd = mul(a, a), opt.SGD(0)
    sgd(loss, retain_graph=True)
    with pytest.warns(GradientWarning, match="overwritten .* by an optimizer's step"):
        assert values(loss, a) == values(loss, a) == [6]
        sgd(loss)
    with pytest.raises(GraphError, match="retain_graph=True"):
        sgd(loss)


def test_a_long_chain_needs_no_recursion():
    y = a = parameter([1.0])
    for _ in range(3000):
        y = add(y, a)
    assert values(y, a) == [3001]


def test_the_loss_must_be_one_number():
    with pytest.raises(ArgumentError, match=r"one element, not shape \(2,\)"):
        autograd.gradients(autograd.relu(parameter([1.0, 2.0])))
    with pytest.raises(ArgumentError, match="expected a Tensor, not float"):
        autograd.gradients(1.0)


class Twice(autograd.Operation):
    def __init__(self):  # As in many programs, the base is not initialised.
        self.received = None

    def forward(self, x):
        return x, x

    def backward(self, first, second):
        self.received = first.to_array(), second.to_array()
        return first


def test_an_unused_output_gets_a_zero_gradient(dev):
    a, twice = parameter([3.0], dev), Twice()
    first, _ = twice(a)
    assert values(mul(first, first), a) == [6]
    assert_equal(twice.received, [[6], [0]])


class Answers(autograd.Operator):
    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def forward(self, x):
        return x

    def backward(self, dy):
        self.dy = dy
        return self.answer


def test_a_programs_operator_gets_a_float_at_the_root():
    a, root = parameter([3.0]), Answers(tensor.ones((1,)).data)
    assert values(root(a)[0], a) == [1]
    assert type(root.dy) is float


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (tensor.ones((2,)).data, r"shape \(1,\) is due"),
        (np.ones(1), "raw tensor"),
        ((None, None), "2 gradients for 1 inputs"),
    ],
)
def test_a_wrong_gradient_is_refused(answer, complaint):
    with pytest.raises(GraphError, match=complaint):
        autograd.gradients(Answers(answer)(parameter([3.0]))[0])

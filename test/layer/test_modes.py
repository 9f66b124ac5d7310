"""Each model's own `train()` or `eval()` decides its dropout and batch norm."""

import copy

import numpy as np
import pytest
from support.arrays import assert_close, gradients, normal, parameter

from singa import autograd, layer, model, opt, tensor
from singa.errors import GradientWarning

X = tensor.from_numpy(normal(16, 4))


class Net(model.Model):
    def __init__(self, inner=None):
        self.parts = [layer.Linear(4), layer.BatchNorm2d()]
        self.drop, self.inner = layer.Dropout(0.5), inner

    def forward(self, x):
        y = self.drop(self.parts[1](self.parts[0](x)))
        return y if self.inner is None else self.inner.forward(y)


class Learner(Net):
    def train_one_batch(self, x):
        opt.SGD(0.1)(autograd.mse_loss(self.forward(x), x))


def moves(norm, call):
    """Whether the call moves the running statistics."""
    before = tensor.to_numpy(norm.running_var)
    call(X)
    return not np.array_equal(before, tensor.to_numpy(norm.running_var))


def drops(call):
    return (tensor.to_numpy(call(X)) == 0).any()


def compiled(net):
    net.compile([X])
    return net


def test_in_record_each_model_has_its_own_mode():
    teacher, student = compiled(Net()), compiled(Net())
    teacher.eval()
    with autograd.record():
        assert moves(student.parts[1], student) and drops(student)
        for call in teacher, teacher.forward, teacher.parts[1], copy.deepcopy(teacher).drop:
            assert not moves(teacher.parts[1], call) and not drops(call)
        with autograd.no_grad():
            assert drops(student)
        teacher.train()
        assert moves(teacher.parts[1], teacher.parts[1]) and drops(teacher)


def test_outside_record_too():
    teacher, student = compiled(Net()), compiled(Learner())
    teacher.eval()
    assert moves(student.parts[1], student)
    student.train()
    assert not moves(teacher.parts[1], teacher) and not drops(teacher.forward)


def test_the_flag_overrules_a_model_as_in_singa_but_says_so():
    net = compiled(Net())
    autograd.training = False
    assert not drops(net.forward)
    net.eval()
    autograd.training = True
    with pytest.warns(RuntimeWarning, match=r"a model in eval\(\)"):
        assert drops(net)


def test_a_teacher_inside_its_student_stays_in_evaluation():
    student = compiled(Net(teacher := Net()))
    teacher.eval()
    student.eval()
    student.train()
    with autograd.record():
        assert moves(student.parts[1], student)
        assert not moves(teacher.parts[1], student)
        assert not moves(teacher.parts[1], teacher.parts[1])


def test_one_part_may_train_in_a_model_that_evaluates():
    net = compiled(Net())
    net.eval()
    net.drop.train()
    with autograd.record():
        assert drops(net) and not moves(net.parts[1], net)
        net.eval()
        assert not drops(net)


def test_a_plain_layer_evaluates_whatever_the_flag_says():
    net = layer.Sequential(layer.Dropout(0.5))
    net.eval()
    assert not drops(net)
    net.train()
    assert drops(net)


def test_compile_changes_no_state_in_record():
    with autograd.record():
        net = compiled(Net())
    assert_close(net.parts[1].running_var, np.ones(4))


def test_the_gradient_through_batch_norm_in_evaluation_is_pytorchs(dev):
    torch = pytest.importorskip("torch")
    values, dy = normal(4, 3, 2, 2), normal(4, 3, 2, 2, seed=1)
    ours, theirs = layer.BatchNorm2d(3, 0.1), torch.nn.BatchNorm2d(3)
    x, reference = parameter(values, dev), torch.tensor(values, requires_grad=True)
    ours(x), theirs(reference), ours.eval(), theirs.eval()
    y = ours(x)
    ours.train()
    ours(x)  # It moves the statistics, and must not change the gradient.
    theirs(reference).backward(torch.tensor(dy))
    for actual, expected in zip(
        gradients(y, dy, x, ours.scale, ours.bias), (reference, *theirs.parameters()), strict=True
    ):
        assert_close(actual, expected.grad.numpy())


def test_an_optimizer_that_would_train_the_teacher_says_so():
    teacher, student = compiled(Net()), compiled(Net())
    teacher.eval()
    with autograd.record():
        opt.SGD(0.1, params=student)(autograd.mse_loss(student(X), teacher(X)))
        with pytest.warns(GradientWarning, match=r"in eval\(\)"):
            opt.SGD(0.1)(autograd.mse_loss(student(X), teacher(X)))


@pytest.mark.parametrize("take", [lambda part: part, copy.deepcopy])
def test_a_part_of_an_evaluated_model_trains_in_the_model_that_takes_it(take):
    pretrained = compiled(Net())
    pretrained.eval()
    net = Net(take(pretrained.parts[1]))
    net.train()
    with autograd.record():
        assert moves(net.inner, net)
        assert not moves(pretrained.parts[1], pretrained)


def test_a_model_with_no_step_evaluates_inside_another():
    net = layer.Sequential(compiled(Net()))
    net.eval()
    assert not drops(net)

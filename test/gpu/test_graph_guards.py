"""Graph mode notices changes to what a step reads, and runs what it cannot capture eagerly."""

import random
import sys
import warnings
from collections import UserDict
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pytest
from support.arrays import assert_equal, assert_same, normal, parameter

from singa import autograd, model, opt, tensor

pytestmark = pytest.mark.gpu


def test_a_step_that_changes_a_container_among_its_arguments(gpu):
    carry = model.graph(lambda x, state: state.update(total=state["total"] + x))
    collect = model.graph(lambda x, found: found.append(x * 2))
    x, lists = tensor.ones((1,), gpu), [[] for _ in range(5)]
    state = {"total": x}
    with pytest.warns(RuntimeWarning, match="a list or dict among its arguments"):
        for each in lists:
            carry(x, state), collect(x, each)
    assert state["total"].l1() == 6
    assert [each.l1() for (each,) in lists] == [2] * 5


def test_an_argument_with_an_attribute_of_the_programs(gpu):
    step, x = model.graph(lambda x: x * x.weight), tensor.ones((1,), gpu)
    with pytest.warns(RuntimeWarning, match="attributes of the program's own"):
        for x.weight in range(4):
            assert step(x).l1() == x.weight


class Scales(list):
    def __call__(self, x):
        return x * self.scale


class Number:
    def __float__(self):
        return float(self.scale)


def scale(x, holder):
    return x * holder.scale


def import_the_scale(x, holder):
    import imported_by_a_step

    return x * imported_by_a_step.scale


def set_scale(holder, number):
    holder.scale = number


def set_item(holder, number):
    holder["scale"] = number


def set_method(holder, number):
    type(holder).times = lambda self, x: x * number


def setting(name):
    return lambda holder, number: setattr(holder, name, number)


def with_proxy():
    entries = {}
    return SimpleNamespace(entries=entries, proxy=MappingProxyType(entries))


# What holds a number, how the program sets it there, and the step that multiplies by it.
HOLDERS = {
    "a tensor": (lambda: tensor.Tensor((1,)), set_scale, scale),
    "a function": (lambda: lambda: None, set_scale, scale),
    "an optimizer": (opt.SGD, set_scale, scale),
    "its setting": (opt.SGD, setting("clip_norm"), lambda x, h: x * h.clip_norm),
    "a schedule": (lambda: opt.Constant(1), setting("init_value"), lambda x, h: x * h.init_value),
    "an operator": (lambda: autograd.LeakyRelu(1), setting("a"), lambda x, h: h(x * -1)[0]),
    "a UserDict": (UserDict, set_item, lambda x, h: x * h["scale"]),
    "a mapping's proxy": (
        with_proxy,
        lambda h, number: set_item(h.entries, number),
        lambda x, h: x * h.proxy["scale"],
    ),
    "a subclass of list": (Scales, set_scale, lambda x, h: h(x)),
    "a special method": (Number, set_scale, lambda x, h: x * float(h)),
    "a replaced method": (type("Patched", (), {}), set_method, lambda x, h: h.times(x)),
    "a local import": (
        object,
        lambda h, number: set_scale(sys.modules["imported_by_a_step"], number),
        import_the_scale,
    ),
    "a computed name": (SimpleNamespace, setting("w1"), lambda x, h: x * getattr(h, f"w{len(x)}")),
    "a later attribute": (
        SimpleNamespace,
        lambda h, number: number > 1 and set_scale(h, number),
        lambda x, h: x * h.scale if hasattr(h, "scale") else x * 1,
    ),
}


@pytest.mark.filterwarnings("ignore:SGD has no setting scale")
@pytest.mark.parametrize("kind", HOLDERS)
def test_a_change_is_noticed_wherever_the_step_reads_it(gpu, replays, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "imported_by_a_step", ModuleType("imported_by_a_step"))
    make, change, multiply = HOLDERS[kind]
    holder, x = make(), tensor.ones((1,), gpu)
    step = model.graph(lambda x: multiply(x, holder))
    for number in 1, 2:
        change(holder, number)
        replays.clear()
        assert [step(x).l1() for _ in range(4)] == [number] * 4
        assert replays


class Own(opt.SGD):
    def apply(self, *args):
        super().apply(*args)


def count(state, x):
    state.calls += 1
    return x * state.calls


def upload(state, x):
    return x * tensor.from_numpy(state.array, x.device)


def draw(state, x):
    noise = tensor.zeros_like(x)
    return x * noise.uniform(0, 1)


def decay(state, x):
    state.optimizer.lr.init_value *= 0.5
    return x


UNFIT = {
    "reads a value back": lambda state, x: x * x.l1(),
    "changes .*calls": count,
    "changes .*log": lambda state, x: state.log.append(x) or x,
    "may change": upload,
    "random numbers on the host$": draw,
    "changes random": lambda state, x: x * random.random(),
    "iterator": lambda state, x: x * next(state.numbers),
    "on the host": lambda state, x: x * state.on_host.l1(),
    "settings": decay,
    "which it reads": lambda state, x: x * state.optimizer.iter,
    "Own, takes its steps": lambda state, x: state.own and x,
    "capture failed": lambda state, x: tensor.einsum("ij,jk->ik", x, state.square),
}


@pytest.mark.parametrize("reason", UNFIT)
def test_what_cannot_be_captured_runs_eagerly_with_one_warning(gpu, replays, reason):
    def run(decorate):
        gpu.SetRandSeed(0), random.seed(0)
        weight, prepare = parameter(normal(20000, 1) / 100, gpu), UNFIT[reason]
        state = SimpleNamespace(calls=0, log=[], numbers=iter(range(9)), on_host=tensor.ones((1,)))
        state.array, state.own, state.optimizer = normal(1, 20000), Own(), opt.Adam(1e-4)
        state.square = tensor.from_numpy(normal(4, 4), gpu)
        if reason != "may change":
            weight = parameter(normal(4, 1), gpu)

        @decorate
        def step(x):
            x = autograd.dropout(x, ratio=0.25)
            loss = autograd.matmul(prepare(state, x), weight)
            state.optimizer(loss)
            return loss

        losses = []
        for i in range(7):
            state.array += 1
            losses.append(step(tensor.from_numpy(normal(1, len(weight), seed=i), gpu)))
        return [*map(tensor.to_numpy, [*losses, weight]), state.optimizer.iter, len(state.log)]

    with pytest.warns(RuntimeWarning, match=f"step runs eagerly.*{reason}") as caught:
        ours = run(model.graph)
    assert_same(ours, run(lambda step: step))
    assert [each.filename for each in caught] == [__file__]
    assert not replays


def test_batches_accumulated_over_calls(gpu):
    weight, dist = parameter(np.zeros((1, 1)), gpu), opt.DistOpt(opt.SGD(1))

    @model.graph
    def step(x, last):
        with dist.accumulate(not last):
            dist(autograd.matmul(x, weight))

    with pytest.warns(RuntimeWarning, match="accumulated over several calls"):
        for i in range(8):
            step(tensor.ones((1, 1), gpu) * i, i % 2 == 1)
    assert_equal(weight, [[-14]])


def test_arguments_that_never_repeat(gpu):
    step, x = model.graph(lambda x, number: x * number), tensor.ones((1,), gpu)
    with pytest.warns(RuntimeWarning, match="keep changing") as caught:
        assert [step(x, number).l1() for number in range(40)] == [*range(40)]
    assert len(caught) == 1


def test_a_loss_for_the_caller_to_differentiate(gpu):
    weight, optimizer = parameter(np.ones((1, 1)), gpu), opt.SGD(1)
    step = model.graph(lambda x: autograd.matmul(x, weight))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(5):
            optimizer(step(tensor.ones((1, 1), gpu)))
    assert ["leaves the backward pass" in str(each.message) for each in caught] == [True]
    assert_equal(weight, [[-4]])


def test_an_optimizer_with_its_own_direction_runs_eagerly(gpu):
    class Counts(opt.AdaGrad):
        def direction(self, parameter, gradient, history):
            return gradient * self.iter

    weight, optimizer = parameter(np.zeros((1, 1)), gpu), Counts(1)
    x, autograd.training = tensor.ones((1, 1), gpu), True
    step = model.graph(lambda x: optimizer(autograd.matmul(x, weight)))
    with pytest.warns(match="Counts, takes its steps"):
        for _ in range(8):
            step(x)
    assert tensor.to_numpy(weight).item() == -sum(range(8))

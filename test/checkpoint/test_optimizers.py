"""Several optimizers, a program's own, and settings that come back whole or not at all."""

from collections import defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.assorted import parameter, trained
from support.ranks import worlds
from support.resumable import contents

from singa import autograd, checkpoint, layer, model, opt, tensor
from singa.errors import DataError


@pytest.fixture(autouse=True)
def training(monkeypatch):
    monkeypatch.setattr(autograd, "training", True)


class Gan:
    def __init__(self, wrap=lambda inner: inner):
        self.models = {"g": layer.Linear(2, 3), "d": layer.Linear(3, 1)}
        self.optimizers = {
            "g": wrap(opt.Adam(0.1, params=self.models["g"])),
            "d": wrap(opt.Adam(0.02, beta_1=0.5, params=self.models["d"])),
        }

    def train(self, steps, seed=0):
        for step in range(steps):
            noise = tensor.from_numpy(np.random.RandomState(seed + 9 * step).randn(4, 2))
            for name, label in ("d", 0), ("d", 0.1), ("g", 1):
                verdict = self.models["d"](self.models["g"](noise))
                self.optimizers[name](autograd.mse_loss(verdict, tensor.ones((4, 1)) * label))
        return contents(self.models).tobytes()


def resumes(path, wrap=lambda inner: inner, seed=0, arrange=dict):
    first, second = Gan(wrap), Gan(wrap)
    for each in first.models, second.models:
        each["g"].W.set_value(0.3 + (each is second.models))
        each["d"].W.set_value(0.2)
    first.train(2, seed)
    checkpoint.save(path, first.models, arrange(first.optimizers))
    checkpoint.load(path, second.models, arrange(second.optimizers))
    return first.train(2, seed), second.train(2, seed)


@pytest.mark.parametrize("arrange", [dict, lambda named: list(named.values())])
def test_a_gan_resumes(tmp_path, arrange):
    whole, resumed = resumes(tmp_path / "c", arrange=arrange)
    assert resumed == whole


@worlds(2, transports=["shm"])
def test_a_gan_resumes_on_several_ranks(ranks, tmp_path):
    results = ranks(lambda rank: resumes(tmp_path / "c", rank.optimizer, rank.index))
    assert len({*results[0], *results[1]}) == 1
    alone = Gan()
    checkpoint.load(tmp_path / "c", alone.models, alone.optimizers)
    assert [each.iter for each in alone.optimizers.values()] == [2, 4]


def test_optimizers_that_are_mixed_up_or_left_out(tmp_path):
    (gan := Gan()).train(1)
    path, (g, d) = tmp_path / "c", gan.optimizers.values()
    checkpoint.save(path, gan.models, [g, d])
    with pytest.raises(DataError, match="its Adam trained none of this one's params"):
        checkpoint.load(path, gan.models, [d, g])
    with pytest.raises(DataError, match="has the optimizers 0, 1, not g"):
        checkpoint.load(path, gan.models, gan.optimizers)
    with pytest.warns(RuntimeWarning, match="also has the optimizers 1"):
        checkpoint.load(path, gan.models, g)
    with pytest.warns(RuntimeWarning, match=r"lacks the model's optimizer optimizers\.d"):
        checkpoint.save(path, gan, g)


def train(W, optimizer, steps):
    for _ in range(steps):
        optimizer(autograd.mse_loss(W, tensor.from_numpy(np.float32([[1, -2, 3]]))))
    return tensor.to_numpy(W)


def started(make, value=0):
    W = parameter(value)
    W.name = "W"
    return W, make(W)


class Keeping(opt.Optimizer):
    """Momentum, with the velocity wherever `swap` keeps it."""

    def __init__(self, store, swap):
        super().__init__(0.1)
        self.store, self.swap = store, swap

    def apply(self, name, param, grad):
        velocity = 0.9 * self.swap(self, name, param, 0) + tensor.to_numpy(grad)
        self.swap(self, name, param, velocity)
        param.copy_from_numpy(tensor.to_numpy(param) - 0.1 * velocity)


def under(key):
    def swap(self, name, param, new):
        old = self.store.get(key(name, param), 0)
        self.store[key(name, param)] = new
        return old

    return swap


def in_history(self, name, param, new):
    self.store[name]["past"].append(new)
    return self.store[name]["past"][0]


def alone(self, name, param, new):
    old, self.store = self.store, new
    return 0 if old is None else old


def beside_its_parameter(self, name, param, new):
    (entry,) = (each for each in self.store if each[0] is param)
    old, entry[1] = entry[1], new
    return old


class Lookahead(opt.Optimizer):
    def __init__(self):
        super().__init__(0)
        self.inner, self.noise = opt.Adam(0.1), np.random.RandomState(0)

    def apply(self, name, param, grad):
        self.inner.update(param, grad * self.noise.rand())
        self.inner.step()


class Halving(opt.DecayScheduler):
    def __init__(self):
        self.rates = np.float32([0.4])

    def call(self, step):
        self.rates = self.rates * 0.9
        return tensor.from_numpy(self.rates)


class Refreshing(opt.SGD):
    """As SINGA's examples do, it writes the next step's rate into `lr_value`."""

    def step(self):
        super().step()
        self.lr_value.set_value(0.5 / (self.iter + 1))


OWN = {
    "by name": lambda W: Keeping({}, under(lambda name, param: name)),
    "by tensor": lambda W: Keeping({}, under(lambda name, param: param)),
    "by id": lambda W: Keeping({}, under(lambda name, param: (id(param), "v"))),
    "nested": lambda W: Keeping(defaultdict(lambda: {"past": deque(maxlen=2)}), in_history),
    "an array": lambda W: Keeping(None, alone),
    "a list": lambda W: Keeping([[W, 0]], beside_its_parameter),
    "wrapping": lambda W: Lookahead(),
    "a schedule": lambda W: opt.SGD(Halving()),
    "lr_value": lambda W: Refreshing(),
}


@pytest.mark.parametrize("kind", OWN)
def test_a_programs_own_state_resumes(tmp_path, kind):
    first, second = started(OWN[kind]), started(OWN[kind], 5)
    train(*first, 3)
    checkpoint.save(tmp_path / "c", [first[0]], first[1])
    checkpoint.load(tmp_path / "c", [second[0]], second[1])
    assert_array_equal(train(*second, 3), train(*first, 3))


def test_what_cannot_be_saved_is_named_and_the_programs_objects_stay(tmp_path):
    W, sgd = started(lambda W: Keeping({}, None))
    sgd.net, sgd.log, sgd.folder = model.Model(), (log := [1]), "old"
    sgd.slots = [SimpleNamespace(velocity=np.zeros(3))]
    with pytest.warns(RuntimeWarning, match=r"lacks Keeping\.slots") as caught:
        checkpoint.save(tmp_path / "c", [W], sgd)
    sgd.swap, sgd.folder, log[:] = print, "new", []
    with pytest.warns(RuntimeWarning, match="folder stays as the program has it, 'new'"):
        checkpoint.load(tmp_path / "c", [W], sgd)
    assert (len(caught), sgd.swap, sgd.log is log, log) == (1, print, True, [1])


def cosine():
    return opt.CosineDecay(0.02, 100)


def exponential():
    return opt.ExponentialDecay(0.1, 2, 0.5)


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        (lambda: opt.SGD(exponential()), lambda: opt.SGD(cosine())),
        (lambda: opt.SGD(opt.WarmUp(exponential(), 9)), lambda: opt.SGD(opt.WarmUp(cosine(), 1))),
        (lambda: opt.SGD(opt.Constant(0.3)), lambda: opt.SGD(cosine())),
        (lambda: opt.SGD(exponential()), lambda: opt.SGD(0.3)),
        (lambda: opt.SGD(0.3), lambda: opt.SGD(cosine())),
        (lambda: opt.SGD(clip_norm=0.1), opt.SGD),
        (opt.SGD, lambda: opt.SGD(clip_norm=0.1)),
    ],
)
def test_a_setting_of_another_kind_stays_the_programs_whole(tmp_path, saved, own):
    train(W := parameter(0), first := saved(), 3)
    checkpoint.save(tmp_path / "c", [W], first)
    with pytest.warns(RuntimeWarning, match="SGD.(lr|clip_norm) stays as the program has it"):
        checkpoint.load(tmp_path / "c", [resumed := parameter(1)], second := own())
    (untouched := own()).iter = 3
    assert_array_equal(train(resumed, second, 3), train(W, untouched, 3))


def test_format_1_mixes_no_schedules_either():
    net = trained(0)
    net.optimizer.lr = opt.WarmUp(exponential(), 5)
    with pytest.warns(RuntimeWarning, match="lr stays as the program has it"):
        checkpoint.load(
            Path(__file__).parents[1] / "model/first_release/checkpoint", net, net.optimizer
        )
    assert (net.optimizer.lr.steps, vars(net.optimizer.lr.schedule)) == (5, vars(exponential()))


@pytest.mark.parametrize("registers", [False, True])
def test_a_groups_settings_resume(tmp_path, registers):
    first, second = (started(lambda W: opt.SGD(0.1)) for _ in range(2))
    first[1].register([first[0]], {"lr": 0.03, "momentum": 0.5})
    if registers:
        second[1].register([second[0]], {"lr": 0.3, "momentum": 0.5})
    train(*first, 2)
    checkpoint.save(tmp_path / "c", [first[0]], first[1])
    checkpoint.load(tmp_path / "c", [second[0]], second[1])
    assert_array_equal(train(*second, 2), train(*first, 2))


def test_a_step_that_is_half_done_does_not_pass_for_a_clean_one(tmp_path):
    W, failing = started(lambda W: Keeping({}, lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        train(W, failing, 1)
    checkpoint.save(tmp_path / "c", [W], failing)
    with pytest.warns(RuntimeWarning, match="a step that an exception broke off"):
        checkpoint.load(tmp_path / "c", [W], failing)


def test_a_groups_schedule_resumes_where_it_is_registered(tmp_path):
    first, second, bare = (started(lambda W: opt.SGD(0.1)) for _ in range(3))
    for (W, sgd), rate in (first, 0.3), (second, 0.01):
        sgd.register([W], {"lr": opt.CosineDecay(rate, 9)})
    train(*first, 2)
    checkpoint.save(tmp_path / "c", [first[0]], first[1])
    checkpoint.load(tmp_path / "c", [second[0]], second[1])
    assert_array_equal(train(*second, 2), train(*first, 2))
    with pytest.warns(RuntimeWarning, match="stays as the program has it"):
        checkpoint.load(tmp_path / "c", [bare[0]], bare[1])


def test_a_schedule_may_carry_the_programs_objects_and_be_saved_alone(tmp_path):
    (noted := cosine()).report = print
    checkpoint.save(tmp_path / "c", [W := parameter(0)], opt.SGD(noted), alone=exponential())
    checkpoint.load(tmp_path / "c", [W], opt.SGD(own := opt.CosineDecay(1, 1)), alone=exponential())
    assert own.decay_steps == 100
    with pytest.raises(DataError, match="the schedule ExponentialDecay, not CosineDecay"):
        checkpoint.load(tmp_path / "c", [W], None, alone=cosine())

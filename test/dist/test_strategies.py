"""The public interface for strategies, the manual's sample of it, and the built-in ones' names."""

import ast
import copy
import re
import warnings
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import resumable
from support.exchange import assert_identical, flat, groups_of, loss_with, normal, values
from support.public import public_names
from support.ranks import worlds

from singa import autograd, checkpoint, dist, layer, opt, state, tensor
from singa.errors import ArgumentError, DistributedError

ROOT = Path(__file__).parents[2]
SHAPES, THRESHOLD = [(5, 7), (3,), (40,), (2, 3, 2, 2), (1,)], 30
SAMPLE = next(
    code
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
    if "class Signs" in code
)


def signs():
    """The manual's class. Its last line would join the launcher's job, and not the test's."""
    exec(SAMPLE.rsplit("\n\n\n", 1)[0], names := {})
    return names["Signs"]()


def fresh(rank=None):
    make = rank.parameter if rank else lambda each: tensor.Tensor(data=each, stores_grad=True)
    return [make(each) for each in normal(SHAPES, 99)]


def take_steps(sgd, parameters, steps, rank=0):
    for step in steps:
        sgd.backward_and_update(loss_with(parameters, normal(SHAPES, rank, step)), THRESHOLD)
    return flat(values(parameters))


def private_uses(source):
    """What it imports or reaches beyond the manual's list of names."""
    public = public_names()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (each.name for each in names if each.name.startswith("singa"))
            case ast.ImportFrom("singa", names):
                yield from (each.name for each in names if each.name not in public)
            case ast.ImportFrom(module, names) if module.startswith("singa."):
                listed = public.get(module.removeprefix("singa."), ())
                yield from (f"{module}.{each.name}" for each in names if each.name not in listed)
            case ast.Attribute(ast.Name(owner), name) if owner in public:
                yield from [f"{owner}.{name}"] * (name not in public[owner])
            case ast.Attribute(owner, name) if ast.unparse(owner) != "self":
                is_raw = name in ("data", "buffer", "windows", "slots", "shard", "finishing")
                yield from [name] * (is_raw or (name[0] == "_" and not name.endswith("__")))


def test_the_built_in_strategies_and_the_sample_use_only_public_names():
    files = list(ROOT.glob("singa/dist/strategies/[!_]*.py"))
    assert len(files) >= 7
    for source in SAMPLE, *(each.read_text() for each in files):
        assert not list(private_uses(source))
    assert len(SAMPLE.splitlines()) < 40
    prying = "from singa.dist.job import Job\nfrom singa import backend\ndist.uneven\nstep._updater"
    assert len(list(private_uses(prying))) == 4


def after_signs(batches):
    """`batches` has each rank's number of steps."""
    weights = flat(normal(SHAPES, 99))
    errors = np.zeros((len(batches), weights.size), np.float32)
    for step in range(max(batches)):
        active = [rank for rank, count in enumerate(batches) if step < count]
        for rank in active:
            errors[rank] += flat(normal(SHAPES, rank, step))
            for part in groups_of([np.prod(shape) for shape in SHAPES], THRESHOLD):
                sent = np.sign(errors[rank, part]) * np.abs(errors[rank, part]).mean()
                errors[rank, part] -= sent
                weights[part] -= sent / len(active)
    return weights


@worlds(2, transports=["shm", "mpi"])
def test_the_sample_follows_its_definition_and_sends_a_bit_for_each_element(ranks):
    def train(rank):
        sgd = rank.optimizer(strategy=signs())
        return take_steps(sgd, fresh(rank), range(4), rank.index), sgd.stats()["bytes_sent"]

    results, sent = zip(*ranks(train), strict=True)
    assert_identical([[each] for each in results])
    assert_allclose(results[0], after_signs([4, 4]), atol=1e-5)
    assert sent == (4 * 4 * (3 + 3 + 2),) * 2  # A scale and the bits of 35, 40 and 28 elements.


@worlds(2, transports=["shm"])
def test_the_sample_resumes_bit_for_bit(ranks, tmp_path):
    def train(rank):
        def begin(seed):
            sgd = rank.optimizer(opt.SGD(0.1, 0.9), strategy=signs())
            return resumable.fresh(rank.device, seed, rank.index), sgd

        model, sgd = begin(1)
        resumable.train(model, sgd, rank.device, 3)
        checkpoint.save(tmp_path / "job", model, sgd)
        results = [resumable.train(model, sgd, rank.device, 3)]
        for forgets in False, True:
            model, sgd = begin(2)
            checkpoint.load(tmp_path / "job", model, sgd)
            if forgets:
                sgd.strategy.errors.clear()
            results.append(resumable.train(model, sgd, rank.device, 3))
        return results

    for straight, resumed, without_errors in ranks(train):
        assert_array_equal(resumed, straight)
        assert not np.array_equal(without_errors, straight)


@worlds(2, transports=["shm"])
def test_the_sample_works_within_join(ranks):
    def train(rank):
        sgd, parameters = rank.optimizer(strategy=signs()), fresh(rank)
        with sgd.join():
            take_steps(sgd, parameters, range(2 + 2 * rank.index), rank.index)
        return flat(values(parameters))

    for found in ranks(train):
        assert_allclose(found, after_signs([2, 4]), atol=1e-5)


@worlds(2, transports=["shm"])
def test_the_classic_methods_are_names_for_strategies(ranks):
    def train(rank):
        cases = [
            ("dense", "backward_and_update", ()),
            ("half", "backward_and_update_half", ()),
            (dist.Half(0.5), "backward_and_update_half", (True, 0.5)),
            ("partial", "backward_and_partial_update", ()),
            ("sparse", "backward_and_sparse_update", ()),
            (dist.Sparse(0.2, True), "backward_and_sparse_update", (0.2, True)),
            (dist.Sparse(0.2, True, False), "backward_and_sparse_update", (0.2, True, False)),
        ]
        pairs = []
        for strategy, method, arguments in cases:
            sgd, parameters = rank.optimizer(), fresh(rank)
            for step in range(4):
                loss = loss_with(parameters, normal(SHAPES, rank.index, step))
                getattr(sgd, method)(loss, THRESHOLD, *arguments)
            found = take_steps(rank.optimizer(strategy=strategy), fresh(rank), range(4), rank.index)
            pairs.append((found.tobytes(), flat(values(parameters)).tobytes()))
        return pairs

    for pairs in ranks(train):
        assert all(found == expected for found, expected in pairs)
        assert len(set(pairs)) == len(pairs)


class Plain(dist.Strategy):
    def send(self, bucket, step):
        dist.all_reduce(bucket.gradient)


@worlds(2, transports=["shm"])
def test_ranks_with_different_strategies_raise_and_change_nothing(doomed_ranks):
    def train(rank):
        sgd, parameters = rank.optimizer(strategy=Plain() if rank.index else "dense"), fresh(rank)
        with pytest.raises(DistributedError, match="a step of Plain"):
            take_steps(sgd, parameters, [0])
        return flat(values(parameters))

    for found in doomed_ranks(train):
        assert_array_equal(found, flat(normal(SHAPES, 99)))


@pytest.mark.parametrize("strategy", ["Dense", "top", "", None, dist.Dense, object(), ["dense"]])
def test_an_unknown_strategy_is_refused(strategy):
    with pytest.raises(ArgumentError, match=r"subclass of dist\.Strategy, or one of 'dense'"):
        opt.DistOpt(strategy=strategy)


def test_nothing_bypasses_the_strategy():
    sgd, parameters = opt.DistOpt(strategy=(given := Plain())), fresh()
    autograd.training = True
    for step in (
        sgd.backward_and_update_half,
        sgd.backward_and_partial_update,
        sgd.backward_and_sparse_update,
        lambda _: sgd.update(parameters[0], parameters[0].clone()),
    ):
        with pytest.raises(ArgumentError, match=r"only backward_and_update runs .* Plain"):
            step(loss_with(parameters, normal(SHAPES, 0)))
    with pytest.raises(ArgumentError, match="Plain cannot be used within join"), sgd.join():
        pass
    with pytest.raises(ArgumentError, match="within join"), opt.DistOpt().join():
        take_steps(sgd, parameters, [0])
    assert sgd.strategy is given
    with pytest.warns(RuntimeWarning, match="pass it to DistOpt"):
        sgd.strategy = "half"


@pytest.mark.parametrize(
    ("clip_norm", "chosen", "message"),
    [
        (None, lambda step: step.buckets[1:], "after backward has filled it"),
        (None, lambda step: step.buckets[:1], "takes a bucket once"),
        (1.0, lambda step: step.buckets[:1], "all buckets in one call"),
    ],
)
def test_an_update_that_would_be_wrong_is_refused(clip_norm, chosen, message):
    class Hasty(dist.Strategy):
        def send(self, bucket, step):
            step.update(chosen(step))

    autograd.training = True
    with pytest.raises(ArgumentError, match=message):
        take_steps(opt.DistOpt(opt.SGD(clip_norm=clip_norm), strategy=Hasty()), fresh(), [0])


class Summing(dist.Strategy):
    """It applies the sum of all gradients so far."""

    def __init__(self):
        self.sums = state.PerParameter()

    def send(self, bucket, step):
        total = bucket.flat(self.sums)
        total += bucket.gradient
        bucket.gradient = total


def test_state_follows_its_parameters_through_other_buckets_and_copies():
    sgd, parameters = opt.DistOpt(opt.SGD(1.0), strategy=Summing()), fresh()
    expected, total = flat(normal(SHAPES, 99)), 0
    for step, threshold in enumerate([0, 0, 1000, 30, 0, 30, 30, 30]):
        if step == 6:
            sgd, parameters = copy.deepcopy((sgd, parameters))
        with autograd.record():
            sgd.backward_and_update(loss_with(parameters, normal(SHAPES, step)), threshold)
        total = total + flat(normal(SHAPES, step))
        expected -= total
    assert_array_equal(flat(values(parameters)), expected)


class Recorder(dist.Dense):
    """Its shared state changes its form as it goes."""

    def __init__(self):
        self.random, self.history, self.phase = np.random.default_rng(0), deque(maxlen=3), None
        self.late, self.parts = state.PerParameter(), [Counter()]

    def declare_state(self):
        return dict.fromkeys(("random", "history", "phase", "late", "parts"), state.Shared())

    def finish(self, step):
        self.history.append(self.random.integers(1000).item())
        self.parts[0].seen.append(len(self.history))
        if len(self.history) == 3:
            self.phase = ("main", 1.5)
            self.late.zeros(step.buckets[0].parameters[0]).set_value(self.history[-1])
        super().finish(step)


class Counter:
    def __init__(self):
        self.seen = []

    def declare_state(self):
        return {"seen": state.Shared()}


class Counting(layer.Layer):
    calls = 0

    def declare_state(self):
        return {"calls": state.Shared()}

    def forward(self, x):
        self.calls += 1
        return x


@worlds(2, transports=["shm"])
def test_join_brings_shared_state_of_any_form_up_to_date(ranks):
    def train(rank):
        sgd, linear = rank.optimizer(strategy=(strategy := Recorder())), layer.Linear(2, 2, False)
        linear.W.set_value(1)
        model = layer.Sequential(linear, counting := Counting())
        with sgd.join():
            for _ in range(2 + 2 * rank.index):
                with autograd.record():
                    sgd(tensor.sum(model(rank.tensor([[1.0, 2.0]]))))
        plain = list(strategy.history), strategy.phase, strategy.parts[0].seen, counting.calls
        return *plain, strategy.late[linear.W].l1(), strategy.random.integers(1000)

    drawn = np.random.default_rng(0).integers(1000, size=5).tolist()
    assert ranks(train) == [(drawn[1:4], ("main", 1.5), [1, 2, 3, 3], 4, drawn[3], drawn[4])] * 2


class Anchoring(dist.Dense):
    def __init__(self):
        self.anchors = state.PerParameter()

    def declare_state(self):
        return {"anchors": state.Shared()}

    def send(self, bucket, step):
        for each in self.anchors.missing(bucket.parameters):
            self.anchors[each] = each.clone()
        super().send(bucket, step)


@worlds(2, transports=["shm"])
def test_a_strategy_with_state_first_sees_the_values_that_the_ranks_adopt(ranks):
    def train(rank):
        sgd, p = rank.optimizer(strategy=Anchoring()), rank.parameter(np.full(2, 3.0 + rank.index))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the ranks began")
            sgd(loss_with([p], [np.ones(2, "f")]))
        return sgd.strategy.anchors[p].l1()

    assert ranks(train) == [3, 3]


class Choosy(dist.Strategy):
    def send(self, bucket, step):
        if bucket.index == dist.rank():
            dist.all_reduce(bucket.gradient)


@worlds(2, transports=["shm", "mpi"])
def test_two_buckets_of_one_size_are_not_summed_with_each_other(doomed_ranks):
    def train(rank):
        sgd, pair = rank.optimizer(strategy=Choosy()), [rank.parameter(np.zeros(4)) for _ in "ab"]
        with pytest.raises(DistributedError, match=r"for bucket 0; .* for bucket 1"):
            sgd.backward_and_update(loss_with(pair, [np.ones(4, "f")] * 2), 0)

    doomed_ranks(train)


def test_a_strategy_that_forgets_to_update_or_to_declare_is_told(tmp_path):
    class Forgetful(dist.Strategy):
        errors = None

        def send(self, bucket, step):
            self.errors = self.errors or state.PerParameter()
            bucket.flat(self.errors)

        def finish(self, step):
            pass

    sgd, p = opt.DistOpt(strategy=Forgetful()), tensor.Tensor((2,), stores_grad=True)
    with pytest.warns(RuntimeWarning, match="Forgetful has not called step.update in 100 steps"):
        for _ in range(100):
            sgd(loss_with([p], [np.ones(2, "f")]))
    with pytest.warns(RuntimeWarning, match="lacks Forgetful.errors"):
        checkpoint.save(tmp_path / "c", [p], sgd)


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        (None, "must return a dict"),
        (["seen"], "must return a dict"),
        ({"sen": state.Shared()}, "sen is declared"),
    ],
)
def test_a_mistake_in_a_declaration_is_named(declaration, message, tmp_path):
    wrong = type("Wrong", (), {"declare_state": lambda _: declaration})()
    with pytest.raises(ArgumentError, match=message):
        checkpoint.save(tmp_path / "c", layer.Linear(1, 1), None, wrong=wrong)


@pytest.mark.filterwarnings("ignore:.*_strategy stays")
def test_a_strategy_takes_over_the_residuals_of_singas_method(tmp_path):
    p, gradient = tensor.Tensor((2,), stores_grad=True), np.float32([0.5, 2])
    classic, new = (opt.DistOpt(opt.SGD(1), strategy=each) for each in ("dense", dist.Sparse(1)))
    classic.backward_and_sparse_update(loss_with([p], [gradient]), spars=1)
    checkpoint.save(tmp_path / "c", [p], classic)
    checkpoint.load(tmp_path / "c", [p], new)
    new(loss_with([p], [gradient]))
    assert tensor.to_numpy(p).tolist() == [-1, -4]

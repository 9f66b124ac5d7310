"""Random expressions of Tensor's own operations, against PyTorch."""

import random
import warnings

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, parameter

from singa import autograd, tensor
from singa.errors import GradientWarning, GraphError

torch = pytest.importorskip("torch")
SHAPES = (3, 4), (4, 3), (4,), (1,), (2, 3, 4), (3, 1), (2, 1, 4, 4), (4, 4)
SUBSCRIPTS = "ij,jk->ik", "...i,...i->...", "ij,kl->jk", "ii,j->j", "i,i->", "ij,ij->j"
STEPS, SEEDS = 6, 240


def positive(x):
    return x * x + 0.5


def axis_of(rng, x):
    return rng.randrange(-len(x.shape), len(x.shape))


def key_for(rng, length):
    start = rng.randrange(length)
    return rng.choice([
        start, start - length, slice(None), slice(start, None), slice(None, start + 1),
        slice(start, None, 2), slice(None, None, -1), slice(start, None, -2),
    ])  # fmt: skip


def indexed(rng, x, y):
    keys = tuple(key_for(rng, n) for n in x.shape[: rng.randint(1, len(x.shape))])

    def theirs(x, y):
        for axis, key in enumerate(keys):
            x = x.index_select(axis, torch.tensor(np.arange(x.shape[axis])[key].copy()).reshape(-1))
        return x

    return lambda x, y: x[keys], theirs


def transposed(rng, x, y):
    order = rng.sample(range(len(x.shape)), len(x.shape))
    return lambda x, y: tensor.transpose(x, order), lambda x, y: x.permute(order)


def reshaped(rng, x, y):
    rows = rng.choice([n for n in (1, 2, 3, 4) if x.size() % n == 0])
    return (lambda x, y: x.reshape((rows, x.size() // rows))), lambda x, y: x.reshape(rows, -1)


def summed(rng, x, y):
    axis = axis_of(rng, x)
    shape = (1, 1) if len(x.shape) == 1 else np.delete(x.shape, axis).tolist()
    return lambda x, y: tensor.sum(x, axis), lambda x, y: x.sum(axis).reshape(shape)


def averaged(rng, x, y):
    axis = rng.randrange(len(x.shape) + 1)  # With one more axis, so that it is never a float.
    return lambda x, y: tensor.average(x[None], axis), lambda x, y: x[None].mean(axis)


def repeated(rng, x, y):
    axis = axis_of(rng, x)
    counts = [rng.randint(1, 2) for _ in range(x.shape[axis])]
    return (
        lambda x, y: tensor.repeat(x, counts, axis),
        lambda x, y: x.repeat_interleave(torch.tensor(counts), axis),
    )


def joined(rng, x, y):
    axis = axis_of(rng, x)
    return lambda x, y: tensor.concatenate([x, y], axis), lambda x, y: torch.cat([x, y], axis)


def contracted(rng, x, y):
    axes = [axis_of(rng, x)], [axis_of(rng, y)]

    def theirs(x, y):
        assert x.shape[axes[0][0]] == y.shape[axes[1][0]]
        z = torch.tensordot(x, y, axes)
        return z if z.ndim else z.reshape(1, 1)

    return lambda x, y: tensor.tensordot(x, y, axes), theirs


def einsum(subscripts):
    return fixed(
        lambda x, y: tensor.einsum(subscripts, x, y),
        lambda x, y: torch.atleast_1d(torch.einsum(subscripts, x, y)),
    )


def fixed(ours, theirs=None):
    return lambda rng, x, y: (ours, theirs or ours)


def function(name, argument=lambda x: x):
    return fixed(
        lambda x, y: getattr(tensor, name)(argument(x)),
        lambda x, y: getattr(torch, name)(argument(x)),
    )


def in_place(write, theirs):
    """On a clone, whose shape the result must keep."""

    def ours(x, y):
        x = x.clone()
        write(x, y)
        return x

    return fixed(ours, lambda x, y: theirs(x, y).broadcast_to(x.shape))


def row(x, y):
    assert x.ndim == 2 and y.numel() == x.shape[1]
    return y.reshape(1, -1)


def column(x, y):
    assert x.ndim == 2 and y.numel() == x.shape[0]
    return y.reshape(-1, 1)


def matrix(x):
    assert x.ndim == 2
    return x


def spliced(x, y):
    assert x.numel() > 2 and y.numel() > 2
    flat = x.reshape(-1)
    return torch.cat([flat[:1], y.reshape(-1)[1:3], flat[3:]]).reshape(x.shape)


def same_size(x, y, exactly=False):
    assert x.shape == y.shape or not exactly
    return y.reshape(x.shape)


OPERATIONS = {
    "+": fixed(lambda x, y: x + y),
    "-": fixed(lambda x, y: x - y),
    "*": fixed(lambda x, y: x * y),
    "/": fixed(lambda x, y: x / positive(y)),
    "**": fixed(lambda x, y: positive(x) ** tensor.tanh(y), lambda x, y: positive(x) ** y.tanh()),
    "numbers": fixed(lambda x, y: (2 - x) / 3 + 0.1 * (x - 1) + np.float32(0.5) * (1 + x)),
    "number over": fixed(lambda x, y: 2 / positive(x)),
    "powers": fixed(lambda x, y: x**2 + 1.5**x + positive(x) ** 0.5),
    "negative": fixed(lambda x, y: -x),
    "abs()": fixed(lambda x, y: abs(x + 0.123)),
    "mask": fixed(lambda x, y: x * (y > 0.123) + x * (y <= -0.321)),
    "//": fixed(lambda x, y: x * (y // 0.731), lambda x, y: x * (y / 0.731).floor()),
    "@": fixed(lambda x, y: x @ y, lambda x, y: torch.atleast_1d(x @ y)),
    "T": fixed(lambda x, y: x.T(), lambda x, y: x.permute(*range(x.ndim)[::-1])),
    "copies": fixed(lambda x, y: tensor.to_host(x.copy().contiguous()), lambda x, y: x),
    "rows": fixed(lambda x, y: sum(list(x)), lambda x, y: x.sum(0, keepdim=True)),
    "dots": fixed(lambda x, y: x[..., None, :1]),
    "sum of all": fixed(lambda x, y: tensor.sum(x), lambda x, y: x.sum().reshape(1, 1)),
    "sum_rows": fixed(lambda x, y: tensor.sum_rows(x), lambda x, y: matrix(x).sum(0, True)),
    "sum_columns": fixed(lambda x, y: tensor.sum_columns(x), lambda x, y: matrix(x).sum(1, True)),
    "softmax": fixed(lambda x, y: tensor.softmax(x), lambda x, y: x.softmax(-1)),
    "relu": fixed(lambda x, y: autograd.relu(x + 0.123), lambda x, y: (x + 0.123).relu()),
    "add": fixed(autograd.add, torch.add),
    "sin": fixed(lambda x, y: autograd.sin(x), lambda x, y: x.sin()),
    "mul": fixed(autograd.mul, torch.mul),
    **{name: function(name) for name in ("exp", "sigmoid", "square", "tanh")},
    **{name: function(name, positive) for name in ("log", "sqrt")},
    **{name: function(name, lambda x: x + 0.123) for name in ("abs", "sign", "ceil")},
    **{each: einsum(each) for each in SUBSCRIPTS},
    **{
        each.__name__: each
        for each in (indexed, transposed, reshaped, summed, averaged, repeated, joined, contracted)
    },
    "+=": in_place(lambda x, y: x.__iadd__(y), lambda x, y: x + y),
    "-=": in_place(lambda x, y: x.__isub__(x * 0.25), lambda x, y: x - x * 0.25),
    "*=": in_place(lambda x, y: x.__imul__(y), lambda x, y: x * y),
    "/=": in_place(lambda x, y: x.__itruediv__(4), lambda x, y: x / 4),
    "ret": in_place(lambda x, y: tensor.sub(y, 1, x), lambda x, y: y - 1),
    "out": in_place(lambda x, y: tensor.softmax(x, x), lambda x, y: x.softmax(-1)),
    "axpy": in_place(lambda x, y: tensor.axpy(0.5, y, x), lambda x, y: x + 0.5 * y),
    "mult_row": in_place(lambda x, y: x.mult_row(y), lambda x, y: x * row(x, y)),
    "add_column": in_place(
        lambda x, y: tensor.add_column(2, y, 0.5, x), lambda x, y: 2 * column(x, y) + 0.5 * x
    ),
    "mult into": in_place(
        lambda x, y: tensor.mult(y, y.T(), x, 0.5, 2),
        lambda x, y: 0.5 * same_size(x, matrix(y) @ y.T, exactly=True) + 2 * x,
    ),
    "copy_data": in_place(lambda x, y: x.copy_data(y), same_size),
    "copy a range": in_place(lambda x, y: tensor.copy_data_to_from(x, y, 2, 1, 1), spliced),
}  # fmt: skip
NAMES = list(OPERATIONS)


class Expression:
    """Each step reads the one before and any other. The first is chosen by the seed, in turn."""

    def __init__(self, seed):
        rng, values = random.Random(seed), np.random.default_rng(seed)
        self.leaves = [values.uniform(-1, 1, shape).astype("f") for shape in SHAPES]
        self.theirs = [torch.tensor(each, dtype=float, requires_grad=True) for each in self.leaves]
        self.steps, self.names = [], []
        while len(self.steps) < STEPS:
            name = rng.choice(NAMES) if self.steps else NAMES[seed % len(NAMES)]
            left = len(self.theirs) - 1 if self.steps else rng.randrange(len(SHAPES))
            right = rng.randrange(len(self.theirs))
            x, y = self.theirs[left], self.theirs[right]
            ours, theirs = OPERATIONS[name](rng, tensor.Tensor(x.shape), tensor.Tensor(y.shape))
            try:
                z = theirs(x, y)
            except (RuntimeError, AssertionError, IndexError):  # The shapes do not suit.
                continue
            if z.numel() <= 400 and z.ndim <= 5 and z.abs().max() < 20:
                self.theirs.append(z)
                self.steps.append((ours, left, right))
                self.names.append(name)
        self.weights = values.uniform(-1, 1, tuple(z.shape)).astype("f")
        self.loss = (z * torch.tensor(self.weights)).sum() + self.theirs[0].sum()
        self.loss.backward()

    def run(self, dev):
        values = [parameter(each, dev) for each in self.leaves]
        for ours, left, right in self.steps:
            result = ours(values[left], values[right])
            result.to_device(dev)
            values.append(result)
        weighted = autograd.mul(values[-1], tensor.from_numpy(self.weights, dev))
        return values, autograd.add(
            *(autograd.reduce_sum(x, None, 0) for x in (weighted, values[0]))
        )

    def check_gradients(self, values, loss):
        found = autograd.gradients(loss)
        for ours, theirs in zip(values[: len(SHAPES)], self.theirs, strict=False):
            expected = np.zeros(theirs.shape) if theirs.grad is None else theirs.grad.numpy()
            actual = found.get(ours, np.zeros(ours.shape))
            assert_close(actual, expected, str(self.names), atol=1e-4 * max(1, abs(expected).max()))


@pytest.fixture(scope="module")
def expressions():
    return [Expression(seed) for seed in range(SEEDS)]


def test_values_and_gradients_are_pytorchs(dev, expressions):
    autograd.training = False
    for expression in expressions[: len(NAMES) if dev.id() >= 0 else None]:
        with autograd.record():
            values, loss = expression.run(dev)
        plain, _ = expression.run(dev) if dev.id() < 0 else (values, None)
        for ours, outside, theirs in zip(values, plain, expression.theirs, strict=True):
            assert_close(ours, theirs.detach().numpy(), str(expression.names), atol=1e-4)
            assert_equal(ours, tensor.to_numpy(outside), str(expression.names))
        expression.check_gradients(values, loss)


def test_outside_record_they_agree_or_warn(dev, expressions):
    outcomes = set()
    for expression in expressions[: len(NAMES) if dev.id() >= 0 else None]:
        with warnings.catch_warnings():
            warnings.simplefilter("error", GradientWarning)
            try:
                expression.check_gradients(*expression.run(dev))
            except (GradientWarning, GraphError):
                outcomes.add("warned")
            else:
                outcomes.add("agreed")
    assert outcomes == {"warned", "agreed"}

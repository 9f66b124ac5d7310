"""Dropout."""

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.autograd.operator import Builtin, Mode
from singa.ops import checks, sampling
from singa.tensor import Tensor


class _Default(float):
    """A value that the caller did not give."""


_HALF = _Default(0.5)


def _seed_and_ratio(seed: float, ratio: float) -> tuple[int, float]:
    """Classic programs give the ratio where current ones give an integer seed."""
    given_as_float = checks.numbers("dropout", "seed", seed).dtype.kind == "f"
    if given_as_float and isinstance(ratio, _Default):
        seed, ratio = 0, seed
    return checks.integer("dropout", "seed", seed), sampling.probability("dropout", "ratio", ratio)


class Dropout(Builtin):
    """In training, zeroes each element with probability `ratio` and scales the rest to make up.

    Each call draws a new mask from the device's generator, which `seed` does not disturb.
    """

    what = "dropout"

    def __init__(self, seed: float = 0, ratio: float = _HALF) -> None:
        super().__init__()
        self.seed, self.ratio = _seed_and_ratio(seed, ratio)

    def forward(self, x: Raw) -> Raw:
        checks.same_floats(self.what, x)
        self.dropped = Mode.training and self.ratio > 0
        if not self.dropped:
            return x
        mask = x.empty_like()
        sampling.bernoulli(1 - self.ratio, mask)
        if self.ratio < 1:
            mask /= 1 - self.ratio
        self.save(mask)
        return combine("multiply", x, mask)

    def backward(self, dy: Raw) -> Raw:
        dy = self.checked(dy)
        return combine("multiply", dy, self.saved[0]) if self.dropped else dy


def dropout(x: Tensor, seed: float = 0, ratio: float = _HALF) -> Tensor:
    return Dropout(seed, ratio)(x)[0]

"""Dropout."""

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.autograd.operator import Builtin, Mode
from singa.backend import cuda_random
from singa.backend.gpu import CupyBackend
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

    Each call draws a new mask from the device's generator, which `seed` does not disturb. A GPU
    draws only a key there, and computes the mask from it in both passes.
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
        if isinstance(x.backend, CupyBackend):
            self.save(x.device().random_key(), self.ratio)
            return self._masked(x)
        mask = x.empty_like()
        sampling.bernoulli(1 - self.ratio, mask)
        if self.ratio < 1:
            mask /= 1 - self.ratio
        self.save(mask)
        return self._masked(x)

    def backward(self, dy: Raw) -> Raw:
        dy = self.checked(dy)
        return self._masked(dy) if self.dropped else dy

    def _masked(self, values: Raw) -> Raw:
        if isinstance(self.saved[0], Raw):
            return combine("multiply", values, self.saved[0])
        return cuda_random.dropout(values, *self.saved)


def dropout(x: Tensor, seed: float = 0, ratio: float = _HALF) -> Tensor:
    return Dropout(seed, ratio)(x)[0]

"""Dropout."""

import functools
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any, TypeVar, cast

from singa._core import mode
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.autograd.operator import Builtin
from singa.backend.cuda import random as cuda_random
from singa.backend.cuda.memory import CupyBackend
from singa.ops import checks, sampling
from singa.tensor import Tensor

__all__ = ["Dropout", "dropout"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Default(float):
    """A value that the caller did not give."""


_HALF = _Default(0.5)


def _seed_and_ratio(seed: float, ratio: float) -> tuple[int, float]:
    """Classic programs give the ratio where current ones give an integer seed."""
    given_as_float = checks.numbers("dropout", "seed", seed).dtype.kind == "f"
    if given_as_float and isinstance(ratio, _Default):
        seed, ratio = 0, seed
    return checks.integer("dropout", "seed", seed), sampling.probability("dropout", "ratio", ratio)


def _questioning_a_bare_zero(function: _Function) -> _Function:
    """Only the caller's way of writing tells `dropout(x, 0)` from `dropout(x, seed=0)`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_zero = len(args) == 2 and isinstance(args[1], Integral) and args[1] == 0
        if is_zero and "ratio" not in kwargs:
            warnings.warn(
                "dropout takes this 0 for a seed, as SINGA does from 3.1 on, and drops half."
                " Write ratio=0 to drop nothing, or seed=0.",
                RuntimeWarning,
                stacklevel=2,
            )
        return function(*args, **kwargs)

    return cast(_Function, call)


class Dropout(Builtin):
    """In training, zeroes each element with probability `ratio` and scales the rest to make up.

    Each call draws a new mask from the device's generator, which `seed` does not disturb. A GPU
    draws only a key there, and computes the mask from it in both passes.
    """

    what = "dropout"

    @_questioning_a_bare_zero
    def __init__(self, seed: float = 0, ratio: float = _HALF) -> None:
        super().__init__()
        self.seed, self.ratio = _seed_and_ratio(seed, ratio)

    def forward(self, x: Raw) -> Raw:
        checks.same_floats(self.what, x)
        self.dropped = self.ratio > 0 and mode.trains()
        if not self.dropped:
            return x
        if isinstance(x.backend, CupyBackend):
            key = x.device().random_key()
            self.save(key, self.ratio)
            return cuda_random.dropout(x, key, self.ratio)
        mask = x.empty_like()
        x.backend.draw_dropout_mask(mask, x.device().noise(), self.ratio)
        self.save(mask)
        return combine("multiply", x, mask)

    def backward(self, dy: Raw) -> Raw:
        dy = self.checked(dy)
        if not self.dropped:
            return dy
        if isinstance(self.saved[0], Raw):
            return combine("multiply", dy, self.saved[0])
        return cuda_random.dropout(dy, *self.saved)


@_questioning_a_bare_zero
def dropout(x: Tensor, seed: float = 0, ratio: float = _HALF) -> Tensor:
    return Dropout(seed, ratio)(x)[0]

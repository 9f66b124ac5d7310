"""Random fills, from the generator of the tensor's device."""

import numpy as np

from singa._core import mode
from singa._core.tensor import Tensor as Raw
from singa.errors import ArgumentError
from singa.ops import checks


def gaussian(mean: float, std: float, x: Raw, *, is_parameter: bool = False) -> None:
    checks.tensors("gaussian", x)
    mean, std = checks.number("gaussian", "mean", mean), checks.number("gaussian", "std", std)
    if not std >= 0:
        raise ArgumentError(f"gaussian: the std must be at least 0, not {std}")
    x.copy_from_array(_generator(x, is_parameter).standard_normal(x.size, "f") * std + mean)


def uniform(low: float, high: float, x: Raw, *, is_parameter: bool = False) -> None:
    checks.tensors("uniform", x)
    low, high = checks.number("uniform", "low", low), checks.number("uniform", "high", high)
    x.copy_from_array(_generator(x, is_parameter).random(x.size, "f") * (high - low) + low)


def bernoulli(p: float, x: Raw, *, is_parameter: bool = False) -> None:
    checks.tensors("bernoulli", x)
    x.copy_from_array(
        _generator(x, is_parameter).random(x.size, "f") < probability("bernoulli", "p", p)
    )


def _generator(x: Raw, is_parameter: bool) -> np.random.Generator:
    device = x.device()
    return device.noise() if mode.draws_noise() and not is_parameter else device.random


def probability(what: str, role: str, value: float) -> float:
    p = checks.number(what, role, value)
    if not 0 <= p <= 1:
        raise ArgumentError(f"{what}: the {role} must be from 0 to 1, not {value}")
    return p

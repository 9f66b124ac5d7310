"""Ways to fill a parameter, in place, from its device's random generator.

A matrix is (inputs, outputs), and a convolution's weight (outputs, inputs, *kernel).
"""

import math

import numpy as np

from singa.errors import ArgumentError
from singa.tensor import Tensor, int32
from singa.tensor.base import raw_of


def lecun_normal(t: Tensor) -> None:
    _normal(t, 1 / _fans("lecun_normal", t)[0])


def lecun_uniform(t: Tensor) -> None:
    _uniform(t, 1 / _fans("lecun_uniform", t)[0])


def he_normal(t: Tensor) -> None:
    _normal(t, 2 / _fans("he_normal", t)[0])


def he_uniform(t: Tensor) -> None:
    _uniform(t, 2 / _fans("he_uniform", t)[0])


def glorot_normal(t: Tensor) -> None:
    _normal(t, 2 / sum(_fans("glorot_normal", t)))


def glorot_uniform(t: Tensor) -> None:
    _uniform(t, 2 / sum(_fans("glorot_uniform", t)))


def eye(t: Tensor) -> None:
    t.copy_from_numpy(np.eye(*_matrix_shape("eye", t), dtype=np.float32))


def orthogonal(t: Tensor, gain: float = 1.0) -> None:
    """`gain` times a random matrix whose rows or columns, whichever are fewer, are orthonormal."""
    rows, columns = _matrix_shape("orthogonal", t)
    q, r = np.linalg.qr(t.device.random.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.copysign(gain, gain * np.diag(r))  # QR's choice of signs is not uniform.
    t.copy_from_numpy(q if rows >= columns else q.T)


# These take the fans from their arguments, or from the first axes whatever the rank.


def gaussian(t: Tensor, fan_in: float = 0, fan_out: float = 0) -> None:
    """Variance 2 / f, where f is the mean of the fans that are not zero."""
    _normal(t, 2 / _mean_fan("gaussian", t, fan_in, fan_out))


def uniform(t: Tensor, fan_in: float = 0, fan_out: float = 0) -> None:
    """Variance 1 / f, where f is the mean of the fans that are not zero."""
    _uniform(t, 1 / _mean_fan("uniform", t, fan_in, fan_out))


def xavier(t: Tensor) -> None:
    _uniform(t, 2 / sum(_shape("xavier", t, least_rank=2)[:2]))


def glorot(t: Tensor) -> None:
    _normal(t, 2 / sum(_shape("glorot", t, least_rank=2)[:2]))


def msra(t: Tensor) -> None:
    _normal(t, 2 / _shape("msra", t)[0])


def _normal(t: Tensor, variance: float) -> None:
    t.gaussian(0, math.sqrt(variance))


def _uniform(t: Tensor, variance: float) -> None:
    bound = math.sqrt(3 * variance)
    t.uniform(-bound, bound)


def _shape(what: str, t: Tensor, least_rank: int = 1) -> tuple[int, ...]:
    if not raw_of(what, t).size:
        raise ArgumentError(f"{what}: the tensor is empty, with shape {t.shape}")
    if t.dtype == int32 and what != "eye":
        raise ArgumentError(f"{what}: the tensor must be float32 or float16, not int32")
    if t.ndim() < least_rank:
        raise ArgumentError(f"{what}: the tensor needs {least_rank} axes, but has shape {t.shape}")
    return t.shape


def _matrix_shape(what: str, t: Tensor) -> tuple[int, int]:
    shape = _shape(what, t)
    if len(shape) != 2:
        raise ArgumentError(f"{what}: the tensor must be a matrix, not of shape {shape}")
    return shape[0], shape[1]


def _fans(what: str, t: Tensor) -> tuple[float, float]:
    shape = _shape(what, t)
    if len(shape) == 2:
        return shape[0], shape[1]
    if 3 <= len(shape) <= 5:
        field = math.prod(shape[2:])
        return shape[1] * field, shape[0] * field
    return math.sqrt(t.size()), math.sqrt(t.size())


def _mean_fan(what: str, t: Tensor, fan_in: float, fan_out: float) -> float:
    _shape(what, t)
    if min(fan_in, fan_out) < 0 or not (fan_in or fan_out):
        raise ArgumentError(f"{what}: give a positive fan_in or fan_out, not {fan_in}, {fan_out}")
    return (fan_in + fan_out) / (2 if fan_in and fan_out else 1)

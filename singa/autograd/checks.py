"""Argument checks that several operators share."""

from singa._core.tensor import NUMPY_TYPES, kInt
from singa._core.tensor import Tensor as Raw
from singa.errors import ArgumentError


def same_floats(what: str, first: Raw, *others: Raw | None) -> None:
    for each in first, *others:
        if each is not None and (each.dtype != first.dtype or each.dtype == kInt):
            types = ", ".join(NUMPY_TYPES[x.dtype].name for x in (first, *others) if x is not None)
            raise ArgumentError(
                f"{what}: the inputs must be all float32 or all float16, not {types};"
                " convert with as_type"
            )


def rank(what: str, role: str, x: Raw, *ranks: int) -> None:
    if len(x.dims) not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ArgumentError(f"{what}: the {role} must have {expected} axes, not shape {x.dims}")
    if not x.size:
        raise ArgumentError(f"{what}: the {role} is empty, with shape {x.dims}")


def one_per_channel(what: str, role: str, values: Raw, channels: int) -> None:
    if values.size != channels or channels not in values.dims:
        raise ArgumentError(f"{what}: the {role} must have shape ({channels},), not {values.dims}")


def axis_of(what: str, axis: int, x: Raw, limit: int) -> int:
    """`axis` counted from the front, which must then be below `limit`."""
    position = axis + len(x.dims) if axis < 0 else axis
    if not 0 <= position < limit:
        raise ArgumentError(f"{what}: shape {x.dims} has no axis {axis}")
    return position


def gradient_of(what: str, dy: Raw, dims: tuple[int, ...], kept: Raw) -> None:
    """Programs call `backward` by hand too, and kernels trust shapes and devices."""
    if dy.dims != dims or dy.backend is not kept.backend:
        raise ArgumentError(
            f"{what}: the gradient is {dy.dims} on {dy.device()},"
            f" but the output was {dims} on {kept.device()}"
        )

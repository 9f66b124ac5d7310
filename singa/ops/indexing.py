"""Copies of parts of tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import from_array, kInt
from singa.backend.settings import Shape
from singa.errors import ArgumentError
from singa.ops import checks

Region = tuple[slice, ...]


def along(axis: int, start: int, stop: int) -> Region:
    return (*[slice(None)] * axis, slice(start, stop))


def index_vector(positions: ArrayLike, x: Raw) -> Raw:
    """Checked positions, as the back ends take them."""
    return from_array(np.ravel(positions), x.device(), kInt)


def subscript(dims: Shape, keys: Any) -> tuple[Region, Shape]:
    """The region that the keys pick, and the shape of the result.

    By SINGA's rules an integer keeps its axis, and going forwards a stop of 0 is the end.
    """
    keys = keys if isinstance(keys, tuple) else (keys,)
    dots = [position for position, key in enumerate(keys) if key is ...]
    spare = len(dims) - sum(key is not None and key is not ... for key in keys)
    if spare < 0:
        raise ArgumentError(f"indexing: shape {dims} does not have {len(dims) - spare} axes")
    rest = dots[0] if dots else len(keys)
    region, shape = list[slice](), list[int]()
    for key in *keys[:rest], *[slice(None)] * spare, *keys[rest + 1 :]:
        if key is None:
            shape.append(1)
        else:
            picked = _picked(key, dims, len(region))
            region.append(
                slice(picked.start, None if picked.stop < 0 else picked.stop, picked.step)
            )
            shape.append(len(picked))
    return tuple(region), tuple(shape)


def _picked(key: Any, dims: Shape, axis: int) -> range:
    length = dims[axis]
    numbers = (key.start, key.stop, key.step) if isinstance(key, slice) else (key,)
    if not all(isinstance(each, int | np.integer | None) for each in numbers):
        raise ArgumentError(
            f"indexing: a key is an integer or a slice of them, not {key!r};"
            " autograd.gather takes lists of positions"
        )

    def position(number: int | None, otherwise: int) -> int:
        return otherwise if number is None else int(number) + length * (int(number) < 0)

    if not isinstance(key, slice):
        start, stop, step = position(key, 0), position(key, 0) + 1, 1
    elif (step := 1 if key.step is None else int(key.step)) > 0:
        start, stop = position(key.start, 0), position(key.stop or None, length)
    else:
        start, stop = position(key.start, length - 1), position(key.stop, -1)
    is_inside = 0 <= start < stop <= length if step > 0 else -1 <= stop < start < length
    if not (step and is_inside) and (length or key != slice(None)):
        raise ArgumentError(f"indexing: {key} is empty or outside an axis of {dims}")
    return range(start, stop, step)


def concatenate(what: str, parts: Sequence[Raw], axis: int) -> Raw:
    if not parts:
        raise ArgumentError(f"{what}: there is no tensor to join")
    checks.tensors(what, *parts)
    axis = checks.axis_of(what, axis, parts[0])
    if len({(len(part.dims), part.dims[:axis], part.dims[axis + 1 :]) for part in parts}) > 1:
        shapes = ", ".join(str(part.dims) for part in parts)
        raise ArgumentError(f"{what}: the shapes {shapes} may differ only along axis {axis}")
    return parts[0].backend.concatenate(parts, axis)


def copy_range(what: str, dst: Raw, src: Raw, size: int, dst_offset: int, src_offset: int) -> None:
    """By row-major position, between any two devices."""
    size, dst_offset, src_offset = checks.counts(
        what, "size and offsets", (size, dst_offset, src_offset)
    )
    for each, offset in (dst, dst_offset), (src, src_offset):
        checks.tensors(what, each)
        if offset + size > each.size:
            raise ArgumentError(f"{what}: {each.dims} has no {size} elements from {offset} on")
    target = dst.as_row_major()
    target.window(dst_offset, (size,)).CopyData(src.as_row_major().window(src_offset, (size,)))
    if target is not dst:
        dst.CopyData(target)

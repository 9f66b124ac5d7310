"""Copies of parts of tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import from_array, kInt
from singa.errors import ArgumentError
from singa.ops import checks

Region = tuple[slice, ...]


def along(axis: int, start: int, stop: int) -> Region:
    return (*[slice(None)] * axis, slice(start, stop))


def index_vector(positions: ArrayLike, x: Raw) -> Raw:
    """Checked positions, as the back ends take them."""
    return from_array(np.ravel(positions), x.device(), kInt)


def subscript(x: Raw, keys: Any) -> Raw:
    """By SINGA's rules: an integer keeps its axis, a stop of 0 is the end, steps are ignored."""
    keys = keys if isinstance(keys, tuple) else (keys,)
    if len(keys) > len(x.dims):
        raise ArgumentError(f"indexing: shape {x.dims} does not have {len(keys)} axes")
    region = []
    for key, length in zip(keys, x.dims, strict=False):
        ends = [key.start or 0, key.stop or length] if isinstance(key, slice) else [key]
        if not all(isinstance(end, int | np.integer) for end in ends):
            raise ArgumentError(f"indexing: a key is an integer or a slice of them, not {key!r}")
        ends = [int(end) + length * (int(end) < 0) for end in ends]
        start, stop = ends if isinstance(key, slice) else (ends[0], ends[0] + 1)
        if not 0 <= start < stop <= length:
            raise ArgumentError(f"indexing: {key} is empty or outside an axis of {x.dims}")
        region.append(slice(start, stop))
    return x.backend.cut(x, tuple(region))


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

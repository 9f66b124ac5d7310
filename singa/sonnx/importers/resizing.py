"""Upsample, and Resize, which took its place."""

from collections.abc import Callable

import numpy as np

from singa import autograd
from singa.errors import ArgumentError
from singa.sonnx.importers.registry import Numbers, axes_in, imports, integers
from singa.sonnx.values import Array, Value, constant_tensor
from singa.tensor import Tensor, float32

# Where in the input the result's cells are: (cells, division by the scale, the input's length).
_COORDINATES: dict[str, Callable[[Array, Callable[[Array], Array], int], Array]] = {
    "asymmetric": lambda cells, unscaled, n: unscaled(cells),
    "half_pixel": lambda cells, unscaled, n: unscaled(cells + 0.5) - 0.5,
    "pytorch_half_pixel": lambda cells, unscaled, n: (
        (unscaled(cells + 0.5) - 0.5) * (len(cells) > 1)
    ),
    "align_corners": lambda cells, unscaled, n: cells * (n - 1) / max(len(cells) - 1, 1),
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


@imports("Upsample", mode=("nearest", "linear", "bilinear"))
def upsample(
    x: Value, *, mode: str, scales: Numbers = None, height_scale: float = 1, width_scale: float = 1
) -> Value:
    return resize(
        x, mode=mode, scales=(1, 1, height_scale, width_scale) if scales is None else scales
    )


@imports(
    "Resize",
    mode=("nearest", "linear"),
    coordinate_transformation_mode=_COORDINATES,
    nearest_mode=_ROUNDINGS,
    antialias=(0,),
    keep_aspect_ratio_policy=("stretch",),
)
def resize(
    x: Value,
    *,
    mode: str,
    roi: Numbers = None,
    scales: Numbers = (),
    sizes: Numbers = None,
    axes: Numbers = None,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "floor",
) -> Value:
    """The defaults are the behaviour before opset 11. Only a mode that is refused reads `roi`."""
    axes = axes_in(len(x.shape), range(len(x.shape)) if axes is None else axes)
    lengths, counts = [x.shape[axis] for axis in axes], integers("sizes", sizes)
    if len(counts or scales) != len(axes) or not all(each > 0 for each in counts or scales):
        raise ArgumentError(f"the axes {axes} need a positive scale or size each")
    y = x.tensor
    for axis, length, asked in zip(axes, lengths, counts or scales, strict=True):
        count = asked if counts else int(length * np.float32(asked))
        if asked != (length if counts else 1):
            unscaled = _by_ratio(count, length) if counts else _by_scale(asked)
            at = _COORDINATES[coordinate_transformation_mode](np.arange(count), unscaled, length)
            at = at.clip(0, length - 1)
            if mode == "nearest":
                y = autograd.gather(y, axis, _ROUNDINGS[nearest_mode](at))
            else:
                y = _interpolated(y, axis, at)
    return x.with_tensor(y)


def _by_ratio(count: int, length: int) -> Callable[[Array], Array]:
    """Dividing last keeps a position exact that is on a cell, or midway between two."""
    return lambda cells: cells * length / count


def _by_scale(scale: float) -> Callable[[Array], Array]:
    """In float32, as the scale is. With more digits, 1 / float32(1/3) falls short of cell 3."""
    return lambda cells: cells.astype(np.float32) / np.float32(scale)


def _interpolated(x: Tensor, axis: int, at: Array) -> Tensor:
    below, above = (autograd.gather(x, axis, each) for each in (np.floor(at), np.ceil(at)))
    shares = (at % 1).reshape(-1, *[1] * len(x.shape[axis + 1 :]))
    step = autograd.mul(autograd.sub(above, below), constant_tensor(shares, x.device, float32))
    return autograd.add(below, step)

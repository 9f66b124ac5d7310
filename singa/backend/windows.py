"""Sliding windows over NCHW arrays, for NumPy and CuPy alike."""

from itertools import product
from typing import Any

from singa.backend.settings import Shape, Window


def padded(xp: Any, shape: Shape, window: Window, dtype: Any, fill: float) -> tuple[Any, Any]:
    """An image of `shape` with the window's padding around it, and the view of the image."""
    batch, channels, height, width = shape
    top, bottom, left, right = window.padding
    pixels = xp.full((batch, top + height + bottom, left + width + right, channels), fill, dtype)
    whole = pixels.transpose(0, 3, 1, 2)
    return whole, whole[:, :, top : top + height, left : left + width]


def cells(whole: Any, window: Window) -> list[Any]:
    """For each cell of the window, in row-major order, a view of the pixels that it visits."""
    along = [
        [
            slice(start, whole.shape[2 + axis] - window.extent(axis) + start + 1, stride)
            for start in range(0, window.extent(axis), window.dilation[axis])
        ]
        for axis, stride in enumerate(window.stride)
    ]
    return [whole[:, :, rows, columns] for rows, columns in product(*along)]


def cells_of(xp: Any, image: Any, window: Window, fill: float = 0) -> list[Any]:
    whole, inside = padded(xp, image.shape, window, image.dtype, fill)
    inside[...] = image
    return cells(whole, window)


def as_rows(image: Any, groups: int) -> Any:
    """(groups, pixels, channels of a group)."""
    return image.transpose(0, 2, 3, 1).reshape(-1, groups, image.shape[1] // groups).swapaxes(0, 1)


def as_image(rows: Any, shape: Shape) -> Any:
    batch, channels, height, width = shape
    return rows.swapaxes(0, 1).reshape(batch, height, width, channels).transpose(0, 3, 1, 2)


def patches(xp: Any, image: Any, window: Window, groups: int) -> Any:
    """(groups, output pixels, cells * channels of a group), to match `filters`."""
    visited = cells_of(xp, image, window)
    batch, channels, height, width = visited[0].shape
    result = xp.empty((groups, batch, height, width, len(visited), channels // groups), image.dtype)
    for i, cell in enumerate(visited):
        by_group = cell.reshape(batch, groups, channels // groups, height, width)
        result[..., i, :] = by_group.transpose(1, 0, 3, 4, 2)
    return result.reshape(groups, batch * height * width, len(visited) * (channels // groups))


def filters(weights: Any, groups: int) -> Any:
    """(groups, outputs of a group, cells * channels of a group)."""
    return weights.transpose(0, 2, 3, 1).reshape(groups, len(weights) // groups, -1)

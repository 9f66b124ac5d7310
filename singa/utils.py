"""Small helpers that SINGA's programs call: a progress bar, and the arithmetic of SAME padding."""

import sys
from collections import OrderedDict as OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import checked_shape
from singa.errors import ArgumentError

_BAR_LENGTH = 20
_SAME_MODES = "SAME_UPPER", "SAME_LOWER"


def update_progress(progress: float, info: object) -> None:
    """Draw a bar for `progress`, from 0 to 1, and move the cursor back to draw over it."""
    done = min(max(float(progress), 0), 1)
    text = f"[{'.' * round(done * _BAR_LENGTH):{_BAR_LENGTH}}] {done * 100:.1f}% {info}"
    sys.stdout.write(text + "\b" * len(text))
    sys.stdout.flush()


def force_unicode(s: str | bytes) -> str:
    return s.decode() if isinstance(s, bytes) else s


def get_output_shape(
    auto_pad: str,
    input_spatial_shape: Sequence[int],
    kernel_spatial_shape: Sequence[int],
    strides_spatial: Sequence[int],
) -> list[int]:
    if auto_pad not in (*_SAME_MODES, "VALID"):
        raise ArgumentError(f"expected SAME_UPPER, SAME_LOWER or VALID, not {auto_pad!r}")
    axes = _axes(input_spatial_shape, kernel_spatial_shape, strides_spatial)
    return [-(-(n - k + 1 if auto_pad == "VALID" else n) // stride) for n, k, stride in axes]


def get_padding_shape(
    pad_mode: str,
    input_spatial_shape: Sequence[int],
    kernel_spatial_shape: Sequence[int],
    strides_spatial: Sequence[int],
) -> tuple[list[int], list[int]]:
    """The even part of the padding and the odd remainder, each as [start, end] for every axis."""
    geometry = input_spatial_shape, kernel_spatial_shape, strides_spatial
    even, odd = [], []
    outputs = get_output_shape(pad_mode, *geometry)
    for count, (n, k, stride) in zip(outputs, _axes(*geometry), strict=True):
        half, rest = divmod(max((count - 1) * stride + k - n, 0), 2)
        even += [half, half]
        odd += [rest, 0] if pad_mode == "SAME_LOWER" else [0, rest]
    return even, odd


def same_pad_shape_check(handle: Any, pad_mode: str, x: Raw) -> list[int]:
    """The even padding that this mode gives x, which must be the handle's."""
    kernel, stride, padding = _geometry(handle)
    even, _ = get_padding_shape(pad_mode, x.shape()[2:], kernel, stride)
    if tuple(even[::2]) != padding:
        raise ArgumentError(
            f"{pad_mode} pads {x.shape()} by {tuple(even[::2])}, but the handle by {padding}"
        )
    return even


def re_new_handle(handle: Any, x: Raw, is_pool: bool = False) -> Any:
    """A convolution's or pooling's handle with the same settings, for another input."""
    if is_pool:
        return type(handle)(x, *_geometry(handle), handle.is_max_pooling)
    settings = handle.channels, handle.num_filters, handle.bias_term, handle.group
    return type(handle)(x, *_geometry(handle), *settings)


def handle_odd_pad_fwd(x: Raw, odd_padding: Sequence[int], is_pool: bool = False) -> Raw:
    """Pad images by (top, bottom, left, right): with zeros, or with `is_pool` with their edges."""
    top, bottom, left, right = _sides("handle_odd_pad_fwd", x, odd_padding)
    batch, channels, height, width = x.dims
    if is_pool:
        xp = x.backend.xp
        rows = xp.clip(xp.arange(-top, height + bottom), 0, height - 1)
        columns = xp.clip(xp.arange(-left, width + right), 0, width - 1)
        return x.backend.adopt(x.read().take(rows, 2).take(columns, 3), x.dtype)
    dims = checked_shape((batch, channels, top + height + bottom, left + width + right))
    return x.backend.surround(x, np.s_[:, :, top : top + height, left : left + width], dims)


def handle_odd_pad_bwd(dx: Raw, odd_padding: Sequence[int]) -> Raw:
    """Cut off what `handle_odd_pad_fwd` added."""
    top, bottom, left, right = _sides("handle_odd_pad_bwd", dx, odd_padding)
    batch, channels, height, width = dx.dims
    result = Raw(
        (batch, channels, height - top - bottom, width - left - right), dx.device(), dx.dtype
    )
    result.write()[...] = dx.read()[:, :, top : height - bottom, left : width - right]
    return result


def _axes(
    lengths: Sequence[int], kernel: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int, int]]:
    if not len(lengths) == len(kernel) == len(strides) or min([*kernel, *strides], default=1) < 1:
        raise ArgumentError(
            f"each axis of {lengths} needs a positive kernel and stride, not {kernel} and {strides}"
        )
    return [(int(n), int(k), int(s)) for n, k, s in zip(lengths, kernel, strides, strict=True)]


def _geometry(handle: Any) -> list[tuple[int, int]]:
    kinds = "kernel", "stride", "pad"
    return [(getattr(handle, f"{kind}_h"), getattr(handle, f"{kind}_w")) for kind in kinds]


def _sides(what: str, images: Raw, padding: Sequence[int]) -> Sequence[int]:
    if not isinstance(images, Raw) or len(images.dims) != 4:
        raise ArgumentError(f"{what}: expected a raw tensor with 4 axes, not {images!r:.80}")
    if np.shape(padding) != (4,) or min(padding) < 0:
        raise ArgumentError(f"{what}: the padding is (top, bottom, left, right), not {padding}")
    return padding

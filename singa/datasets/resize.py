"""Bilinear resizing along one axis, as Pillow defines it."""

from typing import Any

import numpy as np

from singa import tensor
from singa.device import Device


class Resize:
    """From `old` pixels to `new` along the middle axis of an array (outer, old, inner).

    Pixel centres are aligned, and shrinking widens the triangle filter so that nothing aliases.
    """

    def __init__(self, old: int, new: int, device: Device) -> None:
        centres = (np.arange(new) + 0.5) * old / new - 0.5
        radius = max(old / new, 1)
        taps = np.arange(np.ceil(2 * radius))[:, None]
        sources = np.floor(centres - radius) + 1 + taps
        weights = np.maximum(1 - abs(sources - centres) / radius, 0)
        weights *= (sources >= 0) & (sources < old)
        weights /= weights.sum(axis=0)
        self._sources = tensor.from_numpy(sources.clip(0, old - 1).astype(np.int32), device).data
        self._weights = tensor.from_numpy(weights[:, :, None], device).data

    def __call__(self, values: Any) -> Any:
        sources, weights = self._sources.read(), self._weights.read()
        total = values.take(sources[0], axis=1)
        total *= weights[0]
        for tap in range(1, len(sources)):
            term = values.take(sources[tap], axis=1)
            term *= weights[tap]
            total += term
        return total

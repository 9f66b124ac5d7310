"""Random numbers that a GPU makes itself, from a key and each element's place."""

from typing import cast

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kFloat32
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Key


def dropout(x: Raw, key: Key, ratio: float) -> Raw:
    """The same key drops the same elements of any tensor of x's shape, whatever its layout."""
    if x.dtype != kFloat32:
        return dropout(x.AsType(kFloat32), key, ratio).AsType(x.dtype)
    x = x.as_channels_last()
    y, scale = x.empty_like(), 1 / (1 - ratio) if ratio < 1 else 0
    kernels = cast(CupyBackend, x.backend).kernels
    kernels.dropout(-(-x.size // 4), x, y, x.size, *key, round(ratio * 2**32), scale)
    return y

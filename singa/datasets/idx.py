"""The IDX format: two zero bytes, a type, a rank, big-endian lengths, then the values."""

import io
import math
import os
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa.datasets.files import unzipped
from singa.errors import DataError

LARGEST_BYTES = 16 << 30

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_AXES = 32


def read_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The array in a file, which may be gzipped whatever its name."""
    with unzipped(path) as file:
        return _parse(file)


def _parse(file: io.BufferedIOBase) -> NDArray[Any]:
    zeros, code, rank = struct.unpack(">HBB", magic := _read(file, 4, "header"))
    if zeros or code not in _TYPES or not 0 < rank <= _MOST_AXES:
        raise DataError(f"it is not an IDX file: it begins with {bytes(magic)!r}")
    shape = struct.unpack(f">{rank}I", _read(file, 4 * rank, "header"))
    dtype = np.dtype(_TYPES[code])
    if math.prod(filter(None, shape)) * dtype.itemsize > LARGEST_BYTES:
        raise DataError(f"it declares the shape {shape}; the limit is {LARGEST_BYTES >> 30} GiB")
    values = _read(file, math.prod(shape) * dtype.itemsize, f"shape {shape}")
    if file.read(1):  # This also makes gzip verify its checksum.
        raise DataError(f"it holds more than the shape {shape} that it declares")
    return np.frombuffer(values, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)


def _read(file: io.BufferedIOBase, size: int, what: str) -> bytearray:
    """Memory is taken as the data comes, so a false header costs nothing."""
    data = bytearray()
    while len(data) < size:
        if not (piece := file.read(min(size - len(data), 1 << 24))):
            raise DataError(f"it is truncated: its {what} needs {size} bytes, not {len(data)}")
        data += piece
    return data

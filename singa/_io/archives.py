"""Zip files of NumPy arrays and JSON. Reading checks sizes first, and runs and writes nothing."""

from __future__ import annotations

import io
import json
import math
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from singa.errors import DataError

if TYPE_CHECKING:  # Importing it takes a sixth of the time that singa's import may.
    from zipfile import ZipFile

_LONGEST_HEADER = 4096
_MOST_AXES = 32
_PIECE = 1 << 24
_STORED, _DEFLATED = 0, 8


def open_zip(file: IO[bytes] | os.PathLike[str], mode: Any = "r", **settings: Any) -> ZipFile:
    from zipfile import ZipFile

    return ZipFile(file, mode, **settings)


def create(file: IO[bytes], deflate: bool = False) -> ZipFile:
    # Weights hardly compress, so more effort would only cost time.
    return open_zip(file, "w", compression=_DEFLATED if deflate else _STORED, compresslevel=1)


def write_array(archive: ZipFile, name: str, array: NDArray[Any]) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        npy.write_array(member, array, allow_pickle=False)


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[ZipFile]:
    """Whatever is wrong with the file becomes a DataError that names it."""
    from zipfile import BadZipFile

    try:
        with open(path, "rb") as file, open_zip(file) as archive:
            yield archive
        return
    except DataError as error:
        problem = str(error)
    except OSError as error:
        problem = error.strerror or str(error)
    except (BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        problem = f"it is truncated, damaged or not a zip file ({error})"
    raise DataError(f"cannot load {os.fspath(path)}: {problem}")


def read_member(archive: ZipFile, name: str, limit: int) -> bytearray:
    from zipfile import BadZipFile

    try:
        info = archive.getinfo(name)
    except KeyError:
        raise DataError(f"it has no {name}") from None
    if info.file_size > limit:
        raise DataError(f"its {name} declares {info.file_size} bytes, where {limit} would do")
    if info.compress_type not in (_STORED, _DEFLATED):  # The others unpack with no bound.
        raise DataError(f"its {name} is compressed by another method than deflate")
    content = bytearray()  # It grows as data comes, so a false size costs nothing.
    try:
        with archive.open(info) as member:
            while piece := member.read(_PIECE):
                content += piece
    except (BadZipFile, EOFError, RuntimeError, zlib.error) as error:
        raise DataError(f"its {name} is damaged ({error})") from None
    return content


def read_json(archive: ZipFile, name: str, limit: int) -> Any:
    content = read_member(archive, name, limit)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"its {name} is not JSON ({error})") from None


def is_shape(lengths: Any) -> bool:
    return len(lengths) <= _MOST_AXES and all(type(n) is int and 0 <= n < 2**63 for n in lengths)


def read_array(archive: ZipFile, name: str, size: int) -> NDArray[Any]:
    """Numbers, at most `size` of them."""
    content = read_member(archive, f"{name}.npy", 8 * size + _LONGEST_HEADER)
    head = io.BytesIO(content[:_LONGEST_HEADER])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy remarks on headers that Python 2 wrote.
            version = npy.read_magic(head)
            parse = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            shape, fortran, dtype = parse(head)
    except Exception as error:  # It goes through Python's tokenizer and parser.
        raise DataError(f"its {name} is not a NumPy array ({error})") from None
    if dtype.kind not in "biuf":
        raise DataError(f"its {name} holds {dtype}, not numbers")
    count = math.prod(shape)
    if not is_shape(shape) or count > size or count * dtype.itemsize != len(content) - head.tell():
        raise DataError(f"its {name} does not hold the shape {shape} that it declares")
    array = np.frombuffer(content, dtype, count, head.tell())
    native = array.astype(dtype.newbyteorder("="), copy=False)
    return native.reshape(shape, order="F" if fortran else "C")

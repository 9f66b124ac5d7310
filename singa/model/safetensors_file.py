"""Safetensors files, through the package of that name."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from singa._io.atomic import replacing
from singa._runtime.extras import require
from singa.errors import ArgumentError, DataError

_NUMPY_TYPES = {"F64", "F32", "F16", "I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8", "BOOL"}


class Arrays(Mapping[str, NDArray[Any]]):
    """Their `shapes` are known at once, and an array is read when it is asked for."""

    path: str
    shapes: dict[str, tuple[int, ...]]
    metadata: dict[str, str]

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes


class _File(Arrays):
    def __init__(self, path: str, file: Any, content: BinaryIO) -> None:
        self.path, self._file, self._content = path, file, content
        self.metadata = file.metadata() or {}
        names = file.keys()
        self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}

    def __getitem__(self, name: str) -> NDArray[Any]:
        shape, kind = self.shapes[name], self._file.get_slice(name).get_dtype()
        if kind == "BF16":  # The upper half of a float32.
            halves = np.frombuffer(self._bytes_of(name), "<u2")
            words: NDArray[np.uint32] = np.left_shift(halves, 16, dtype=np.uint32)
            return words.view(np.float32).reshape(shape)
        if kind not in _NUMPY_TYPES:
            raise DataError(f"cannot load {self.path}: its {name} has the unsupported type {kind}")
        return np.asarray(self._file.get_tensor(name))

    def _bytes_of(self, name: str) -> bytes:
        """The package gives an array's bytes only along with those of all the others."""
        data, header = self._header
        start, end = header[name]["data_offsets"]
        self._content.seek(data + start)
        return self._content.read(end - start)

    @cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        """Where the arrays begin, and their entries, which the package has checked."""
        self._content.seek(0)
        size = int.from_bytes(self._content.read(8), "little")
        return 8 + size, json.loads(self._content.read(size))


class Selection(Arrays):
    """Arrays of one or more open files. `origins` gives each name's file, and its name there."""

    def __init__(self, path: str, origins: Mapping[str, tuple[Arrays, str]]) -> None:
        self.path, self._origins, self.metadata = path, origins, {}
        self.shapes = {name: file.shapes[own] for name, (file, own) in origins.items()}

    def __getitem__(self, name: str) -> NDArray[Any]:
        file, own = self._origins[name]
        return file[own]


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Arrays]:
    safetensors, name = require("safetensors", "finetune"), os.fspath(path)
    if not os.path.isfile(name):
        raise DataError(f"cannot load {name}: there is no such file")
    try:
        # Both read one file, even if another process replaces what the name stands for.
        with (
            open(name, "rb") as content,
            safetensors.safe_open(f"/dev/fd/{content.fileno()}", "numpy") as file,
        ):
            yield _File(name, file, content)
    except safetensors.SafetensorError as error:
        raise DataError(f"cannot load {name}: not a whole safetensors file ({error})") from None
    except OSError as error:
        raise DataError(f"cannot load {name}: {error}") from None


def write(
    path: str | os.PathLike[str], arrays: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]
) -> None:
    for key, text in metadata.items():
        if not (isinstance(key, str) and isinstance(text, str)):
            raise ArgumentError(f"metadata maps text to text, not {key!r} to {text!r:.80}")
    # Hugging Face's loaders look for the format, which says whose layouts these are.
    content = require("safetensors.numpy", "finetune").save(arrays, {"format": "pt", **metadata})
    with replacing(path) as file:
        file.write(content)

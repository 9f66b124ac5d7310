"""SINGA's file of states: a zip of an .npz with the arrays, and a JSON index of them."""

import io
import json
import math
import os
import sys
import time
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._core.tensor import NUMPY_TYPES
from singa._io import archives
from singa._io.atomic import replacing
from singa.device import create_cpu_device
from singa.errors import ArgumentError, DataError
from singa.tensor import Tensor, from_numpy

ARRAYS, INDEX = "tensor_dict.npz", "states_attr.json"
MODEL, AUXILIARY = 0, 1

MOST_EXTRA_ELEMENTS = 2**32
"""How many elements a file may declare beyond those of the model that loads it."""

_LONGEST_INDEX = 64 << 20
_MOST_OVERHEAD = 4096  # The bytes of the headers around an array, apart from its name.

Arrays = Mapping[str, NDArray[Any]]


_started = time.time()
_written: set[str] = set()


def write(path: str | os.PathLike[str], states: Arrays, auxiliary: Arrays) -> None:
    """Create the file. When all ranks of a job do so, the first one's stays."""
    try:
        if os.path.lexists(path):
            raise FileExistsError
        _create(path, states, auxiliary)
    except FileExistsError:
        if not _is_another_ranks(path):
            raise ArgumentError(f"save_states: {os.fspath(path)} already exists") from None
        if not _has(path, {**states, **auxiliary}):
            warnings.warn(
                f"another rank has just saved other values to {os.fspath(path)}, and they stay;"
                " call save_states on one rank, or give each a path of its own",
                RuntimeWarning,
                stacklevel=3,
            )
    _written.add(os.path.realpath(path))


def _is_another_ranks(path: str | os.PathLike[str]) -> bool:
    module = sys.modules.get("singa.dist.collectives")  # It is slow to import.
    collectives = module and module.Collectives.newest
    if not collectives or collectives.group.size == 1 or not os.path.isfile(path):
        return False
    return os.path.realpath(path) not in _written and os.path.getmtime(path) >= _started


def _has(path: str | os.PathLike[str], arrays: Arrays) -> bool:
    states, auxiliary = read(path, sum(each.size for each in arrays.values()))
    saved: dict[str, Any] = {**states, **auxiliary}
    return saved.keys() == arrays.keys() and all(
        np.array_equal(saved[name], array, equal_nan=True) for name, array in arrays.items()
    )


def _create(path: str | os.PathLike[str], states: Arrays, auxiliary: Arrays) -> None:
    index = {
        name: {"state_type": kind, "shape": array.shape, "dtype": NUMPY_TYPES.index(array.dtype)}
        for kind, arrays in ((MODEL, states), (AUXILIARY, auxiliary))
        for name, array in arrays.items()
    }
    for name in index:
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 1000):
            raise ArgumentError(
                f"save_states: {name!r} is not a printable name of 1 to 1000 letters"
            )
    inner = io.BytesIO()
    with archives.create(inner) as npz:
        for name, array in {**states, **auxiliary}.items():
            archives.write_array(npz, name, array)
    with replacing(path, exclusive=True) as file, archives.create(file, deflate=True) as archive:
        archive.writestr(ARRAYS, inner.getbuffer())
        archive.writestr(INDEX, json.dumps(index))


def read(path: str | os.PathLike[str], model_size: int) -> tuple[Arrays, dict[str, Tensor]]:
    """The model's arrays, and the auxiliary tensors."""
    with archives.reading(path) as archive:
        index = archives.read_json(archive, _find(archive, INDEX), _LONGEST_INDEX)
        sizes = _declared_sizes(index, model_size + MOST_EXTRA_ELEMENTS)
        room = sum(8 * size + 8 * len(name) + _MOST_OVERHEAD for name, size in sizes.items())
        inner = archives.read_member(archive, _find(archive, ARRAYS), room + _MOST_OVERHEAD)
        with archives.open_zip(io.BytesIO(inner)) as npz:
            arrays = {name: archives.read_array(npz, name, size) for name, size in sizes.items()}
        states = {name: arrays.pop(name) for name in index if index[name]["state_type"] == MODEL}
        return states, {name: _tensor(name, array) for name, array in arrays.items()}


def _find(archive: Any, wanted: str) -> str:
    """A file that has been unpacked and packed again may have it in a folder."""
    names: list[str] = [name for name in archive.namelist() if name.split("/")[-1] == wanted]
    if len(names) != 1:
        raise DataError(f"it holds {len(names) or 'no'} {wanted}, so save_states did not write it")
    return names[0]


def _declared_sizes(index: Any, limit: int) -> dict[str, int]:
    if not isinstance(index, dict):
        raise DataError(f"its {INDEX} is not a JSON object")
    sizes, total = {}, 0
    for name, entry in index.items():
        match entry:
            case {"state_type": 0 | 1, "shape": [*shape]} if archives.is_shape(shape):
                sizes[name] = math.prod(shape) if shape else 1
            case _:
                raise DataError(f"the entry {name!r} of its {INDEX} is malformed")
        if (total := total + sizes[name]) > limit:
            raise DataError(f"its {name} declares the shape {shape}; the limit is {limit} elements")
    return sizes


def _tensor(name: str, array: NDArray[Any]) -> Tensor:
    try:
        return from_numpy(array, create_cpu_device())
    except ArgumentError as error:
        raise DataError(f"its {name} fits no tensor ({error})") from None

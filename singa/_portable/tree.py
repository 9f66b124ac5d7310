"""A rank's state as JSON, with its arrays set apart under the hashes of their contents."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._io.archives import is_shape
from singa.device import create_cpu_device
from singa.errors import ArgumentError, DataError
from singa.state import Shard
from singa.tensor import Tensor, from_numpy, to_numpy

Arrays = dict[str, NDArray[Any]]

_DEEPEST = 64
_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"


KEEP: Any = object()
"""In place of a saved value: the program keeps its own."""


@dataclass(frozen=True)
class Boxed:
    """Stands for something of an owner's that is more than data, such as a parameter."""

    kind: str
    content: Any


@dataclass(frozen=True)
class SavedShards:
    """A sharded value. `read(own=True)` gives this rank's shards if the ranks are as many."""

    read: Callable[..., Any]


class Snapshot:
    """`take` copies a state, and the slower `finish` may then run beside training."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self._tree: Any = None
        self._unnamed: list[tuple[list[Any], NDArray[Any]]] = []

    def take(self, value: Any) -> None:
        self._tree = self._encode(value, "", 0)

    def finish(self) -> Any:
        """Gives each array its key, and returns the tree."""
        while self._unnamed:
            entry, array = self._unnamed.pop()
            entry[0] = key_of(array)
            self.arrays[entry[0]] = array
        return self._tree

    def _encode(self, value: Any, where: str, depth: int) -> Any:
        """A JSON object is always one tag with its content, so no user's dict can pass for one."""

        def inner(each: Any, step: object) -> Any:
            return self._encode(each, f"{where}[{step!r}]", depth + 1)

        if depth > _DEEPEST:
            raise ArgumentError(f"checkpoint: {where[:60]}... is nested too deeply")
        if isinstance(value, Tensor):
            return {"tensor": self._set_apart(to_numpy(value))}
        if isinstance(value, Shard):
            entry = self._set_apart(to_numpy(value.values))
            return {"shard": [entry, int(value.start), list(value.shape), list(value.strides)]}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return {tag: self._set_apart(np.array(value, value.dtype.newbyteorder("="), order="C"))}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.random.Generator):
            if (kind := type(value.bit_generator).__name__) not in _GENERATORS:
                raise ArgumentError(
                    f"checkpoint: {where} is a {kind}, not one of NumPy's generators"
                )
            return {"generator": inner(value.bit_generator.state, "state")}
        if isinstance(value, Boxed):
            return {"boxed": [value.kind, inner(value.content, value.kind)]}
        if isinstance(value, Mapping) and not any(isinstance(key, Tensor) for key in value):
            return {"dict": [[inner(key, key), inner(each, key)] for key, each in value.items()]}
        if isinstance(value, list | tuple):
            items = [inner(each, index) for index, each in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        name = type(value).__name__
        raise ArgumentError(f"checkpoint: {where} is a {name}, which cannot be saved")

    def _set_apart(self, array: NDArray[Any]) -> list[Any]:
        entry = [None, array.dtype.name, list(array.shape)]
        self._unnamed.append((entry, array))
        return entry


def key_of(array: NDArray[Any]) -> str:
    digest = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]


def arrays_in(tree: Any, depth: int = 0) -> Iterator[tuple[str, str, tuple[int, ...], bool]]:
    """The key, type and shape of each, and whether it is a shard."""
    if depth > 4 * _DEEPEST:
        raise DataError("its manifest is nested too deeply")
    match tree:
        case {"tensor": entry} | {"array": entry} | {"scalar": entry} | {"shard": [entry, *_]}:
            match entry:
                case [str(key), str(dtype), [*shape]] if is_shape(shape):
                    yield key, dtype, tuple(shape), "shard" in tree
                case _:
                    raise DataError(f"its manifest has the malformed array {entry!r:.80}")
        case dict() | list():
            for each in tree.values() if isinstance(tree, dict) else tree:
                yield from arrays_in(each, depth + 1)


def decode(tree: Any, read: Callable[[Any], NDArray[Any]]) -> Any:
    match tree:
        case {"tensor": entry}:
            return from_numpy(read(entry), create_cpu_device())
        case {"shard": [entry, int(start), [*shape], [*strides]]} if len(shape) == len(strides):
            return Shard(decode({"tensor": entry}, read), start, tuple(shape), tuple(strides))
        case {"array": entry}:
            return read(entry)
        case {"scalar": entry}:
            return read(entry)[()]
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case {"generator": state}:
            return generator_from(decode(state, read))
        case {"dict": list(pairs)}:
            return {decode(key, read): decode(each, read) for key, each in pairs}
        case {"boxed": [str(kind), content]}:
            return Boxed(kind, decode(content, read))
        case {"tuple": list(items)}:
            return tuple(decode(each, read) for each in items)
        case list():
            return [decode(each, read) for each in tree]
        case dict():
            raise DataError(f"its manifest has the malformed entry {tree!r:.80}")
    return tree


def generator_from(state: Any) -> np.random.Generator:
    if state["bit_generator"] not in _GENERATORS:
        raise DataError(f"it has the unknown generator {state['bit_generator']!r:.80}")
    # NumPy takes these positions on trust, and indexes with them.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise DataError("it has a generator whose position is out of range")
    bits = getattr(np.random, state["bit_generator"])()
    bits.state = state
    return np.random.Generator(bits)


def random_state_from(state: Any) -> np.random.RandomState:
    result = np.random.RandomState(generator_from(state).bit_generator)
    result.set_state(
        state | {"has_gauss": bool(state["has_gauss"]), "gauss": float(state["gauss"])}
    )
    return result

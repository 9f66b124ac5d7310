"""One rank's state out of those of all the saved ranks, of which there may be another number."""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._portable.tree import KEEP, Boxed, SavedShards, decode
from singa.device import create_cpu_device
from singa.errors import DataError
from singa.tensor import Tensor, from_numpy


class Resizing:
    def __init__(self, read: Callable[[Any], NDArray[Any]], rank: int, resized: bool) -> None:
        self._read, self._rank, self._resized = read, rank, resized

    def value(self, trees: list[Any], whole: bool = False) -> Any:
        """`trees` has what each saved rank had in one place, or KEEP. `whole` joins the shards."""
        shards = [each["shard"] for each in trees if isinstance(each, dict) and "shard" in each]
        if shards and (whole or self._resized):
            return self._joined(shards)
        own = trees[0 if self._resized else self._rank]
        match own:
            case {"dict": list()}:
                tables, keys = [*map(_table, trees)], _table(own)
                for table in tables if whole else ():  # A rank may hold no shard of a tensor.
                    keys |= {
                        key: each for key, each in table.items() if _at(each, "shard") is not KEEP
                    }
                return {
                    decode(json.loads(key), self._read): self.value(
                        [table.get(key, KEEP) for table in tables], whole
                    )
                    for key in keys
                }
            case {"boxed": [str(kind), _]}:
                return self._boxed(kind, [_at(each, "boxed", 1) for each in trees], whole)
            case {"tuple": list()}:
                return tuple(self.value([_at(each, "tuple") for each in trees], whole))
            case list():
                places = range(len(own))
                return [self.value([_at(each, n) for each in trees], whole) for n in places]
            case {"tensor": _} | {"array": _} if self._resized:
                return self._mean(own, trees)
        return decode(own, self._read)

    def own(self, trees: list[Any], otherwise: Any) -> Any:
        """This rank's, unless it is a new one."""
        return decode(trees[self._rank] if self._rank < len(trees) else otherwise, self._read)

    def _boxed(self, kind: str, trees: list[Any], whole: bool) -> Any:
        if kind == "sharded":
            return SavedShards(partial(self._sharded, trees))
        if kind == "buffer":
            return self.own(trees, trees[0])
        if kind in ("own", "reset"):
            if self._rank >= len(trees) or (kind == "reset" and self._resized):
                return KEEP
            # An owner in it has kinds of its own, which now meet no other rank's values.
            return Resizing(self._read, 0, self._resized).value([trees[self._rank]])
        return Boxed(kind, self.value(trees, whole))

    def _sharded(self, trees: list[Any], own: bool) -> Any:
        return self.value(trees, whole=self._resized or not own)

    def _mean(self, first: dict[str, Any], trees: list[Any]) -> Any:
        ((tag, entry),) = first.items()
        entries = [each for tree in trees if _at(each := _at(tree, tag), 2) == entry[2]]
        if not entry[1].startswith("float") or all(each == entry for each in entries):
            return decode(first, self._read)
        total = sum(self._read(each).astype(np.float64) for each in entries)
        return decode(first, lambda _: np.asarray(total / len(entries)).astype(entry[1]))

    def _joined(self, shards: list[Any]) -> Tensor:
        _, _, shape, strides = shards[0]
        pieces, end = [], 0
        for entry, start, *layout in sorted(shards, key=lambda each: each[1]):
            if start == end and layout == [shape, strides]:  # Several ranks may hold one shard.
                pieces.append(self._read(entry))
                end += pieces[-1].size
        if end != math.prod(shape):
            raise DataError(f"its shards do not make up a whole tensor of the shape {shape}")
        axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        stored = np.concatenate(pieces).reshape([shape[axis] for axis in axes])
        return from_numpy(stored.transpose(np.argsort(axes).tolist()), create_cpu_device())


def _table(tree: Any) -> dict[str, Any]:
    pairs = _at(tree, "dict")
    return {} if pairs is KEEP else {json.dumps(key): each for key, each in pairs}


def _at(tree: Any, *steps: str | int) -> Any:
    try:
        for step in steps:
            tree = tree[step]
    except (LookupError, TypeError):
        return KEEP
    return tree

"""The checkpoint file: a zip of a manifest, with a tree for each rank, and the distinct arrays."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._io import archives
from singa._io.atomic import replacing
from singa.checkpoint.tree import Arrays, arrays_in, decode, key_of
from singa.dist.collectives import Collectives
from singa.errors import DataError
from singa.tensor import Tensor, from_numpy, to_numpy

FORMAT, VERSION = "singa checkpoint", 2
MANIFEST = "manifest.json"

LONGEST_MANIFEST = 256 << 20
MOST_EXTRA_ELEMENTS = 2**32
"""How many elements a rank's part may declare, beyond 16 for each of the model's."""

_AVERAGED = "model", "optimizers"


def all_arrays(
    trees: list[Any], own: Arrays, collectives: Collectives | None
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Rank 0's arrays, and then one at a time those that only later ranks have."""
    seen = set()
    for rank, tree in enumerate(trees):
        for key, dtype, shape in arrays_in(tree):
            if key in seen:
                continue
            seen.add(key)
            if rank == 0 or collectives is None:
                if key in own:
                    yield key, own[key]
                continue
            array = own[key] if rank == collectives.group.rank else np.empty(shape, dtype)
            collectives.broadcast_array(array, rank, "checkpoint.save")
            yield key, array


def write(
    path: str | os.PathLike[str], trees: list[Any], arrays: Iterable[tuple[str, NDArray[Any]]]
) -> None:
    manifest = json.dumps({"format": FORMAT, "version": VERSION, "ranks": trees})
    if len(manifest) > LONGEST_MANIFEST:
        raise DataError(f"checkpoint: over {LONGEST_MANIFEST >> 20} MiB of lists; use arrays")
    with replacing(path) as file, archives.create(file) as archive:
        archive.writestr(MANIFEST, manifest)
        for key, array in arrays:
            archives.write_array(archive, key, array)


@contextmanager
def opened(path: str | os.PathLike[str], model_size: int) -> Iterator["Saved"]:
    with archives.reading(path) as archive:
        try:
            yield Saved(archive, 16 * model_size + MOST_EXTRA_ELEMENTS)
        except DataError:
            raise
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise DataError(f"its manifest is malformed ({error!r:.200})") from None


class Saved:
    def __init__(self, archive: Any, limit: int) -> None:
        self._archive, self._limit = archive, limit
        if MANIFEST not in archive.namelist():
            raise DataError("it is not a checkpoint; Model.load_states reads those of save_states")
        manifest = archives.read_json(archive, MANIFEST, LONGEST_MANIFEST)
        match manifest:
            case {"format": str(kind), "version": int(version)} if kind == FORMAT:
                if not 1 <= version <= VERSION:
                    raise DataError(
                        f"it has format version {version}; this release reads 1 to {VERSION}"
                    )
                trees = manifest["ranks"]
                self._trees: list[Any] = [*(map(_from_version_1, trees) if version == 1 else trees)]
            case _:
                raise DataError(f"its {MANIFEST} is not that of a checkpoint")
        self.digest = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()

    def state_of(self, rank: int, ranks: int) -> dict[str, Any]:
        """With another number of ranks, each gets the mean of what the saved ones held alone."""
        saved = len(self._trees)
        state: dict[str, Any] = self._decode(self._trees[rank if rank < saved else 0])
        if rank >= saved:  # A new rank must not repeat rank 0's random numbers.
            state["random"] = {}
        if ranks != saved:
            parts = [dict(tree["dict"]) for tree in self._trees]
            for name in _AVERAGED:
                if any(part[name] != parts[0][name] for part in parts):
                    state[name] = _mean(self._decode(part[name]) for part in parts)
        return state

    def _decode(self, tree: Any) -> Any:
        total = 0
        for _, _, shape in arrays_in(tree):
            if (total := total + math.prod(shape)) > self._limit:
                raise DataError(f"it declares the shape {shape}; the limit is {self._limit} in all")
        return decode(tree, self._read)

    def _read(self, entry: list[Any]) -> NDArray[Any]:
        key, dtype, shape = entry
        array = archives.read_array(self._archive, key, math.prod(shape))
        if (array.dtype.name, list(array.shape), key_of(array)) != (dtype, shape, key):
            raise DataError(f"its array {key} is not the one that the manifest describes")
        return array


def _from_version_1(tree: Any) -> Any:
    """That had one optimizer, with its exchange's state beside it, and no buffers."""
    parts = dict(tree["dict"])
    moved = [[name, parts.pop(name)] for name in ("optimizer", "residuals", "partial_updates")]
    parts["optimizers"] = {"dict": [] if moved[0][1] is None else [["0", {"dict": moved}]]}
    return {"dict": [*map(list, parts.items()), ["buffers", {"dict": []}]]}


def _mean(states: Iterator[Any]) -> Any:
    mean = next(states)
    for count, state in enumerate(states, 2):
        mean = _blend(mean, state, 1 / count)
    return mean


def _blend(mean: Any, other: Any, weight: float) -> Any:
    if isinstance(mean, dict):
        return {k: _blend(v, other[k], weight) if k in other else v for k, v in mean.items()}
    if not isinstance(mean, Tensor):
        return mean
    old, new = to_numpy(mean), to_numpy(other)
    with np.errstate(all="ignore"):
        blended = np.where(old == new, old, old + weight * (new.astype(np.float64) - old))
    return from_numpy(blended.astype(old.dtype), mean.device)

"""JSON values and NumPy arrays between ranks. Nothing is pickled, so no code travels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from singa.dist.collectives import Collectives
from singa.errors import ArgumentError

_DEEPEST = 64


class Parcel(NamedTuple):
    tree: Any
    """It goes through the control group. Each JSON object is a tag, so no dict passes for one."""
    arrays: list[NDArray[Any]]
    """They go over the transport."""


def pack(value: Any) -> Parcel:
    arrays: list[NDArray[Any]] = []

    def encode(each: Any, depth: int) -> Any:
        if depth > _DEEPEST:
            raise ArgumentError(f"the value is nested more than {_DEEPEST} deep, or holds itself")
        if isinstance(each, np.generic) and each.dtype.kind in "biuf" and each.itemsize <= 8:
            return each.item()
        if each is None or isinstance(each, int | float | str):
            return each
        if isinstance(each, list | tuple):
            return [encode(item, depth + 1) for item in each]
        if isinstance(each, dict):
            if others := [key for key in each if not isinstance(key, str)]:
                raise ArgumentError(f"the keys of a dict must be strings, not {others[0]!r}")
            return {"dict": [[key, encode(item, depth + 1)] for key, item in each.items()]}
        if type(each) in (np.ndarray, np.memmap) and each.dtype.kind in "biufc":
            arrays.append(np.array(each, order="C"))
            return {"array": [each.dtype.str, each.shape]}
        kind = getattr(each, "dtype", "") if type(each) is np.ndarray else type(each).__name__
        raise ArgumentError(f"only JSON values and arrays of numbers can be sent, not {kind}")

    return Parcel(encode(value, 0), arrays)


def share(collectives: Collectives, own: Parcel, what: str, root: int | None = None) -> list[Any]:
    """Every rank's value. That of a rank which is idle in `join()` is None."""
    arrays = iter(own.arrays)

    def decode(tree: Any, owner: int) -> Any:
        match tree:
            case {"dict": pairs}:
                return {key: decode(item, owner) for key, item in pairs}
            case {"array": [dtype, shape]}:
                array = next(arrays) if owner == collectives.group.rank else np.empty(shape, dtype)
                collectives.broadcast_array(array, owner, what)
                return array
            case list():
                return [decode(item, owner) for item in tree]
        return tree

    topic = what if root is None else f"{what} from rank {root}"
    with collectives.propose(topic, value=[own.tree]) as agreement:
        collectives.require_active(agreement, [] if root is None else [root])
        return [said and decode(said[0], owner) for owner, said in enumerate(agreement.values())]

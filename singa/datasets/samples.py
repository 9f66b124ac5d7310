"""One rank's batches of any data set that has a length and indexing."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa import dist, tensor
from singa.datasets.epochs import Epochs
from singa.datasets.prefetch import prefetched
from singa.device import Device, get_default_device
from singa.errors import ArgumentError, DataError
from singa.layer.arguments import at_least


class DataLoader(Epochs[Any]):
    """Each loop is an epoch, in which every sample goes to one rank. With `train` it is shuffled.

    `data[i]` is a sample. A tuple or dict of data sets gives tuples or dicts of their samples.
    `collate` makes a batch of a list of samples, in one of the `workers` threads. The NumPy arrays
    in its result become tensors on `device`. `rank` and `world_size` are by default the job's.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        device: Device | None = None,
        *,
        train: bool = False,
        seed: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        workers: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if rank is None and world_size is None:
            rank, world_size = dist.rank(), dist.world_size()
        if rank is None or world_size is None:
            raise ArgumentError("DataLoader: give both rank and world_size, or neither")
        super().__init__(_length(data), batch_size, train, seed, rank, world_size, drop_last)
        self._data, self._collate = _by_position(data), collate or stack
        self._device = device or get_default_device()
        self._workers = at_least(0, "DataLoader: workers", workers)

    def _plan(self, random: np.random.Generator | None) -> NDArray[Any]:
        return np.arange(self._count) if random is None else random.permutation(self._count)

    def _batches(self, parts: list[NDArray[Any]]) -> Generator[Any, None, None]:
        with closing(prefetched(self._gather, parts, self._workers)) as batches:
            for batch in batches:
                yield _on_device(batch, self._device)

    def _gather(self, numbers: NDArray[Any]) -> Any:
        return self._collate([_sample(self._data, number) for number in numbers.tolist()])


def _length(data: Any) -> int:
    if isinstance(data, tuple | dict):
        lengths = [*map(_length, data.values() if isinstance(data, dict) else data)]
        if len(set(lengths)) != 1:
            raise ArgumentError(f"DataLoader: the columns must have one length, not {lengths}")
        return lengths[0]
    if isinstance(data, str) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise ArgumentError(
            f"DataLoader: data must have a length and indexing, and is not text; got {data!r:.80}"
        )
    return len(data)


def _by_position(data: Any) -> Any:
    """pandas indexes by label, and a tensor's `t[i]` keeps the axis."""
    if isinstance(data, tuple | dict):
        return _mapped(_by_position, data)
    return tensor.to_numpy(data) if isinstance(data, tensor.Tensor) else getattr(data, "iloc", data)


def _sample(data: Any, number: int) -> Any:
    if isinstance(data, tuple | dict):
        return _mapped(lambda column: _sample(column, number), data)
    return data[number]


def stack(samples: Sequence[Any]) -> Any:
    """The default `collate`: in each field, arrays gain a first axis and texts form a list."""
    first = samples[0]
    if isinstance(first, Mapping):
        if any(not isinstance(each, Mapping) or each.keys() != first.keys() for each in samples):
            raise DataError(f"DataLoader: not all samples have the keys {list(first)}")
        return {key: stack([each[key] for each in samples]) for key in first}
    if isinstance(first, tuple):
        if any(not isinstance(each, tuple) or len(each) != len(first) for each in samples):
            raise DataError(f"DataLoader: not all samples are tuples of {len(first)}")
        fields = map(stack, zip(*samples, strict=True))
        return getattr(first, "_make", tuple)(fields)
    if isinstance(first, str | bytes):
        return list(samples)
    try:
        batch = np.stack([np.asarray(each) for each in samples])
    except ValueError as error:
        raise DataError(f"DataLoader: {error}; give a collate function that pads them") from None
    if batch.dtype.kind not in "biuf":
        raise DataError(f"DataLoader: cannot stack {samples!r:.80}; give a collate function")
    return batch


def _on_device(batch: Any, device: Device) -> Any:
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
        return tensor.from_numpy(batch, device)
    if isinstance(batch, Mapping | tuple | list):
        return _mapped(lambda each: _on_device(each, device), batch)
    return batch


def _mapped(function: Callable[[Any], Any], fields: Any) -> Any:
    if isinstance(fields, Mapping):
        return {key: function(each) for key, each in fields.items()}
    make = getattr(fields, "_make", list if isinstance(fields, list) else tuple)
    return make(map(function, fields))

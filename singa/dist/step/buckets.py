"""Buckets, in which gradients are computed and travel, and the plans that list them."""

import weakref
from collections.abc import Iterable, MutableMapping, Sequence
from itertools import accumulate
from typing import Any

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import checked_shape, empty, kFloat32
from singa._runtime.weak import WeakIdDict
from singa.device import Device
from singa.dist.collectives import fingerprint
from singa.dist.staging import lay_out
from singa.tensor import Tensor, from_raw_tensor

DEFAULT_THRESHOLD = 2097152
_LONGEST_TAIL = 262144


def split_by_size(sizes: Sequence[int], threshold: float) -> list[list[int]]:
    """The positions in each bucket, in the order in which the buckets fill, by SINGA's rule.

    A tensor above the threshold is a bucket by itself. Smaller ones collect until they exceed it.
    """
    parts: list[list[int]] = []
    collected: list[int] = []
    total = 0
    for position, size in enumerate(sizes):
        if size > threshold:
            parts.append([position])
            continue
        collected.append(position)
        total += size
        if total > threshold:
            parts.append(collected)
            collected, total = [], 0
    return [*parts, collected] if collected else parts


def default_split(sizes: Sequence[int]) -> list[list[int]]:
    """Even a small network has several, and so an overlap. Nothing hides the last: it is short."""
    parts = split_by_size(sizes, min(DEFAULT_THRESHOLD, sum(sizes) // 4))
    if parts and (last := parts[-1])[-1] == len(sizes) - 1:
        totals = accumulate(sizes[position] for position in reversed(last))
        if 0 < (short := sum(total <= _LONGEST_TAIL for total in totals)) < len(last):
            parts[-1:] = last[:-short], last[-short:]
    return parts


def view(t: Tensor, start: int, shape: Iterable[int]) -> Tensor:
    """A row-major tensor on the memory of `t`, from its element `start` in the order of memory."""
    return from_raw_tensor(t.data.window(start, checked_shape(shape)))


class Bucket:
    """The gradients of some parameters on one device, as one float32 vector.

    It does not keep its parameters alive, so use it only during a step.
    """

    def __init__(self, parameters: list[Tensor], index: int, alignment: int, shards: int) -> None:
        values = [each.data for each in parameters]
        self._parameters = list(map(weakref.ref, parameters))
        self.index = index
        """Its place in the step. A bucket that spans devices has a part on each, with one index."""
        self.size = sum(value.size for value in values)
        self.dtypes = {value.dtype for value in values}
        self.buffer, self._starts = lay_out(values, kFloat32, alignment)
        if padding := -self.buffer.size % shards:
            self.buffer = empty(self.buffer.backend, (self.buffer.size + padding,), kFloat32)
            self.buffer.SetFloatValue(0)
        self.windows = self._windows_of(self.buffer)
        self._gradient = from_raw_tensor(self.buffer)
        self._vectors: WeakIdDict[Tensor, tuple[Tensor, list[weakref.ref[Tensor]]]] = WeakIdDict()
        """What `flat` has made, by the first entry, and the entries that were its windows."""

    @property
    def parameters(self) -> list[Tensor]:
        parameters: list[Any] = [each() for each in self._parameters]
        return parameters

    @property
    def gradient(self) -> Tensor:
        """Assigning a tensor copies it here."""
        return self._gradient

    @gradient.setter
    def gradient(self, values: Tensor) -> None:
        if values is not self._gradient:
            self._gradient.copy_data(values)

    @property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter with its part of `gradient`, in its own shape."""
        return list(zip(self.parameters, map(from_raw_tensor, self.windows), strict=True))

    @property
    def slots(self) -> list[tuple[Tensor, Raw]]:
        return list(zip(self.parameters, self.windows, strict=True))

    def flat(self, entries: MutableMapping[Tensor, Any]) -> Tensor:
        """The parameters' entries, at first zeros, as one vector that is laid out like `gradient`.

        The entries become views of it, so they follow their parameters when the buckets change.
        """
        parameters = self.parameters
        held = list(map(entries.get, parameters))
        made = self._vectors.by_id.get(id(held[0]))
        if made and all(e and e is view() for e, view in zip(held, made[1], strict=True)):
            return made[0]
        vector = from_raw_tensor(self.buffer.empty_like()).set_value(0)
        views = list(map(from_raw_tensor, self._windows_of(vector.data)))
        for parameter, entry, view in zip(parameters, held, views, strict=True):
            if entry is not None and entry.shape == view.shape:
                view.copy_data(entry)
            entries[parameter] = view
        self._vectors[views[0]] = vector, list(map(weakref.ref, views))
        return vector

    def shard(self, number: int, count: int) -> list[tuple[Tensor, int, Raw]]:
        """Of one of `count` equal parts: each parameter, where the part enters it, and its slot."""
        length, parts = self.buffer.size // count, []
        for parameter, start in zip(self.parameters, self._starts, strict=True):
            ends = (number * length - start, (number + 1) * length - start)
            first, last = (min(max(end, 0), parameter.size()) for end in ends)
            parts.append((parameter, first, self.buffer.window(start + first, (last - first,))))
        return parts

    def _windows_of(self, vector: Raw) -> list[Raw]:
        places = zip(self.parameters, self._starts, strict=True)
        return [vector.window(start, each.data.dims, each.data.strides) for each, start in places]


class BucketPlan:
    def __init__(
        self,
        parameters: Sequence[Tensor],
        numbers: list[int],
        threshold: float | None,
        alignment: int = 1,
        shards: int = 1,
    ) -> None:
        sizes = [each.size() for each in parameters]
        parts = default_split(sizes) if threshold is None else split_by_size(sizes, threshold)
        self.buckets: list[Bucket] = []
        for index, part in enumerate(parts):
            places: dict[Device, list[Tensor]] = {}
            for parameter in (parameters[position] for position in part):
                places.setdefault(parameter.device, []).append(parameter)
            self.buckets += [Bucket(each, index, alignment, shards) for each in places.values()]
        self.filled_by = {id(bucket.parameters[-1]): bucket for bucket in self.buckets}
        windows = dict(slot for bucket in self.buckets for slot in bucket.slots)
        self.windows = [windows[each] for each in parameters]
        self.references: list[weakref.ref[Tensor]] = []
        """To its parameters. Whoever keeps the plan learns of their end by these."""
        self.is_adopted = False
        """Whether a step has seen to it that all ranks have rank 0's values of its parameters."""
        layouts = [_portable_layout(each.data) for each in parameters]
        self.description = (
            f"{len(parameters)} parameters, {sum(sizes)} elements, in {len(parts)} buckets,"
            f" plan #{fingerprint((numbers, layouts, parts, alignment, shards))}"
        )


def _portable_layout(value: Raw) -> tuple[Any, ...]:
    strides = [stride for stride, n in zip(value.strides, value.dims, strict=True) if n > 1]
    return value.dims, strides, value.dtype, value.device().id() >= 0

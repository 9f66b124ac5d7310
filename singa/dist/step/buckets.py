"""Buckets, in which gradients are computed and travel, and the plans that list them."""

import weakref
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kFloat16, kFloat32
from singa.device import Device
from singa.dist.collectives import fingerprint, lay_out
from singa.dist.transport.codec import BLOCK
from singa.tensor import Tensor

DEFAULT_THRESHOLD = 2097152
_LONGEST_TAIL = 262144


def group_by_size(sizes: Sequence[int], threshold: float) -> list[list[int]]:
    """SINGA's groups, as positions, in the order in which they fill.

    A tensor above the threshold is a group by itself. Smaller ones collect until they exceed it.
    """
    groups: list[list[int]] = []
    collected: list[int] = []
    total = 0
    for position, size in enumerate(sizes):
        if size > threshold:
            groups.append([position])
            continue
        collected.append(position)
        total += size
        if total > threshold:
            groups.append(collected)
            collected, total = [], 0
    return [*groups, collected] if collected else groups


def default_groups(sizes: Sequence[int]) -> list[list[int]]:
    """Even a small network has several, and so an overlap. Nothing hides the last: it is short."""
    groups = group_by_size(sizes, min(DEFAULT_THRESHOLD, sum(sizes) // 4))
    if groups and (last := groups[-1])[-1] == len(sizes) - 1:
        totals = accumulate(sizes[position] for position in reversed(last))
        if 0 < (short := sum(total <= _LONGEST_TAIL for total in totals)) < len(last):
            groups[-1:] = last[:-short], last[-short:]
    return groups


class Bucket:
    """One group's part on one device: a float32 vector with a slot in each parameter's layout.

    It does not keep its parameters alive, so use it only while they are.
    """

    def __init__(self, parameters: list[Tensor], group: int) -> None:
        values = [each.data for each in parameters]
        self._parameters, self.group = list(map(weakref.ref, parameters)), group
        self.size = sum(value.size for value in values)
        self.is_half = [value.dtype == kFloat16 for value in values]
        self.buffer, starts = lay_out(values, kFloat32, BLOCK)
        self.windows = [
            self.buffer.window(start, value.dims, value.strides)
            for value, start in zip(values, starts, strict=True)
        ]

    @property
    def parameters(self) -> list[Tensor]:
        parameters: list[Any] = [each() for each in self._parameters]
        return parameters

    @property
    def slots(self) -> list[tuple[Tensor, Raw]]:
        return list(zip(self.parameters, self.windows, strict=True))


class BucketPlan:
    def __init__(
        self, parameters: Sequence[Tensor], numbers: list[int], threshold: float | None
    ) -> None:
        sizes = [each.size() for each in parameters]
        groups = default_groups(sizes) if threshold is None else group_by_size(sizes, threshold)
        self.groups = len(groups)
        self.buckets: list[Bucket] = []
        for number, group in enumerate(groups):
            places: dict[Device, list[Tensor]] = {}
            for parameter in (parameters[position] for position in group):
                places.setdefault(parameter.device, []).append(parameter)
            self.buckets += [Bucket(together, number) for together in places.values()]
        self.filled_by = {id(bucket.parameters[-1]): bucket for bucket in self.buckets}
        windows = dict(slot for bucket in self.buckets for slot in bucket.slots)
        self.windows = [windows[each] for each in parameters]
        self.references: list[weakref.ref[Tensor]] = []
        """To its parameters. Whoever keeps the plan learns of their end by these."""
        layouts = [_portable_layout(each.data) for each in parameters]
        self.description = (
            f"{len(parameters)} parameters, {sum(sizes)} elements, in {len(groups)} groups,"
            f" plan #{fingerprint((numbers, layouts, groups))}"
        )


def _portable_layout(value: Raw) -> tuple[Any, ...]:
    strides = [stride for stride, n in zip(value.strides, value.dims, strict=True) if n > 1]
    return value.dims, strides, value.dtype, value.device().id() >= 0

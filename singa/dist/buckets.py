"""The bucket scheduler: gradients are computed in buckets, which travel while backward goes on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty
from singa.dist.collectives import all_or_nothing, fingerprint
from singa.dist.job import Job
from singa.dist.replicas import Replicas
from singa.tensor import Tensor

Differentiate = Callable[[Mapping[Tensor, Raw]], Iterator[tuple[Tensor, Raw]]]
Update = Callable[[Sequence[tuple[Tensor, Raw]], float], None]

LARGEST_THRESHOLD = 2097152
_ALIGNMENT = 16  # Elements. cuDNN wants 16 bytes, and vector loops like a cache line.
_PLANS_KEPT = 4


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


class Bucket:
    """One buffer, with a slot for each parameter's gradient in that parameter's layout."""

    def __init__(self, parameters: list[Tensor]) -> None:
        values = [each.data for each in parameters]
        padded = (-(-value.size // _ALIGNMENT) * _ALIGNMENT for value in values)
        *starts, size = accumulate(padded, initial=0)
        self.buffer = empty(values[0].backend, (size,), values[0].dtype)
        self.buffer.SetFloatValue(0)
        self.slots = [
            (parameter, self.buffer.window(start, value.dims, value.strides))
            for parameter, value, start in zip(parameters, values, starts, strict=True)
        ]


class Plan:
    def __init__(self, parameters: Sequence[Tensor], numbers: list[int], threshold: float) -> None:
        self.filled_by: dict[Tensor, Bucket] = {}
        """Each bucket, under the last parameter whose gradient goes into it."""
        groups = group_by_size([each.size() for each in parameters], threshold)
        for group in groups:
            kinds: dict[Any, list[Tensor]] = {}
            for parameter in (parameters[position] for position in group):
                kinds.setdefault((parameter.device, parameter.dtype), []).append(parameter)
            self.filled_by |= {alike[-1]: Bucket(alike) for alike in kinds.values()}
        self.slots = dict(slot for bucket in self.filled_by.values() for slot in bucket.slots)
        layouts = [_portable_layout(each.data) for each in parameters]
        self.topic = (
            f"backward_and_update of {len(parameters)} parameters,"
            f" {sum(each.size() for each in parameters)} elements, in {len(self.filled_by)} buckets,"
            f" plan #{fingerprint((numbers, layouts, groups))}"
        )


def _portable_layout(value: Raw) -> tuple[Any, ...]:
    strides = [stride for stride, n in zip(value.strides, value.dims, strict=True) if n > 1]
    return value.dims, strides, value.dtype, value.device().id() >= 0


class Scheduler:
    def __init__(self, job: Job, replicas: Replicas) -> None:
        self._job, self._replicas = job, replicas
        self._plans: dict[Any, Plan] = {}

    def step(
        self,
        parameters: Sequence[Tensor],
        differentiate: Differentiate,
        update: Update,
        threshold: float | None,
    ) -> None:
        """Average the gradients, which come in the order of `parameters`, and update with them."""
        job, plan = self._job, self._plan(parameters, threshold)
        transports = {each: job.transport(each.buffer.device()) for each in plan.filled_by.values()}
        sent = []
        with all_or_nothing(job.group, plan.topic) as agreement:
            for parameter, _ in differentiate(plan.slots):
                if bucket := plan.filled_by.get(parameter):
                    work = transports[bucket].all_reduce(bucket.buffer, agreement)
                    bucket.buffer.storage.defer(work)
                    sent.append(bucket)
            agreement.values()
            self._replicas.adopt(parameters)
            for bucket in sent:  # Reading a slot waits for its bucket, and for no later one.
                update(bucket.slots, 1 / job.group.size)

    def _plan(self, parameters: Sequence[Tensor], threshold: float | None) -> Plan:
        numbers = [self._replicas.number(each) for each in parameters]
        values = [each.data for each in parameters]
        key = threshold, *numbers, *[(v.dims, v.strides, v.dtype, v.backend) for v in values]
        plan = self._plans.pop(key, None)
        if plan is None:
            if threshold is None:  # Even a small network has several buckets, and so an overlap.
                threshold = min(LARGEST_THRESHOLD, sum(value.size for value in values) // 4)
            plan = Plan(parameters, numbers, threshold)
        self._plans[key] = plan
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        return plan

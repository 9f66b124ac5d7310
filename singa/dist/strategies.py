"""The exchange modes of a training step."""

from collections.abc import Mapping

from singa._core.tensor import Tensor as Raw
from singa._runtime.weak import WeakIdDict
from singa.dist.step.accumulation import Accumulation
from singa.dist.step.buckets import Bucket, BucketPlan
from singa.dist.step.scheduler import Step, Strategy
from singa.dist.transport import exchanges
from singa.dist.transport.exchanges import Selection
from singa.tensor import Tensor, from_raw_tensor


class Dense(Strategy):
    def describe(self, plan: BucketPlan) -> str:
        return "backward_and_update"

    def filled(self, bucket: Bucket, step: Step) -> None:
        step.send(exchanges.HalfSum() if all(bucket.is_half) else exchanges.dense, bucket.buffer)


class Half(Strategy):
    def __init__(self, limit: float) -> None:
        self._exchange = exchanges.HalfSum(limit)

    def describe(self, plan: BucketPlan) -> str:
        return "backward_and_update_half"

    def filled(self, bucket: Bucket, step: Step) -> None:
        step.send(self._exchange, bucket.buffer)


class Residuals:
    """What sparse steps have not sent yet. It follows the parameters when their groups change."""

    def __init__(self, accumulation: Accumulation) -> None:
        self._accumulation = accumulation
        self._homes: WeakIdDict[Tensor, tuple[Bucket | None, Raw]] = WeakIdDict()

    def __getstate__(self) -> dict[str, object]:
        """A copy of a bucket would not share its memory with the copies of its windows."""
        homes = WeakIdDict((owner, (None, raw)) for owner, (_, raw) in self._homes.items())
        return vars(self) | {"_homes": homes}

    def by_parameter(self) -> dict[Tensor, Tensor]:
        """For a checkpoint, as all that is unsent. It has no room for accumulated batches."""
        self._accumulation.require_none("checkpoint.save")
        return {owner: from_raw_tensor(raw) for owner, (_, raw) in self._homes.items()}

    def replace(self, residuals: Mapping[Tensor, Tensor]) -> None:
        """From a checkpoint: nothing else is unsent then."""
        self._accumulation.clear()
        self._homes = WeakIdDict((owner, (None, each.data)) for owner, each in residuals.items())

    def beside(self, bucket: Bucket) -> Raw:
        """The residuals of a bucket's parameters, laid out as that bucket is."""
        homes = [self._homes.by_id.get(id(parameter)) for parameter in bucket.parameters]
        twin = homes[0][0] if homes[0] else None
        if (
            twin
            and all(home and home[0] is twin for home in homes)
            and _layout(twin) == _layout(bucket)
        ):
            return twin.buffer
        twin = Bucket(bucket.parameters, bucket.group)
        for (parameter, slot), home in zip(twin.slots, homes, strict=True):
            if home and home[1].dims == slot.dims:
                slot.CopyData(home[1])
            self._homes[parameter] = twin, slot
        return twin.buffer


def _layout(bucket: Bucket) -> list[object]:
    return [(id(owner), slot.dims, slot.strides, slot.backend) for owner, slot in bucket.slots]


class Sparse(Strategy):
    spreads_nonfinite = False

    def __init__(self, selection: Selection, residuals: Residuals | None) -> None:
        self._selection, self._residuals = selection, residuals
        self.repeatable = selection.top  # With a threshold, the host reads each message's size.

    def describe(self, plan: BucketPlan) -> str:
        counts = ", ".join(dict.fromkeys(self._selection.describe(b.size) for b in plan.buckets))
        return f"backward_and_sparse_update ({counts})"

    def filled(self, bucket: Bucket, step: Step) -> None:
        exchange = self._selection.exchange(bucket.size)
        residual = [] if self._residuals is None else [self._residuals.beside(bucket)]
        step.send(exchange, bucket.buffer, *residual)


class Partial(Strategy):
    """Each rank updates from its own gradients, and one group's parameters are then averaged."""

    repeatable = False  # The group changes from step to step.
    spreads_nonfinite = keeps_ranks_alike = False

    def __init__(self) -> None:
        self.calls = 0
        self._turn = 0

    def describe(self, plan: BucketPlan) -> str:
        self._turn = self.calls % max(plan.groups, 1)
        return f"backward_and_partial_update (group {self._turn})"

    def filled(self, bucket: Bucket, step: Step) -> None:
        if bucket.group == self._turn and not step.updater.whole:
            step.prepare(bucket.parameters)
            step.update([bucket], 1)
            self._send_parameters(bucket, step)

    def finish(self, plan: BucketPlan, step: Step) -> None:
        averaged = [bucket for bucket in plan.buckets if bucket.group == self._turn]
        if step.updater.whole:
            step.update(plan.buckets, 1)
            for bucket in averaged:
                self._send_parameters(bucket, step)
        else:
            step.update([bucket for bucket in plan.buckets if bucket.group != self._turn], 1)
        for bucket in averaged:
            bucket.buffer /= step.ranks
            for parameter, slot in bucket.slots:
                parameter.data.CopyData(slot)
        self.calls += 1

    def _send_parameters(self, bucket: Bucket, step: Step) -> None:
        for parameter, slot in bucket.slots:  # The gradients are spent, so their room is free.
            slot.CopyData(parameter.data)
        step.send(exchanges.dense, bucket.buffer)

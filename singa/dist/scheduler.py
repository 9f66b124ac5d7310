"""The bucket scheduler: a bucket travels while backward fills the next. A strategy says how."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from singa import _profiling
from singa._core.tensor import Tensor as Raw
from singa.dist.buckets import Bucket, Plan
from singa.dist.collectives import Collectives
from singa.dist.exchanges import Described
from singa.dist.group import Group, Round
from singa.dist.replicas import Replicas
from singa.errors import ArgumentError
from singa.tensor import Tensor

Differentiate = Callable[[Mapping[Tensor, Raw]], Iterator[tuple[Tensor, Raw]]]

_PLANS_KEPT = 4


class Updater(NamedTuple):
    update_all: Callable[[Sequence[tuple[Tensor, Raw]], float], None]
    whole: bool
    """Whether it must get all of a step's gradients in one call, as for their global norm."""


class Step(NamedTuple):
    """What a strategy can do."""

    collectives: Collectives
    replicas: Replicas
    agreement: Round
    updater: Updater

    @property
    def ranks(self) -> int:
        return self.collectives.contributors

    def send(self, exchange: Described, *vectors: Raw) -> None:
        """Start an exchange. Using one of its vectors waits for it, and for no later one."""
        self.collectives.start(exchange, vectors, self.agreement)

    def prepare(self, parameters: Sequence[Tensor]) -> None:
        """Call this before changing these parameters: it raises unless the ranks agree."""
        with self.collectives.stats.waiting():
            self.agreement.values()
        self.replicas.adopt(parameters)

    def update(self, buckets: Sequence[Bucket], scale: float) -> None:
        """Each as soon as it has arrived, while the later ones travel, if the updater allows."""
        for together in [buckets] if self.updater.whole else [[each] for each in buckets]:
            self._update(together, scale)

    def _update(self, buckets: Sequence[Bucket], scale: float) -> None:
        for bucket in buckets:  # So that the wait is not timed as part of the update.
            bucket.buffer.storage.settle()
        with _profiling.operation("update"):
            # float16 may hold a mean and not the sum.
            if scale != 1 and any(any(bucket.narrow) for bucket in buckets):
                for bucket in buckets:
                    bucket.buffer *= scale
                scale = 1
            self.updater.update_all([slot for bucket in buckets for slot in bucket.slots], scale)


class Strategy(ABC):
    repeatable = True
    """Whether all its steps launch the same work, with no look at the data from the host."""

    @abstractmethod
    def describe(self, plan: Plan) -> str:
        """Everything about this step, beside the plan, that the ranks must agree on."""

    @abstractmethod
    def filled(self, bucket: Bucket, step: Step) -> None:
        """Backward has computed this bucket's gradients, and needs its parameters no more."""

    def finish(self, plan: Plan, step: Step) -> None:
        """Backward has ended, and all parameters are prepared."""
        step.update(plan.buckets, 1 / step.ranks)


class Taken(NamedTuple):
    """What a step did on the host."""

    topic: str
    exchanges: int
    bytes_sent: int


class Scheduler:
    def __init__(self, collectives: Collectives, replicas: Replicas) -> None:
        self._collectives, self._replicas = collectives, replicas
        self._plans: dict[Any, Plan] = {}
        self.last: Taken | None = None
        """The last step, or None if `repeat` cannot stand for it."""

    def step(
        self,
        strategy: Strategy,
        parameters: Sequence[Tensor],
        differentiate: Differentiate,
        updater: Updater,
        threshold: float | None,
    ) -> None:
        """`differentiate` fills the slots that it is given, in the order of `parameters`."""
        plan = self._plan(parameters, threshold)
        topic = f"{strategy.describe(plan)} of {plan.description}"
        buffers = [bucket.buffer for bucket in plan.buckets]
        stats, self.last = self._collectives.stats, None
        exchanges, bytes_sent = stats.exchanges, stats.bytes_sent
        with self._collectives.all_or_nothing(topic, buffers) as agreement:
            step = Step(self._collectives, self._replicas, agreement, updater)
            for parameter, _ in differentiate(plan.slots):
                if bucket := plan.filled_by.get(parameter):
                    strategy.filled(bucket, step)
            step.prepare(parameters)
            strategy.finish(plan, step)
        if strategy.repeatable and not self._collectives.job.uneven:
            self.last = Taken(topic, stats.exchanges - exchanges, stats.bytes_sent - bytes_sent)

    def repeat(self, taken: Taken | None = None) -> None:
        """Agree on an earlier step again, by default the last, and count it. Launch nothing.

        Call it before replaying a recording of that step's work. Other ranks may take the same
        step by `step`. Collectives beside the buckets', such as those of synchronised batch norm,
        are not agreed on again, and the optimizer's own `step` is left to the caller.
        """
        taken, stats = taken or self.last, self._collectives.stats
        if taken is None or self._collectives.job.uneven:
            raise ArgumentError(
                "only a dense, half or top-K step can be repeated, and not within join()"
            )
        agreement = self._collectives.group.propose(taken.topic, optional=True)
        Group.step += 1
        with stats.waiting():
            agreement.values()
        stats.exchanges += taken.exchanges
        stats.bytes_sent += taken.bytes_sent

    def _plan(self, parameters: Sequence[Tensor], threshold: float | None) -> Plan:
        numbers = [self._replicas.number(each) for each in parameters]
        values = [each.data for each in parameters]
        key = threshold, *numbers, *[(v.dims, v.strides, v.dtype, v.backend) for v in values]
        known = self._plans.pop(key, None)
        plan = self._plans[key] = known or Plan(parameters, numbers, threshold)
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        return plan

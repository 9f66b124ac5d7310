"""The bucket scheduler: a bucket travels while backward fills the next. A strategy says how."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from singa._core.tensor import Tensor as Raw
from singa.dist.buckets import Bucket, Plan
from singa.dist.collectives import Collectives
from singa.dist.group import Round
from singa.dist.replicas import Replicas
from singa.dist.transport import Exchange
from singa.tensor import Tensor

Differentiate = Callable[[Mapping[Tensor, Raw]], Iterator[tuple[Tensor, Raw]]]
Update = Callable[[Sequence[tuple[Tensor, Raw]], float], None]

_PLANS_KEPT = 4


class Step(NamedTuple):
    """What a strategy can do."""

    collectives: Collectives
    replicas: Replicas
    agreement: Round
    update_all: Update

    @property
    def ranks(self) -> int:
        return self.collectives.contributors

    def send(self, exchange: Exchange, *vectors: Raw) -> None:
        """Start an exchange. Using one of its vectors waits for it, and for no later one."""
        self.collectives.start(exchange, vectors, self.agreement)

    def prepare(self, parameters: Sequence[Tensor]) -> None:
        """Call this before changing these parameters: it raises unless the ranks agree."""
        with self.collectives.stats.waiting():
            self.agreement.values()
        self.replicas.adopt(parameters)

    def update(self, bucket: Bucket, scale: float) -> None:
        if scale != 1 and any(bucket.narrow):  # float16 may hold a mean and not the sum.
            bucket.buffer *= scale
            scale = 1
        self.update_all(bucket.slots, scale)


class Strategy(ABC):
    @abstractmethod
    def describe(self, plan: Plan) -> str:
        """Everything about this step, beside the plan, that the ranks must agree on."""

    @abstractmethod
    def filled(self, bucket: Bucket, step: Step) -> None:
        """Backward has computed this bucket's gradients, and needs its parameters no more."""

    def finish(self, plan: Plan, step: Step) -> None:
        """Backward has ended, and all parameters are prepared."""
        for bucket in plan.buckets:
            step.update(bucket, 1 / step.ranks)


class Scheduler:
    def __init__(self, collectives: Collectives, replicas: Replicas) -> None:
        self._collectives, self._replicas = collectives, replicas
        self._plans: dict[Any, Plan] = {}

    def step(
        self,
        strategy: Strategy,
        parameters: Sequence[Tensor],
        differentiate: Differentiate,
        update: Update,
        threshold: float | None,
    ) -> None:
        """`differentiate` fills the slots that it is given, in the order of `parameters`."""
        plan = self._plan(parameters, threshold)
        topic = f"{strategy.describe(plan)} of {plan.description}"
        buffers = [bucket.buffer for bucket in plan.buckets]
        with self._collectives.all_or_nothing(topic, buffers) as agreement:
            step = Step(self._collectives, self._replicas, agreement, update)
            for parameter, _ in differentiate(plan.slots):
                if bucket := plan.filled_by.get(parameter):
                    strategy.filled(bucket, step)
            step.prepare(parameters)
            strategy.finish(plan, step)

    def _plan(self, parameters: Sequence[Tensor], threshold: float | None) -> Plan:
        numbers = [self._replicas.number(each) for each in parameters]
        values = [each.data for each in parameters]
        key = threshold, *numbers, *[(v.dims, v.strides, v.dtype, v.backend) for v in values]
        known = self._plans.pop(key, None)
        plan = self._plans[key] = known or Plan(parameters, numbers, threshold)
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        return plan

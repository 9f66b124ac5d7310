"""The bucket scheduler: a bucket travels while backward fills the next. A strategy says how."""

import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from singa import state
from singa._core import mode
from singa._core.storage import recording
from singa._core.tensor import Tensor as Raw
from singa.dist.collectives import Collectives
from singa.dist.control.group import Group, Round
from singa.dist.step.buckets import BucketPlan
from singa.dist.step.consistency import Consistency, Settings, norm_of
from singa.dist.step.replicas import Replicas
from singa.dist.step.strategy import Step, Strategy, Updater
from singa.errors import ArgumentError
from singa.tensor import Tensor

Differentiate = Callable[[Mapping[Tensor, Raw]], Iterator[tuple[Tensor, Raw]]]

_PLANS_KEPT = 4
_MOST_IDLE_STEPS = 100
_LAYOUT = attrgetter("dims", "strides", "dtype", "backend")


class Taken(NamedTuple):
    """What a step did on the host."""

    topic: str
    exchanges: int
    bytes_sent: int
    settings: Settings
    parameters: list["weakref.ref[Tensor]"]


class Scheduler:
    def __init__(self, collectives: Collectives, replicas: Replicas) -> None:
        self._collectives, self._replicas = collectives, replicas
        self._plans: dict[Any, BucketPlan] = {}
        self.last: Taken | None = None
        """The last step, or None if `repeat` cannot stand for it."""
        self.consistency = Consistency(collectives.group)
        self._idle_steps = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": {}, "last": None}

    def step(
        self,
        strategy: Strategy,
        parameters: Sequence[Tensor],
        differentiate: Differentiate,
        updater: Updater,
        threshold: float | None,
    ) -> None:
        """`differentiate` fills the slots that it is given, in the order of `parameters`."""
        collectives, self.last = self._collectives, None
        with collectives.checking("a training step"):
            threshold = threshold if strategy.threshold is None else strategy.threshold
            shards = collectives.group.size if strategy.shards_state else 1
            plan = self._plan(parameters, threshold, strategy.alignment, shards)
            topic = f"{strategy.describe(plan.buckets)} of {plan.description}"
            consistency, report = self.consistency, None
            if strategy.keeps_ranks_alike or strategy.keeps_local_ranks_alike:
                consistency.hosts = () if strategy.keeps_ranks_alike else collectives.job.hosts
                report = consistency.report(updater.settings, parameters)
            else:
                consistency.watches_parameters = False
            outer, agreement = Collectives.open, None
            in_lockstep = report or outer or strategy.capturable or collectives.job.uneven
            if in_lockstep or not strategy.staleness:
                buffers = [each.buffer for each in plan.buckets]
                agreement = collectives.propose(topic, buffers, report)
            else:
                collectives.group.require_no_failure()
        stats = collectives.stats
        exchanges, bytes_sent = stats.exchanges, stats.bytes_sent
        try:
            Collectives.open = outer or (collectives, agreement or topic)
            prepare = partial(self._prepare, agreement)
            step = Step(plan.buckets, collectives, updater, prepare)
            filled = differentiate(dict(zip(parameters, plan.windows, strict=True)))
            skip = None if strategy.spreads_nonfinite else updater.skip
            # What a strategy keeps of the parameters must be what the ranks have in common.
            if skip or (not plan.is_adopted and state.declared(strategy, unsaved=True)):
                filled = iter(list(filled))
                prepare(parameters)
                if skip and not self._all_are_finite(plan):
                    skip()
                    return
            unrecorded = mode.no_grad()
            for parameter, _ in filled:
                if bucket := plan.filled_by.get(id(parameter)):
                    step.sent[bucket] = None  # It may be updated from now on.
                    collectives.purpose = f" for bucket {bucket.index}"
                    with unrecorded:
                        step.sent[bucket] = strategy.send(bucket, step)
                    collectives.purpose = ""
            prepare(parameters)
            plan.is_adopted = True
            with unrecorded:
                step.finishing = True
                strategy.finish(step)
        except BaseException as error:  # It may have started only some of the step's exchanges.
            collectives.group.abandon_after(error, topic)
            raise
        finally:
            Collectives.open, collectives.purpose = outer, ""
        self._note_progress(strategy, step)
        if strategy.capturable and not collectives.job.uneven:
            sent = stats.exchanges - exchanges, stats.bytes_sent - bytes_sent
            self.last = Taken(topic, *sent, updater.settings, plan.references)

    def _note_progress(self, strategy: Strategy, step: Step) -> None:
        self._idle_steps = 0 if step.updated or not step.buckets else self._idle_steps + 1
        if self._idle_steps == _MOST_IDLE_STEPS:
            warnings.warn(
                f"{type(strategy).__name__} has not called step.update in {_MOST_IDLE_STEPS} steps,"
                " so the optimizer has applied nothing",
                RuntimeWarning,
                stacklevel=1,
            )

    def _prepare(self, agreement: Round | None, parameters: Sequence[Tensor]) -> None:
        """Before these parameters change. It raises unless the ranks agree."""
        if agreement:
            self._collectives.stats.wait_for(self.consistency.check, agreement)
        self._replicas.adopt(parameters)

    def _all_are_finite(self, plan: BucketPlan) -> bool:
        """Every rank's own gradients, before any has gone into a residual or a parameter."""
        if recorded := recording():
            recorded.fall_back("its optimizer has skip_nonfinite, which the host decides")
        own = math.isfinite(norm_of(plan.windows))
        return False not in self._collectives.propose("a check for NaN", value=own).values()

    def agree(self, topic: str, settings: Settings, parameters: Sequence[Tensor]) -> None:
        """Wait for all ranks, and raise unless they are about to make the same updates."""
        report = self.consistency.report(settings, parameters)
        self.consistency.check(self._collectives.propose(topic, value=report))

    def discard_buckets(self) -> None:
        """After a NaN, which the float16 exchange spreads to the gaps between the slots."""
        self._plans.clear()

    def repeat(self, taken: Taken | None = None) -> None:
        """Agree on an earlier step again, by default the last, and count it. Launch nothing.

        Call it before replaying a recording of that step's work. Other ranks may take the same
        step by `step`. Collectives beside the buckets', such as those of synchronised batch norm,
        are not agreed on again, and the optimizer's own `step` is left to the caller.
        """
        taken, stats = taken or self.last, self._collectives.stats
        if taken is None or self._collectives.job.uneven:
            raise ArgumentError(
                "only a step of a capturable strategy can be repeated, and not within join()"
            )
        parameters = [parameter for each in taken.parameters if (parameter := each()) is not None]
        self.agree(taken.topic, taken.settings, parameters)
        Group.step += 1
        stats.exchanges += taken.exchanges
        stats.bytes_sent += taken.bytes_sent

    def _plan(
        self, parameters: Sequence[Tensor], threshold: float | None, alignment: int, shards: int
    ) -> BucketPlan:
        """A plan goes when one of its parameters does, so their ids are safe in its key."""
        values = [each.data for each in parameters]
        key = threshold, alignment, shards, *map(id, parameters), *map(_LAYOUT, values)
        plan = self._plans.pop(key, None)
        if plan is None:
            numbers = list(map(self._replicas.number, parameters))
            plan = BucketPlan(parameters, numbers, threshold, alignment, shards)
            forget = partial(_forget_plan, weakref.ref(self), key)
            plan.references = [weakref.ref(each, forget) for each in parameters]
            self.consistency.postpone()  # The ranks may not have adopted rank 0's values yet.
            for oldest in list(self._plans)[: 1 - _PLANS_KEPT]:
                self._plans.pop(oldest, None)
        self._plans[key] = plan
        return plan


def _forget_plan(owner: "weakref.ref[Scheduler]", key: object, _: object) -> None:
    if scheduler := owner():
        scheduler._plans.pop(key, None)

"""Streaming DiLoCo, by Douillard and others (arXiv 2311.08105 and 2501.18512)."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

from singa import dist, state, tensor
from singa.errors import ArgumentError
from singa.tensor import Tensor


class DiLoCo(dist.Strategy):
    """Each rank takes its own steps, and each bucket has a round once in `every` steps.

    In a round the ranks average how far they have moved from their common anchor. That travels
    during `delay` more steps, and is then the gradient of a Nesterov step on the anchor. With a
    delay, a rank keeps the share `mix` of its own values, which have moved on; the anchor gives
    the rest.

    With `per_host`, the ranks of each host take their steps together, on their mean gradient. In a
    round a host then weighs as much as it has ranks.
    """

    keeps_ranks_alike = False

    def __init__(
        self,
        every: int = 50,
        lr: float = 0.7,
        momentum: float = 0.9,
        delay: int | None = None,
        mix: float = 0.5,
        per_host: bool = False,
    ) -> None:
        _require("every", every, Integral, 1, math.inf)
        delay = min(1, every - 1) if delay is None else delay
        _require("delay", delay, Integral, 0, every)
        _require("lr", lr, Real, 0, math.inf)
        _require("momentum", momentum, Real, 0, 1)
        _require("mix", mix, Real, 0, 1)
        if not isinstance(per_host, bool):
            raise ArgumentError(f"DiLoCo: per_host must be True or False, not {per_host!r}")
        self.per_host = self.keeps_local_ranks_alike = per_host
        self.every, self.delay = int(every), int(delay)
        self.staleness = 0 if per_host else self.delay
        self.lr, self.momentum, self.mix = float(lr), float(momentum), float(mix)
        self.steps = 0
        self.anchors, self.moments = state.PerParameter(), state.PerParameter()
        self.changes, self.due = state.PerParameter(), state.PerParameter()
        """The mean changes that are under way, and the step at which each is applied."""
        self.turns = state.PerParameter()
        """The step from which each is ready for its next round. Not every step may train it."""

    def declare_state(self) -> dict[str, state.Kind]:
        names = "steps", "anchors", "moments", "changes", "due", "turns"
        return dict.fromkeys(names, state.Shared())

    def describe(self, buckets: Sequence[dist.Bucket]) -> str:
        settings = self.every, self.lr, self.momentum, self.delay, self.mix, self.per_host
        return f"step {self.steps} of DiLoCo{settings}"

    def send(self, bucket: dist.Bucket, step: dist.Step) -> None:
        """No gradient leaves its host."""
        if self.per_host:
            dist.all_reduce_local(bucket.gradient)

    def finish(self, step: dist.Step) -> None:
        for parameter in self.anchors.missing(p for each in step.buckets for p in each.parameters):
            self.anchors.zeros(parameter).copy_data(parameter)
        step.update(step.buckets, scale=1 / dist.local_world_size() if self.per_host else 1)
        self.steps += 1
        self._end_rounds()
        for bucket in step.buckets:  # Their first rounds are spread evenly over the steps.
            phase = (bucket.index + 1) * self.every // (step.buckets[-1].index + 1)
            first = self.steps + (phase - self.steps) % self.every
            turns = [self.turns.setdefault(each, first) for each in bucket.parameters]
            if min(turns) <= self.steps:
                self._begin_round(bucket, step.ranks)
        self._end_rounds()

    def _begin_round(self, bucket: dist.Bucket, ranks: int) -> None:
        for parameter in (each for each in bucket.parameters if each in self.due):
            self._end_round(parameter)  # It began in another bucket.
        changes = bucket.flat(self.changes)
        for parameter in bucket.parameters:
            own = parameter.as_type(tensor.float32)
            self.changes[parameter].copy_data(self.anchors.zeros(parameter) - own)
            self.due[parameter] = self.steps + self.delay
            self.turns[parameter] = self.steps + self.every
        changes /= ranks
        dist.all_reduce(changes)

    def _end_rounds(self) -> None:
        for parameter in [each for each, due in self.due.items() if due <= self.steps]:
            self._end_round(parameter)

    def _end_round(self, parameter: Tensor) -> None:
        if parameter.stores_grad:  # Or it has been frozen since.
            self._take_outer_step(parameter, self.changes.zeros(parameter))
        del self.changes[parameter], self.due[parameter]

    def _take_outer_step(self, parameter: Tensor, change: Tensor) -> None:
        anchor, moment = self.anchors.zeros(parameter), self.moments.zeros(parameter)
        moment *= self.momentum
        moment += change
        anchor -= self.lr * (change + self.momentum * moment)
        if self.delay:
            anchor = anchor + self.mix * (parameter.as_type(tensor.float32) - anchor)
        parameter.copy_data(anchor)


def _require(name: str, value: float, kind: type, least: float, below: float) -> None:
    if isinstance(value, bool) or not (isinstance(value, kind) and least <= value < below):
        what = "an integer" if kind is Integral else "a number"
        limit = "" if below == math.inf else f" and below {below}"
        raise ArgumentError(
            f"DiLoCo: {name} must be {what}, at least {least}{limit}, not {value!r}"
        )

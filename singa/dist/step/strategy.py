"""What a strategy is, and what it can do in a step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from singa import state
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import from_array, kFloat16, kFloat32
from singa.dist.collectives import Collectives
from singa.dist.step.buckets import Bucket
from singa.dist.step.consistency import Settings, norm_of
from singa.errors import ArgumentError
from singa.profiling import timing
from singa.tensor import Tensor

Slots = list[tuple[Tensor, Raw]]


class Strategy(ABC):
    """How the ranks combine their gradients. Each `DistOpt` needs an object of its own."""

    capturable = False
    """Whether all steps launch the same work and read no data on the host, as a graph must."""
    joinable = False
    """Whether a step is right if ranks that have no batch add zeros to its collectives."""
    spreads_nonfinite = False
    """Whether one rank's infinity or NaN reaches every rank's update, and stays in no state."""
    keeps_ranks_alike = True
    """Whether the ranks' settings and parameters should be checked for being equal."""
    keeps_local_ranks_alike = False
    """The same for the ranks of each host. A checkpoint then gives those equal values too."""
    staleness = 0
    """For how many steps its collectives may travel. If any, and the ranks may differ, they agree
    only on the steps that start one, and no step waits for that: it would wait behind the data."""
    alignment = 1
    """Each gradient starts at a multiple of this in its bucket, after a gap of zeros."""
    threshold: float | None = None
    """The threshold for its buckets, if it needs one other than the program's."""
    shards_state = False
    """Whether it updates shards. Its buckets are then padded to divide among the ranks."""

    @abstractmethod
    def send(self, bucket: Bucket, step: "Step") -> Any:
        """Start collectives on a bucket that backward has filled. `step.sent` keeps the result."""

    def finish(self, step: "Step") -> None:
        """Backward has ended. By default the buckets hold sums, and their mean is applied."""
        step.update(step.buckets)

    def describe(self, buckets: Sequence[Bucket]) -> str:
        """The ranks raise, before anything changes, unless they all give the same text."""
        return f"a step of {type(self).__name__}"

    def declare_state(self) -> Mapping[str, state.Kind]:
        return {}

    def restart(self) -> None:
        """Forget what is kept by parameter. All ranks call it after loading other weights."""
        for name in state.declared(self):
            if isinstance(entries := getattr(self, name), state.PerParameter):
                entries.clear()


class Updater(NamedTuple):
    """What a step needs of an optimizer."""

    update_all: Callable[..., None]
    shard: Callable[[Tensor, int, int], Tensor]
    all_at_once: bool
    settings: Settings
    skip: Callable[[], None] | None
    """How to say that a step is left out, if one whose gradient is not finite must be."""


class Step:
    """One training step, as its strategy sees it."""

    def __init__(
        self,
        buckets: Sequence[Bucket],
        collectives: Collectives,
        updater: Updater,
        prepare: Callable[[Sequence[Tensor]], None],
    ) -> None:
        self.buckets = buckets
        """In the order in which backward fills them."""
        self.ranks = collectives.contributors
        """How many ranks have a batch: all, except within `join()`."""
        self.all_at_once = updater.all_at_once
        """Whether `update` must get all buckets in one call, as for clipping by their norm."""
        self.sent: dict[Bucket, Any] = {}
        self.updated: set[Bucket] = set()
        self.finishing = False
        self._collectives, self._group = collectives, collectives.group
        self._updater, self._prepare = updater, prepare

    def update(
        self, buckets: Sequence[Bucket], scale: float | None = None, sharded: Sequence[Bucket] = ()
    ) -> None:
        """Have the optimizer apply their gradients times `scale`, which is 1 / ranks by default.

        Each is applied as soon as its collectives have ended, while those of later ones go on.
        Of those that are also in `sharded`, this rank applies only the part that `reduce_scatter`
        gives it, and the optimizer keeps state only for that.
        """
        chosen = set(buckets)
        if len(chosen) < len(buckets) or chosen & self.updated or not chosen <= self.sent.keys():
            raise ArgumentError("step.update takes a bucket once, after backward has filled it")
        if self.all_at_once and len(chosen) < len(self.buckets):
            raise ArgumentError(
                "step.update needs all buckets in one call, for clip_norm or skip_nonfinite"
            )
        if not self.finishing:
            self._prepare([each for bucket in buckets for each in bucket.parameters])
        self.updated |= chosen
        # Before anything changes, since an optimizer may refuse.
        shards = {bucket: self._own_slots(bucket) for bucket in sharded}
        for together in [buckets] if self.all_at_once else [[each] for each in buckets]:
            self._apply(together, 1 / self.ranks if scale is None else scale, shards)

    def _own_slots(self, bucket: Bucket) -> Slots:
        if bucket.buffer.size % self._group.size:
            raise ArgumentError("step.update: to update shards, set the strategy's shards_state")
        return [
            (self._updater.shard(parameter, start, start + gradient.size), gradient)
            for parameter, start, gradient in bucket.shard(self._group.rank, self._group.size)
        ]

    def _apply(
        self, buckets: Sequence[Bucket], scale: float, shards: Mapping[Bucket, Slots]
    ) -> None:
        for bucket in buckets:  # So that the wait is not timed as part of the update.
            bucket.buffer.storage.settle()
        with timing.operation("update"):
            # float16 may hold a mean and not the sum.
            if scale != 1 and any(kFloat16 in bucket.dtypes for bucket in buckets):
                for bucket in buckets:
                    bucket.buffer *= scale
                scale = 1
            slots = [slot for each in buckets for slot in shards.get(each) or each.slots]
            if shards and self.all_at_once:
                self._updater.update_all(slots, scale, self._norm(buckets, shards))
            else:
                self._updater.update_all(slots, scale)

    def _norm(self, buckets: Sequence[Bucket], shards: Mapping[Bucket, Slots]) -> Raw:
        """That of the whole gradient, with the same bits on all ranks. The host waits for it."""
        own = [gradient for slots in shards.values() for _, gradient in slots]
        if self._group.rank == 0:
            own += [window for each in buckets if each not in shards for window in each.windows]
        terms = [0.0] * self._group.size  # A short sum is the quickest way to gather them.
        terms[self._group.rank] = norm_of(own)
        norms = from_array(terms, buckets[0].buffer.device(), kFloat32)
        self._collectives.sum([norms], "the norms of the gradient's shards")
        return from_array([math.hypot(*norms.to_array())], norms.device(), kFloat32)

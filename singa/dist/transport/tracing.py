"""One timeline for a job: all ranks record if rank 0 does, into its file and on its clock."""

import math
from collections.abc import Sequence
from functools import partial

from singa._core.tensor import Tensor as Raw
from singa.dist.control.group import Group
from singa.dist.transport.base import Exchange
from singa.dist.transport.exchanges import Described
from singa.profiling import timing

_CLOCK_ROUNDS = 16
_EVENTS_PER_MESSAGE = 32  # MPI delivers a short message without waiting for its sender again.


def requested() -> list[str] | None:
    """What this rank tells the others at start-up."""
    recorder = timing.timeline()
    return [recorder.file.path, recorder.file.run] if recorder else None


def begin(group: Group, hosts: Sequence[str], first_request: Sequence[str] | None) -> None:
    if first_request is None:
        timing.record_to(None)
        return
    from singa.profiling import timeline

    recorder = timing.timeline() or timing.record_to(first_request[0])
    assert recorder
    offset = _clock_offset(group) if len(set(hosts)) > 1 else 0
    place = (
        group.rank,
        group.size,
        group.history.hosts[group.rank],
        timeline.TraceFile(*first_request),
    )
    if hosts[group.rank] == hosts[0]:
        recorder.become_rank(*place)
        group.take_events = recorder.take_relayed
    else:
        recorder.become_rank(*place, partial(_relay, group), offset)


def _relay(group: Group, events: list[str]) -> bool:
    for start in range(0, len(events), _EVENTS_PER_MESSAGE):
        group.tell([0], "events", events[start : start + _EVENTS_PER_MESSAGE])
    return True


def _clock_offset(group: Group) -> float:
    """Rank 0 reads its clock for a round after this rank has begun the one before."""
    from singa.profiling.timeline import now

    least, most, before = -math.inf, math.inf, -math.inf
    for _ in range(_CLOCK_ROUNDS):
        begun = now()
        theirs = group.gather("comparing clocks", begun)[0]
        least, most, before = max(least, theirs - now()), min(most, theirs - before), begun
    return (least + most) / 2


def traced(exchange: Described, vector: Raw) -> Exchange:
    """On a GPU the span is that of queueing the exchange."""
    if not (recorder := timing.timeline()):
        return exchange
    from singa.profiling.timeline import EXCHANGES

    name = f"{exchange.name} exchange of {vector.size} elements"
    return recorder.span(name + " (queued)" * (vector.device().id() >= 0), EXCHANGES)(exchange)


def flush() -> None:
    if recorder := timing.timeline():
        recorder.flush()


def close() -> None:
    if recorder := timing.timeline():
        recorder.close()

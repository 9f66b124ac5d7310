"""From the share of its time that a rank waits, to the exchange mode that would help."""

import math
import time
from dataclasses import asdict

from singa.dist.collectives import Collectives

_TOLERABLE_SHARE = 0.1
_POWER_SGD_SAVING = 50  # It depends on the model; this is on the low side.
_LEAST_EVERY, _MOST_EVERY = 50, 500  # The second is that of the paper.


class Statistics(dict[str, float]):
    """The advice is no item, so that programs can subtract or log all of the items."""

    advice = ""


class Waiting:
    """The share counts from the first training step, since loading data is no fault of the link."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives, self._has_stepped = collectives, False
        self._start = self._clocks()

    def _clocks(self) -> tuple[float, float, float]:
        own = self._collectives
        return time.perf_counter(), own.stats.wait_seconds, own.local_stats.wait_seconds

    def note_step(self) -> None:
        if not self._has_stepped:
            self._start, self._has_stepped = self._clocks(), True

    def statistics(self, strategy: str) -> Statistics:
        own = self._collectives
        seconds, across, local = map(float.__sub__, self._clocks(), self._start)
        stats = Statistics(asdict(own.stats), wait_share=(across + local) / seconds)
        stats["wait_seconds"] += own.local_stats.wait_seconds
        hosts = 1 if local > across else len(set(own.job.hosts))
        stats.advice = advise(stats["wait_share"], hosts, strategy)
        return stats


def advise(wait_share: float, hosts: int, strategy: str = "Dense") -> str:
    """From a dense exchange, it names the mildest mode that makes the waiting tolerable."""
    if wait_share <= _TOLERABLE_SHARE:
        return "no other mode would save much"
    if hosts == 1:
        return "on one host that is mostly for the slowest rank, so larger or more even steps help"
    if strategy == "DiLoCo":
        return "a larger `every` would exchange less often"
    if strategy not in ("Dense", "Sharded", "Half"):
        return _diloco(_LEAST_EVERY)
    sent = 0.5 if strategy == "Half" else 1
    # The part of a dense exchange's bytes that would travel in a tolerable time.
    affordable = sent * (1 / wait_share - 1) / (1 / _TOLERABLE_SHARE - 1)
    if affordable >= 0.5:
        advice = "strategy=dist.Half() sends half as much"
    elif affordable >= 1 / _POWER_SGD_SAVING:
        advice = "strategy=dist.PowerSGD(rank=4) sends a small part of each weight's gradient"
    else:
        advice = _diloco(max(_LEAST_EVERY, math.ceil(1 / max(affordable, 1 / _MOST_EVERY))))
    return advice + ", but needs memory for the optimizer's whole state" * (strategy == "Sharded")


def _diloco(every: int) -> str:
    return f"strategy=dist.DiLoCo(every={every}) exchanges each parameter only every {every} steps"

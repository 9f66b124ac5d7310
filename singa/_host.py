"""This process's share of its host: how many ranks run here, and how many threads it may use."""

import math
import os
from pathlib import Path

local_ranks = 1
"""How many ranks of this job run on this host."""

_threads = 0


def cores() -> list[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def threads() -> int:
    global _threads
    if not _threads:
        _threads = _share(1)
    return _threads


def share_with(ranks_cores: list[list[int]]) -> None:
    """Divide the host among its ranks, given the cores of each, this one's included."""
    global local_ranks, _threads
    local_ranks = len(ranks_cores)
    mine = set(cores())
    _threads = _share(sum(not mine.isdisjoint(theirs) for theirs in ranks_cores))
    if local_ranks > 1 and not _threads_asked_for():
        import threadpoolctl

        threadpoolctl.threadpool_limits(_threads, user_api="blas")


def _share(rivals: int) -> int:
    fair = min(len(cores()) / rivals, _container_quota() / local_ranks)
    return _threads_asked_for() or max(1, int(fair))


def _threads_asked_for() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else 0


def _container_quota() -> float:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    except (OSError, ValueError):  # No cgroup, or a quota of "max".
        return math.inf

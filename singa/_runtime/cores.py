"""This process's share of its host: how many ranks run here, and how many threads it may use."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

local_ranks = 1
"""How many ranks of this job run on this host."""
crowded = False
"""Whether they have less than a core each."""

_threads = 0
_SELF = Path("/proc/self")


def cores() -> list[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def limits() -> dict[str, Any]:
    """The cores, and the cores' worth of time that each control group around this process has."""
    return {"cores": cores(), "quotas": _quotas()}


def threads() -> int:
    global _threads
    if not _threads:
        own = limits()
        _threads = _threads_for(_share(own, [own]))
    return _threads


def share_with(own: dict[str, Any], ranks: Sequence[dict[str, Any]]) -> None:
    """Divide the host among its ranks, given the `limits` of each, this one's included."""
    global local_ranks, crowded, _threads
    share = _share(own, ranks)
    local_ranks, crowded, _threads = len(ranks), share < 1, _threads_for(share)
    if _threads < len(own["cores"]) and not _threads_asked_for():
        import threadpoolctl

        threadpoolctl.threadpool_limits(_threads, user_api="blas")


def _share(own: dict[str, Any], ranks: Sequence[dict[str, Any]]) -> float:
    mine = set(own["cores"])
    shares = [len(mine) / sum(not mine.isdisjoint(rank["cores"]) for rank in ranks)]
    for group, quota in own["quotas"].items():
        shares.append(quota / sum(group in rank["quotas"] for rank in ranks))
    return min(shares)


def _threads_for(share: float) -> int:
    return _threads_asked_for() or max(1, int(share))


def _threads_asked_for() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else 0


def _quotas() -> dict[str, float]:
    quotas = {}
    with suppress(OSError, ValueError):  # The system has no control groups.
        for folder, files in _control_groups():
            with suppress(OSError, ValueError):  # This one has no quota, or one of "max".
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    identity = folder.stat()  # Ranks in two containers may see it under two paths.
                    quotas[f"{identity.st_dev}:{identity.st_ino}"] = quota / period
    return quotas


def _control_groups() -> Iterator[tuple[Path, list[str]]]:
    """This process's and all above it that it can see, with the files that hold their quotas."""
    paths: dict[str, Path] = {}
    for line in os.fsdecode((_SELF / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    for line in os.fsdecode((_SELF / "mountinfo").read_bytes()).split("\n"):
        mount, _, source = line.partition(" - ")
        if source.startswith("cgroup2 "):
            own, files = paths.get(""), ["cpu.max"]
        elif source.startswith("cgroup ") and "cpu" in source.split()[-1].split(","):
            own, files = paths.get("cpu"), ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        root, point = (Path(_unescaped(each)) for each in mount.split()[3:5])
        below = own.relative_to(root) if own and own.is_relative_to(root) else Path()
        for group in below, *below.parents:
            yield point / group, files


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)

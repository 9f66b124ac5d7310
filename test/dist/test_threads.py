"""A rank's share of its host. The control groups are folders that the tests lay out."""

import os
import time

import pytest
import threadpoolctl
from support.ranks import worlds

from singa._core import shm
from singa._runtime import cores


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Of 16 cores. It takes the lines of /proc/self/cgroup, the mounts, and the quotas' files."""

    def lay_out(groups, mounts, files):
        (tmp_path / "cgroup").write_text("".join(f"{line}\n" for line in groups))
        (tmp_path / "mountinfo").write_text(
            "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            + "".join(
                f"30 22 0:26 {root} {tmp_path}/{point} rw shared:4 - {kind} cgroup rw,{options}\n"
                for root, point, kind, options in mounts
            )
        )
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(threadpoolctl, "threadpool_limits", lambda *_, **__: None)
    for name, value in ("_SELF", tmp_path), ("_threads", 0), ("local_ranks", 1):
        monkeypatch.setattr(cores, name, value)
    return lay_out


V2 = [("/", "fs", "cgroup2", "nsdelegate")]
V1 = [("/", "set", "cgroup", "cpuset"), ("/", "cpu", "cgroup", "cpu,cpuacct")]


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50000}


QUOTAS = {
    "none": (["0::/a"], V2, {"fs/a/cpu.max": "max 100000"}, 16),
    "a container's": (["0::/"], V2, {"fs/cpu.max": "350000 100000"}, 3),
    "less than a core": (["0::/"], V2, {"fs/cpu.max": "20000 100000"}, 1),
    "more than the cores": (["0::/"], V2, {"fs/cpu.max": "6400000 100000"}, 16),
    "a parent's": (
        ["0::/a/b:c/d"],
        V2,
        {"fs/a/cpu.max": "500000 100000", "fs/a/b:c/d/cpu.max": "800000 100000"},
        5,
    ),
    "a sibling's": (["0::/a"], V2, {"fs/b/cpu.max": "100000 100000"}, 16),
    "version 1, nested": (
        ["3:cpuset:/", "2:cpu,cpuacct:/a/b", "0::/"],
        V1 + V2,
        v1("cpu/a", 200000) | v1("cpu/a/b", -1) | v1("set", 50000),
        4,
    ),
    "version 1, mounted from within": (
        ["2:cpu,cpuacct:/docker/f00/job"],
        [("/docker/f00", r"my\040cpu", "cgroup", "cpu,cpuacct")],
        v1("my cpu", 400000) | v1("my cpu/job", 100000),
        2,
    ),
}


@pytest.mark.parametrize("case", QUOTAS)
def test_threads_fit_the_tightest_quota(host, case):
    *layout, threads = QUOTAS[case]
    host(*layout)
    assert cores.threads() == threads


def test_without_control_groups_the_affinity_counts(host):
    assert cores.threads() == 16


@pytest.mark.parametrize(("text", "threads"), [("12", 12), ("6,2", 6), ("", 1), ("many", 1)])
def test_omp_num_threads_wins(host, monkeypatch, text, threads):
    host(*QUOTAS["a container's"][:3])
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    cores.share_with(own := cores.limits(), [own] * 2)
    assert cores.threads() == threads


def test_ranks_divide_only_what_they_share(host):
    def share(*ranks):
        cores.share_with(ranks[0], ranks)
        return cores.threads()

    def rank(start, stop, **quotas):
        return {"cores": list(range(start, stop)), "quotas": quotas}

    assert share(*[rank(0, 16)] * 3) == 5
    assert share(*[rank(0, 2)] * 8) == 1
    assert share(rank(0, 8), rank(8, 16)) == 8
    assert share(*[rank(0, 16, job=6)] * 2) == 3
    assert share(rank(0, 16, job=12, first=4), rank(0, 16, job=12, second=4)) == 4


def test_shared_memory_stays_within_8_mb():
    assert max(shm.segment_size(ranks) for ranks in range(2, 351)) <= 8_000_000


@worlds(2, transports=["shm", "mpi"])
def test_a_waiting_rank_leaves_its_core(ranks):
    def busy_shares(rank):
        sgd, x = rank.optimizer(), rank.tensor([1.0])
        wire = sgd.communicator.job.transport(rank.device).wire

        def agreeing():
            sgd.all_reduce(x)
            sgd.wait()

        shares = []
        for wait in agreeing, lambda: wire.sum(x.data.write(), lambda: None):
            start = time.process_time()
            time.sleep(0.4 * rank.index)
            wait()
            shares.append((time.process_time() - start) / 0.4)
        return shares

    assert max(ranks(busy_shares)[0]) < 0.5

"""The checks that ranks make together."""

import multiprocessing
import os
import socket
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from singa import device, tensor
from singa._runtime import cores as _cores
from singa._runtime import environment
from singa.dist.communicator import Communicator
from singa.dist.control.history import naming
from singa.dist.launch.rendezvous import NcclIdHolder
from singa.doctor import host, link, probes
from singa.doctor.findings import OK, Finding, ok, problem, warning
from singa.errors import SingaError

CHECK_EXCHANGE = (
    "give all ranks the same SINGA_* variables, room in /dev/shm, and a network on which their"
    " hosts reach each other. For GPUs, NCCL_DEBUG=WARN tells more"
)
_ELEMENTS = 100_003


def compare(talk: Communicator, own: Sequence[Finding], settings: str) -> Iterator[Finding]:
    """What the other ranks have found, and how they differ."""
    library = next(each.text for each in own if each.topic == "MPI library").partition(",")[0]
    versions = host.software() | {"MPI library": library}
    lesser = {"Environment": sys.prefix, "Variables": settings or "none"}
    mine = {
        "facts": versions | lesser,
        "findings": [each for each in own if each.level != OK],
        "host": socket.gethostname(),
        "cores": _cores.cores(),
        "threads": _cores.threads(),
        "all cores": os.cpu_count() or 1,
    }
    everyone: list[Any] = talk.job.group.gather("the doctor's findings", mine)
    hosts = Counter(each["host"] for each in everyone)
    places = ", ".join(f"{count} on {name}" for name, count in hosts.items())
    yield ok("Ranks", f"{len(everyone)}: {places}")

    finders = defaultdict(list)
    for rank, each in enumerate(everyone):
        for finding in each["findings"]:
            finders[Finding(*finding)].append(rank)
    for finding, ranks in finders.items():
        if finding not in own:
            yield finding._replace(text=f"{naming(ranks)}: {finding.text}")

    for topic in versions | lesser:
        holders = defaultdict(list)
        for rank, each in enumerate(everyone):
            holders[each["facts"].get(topic)].append(rank)
        if len(holders) > 1:
            lines = (f"{naming(ranks)}: {value}" for value, ranks in holders.items())
            fix = "install the same on every host, and give the launcher that Python's full path"
            if topic == "Variables":
                fix = "pass them through the launcher: -genv for MPICH, -x for Open MPI"
            report = problem if topic in versions else warning
            yield report(topic, "\n".join(["the ranks differ", *lines]), fix)

    for name in hosts:
        yield from crowding(name, [each for each in everyone if each["host"] == name])


def crowding(name: str, ranks: Sequence[Any]) -> Iterator[Finding]:
    """Whether the ranks of a host have too many threads, or too few cores."""
    cores, exist = len({core for each in ranks for core in each["cores"]}), ranks[0]["all cores"]
    if (threads := sum(each["threads"] for each in ranks)) > cores:
        text = f"on {name}, {len(ranks)} ranks have {threads} threads for {cores} cores"
        yield warning("Threads", text, "start fewer ranks there, or unset OMP_NUM_THREADS")
    elif cores <= min(2 * len(ranks), exist / 4):  # One core may show as two.
        text = f"on {name}, {len(ranks)} ranks may use only {cores} of {exist} cores"
        yield warning("Threads", text, "give Open MPI --bind-to none, or Slurm --cpus-per-task")


def all_reduce(talk: Communicator, use_gpus: bool, launched: bool) -> Iterator[Finding]:
    def examine(dev: device.Device) -> Iterator[Finding]:
        yield _add_up(talk, dev)
        if launched:
            yield link.measure(talk, dev)

    yield from examine(device.create_cpu_device())
    count = device.get_num_gpus() if use_gpus else 0
    enough = talk.local_rank < count or (count > 0 and environment.share_gpu())
    everyone = talk.job.group.gather("counting GPUs", [count, enough])
    short = [rank for rank, (_, has_one) in enumerate(everyone) if not has_one]
    if not short:
        yield from examine(device.create_cuda_gpu_on(talk.local_rank))
    elif launched and any(count for count, _ in everyone):
        yield warning(
            "All-reduce",
            f"NCCL was not tried: there is no usable GPU for {naming(short)}",
            "let each rank see all of its host's GPUs, and start no more ranks than those,"
            " or set SINGA_SHARE_GPU=1",
        )
    elif count:
        yield ok("All-reduce", "NCCL was not tried with one GPU; SINGA_SHARE_GPU=1 would try it")


def _add_up(talk: Communicator, dev: device.Device) -> Finding:
    def data(rank: int) -> Any:
        """Small integers, whose sum is exact in any order."""
        return np.random.default_rng(rank).integers(1, 100, _ELEMENTS).astype(np.float32)

    expected, transport = sum(map(data, range(talk.world_size))), talk.transport_name(dev)
    right = True
    for _ in range(2):  # The second would show what the first has left behind.
        values = tensor.from_numpy(data(talk.global_rank), dev)
        talk.synch(values)
        right &= np.array_equal(tensor.to_numpy(values), expected)
    verdicts = talk.job.group.gather("checking the sum", right)
    what = f"{talk.world_size} ranks, {'CPU' if dev.id() < 0 else 'GPU'} tensors, by {transport}"
    if wrong := [rank for rank, verdict in enumerate(verdicts) if not verdict]:
        fix = "do not train on it. Try another SINGA_TRANSPORT, MPI or NCCL, and test the memory"
        return problem("All-reduce", f"{what}: the sum is wrong on {naming(wrong)}", fix)
    return ok("All-reduce", f"{what}: right")


def on_two_local_ranks(use_gpus: bool) -> Iterator[Finding]:
    """For a probe, which has not touched CUDA and so may fork."""

    def be_rank(rank: int) -> None:
        try:
            for finding in all_reduce(Communicator(rank, 2, holder), use_gpus, launched=False):
                probes.tell([finding] if rank == 0 else [])
        except SingaError as error:
            probes.tell([problem("All-reduce", str(error), CHECK_EXCHANGE)] if rank == 0 else [])

    holder, fork = NcclIdHolder(), multiprocessing.get_context("fork")
    for rank in range(2):
        fork.Process(target=be_rank, args=(rank,)).start()  # The holder waits for them at exit.
    return iter(())

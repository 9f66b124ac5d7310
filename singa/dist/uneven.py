"""`join()`: a rank that has run out of batches adds zeros to the others' exchanges."""

from collections.abc import Sequence
from typing import Any

from singa._core.tensor import Tensor as Raw
from singa.device import Device, create_cpu_device
from singa.dist.control.group import IDLE, Round
from singa.dist.job import Job
from singa.dist.transport.base import Stats, Work
from singa.dist.transport.exchanges import Described, from_description


def announce(job: Job, exchange: Described, vector: Raw) -> None:
    """Tell the idle ranks of an exchange that is about to start."""
    details = {
        "exchange": exchange.description(),
        "vector": [vector.size, vector.dtype, vector.device().id() >= 0],
    }
    job.group.propose(f"a {exchange.name} exchange in join()", details, optional=True).values()


def stand_in(job: Job, stats: Stats) -> bool:
    """Until all ranks are idle. Returns whether any went on longer than this one."""
    group, outlasted = job.group, False
    running: list[Work] = []
    while (round_ := group.propose(IDLE, optional=True)).active():
        outlasted = True
        match round_.values()[round_.active()[0]]:
            case {"exchange": description, "vector": vector}:
                _finish(running)
                running = [_add_zeros(job, round_, stats, from_description(description), vector)]
    _finish(running)
    return outlasted


def _finish(works: Sequence[Work]) -> None:
    for work in works:
        work.wait()


def _add_zeros(
    job: Job, agreement: Round, stats: Stats, exchange: Described, vector: list[Any]
) -> Work:
    size, dtype, on_gpu = vector
    device = _own_gpu(job) if on_gpu else create_cpu_device()
    return job.transport(device).start(exchange, [Raw((size,), device, dtype)], agreement, stats)


def _own_gpu(job: Job) -> Device:
    return next(device for device in job.transports if device.id() >= 0)

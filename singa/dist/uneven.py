"""`join()`: a rank that has run out of batches adds zeros to the others' exchanges."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from singa._core.tensor import Tensor as Raw
from singa.device import Device, create_cpu_device
from singa.dist import exchanges
from singa.dist.group import IDLE, Round
from singa.dist.job import Job
from singa.dist.transport import Exchange, Stats, Work

_EXCHANGES: dict[str, Exchange] = {
    each.__name__: each for each in (exchanges.dense, exchanges.half, exchanges.sparse)
}


def announce(job: Job, exchange: Exchange, vector: Raw) -> None:
    """Tell the idle ranks of an exchange that is about to start."""
    settings = exchange.keywords if isinstance(exchange, partial) else {}
    name = (exchange.func if isinstance(exchange, partial) else exchange).__name__
    sparse = [*settings["selection"], settings["size"]] if "selection" in settings else None
    description = [name, vector.size, vector.dtype, vector.device().id() >= 0, sparse]
    job.group.propose(f"a {name} exchange in join()", description, optional=True).values()


def stand_in(job: Job, stats: Stats) -> bool:
    """Until all ranks are idle. Returns whether any went on longer than this one."""
    group, outlasted = job.group, False
    running: list[Work] = []
    while (round_ := group.propose(IDLE, optional=True)).active():
        outlasted = True
        match round_.values()[round_.active()[0]]:
            case [str(name), *description] if round_.topic.endswith(" exchange in join()"):
                _finish(running)
                running = [_add_zeros(job, round_, stats, name, *description)]
    _finish(running)
    return outlasted


def _finish(works: Sequence[Work]) -> None:
    for work in works:
        work.wait()


def _add_zeros(job: Job, agreement: Round, stats: Stats, name: str, *description: Any) -> Work:
    size, dtype, on_gpu, sparse = description
    exchange, device = _EXCHANGES[name], _own_gpu(job) if on_gpu else create_cpu_device()
    if sparse:
        spars, top, length = sparse
        exchange = partial(exchange, selection=exchanges.Selection(spars, top), size=length)
    return job.transport(device).start(exchange, [Raw((size,), device, dtype)], agreement, stats)


def _own_gpu(job: Job) -> Device:
    return next(device for device in job.transports if device.id() >= 0)

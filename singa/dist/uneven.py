"""`join()`: a rank that has run out of batches adds zeros to the others' exchanges."""

from singa._core.tensor import Tensor as Raw
from singa.dist.control.group import IDLE
from singa.dist.job import Job
from singa.dist.transport.base import Stats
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
    outlasted, running = False, None
    while (round_ := job.group.propose(IDLE, optional=True)).active():
        outlasted = True
        match round_.values()[round_.active()[0]]:
            case {"exchange": description, "vector": [size, dtype, on_gpu]}:
                if running:
                    running.wait()
                device = next(each for each in job.transports if (each.id() >= 0) == on_gpu)
                exchange, zeros = from_description(description), Raw((size,), device, dtype)
                running = job.transport(device).start(exchange, [zeros], round_, stats)
    if running:
        running.wait()
    return outlasted

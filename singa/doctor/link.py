"""How fast a job's ranks exchange, and what that means for training."""

import time

from singa import tensor
from singa.device import Device
from singa.dist.advice import advise
from singa.dist.communicator import Communicator
from singa.doctor.findings import Finding, ok

_SMALL_BYTES, _LARGEST_BYTES = 4096, 1 << 24
_ENOUGH_SECONDS = 0.1
_MODEL_BYTES, _STEP_SECONDS = 100e6, 0.25  # About a ResNet-50 on a GPU.


def measure(talk: Communicator, dev: Device) -> Finding:
    """The messages grow only while they are quick, so that a slow link takes no longer."""
    size = _SMALL_BYTES
    latency = seconds = _all_reduce_seconds(talk, dev, size)
    while size < _LARGEST_BYTES and (seconds < _ENOUGH_SECONDS + 4 * latency):
        size *= 4
        seconds = _all_reduce_seconds(talk, dev, size)
    exchange = seconds * _MODEL_BYTES / size
    share = exchange / (exchange + _STEP_SECONDS)
    hosts = len(set(talk.job.hosts))
    text = (
        f"{talk.transport_name(dev)} sums 4 KB in {1000 * latency:.2f} ms,"
        f" and {size / 1e6:.2f} MB at {size / seconds / 1e6:,.1f} MB/s"
    )
    if hosts > 1:
        text += (
            f"\n25M parameters with steps of {_STEP_SECONDS} s would wait up to {share:.0%} of the"
            f" time;\n{advise(share, hosts)}"
        )
    return ok("Link", text)


def _all_reduce_seconds(talk: Communicator, dev: Device, size: int) -> float:
    """The slowest rank's best of three, which is the same number on all ranks."""
    values, times = tensor.zeros((size // 4,), dev), []
    for _ in range(3):
        start = time.perf_counter()
        talk.synch(values)
        talk.wait()
        dev.Sync()
        times.append(time.perf_counter() - start)
    return float(max(talk.job.group.gather("timing the link", min(times))))

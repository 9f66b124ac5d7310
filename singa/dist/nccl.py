"""The transport for GPU tensors."""

import os
from collections import deque
from collections.abc import Callable
from functools import partial

from singa import _settings
from singa._core import driver, nccl
from singa._core.tensor import Tensor as Raw
from singa.backend.cuda import CudaBackend, library_path
from singa.dist.group import Deadline, Group, Round, naming
from singa.dist.transport import Transport, Work, poll
from singa.errors import DeviceError, DistributedError


class _StreamWork:
    """An all-reduce on the communication stream. Waiting for it does not block the host."""

    def __init__(self, context: driver.Context, event: driver.Event, buffer: Raw) -> None:
        self._context, self._event = context, event
        # CuPy would hand freed memory to the compute stream at once. Holding the storage, which
        # holds this work, would make a cycle and leave the memory to the garbage collector.
        self._memory = buffer.storage.owner

    def done(self) -> bool:
        return self._event.query()

    def wait(self) -> None:
        self._event.hold(self._context.stream)


class NcclTransport(Transport):
    name = "NCCL"

    def __init__(self, group: Group, backend: CudaBackend, hosts: list[str]) -> None:
        self._group, self._backend = group, backend
        self._running: deque[_StreamWork] = deque()
        _arrange_sharing(group, hosts, backend.bus_id)
        try:
            nccl.load(library_path("nccl"))
            unique_id = nccl.unique_id().hex() if group.rank == 0 else None
            unique_id = group.gather("sharing NCCL's id", unique_id)[0]
            self._communicator = nccl.Communicator(
                backend.context, bytes.fromhex(unique_id), group.rank, group.size
            )
        except DeviceError as error:
            group.fail(f"rank {group.rank} cannot start NCCL: {error}")
        backend.wait_for = self._wait_for

    def all_reduce(self, buffer: Raw, agreement: Round) -> Work:
        agreement.values()  # The ranks meet on the host; no GPU is waited for.
        while self._running and self._running[0].done():
            self._running.popleft()
        work = _StreamWork(self._backend.context, self._communicator.all_reduce(buffer), buffer)
        self._running.append(work)
        return work

    def close(self) -> None:
        try:
            if self._running and not self._group.failure:
                self._wait_for(self._running[-1].done)
        except DistributedError:
            pass  # The group has the reason.
        self._communicator.close(abort=bool(self._group.failure))

    def _wait_for(self, finished: Callable[[], bool]) -> None:
        """NCCL's kernels wait for a dead rank for ever, so the host must not block behind them."""
        poll(finished, partial(self._check, Deadline(self._group.rank, "an exchange over NCCL")))

    def _check(self, deadline: Deadline) -> None:
        group = self._group
        while self._running and self._running[0].done():
            self._running.popleft()
        if not self._running:
            return
        try:
            group.check(deadline)
            if problem := self._communicator.asynchronous_error():
                group.fail(f"NCCL failed on rank {group.rank}: {problem}")
        except DistributedError:
            self._communicator.close(abort=True)
            raise


def _arrange_sharing(group: Group, hosts: list[str], bus_id: str) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts."""
    places = group.gather("opening the NCCL transport", [bus_id, _settings.share_gpu()])
    gpus = [(host, bus) for host, (bus, _) in zip(hosts, places, strict=True)]
    sharers = [rank for rank, gpu in enumerate(gpus) if gpus.count(gpu) > 1]
    if not sharers:
        return
    if not all(allowed for _, allowed in places):
        group.fail(
            f"{naming(sharers)} are not on GPUs of their own: {group.size} ranks use"
            f" {len(set(gpus))}. Use create_cuda_gpu_on(sgd.local_rank), or set SINGA_SHARE_GPU=1."
        )
    os.environ["NCCL_HOSTID"] = f"singa-rank-{group.rank}"
    if len(set(hosts)) == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

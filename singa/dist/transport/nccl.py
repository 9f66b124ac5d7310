"""The transport for GPU tensors."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from singa._core import driver, nccl
from singa._core.storage import recording
from singa._core.tensor import Tensor as Raw
from singa._runtime import environment
from singa.backend.cuda.backend import CudaBackend
from singa.backend.cuda.kernels import Kernels
from singa.backend.cuda.libraries import library_path
from singa.dist.control.group import Group, Round
from singa.dist.control.history import naming
from singa.dist.control.waiting import Deadline, poll
from singa.dist.transport.base import Exchange, Link, Stats, Transport, Work
from singa.dist.transport.gpu_codec import GpuCodec
from singa.errors import DeviceError, DistributedError


class _NcclLink(Link):
    def __init__(
        self, group: Group, codec: GpuCodec, communicator: nccl.Communicator, stats: Stats
    ) -> None:
        super().__init__(group.size, codec)
        self._rank = group.rank
        self._communicator, self._stats = communicator, stats

    def sum(self, values: Raw) -> None:
        self._communicator.all_reduce(values)
        self._stats.bytes_sent += values.MemSize()

    def broadcast(self, values: Raw, root: int) -> None:
        self._communicator.broadcast(values, root)
        self._stats.bytes_sent += values.MemSize() * (root == self._rank)

    def share(self, rows: Raw) -> None:
        part = rows.size // self.size
        self._communicator.all_gather(own := rows.window(self._rank * part, (part,)), rows)
        self._stats.bytes_sent += own.MemSize()

    def scatter_sum(self, values: Raw, own: Raw) -> None:
        self._communicator.reduce_scatter(values, own)
        self._stats.bytes_sent += values.MemSize() - own.MemSize()

    def gather(self, own: Raw) -> Raw:
        gathered: Raw = self.codec.new(self.size * own.size, own.dtype)
        self._communicator.all_gather(own, gathered)
        self._stats.bytes_sent += own.MemSize()
        return gathered


class _StreamWork:
    """An exchange on the communication stream. Waiting for it does not block the host."""

    def __init__(self, compute: driver.Context, end: driver.Event, memory: list[Any]) -> None:
        self._compute = compute
        self._end: driver.Event | None = end
        self._memory = memory  # CuPy would hand freed memory to the compute stream at once.
        self.deadline: Deadline | None = None
        """It runs from when this is first seen to be the oldest unfinished exchange."""

    def done(self) -> bool:
        return self._end is None or self._end.query()

    def wait(self) -> None:
        if self._end is not None:
            self._end.hold(self._compute.stream)

    def join_capture(self) -> None:
        """An event of a capture means nothing after it."""
        self.wait()
        self._end, self._memory = None, []


class NcclTransport(Transport):
    """It has a stream of its own, which events tie to the compute stream."""

    name = "NCCL"

    def __init__(self, group: Group, backend: CudaBackend, hosts: list[str]) -> None:
        self._group, self._backend = group, backend
        self._context = backend.context.beside()
        self._kernels = Kernels(backend.xp, self._context)
        self._running: deque[_StreamWork] = deque()
        self._agreement: Round | None = None
        self._watched = True
        self._inspecting = threading.Lock()  # Closing frees what the watchdog's call would read.
        self.captures = 0
        """How many steps the ranks have agreed to capture."""
        _arrange_sharing(group, hosts, backend.bus_id)
        if environment.deterministic():  # Each algorithm adds in an order of its own.
            os.environ.setdefault("NCCL_ALGO", "Ring")
        self._communicators: list[nccl.Communicator] = []
        """The first is that of all ranks."""
        self._connect(range(group.size))
        backend.wait_for = self._wait_for

    def _connect(self, members: Sequence[int]) -> nccl.Communicator:
        """All ranks call it together, each with the members of its own communicator."""
        group, rank = self._group, members.index(self._group.rank)
        try:
            nccl.load(library_path("nccl"))
            unique_id = nccl.unique_id().hex() if rank == 0 else None
            unique_id = group.gather("sharing NCCL's id", unique_id)[members[0]]
            with group.blocking("starting NCCL"):
                made = nccl.Communicator(
                    self._context, bytes.fromhex(unique_id), rank, len(members)
                )
        except DeviceError as error:
            group.fail(f"rank {group.rank} cannot start NCCL: {error}")
        self._communicators.append(made)
        return made

    def among(self, members: Sequence[int]) -> Transport:
        """It shares this stream: NCCL may deadlock if two communicators' kernels run at once."""
        return _Subgroup(partial(self._start, self._connect(members)))

    def start(
        self, exchange: Exchange, tensors: Sequence[Raw], agreement: Round, stats: Stats
    ) -> Work:
        return self._start(self._communicators[0], exchange, tensors, agreement, stats)

    def _start(
        self,
        communicator: nccl.Communicator,
        exchange: Exchange,
        tensors: Sequence[Raw],
        agreement: Round,
        stats: Stats,
    ) -> Work:
        outermost = agreement.within or agreement
        self.meet(outermost, stats)
        stats.wait_for(agreement.confirm)
        compute, own = self._backend.context, self._context
        codec = GpuCodec(self._backend, own, self._kernels, partial(self._wait_to_read, stats))
        vectors = [codec.vector(each) for each in tensors]
        if step := recording():
            step.note_exchange(outermost, self._join, self.watch_graph)
        if not (step and step.capturing):
            self._forget_finished()
        driver.Event(compute, compute.stream).hold(own.stream)
        if tensors[0].size:
            with self._group.blocking(agreement.topic):  # NCCL connects on first use.
                exchange(_NcclLink(self._group, codec, communicator, stats), *vectors)
        work = _StreamWork(compute, driver.Event(own, own.stream), codec.memory)
        if step and step.capturing:
            step.before_end(work.join_capture)
        else:
            self._running.append(work)
        return work

    def meet(self, agreement: Round, stats: Stats) -> None:
        """On the host; no GPU is waited for."""
        if agreement is self._agreement:
            return
        if any(isinstance(each, str) for each in stats.wait_for(agreement.values)):
            # Others used that round to `vote`, and now take the step as this rank does.
            stats.wait_for(self._group.propose(agreement.topic, optional=True).confirm)
        self._agreement = agreement

    def vote(self, topic: str, vote: str) -> list[str | None]:
        """Every rank's vote for the step with this topic, or None from those that have begun it.

        NCCL needs all ranks to capture a collective, or to replay that capture, or to do neither.
        """
        votes = self._group.propose(topic, vote, optional=True).values()
        if self._running:  # A graph's exchanges are not on our stream, so they do not queue there.
            self._running[-1].wait()
        return [each if isinstance(each, str) else None for each in votes]

    def _join(self) -> None:
        """Whatever has forked from a capture must join it, even half an exchange."""
        own = self._context
        driver.Event(own, own.stream).hold(self._backend.context.stream)

    def watch_graph(self) -> None:
        """The graph just launched has exchanges. Later ones follow it, and waits are watched."""
        self._forget_finished()
        compute = self._backend.context
        end = driver.Event(compute, compute.stream)
        end.hold(self._context.stream)
        self._running.append(_StreamWork(compute, end, []))

    def _wait_to_read(self, stats: Stats) -> None:
        """In the middle of an exchange, which is not yet among the running ones."""
        if step := recording():
            step.fall_back("its exchange reads a value back")
        queued = driver.Event(self._context, self._context.stream)
        self._running.append(_StreamWork(self._backend.context, queued, []))
        stats.wait_for(self._wait_for, queued.query)

    def _forget_finished(self) -> None:
        while self._running and self._running[0].done():
            self._running.popleft()

    def _wait_for(self, finished: Callable[[], bool]) -> None:
        """NCCL's kernels wait for a dead rank for ever, so the host must not block behind them."""
        poll(finished, self._check)

    def _check(self) -> None:
        group = self._group
        self._forget_finished()
        if not self._running:
            return
        try:
            self.inspect()
            group.require_no_failure()
        except DistributedError:
            group.on_abort()
            self._close_communicator(abort=True)
            raise

    def inspect(self) -> None:
        """The program may be computing, or be blocked in the driver behind a stuck exchange."""
        group = self._group
        with self._inspecting:
            if not self._watched:
                return
            try:
                problems = [each.asynchronous_error() for each in self._communicators]
                problem = next(filter(None, problems), None)
                oldest = next((each for each in self._running.copy() if not each.done()), None)
            except DeviceError as error:
                problem, oldest = str(error), None
            if problem:
                group.abandon(f"NCCL failed on rank {group.rank}: {problem}")
            self.stuck = False
            if oldest:
                oldest.deadline = oldest.deadline or Deadline(group.rank, "an exchange over NCCL")
                try:
                    group.hold_to(oldest.deadline, group.silent)
                finally:
                    self.stuck = oldest.deadline.expired

    def _stop_watching(self) -> None:
        with self._inspecting:
            self._watched = self.stuck = False

    def close(self) -> None:
        if self._running and not self._group.failure:
            with suppress(DistributedError):  # The group has the reason.
                self._wait_for(self._running[-1].done)
        self._stop_watching()  # From now on, a connection that closes is no failure.
        if self._group.failure:
            self._close_communicator(abort=True)

    def destroy(self) -> None:
        """ncclCommDestroy waits for the other ranks, so it is called only once all have come."""
        self._close_communicator(abort=not self._group.await_farewells())

    def _close_communicator(self, abort: bool) -> None:
        """NCCL waits, even to abort, until every graph that has captured it is destroyed.

        Their memory stays, since freeing it would wait for a GPU that may be stuck.
        """
        with self._group.blocking("closing NCCL"):
            self._stop_watching()
            for each in list(self._backend.executables):
                each.destroy()
            for communicator in self._communicators:
                try:
                    communicator.close(abort=abort)
                except DeviceError as error:  # It must not hide the cause, or cut the exit short.
                    print(f"singa: rank {self._group.rank}: {error}", file=sys.stderr)


class _Subgroup(Transport):
    """The transport of all ranks watches and closes its communicator."""

    name = NcclTransport.name

    def __init__(self, start: Callable[[Exchange, Sequence[Raw], Round, Stats], Work]) -> None:
        self._start = start

    def start(
        self, exchange: Exchange, tensors: Sequence[Raw], agreement: Round, stats: Stats
    ) -> Work:
        return self._start(exchange, tensors, agreement, stats)


def _arrange_sharing(group: Group, hosts: list[str], bus_id: str) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts."""
    places = group.gather("opening the NCCL transport", [bus_id, environment.share_gpu()])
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

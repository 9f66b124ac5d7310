"""This process's place in a job: its control group, and its transports."""

import atexit
import multiprocessing.util
import operator
import os
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path

from singa._core.process import cancel_alarms, set_alarm
from singa._core.shm import Board
from singa._runtime import cores, environment
from singa.backend.cuda.backend import CudaBackend
from singa.device import Device, create_cpu_device
from singa.dist.control.channel import Alone, Channel
from singa.dist.control.group import Group
from singa.dist.control.watchdog import GRACE_SECONDS, Watchdog
from singa.dist.launch import exits, launcher
from singa.dist.launch.mpi import MpiChannel
from singa.dist.launch.rendezvous import NcclIdHolder, SocketChannel
from singa.dist.launch.torchrun import GlooChannel
from singa.dist.transport import tracing
from singa.dist.transport.base import NoTransport, Transport
from singa.dist.transport.codec import HostCodec
from singa.dist.transport.gloo_wire import Gloo
from singa.dist.transport.gpu_codec import GpuCodec
from singa.dist.transport.host import HostTransport, Wire
from singa.dist.transport.mpi_wire import Mpi
from singa.dist.transport.nccl import NcclTransport
from singa.dist.transport.network import Hosts, Network
from singa.dist.transport.shared_memory import SharedMemory, open_board
from singa.dist.transport.signatures import Signatures
from singa.errors import ArgumentError, DistributedError


class Job:
    def __init__(self, channel: Channel) -> None:
        self.group = Group(channel)
        self.uneven = False
        """Whether the program is within `join()`."""
        self.transports: dict[Device, Transport] = {}
        self._local_transports: dict[Device, Transport] = {}
        self.shortcut: tuple[Device, Transport, Board] | None = None
        """While the host has this transport, a small sum may ride with its signature."""
        self._watchdog = None
        if channel.size > 1:
            self._watchdog = Watchdog(self.group, self._all_transports, tracing.flush)
        self._pid: int | None = os.getpid()
        exits.forget_earlier_exception()
        self._exit_status = exits.exit_status_reader()
        atexit.register(self._leave)
        multiprocessing.util.Finalize(None, self._leave, exitpriority=1)  # Children skip atexit.
        if isinstance(channel, MpiChannel):
            channel.before_finalize(self._leave)
        limits = cores.limits()
        places = self.group.gather("start-up", [_host_identity(), limits, tracing.requested()])
        self.hosts = [host for host, _, _ in places]
        self.group.history.hosts = [host.split("\n")[0] for host in self.hosts]
        here = self.hosts[channel.rank]
        self.local_ranks = [rank for rank, host in enumerate(self.hosts) if host == here]
        self.local_rank = self.local_ranks.index(channel.rank)
        if channel.size > 1:
            Device.rank = channel.rank
            cores.share_with(limits, [theirs for host, theirs, _ in places if host == here])
            tracing.begin(self.group, self.hosts, places[0][2])
            self._open_host()

    def _open_host(self) -> None:
        host = create_cpu_device()
        transport = self.transports[host] = HostTransport(self.group, self._wire())
        if isinstance(transport.wire, SharedMemory):
            self.group.comparer = board = open_board(self.group)
            self.shortcut = host, transport, board
        else:
            self.group.comparer = Signatures(self.group, self._network(True))

    def transport(self, device: Device) -> Transport:
        """All ranks open a GPU's together, on first use."""
        if device not in self.transports:
            self.transports[device] = self._open(device)
        return self.transports[device]

    def _open(self, device: Device) -> Transport:
        group, backend = self.group, device.backend
        if isinstance(backend, CudaBackend):
            if group.size == 1:
                context, kernels = backend.context, backend.kernels
                return NoTransport(
                    partial(GpuCodec, backend, context, kernels, context.synchronize)
                )
            return NcclTransport(group, backend, self.hosts)
        return NoTransport(HostCodec)

    def local_transport(self, device: Device) -> Transport:
        """It sums among `local_ranks`, and does nothing else. All ranks open it on first use."""
        if device not in self._local_transports:
            self._local_transports[device] = self._open_local(self.transport(device))
        return self._local_transports[device]

    def _open_local(self, whole: Transport) -> Transport:
        """On the CPU it has a thread of its own, so that its sums do not queue behind the link."""
        group, members = self.group, self.local_ranks
        if group.size == 1:
            return whole
        if isinstance(whole, NcclTransport):
            return whole.among(members)
        if isinstance(group.channel, MpiChannel) and environment.host_transport() == "mpi":
            return HostTransport(group, Mpi(group, group.channel, members[0]))
        return HostTransport(group, SharedMemory(group, members))

    def _all_transports(self) -> list[Transport]:
        return [*self.transports.values(), *self._local_transports.values()]

    def _wire(self) -> Wire:
        group, wanted = self.group, environment.host_transport()
        hosts = len(set(self.hosts))
        if hosts == 1 and wanted != "mpi":
            return SharedMemory(group, range(group.size))
        if wanted == "shm":
            raise DistributedError(f"SINGA_TRANSPORT=shm, but the job runs on {hosts} hosts")
        if wanted == "mpi" or hosts == group.size:
            return self._network(True)
        return Hosts(group, self._network, self.hosts)

    def _network(self, takes_part: bool) -> Network:
        channel = self.group.channel
        if isinstance(channel, MpiChannel):
            return Mpi(self.group, channel, takes_part)
        if isinstance(channel, GlooChannel) and environment.host_transport() != "mpi":
            return Gloo(self.group, channel, takes_part)
        raise DistributedError("SINGA_TRANSPORT=mpi, but the job was not started by mpiexec")

    def _leave(self) -> None:
        if self._pid != os.getpid():
            return
        self._pid = None
        error, status = exits.fatal_exception(), self._exit_status()
        if error is not None:
            self.group.abandon(f"rank {self.group.rank} raised {type(error).__name__}: {error}")
        elif status:
            self.group.abandon(f"rank {self.group.rank} exited with status {status}")
        orderly = error is None and not status
        unaware = orderly and not self.group.noticed
        if self.group.failure:  # With a rank gone, NCCL's abort and MPI's may hang.
            self.group.noticed = True
            self.group.end_unresponsive()
            set_alarm(2 * GRACE_SECONDS, f"singa: rank {self.group.rank} is stuck at exit\n", 1)
        tracing.flush()  # Closing may hang.
        for transport in self._all_transports():
            transport.close()
        failed = any(each.failed for each in self._all_transports())
        try:
            if self.group.comparer:
                self.group.comparer.close()
        except (DistributedError, Warning):  # The group has the reason.
            failed = True
        if unaware and failed:
            exits.fail(
                f"rank {self.group.rank} never waited for a collective that failed:"
                f" {self.group.failure}"
            )
        tracing.close()
        if orderly:
            cancel_alarms()
        self.group.say_farewell()
        for transport in self._all_transports():
            transport.destroy()
        if orderly:
            self.group.linger()
        tracing.close()  # Other hosts' last events came with their farewells.
        if self._watchdog:
            self._watchdog.stop()
        self.group.failure = self.group.failure or "this rank has left the job"
        self.group.channel.close()
        if not isinstance(self.group.channel, MpiChannel):
            cancel_alarms()


def _host_identity() -> str:
    """Equal for the processes that can share memory. Containers may share no more than a name."""
    identity = f"{socket.gethostname()}\n"
    with suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text()
        identity += str(os.stat("/dev/shm").st_dev)
    return identity


_jobs: dict[tuple[Path, int, int] | None, Job] = {}
_parents_places: set[tuple[Path, int, int]] = set()
_FORKED = "a process forked from a rank cannot use that rank's DistOpt"


def join_launched() -> Job:
    """The job of the launcher that started this process; without one, a world of one."""
    if None not in _jobs:
        _jobs[None] = Job(launcher.meet())
    return _jobs[None]


def join_local(holder: NcclIdHolder, rank: int | None, size: int | None) -> Job:
    if not isinstance(holder, NcclIdHolder):
        raise ArgumentError(f"nccl_id must be a singa_wrap.NcclIdHolder, not {holder!r}")
    if rank is None or size is None or not 0 <= operator.index(rank) < operator.index(size):
        raise ArgumentError(
            "with an nccl_id, local_rank must be at least 0 and less than world_size;"
            f" they are {rank} and {size}"
        )
    key = holder.folder, int(rank), int(size)
    if key not in _jobs:
        if key in _parents_places:
            raise DistributedError(_FORKED)
        _jobs[key] = Job(SocketChannel(holder, *key[1:]))
    return _jobs[key]


def _disown() -> None:
    """A rank's child is no rank, and its copy of a socket would hide the rank's death."""
    for job in _jobs.values():
        job.group.failure = _FORKED
        if isinstance(job.group.channel, SocketChannel):
            job.group.channel.close()
        job.group.channel = Alone()  # Listening would take the rank's messages.
        for transport in job._all_transports():
            transport.disown(DistributedError(_FORKED))
    _parents_places.update(key for key in _jobs if key and key[2] > 1)
    _jobs.clear()


os.register_at_fork(after_in_child=_disown)

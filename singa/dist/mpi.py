"""MPI, as the control channel under a launcher and as a transport for host tensors."""

import time
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from singa.dist import launcher
from singa.dist.group import POLL_SECONDS, Channel, Group
from singa.dist.transport import HostTransport, poll
from singa.errors import DistributedError

_LONGEST_MESSAGE = 1 << 26  # Elements. Open MPI counts them in an int.


def _start() -> Any:
    try:
        from mpi4py import MPI  # Importing it starts MPI.
    except (ImportError, RuntimeError) as error:
        raise DistributedError(
            f"a launcher started this process, but MPI does not load ({str(error).splitlines()[0]})."
            " Load your cluster's MPI, or install singa's `mpi` extra and use its mpiexec."
        ) from None
    ranks, expected = MPI.COMM_WORLD.size, launcher.size()
    if expected is not None and ranks != expected:
        library = MPI.Get_library_version().splitlines()[0].strip("\0")
        raise DistributedError(
            f"the launcher started {expected} ranks but MPI sees {ranks}: the launcher does not"
            f" belong to the MPI that is loaded ({' '.join(library.split())})"
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise DistributedError("singa needs MPI_THREAD_MULTIPLE, which this MPI did not grant")
    return MPI


class MpiChannel(Channel):
    lingers = True

    def __init__(self) -> None:
        self.mpi = _start()
        self.world = self.mpi.COMM_WORLD.Dup()  # The program may use MPI itself.
        self.rank, self.size = self.world.rank, self.world.size
        self._sends: list[Any] = []

    def send(self, peer: int, message: bytes) -> None:
        if not self.mpi.Is_finalized():
            self._sends = [request for request in self._sends if not request.Test()]
            self._sends.append(self.world.Isend(message, peer))

    def receive(self, timeout: float) -> list[tuple[int, bytes | None]]:
        if self.mpi.Is_finalized():  # By the program, which all ranks do together.
            return [(peer, None) for peer in range(self.size) if peer != self.rank]
        arrived: list[tuple[int, bytes | None]] = []
        status, give_up = self.mpi.Status(), time.monotonic() + timeout

        def take() -> bool:
            while message := self.world.Improbe(status=status):
                content = bytearray(status.Get_count())
                message.Recv(content)
                arrived.append((status.source, bytes(content)))
            return bool(arrived) or time.monotonic() >= give_up

        poll(take)
        return arrived

    def close(self) -> None:
        give_up = time.monotonic() + 10 * POLL_SECONDS
        if not self.mpi.Is_finalized():
            poll(lambda: self.mpi.Request.Testall(self._sends) or time.monotonic() > give_up)


class MpiTransport(HostTransport):
    name = "MPI"

    def __init__(self, group: Group, channel: MpiChannel) -> None:
        group.gather("opening the MPI transport")
        self._mpi, self._world = channel.mpi, channel.world.Dup()
        self._unfinished: Any = None
        super().__init__(group)

    def sum(self, array: NDArray[Any], while_waiting: Callable[[], None]) -> None:
        for start in range(0, array.size, _LONGEST_MESSAGE):
            piece = array[start : start + _LONGEST_MESSAGE]
            # Allreduce could not be interrupted, and Iallreduce advances only when it is tested.
            self._unfinished = self._world.Iallreduce(self._mpi.IN_PLACE, piece)
            poll(self._unfinished.Test, while_waiting, longest_nap=1e-4)
        self._unfinished = None

    def close(self) -> None:
        super().close()
        if self._unfinished is not None:  # A collective cannot be cancelled.
            launcher.abort_at_exit()

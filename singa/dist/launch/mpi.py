"""Starting MPI, and the control channel under a launcher."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from singa._core.process import cancel_alarms, set_alarm
from singa._runtime import environment
from singa.dist.control.group import POLL_SECONDS, Channel
from singa.dist.launch import launcher
from singa.dist.transport.base import poll
from singa.errors import DistributedError


@contextmanager
def _start_up_deadline() -> Iterator[None]:
    limit = environment.timeout()
    waiting = "s for MPI to start, which it does only when all ranks have created their DistOpt"
    set_alarm(limit / 10, f"singa: warning: a rank has waited {limit / 10:g} {waiting}\n")
    set_alarm(limit, f"singa: ending a rank that has waited {limit:g} {waiting}\n", status=1)
    try:
        yield
    finally:
        cancel_alarms()


def _start() -> Any:
    launcher.prepare_for_mpi()
    try:
        from mpi4py import MPI  # Importing it starts MPI.
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise DistributedError(
            f"a launcher started this process, but MPI does not load ({cause})."
            " Load your cluster's MPI, or install singa's `mpi` extra and use its mpiexec."
        ) from None
    ranks, expected = MPI.COMM_WORLD.size, launcher.size()
    if expected not in (None, ranks) or ranks <= (launcher.rank() or 0):
        library = MPI.Get_library_version().splitlines()[0].strip("\0")
        raise DistributedError(
            f"the launcher started {expected or 'several'} ranks but MPI sees {ranks}: the"
            f" launcher does not belong to the MPI that is loaded ({' '.join(library.split())})"
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise DistributedError("singa needs MPI_THREAD_MULTIPLE, which this MPI did not grant")
    return MPI


class MpiChannel(Channel):
    lingers = True

    def __init__(self) -> None:
        with _start_up_deadline():
            self.mpi = _start()
            self.world = self.mpi.COMM_WORLD.Dup()  # The program may use MPI itself.
        launcher.unlink_mpi_memory()  # Dup has shown that all ranks have started MPI.
        self.rank, self.size = self.world.rank, self.world.size
        self._sends: list[Any] = []

    def before_finalize(self, leave: Callable[[], None]) -> None:
        """If the program finalizes MPI itself, our threads must have stopped using it."""
        key = self.mpi.Comm.Create_keyval(delete_fn=lambda *_: leave())
        self.mpi.COMM_SELF.Set_attr(key, True)

    def send(self, peer: int, message: bytes) -> None:
        self._sends = [request for request in self._sends if not request.Test()]
        self._sends.append(self.world.Isend(message, peer))

    def receive(self, timeout: float) -> list[tuple[int, bytes | None]]:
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
        poll(lambda: self.mpi.Request.Testall(self._sends) or time.monotonic() > give_up)

"""MPICH's launcher.

It ignores a rank that exits without having started MPI, and the others then wait in MPI_Init for
ever. So such a rank and those that start MPI each leave a note with the launcher and then look for
the other's. Whichever comes second finds it.
"""

import os
import select
import socket
import stat
from contextlib import suppress
from pathlib import Path

from singa.dist.control.processes import peer_pid
from singa.dist.launch.base import number
from singa.dist.launch.mpi import MpiLauncher, unlink_mpi_memory

_ANSWER_SECONDS = 5
_ABORT = b"cmd=abort exitcode=1\n"


class Hydra(MpiLauncher):
    name = "Hydra, the mpiexec of MPICH and its relatives"

    def __init__(self) -> None:
        super().__init__()
        self.local_rank = number("MPI_LOCALRANKID")
        self._descriptor = -1
        """The connection that MPI will take over. It speaks PMI-1, a line at a time."""
        with suppress(KeyError, ValueError, OSError):  # A rank's children have only the variable.
            descriptor = int(os.environ["PMI_FD"])
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and os.get_inheritable(descriptor):
                self._descriptor = descriptor

    def started_parent(self) -> bool:
        """A rank of an mpiexec that another rank has started is a rank."""
        return super().started_parent() and not self._is_parent()

    def abort(self) -> None:
        if self._is_parent():
            _unlink_memory_of_ranks(os.getppid())
        with suppress(OSError):
            if self._descriptor < 0 and "PMI_PORT" in os.environ:
                self._abort_by_port(os.environ["PMI_PORT"])
            else:
                os.write(self._descriptor, _ABORT)

    def announce_start(self) -> str | None:
        return self._trade_notes("singa-starting", "singa-left") if self._is_parent() else None

    def announce_exit(self) -> bool:
        if not self._is_parent():
            return False
        awaited = self._trade_notes("singa-left", "singa-starting") is not None
        if not awaited:
            self._ask("cmd=finalize")  # Or the launcher would take this exit for a crash.
        return awaited

    def _abort_by_port(self, address: str) -> None:
        """Under -pmi-port there is no connection yet, and Hydra may overlook even a killed rank."""
        host, _, port = address.rpartition(":")
        with socket.create_connection((host, int(port)), _ANSWER_SECONDS) as line:
            line.sendall(f"cmd=initack pmiid={self.rank}\n".encode())
            line.recv(1024)
            line.sendall(_ABORT)
            while line.recv(1024):  # Until the launcher ends this process.
                pass

    def _is_parent(self) -> bool:
        """Under a wrapper script, a later process may yet be the rank."""
        with suppress(OSError), socket.socket(fileno=os.dup(self._descriptor)) as line:
            return peer_pid(line) == os.getppid()
        return False

    def _trade_notes(self, own: str, wanted: str) -> str | None:
        self._ask(f"cmd=publish_name service={own} port={self.rank}")
        answer = self._ask(f"cmd=lookup_name service={wanted}")
        return answer.get("port") if answer.get("rc") == "0" else None

    def _ask(self, request: str) -> dict[str, str]:
        answer, poller = b"", select.poll()
        poller.register(self._descriptor, select.POLLIN)
        with suppress(OSError):
            os.write(self._descriptor, f"{request}\n".encode())
            while not answer.endswith(b"\n") and poller.poll(1000 * _ANSWER_SECONDS):
                if not (piece := os.read(self._descriptor, 1024)):
                    break
                answer += piece
        return dict(word.partition("=")[::2] for word in answer.decode(errors="replace").split())


def _unlink_memory_of_ranks(proxy: int) -> None:
    """The host's other ranks may be killed within MPI_Init, before they can do it themselves."""
    with suppress(OSError):
        for rank in Path(f"/proc/{proxy}/task/{proxy}/children").read_text().split():
            unlink_mpi_memory(rank)

"""MPICH's launcher, before MPI has started.

It ignores a rank that exits without having started MPI, and the others then wait in MPI_Init for
ever. So such a rank and those that start MPI each leave a note with the launcher and then look for
the other's. Whichever comes second finds it.
"""

import os
import select
import socket
import stat
from contextlib import suppress

from singa.dist.control.processes import peer_pid

_ANSWER_SECONDS = 5


class Hydra:
    """The connection that MPI will take over. It speaks PMI-1, a line at a time."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.rank = os.environ.get("PMI_RANK", "?")

    @classmethod
    def find(cls) -> "Hydra | None":
        """A rank's own children inherit only the variable."""
        with suppress(KeyError, ValueError, OSError):
            descriptor = int(os.environ["PMI_FD"])
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and os.get_inheritable(descriptor):
                return cls(descriptor)
        return None

    def abort(self) -> None:
        with suppress(OSError):
            os.write(self._descriptor, b"cmd=abort exitcode=1\n")

    def announce_start(self) -> str | None:
        """Returns a rank that has already left, if there is one."""
        return self._trade_notes("singa-starting", "singa-left") if self.is_parent() else None

    def announce_exit(self) -> bool:
        """Returns whether another rank is starting MPI."""
        if not self.is_parent():
            return False
        awaited = self._trade_notes("singa-left", "singa-starting") is not None
        if not awaited:
            self._ask("cmd=finalize")  # Or the launcher would take this exit for a crash.
        return awaited

    def is_parent(self) -> bool:
        """Under a wrapper script, a later process may yet be the rank. Slurm has no such notes."""
        if "MPI_LOCALRANKID" not in os.environ:
            return False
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

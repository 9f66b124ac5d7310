"""What all launchers of MPI share: starting it, the control channel, and the end of a rank."""

import atexit
import ctypes
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from singa._core.process import cancel_alarms, override_exit_status, set_alarm
from singa._runtime import environment
from singa.dist.control.channel import Channel
from singa.dist.control.waiting import POLL_SECONDS, poll
from singa.dist.launch.base import RANK_PID, Launcher, number
from singa.dist.launch.exits import fatal_exception
from singa.errors import DistributedError

_hooked_pid: int | None = None
_must_finalize = False


class MpiLauncher(Launcher):
    name = "one that speaks PMI"

    def __init__(self) -> None:
        self.rank, self.size = number("PMI_RANK", "PMI_ID", "PMIX_RANK"), number("PMI_SIZE")

    def meet(self) -> "MpiChannel":
        return MpiChannel(self)

    def end_job_on_exception(self) -> None:
        """Left alone, a rank that raises waits in MPI_Finalize while the others wait for it."""
        global _hooked_pid
        if self.started_several and not self.started_parent():
            _hooked_pid = os.getpid()
            atexit.register(self._at_exit)
            os.register_at_fork(after_in_child=_note_fork)

    # Before MPI has started, only the launcher can do these.

    def announce_start(self) -> str | None:
        """Returns a rank that has already left, if there is one."""
        return None

    def announce_exit(self) -> bool:
        """Returns whether another rank is starting MPI."""
        return False

    def abort(self) -> None:
        """End all ranks, unless this one's failure does so anyway."""

    def _at_exit(self) -> None:
        if os.getpid() != _hooked_pid:
            _keep_child_out_of_mpi()
        elif error := fatal_exception():
            self._end_job(f"raised {type(error).__name__}")
        elif "mpi4py.MPI" not in sys.modules and self.announce_exit():
            self._end_job("exited before it had joined the job")
        elif _must_finalize and (mpi := _running_mpi()):
            # As mpi4py does it: after all other exit hooks, when the interpreter has shut down.
            ctypes.pythonapi.Py_AtExit(ctypes.CDLL(mpi.__file__).MPI_Finalize)

    def _end_job(self, what: str) -> None:
        own = "?" if self.rank is None else self.rank
        sys.stderr.write(f"singa: ending the job, since rank {own} {what}\n")
        for stream in sys.stdout, sys.stderr:
            with suppress(OSError, ValueError):
                stream.flush()
        time.sleep(0.2)  # The launcher drops the output that it has not yet forwarded.
        if "mpi4py.MPI" in sys.modules:
            unlink_mpi_memory()
            abort_at_exit()
        else:
            self.abort()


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


def _start(launcher: MpiLauncher) -> Any:
    global _must_finalize
    if "mpi4py.MPI" not in sys.modules:
        if gone := launcher.announce_start():
            raise DistributedError(f"rank {gone} exited before it had joined the job")
        # mpi4py would finalize MPI at the exit of a forked child too, in the rank's name.
        if _hooked_pid == os.getpid() and _mpi4py_finalizes():
            from mpi4py import rc

            rc.finalize, _must_finalize = False, True
    os.environ[RANK_PID] = str(os.getpid())
    try:
        from mpi4py import MPI  # Importing it starts MPI.
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise DistributedError(
            f"a launcher started this process, but MPI does not load ({cause})."
            " Load your cluster's MPI, or install singa's `mpi` extra and use its mpiexec."
        ) from None
    ranks, expected = MPI.COMM_WORLD.size, launcher.size
    if expected not in (None, ranks) or ranks <= (launcher.rank or 0):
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

    def __init__(self, launcher: MpiLauncher) -> None:
        with _start_up_deadline():
            self.mpi = _start(launcher)
            self.world = self.mpi.COMM_WORLD.Dup()  # The program may use MPI itself.
        unlink_mpi_memory()  # Dup has shown that all ranks have started MPI.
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


def _mpi4py_finalizes() -> bool:
    from mpi4py import rc

    return bool(rc.initialize if rc.finalize is None else rc.finalize)


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _note_fork() -> None:
    """The program may have started MPI itself."""
    if _running_mpi():
        os.environ.setdefault(RANK_PID, str(os.getppid()))


def abort_at_exit() -> None:
    """Have MPI end all ranks when this one exits. MPI must have started."""
    from mpi4py.run import set_abort_status

    global _must_finalize
    _must_finalize = False
    set_abort_status(1)


def _keep_child_out_of_mpi() -> None:
    """The only way round mpi4py's own exit function loses the child's status, so it says why."""
    if RANK_PID in os.environ and _running_mpi() and _mpi4py_finalizes():
        sys.stderr.write(
            "singa: a child that a rank has forked exits with status 1, since it would otherwise"
            " finalize the rank's MPI. End it with os._exit, or import mpi4py.MPI only after"
            " creating DistOpt\n"
        )
        override_exit_status(1)


def unlink_mpi_memory(pid: int | str = "self") -> None:
    """MPICH removes its shared-memory file only in MPI_Finalize, which a failed job never reaches.

    The file needs no name once all ranks of the host have started MPI.
    """
    with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        for path in set(re.findall(rb" (/dev/shm/mpich_shm_\w+)$", maps.read(), re.MULTILINE)):
            with suppress(FileNotFoundError):  # Another rank was faster.
                os.unlink(path)

"""What an MPI launcher tells a process, and how a failing rank has it end the job."""

import atexit
import os
import stat
import sys
import time
from contextlib import suppress

_SIZE_VARIABLES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"


def size() -> int | None:
    """How many ranks the launcher says it started."""
    said = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return next((int(text) for text in said if text.isdecimal()), None)


def started_several() -> bool:
    ranks = size()
    return "PMIX_RANK" in os.environ if ranks is None else ranks > 1


def fatal_exception() -> BaseException | None:
    """In an exit hook: the exception that is ending this process, where Python tells."""
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    return None if isinstance(error, SystemExit) else error


def end_job_on_exception() -> None:
    """Left alone, a rank that raises waits in MPI_Finalize while the others wait for it."""
    if started_several():
        atexit.register(_end_job_if_failed, os.getpid(), _hydra_socket())


def abort_at_exit() -> None:
    """Have MPI end all ranks when this one exits. MPI must have started."""
    from mpi4py.run import set_abort_status

    set_abort_status(1)


def _hydra_socket() -> int | None:
    """The connection to MPICH's launcher. A rank's own children inherit only the variable."""
    with suppress(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and os.get_inheritable(descriptor):
            return descriptor
    return None


def _end_job_if_failed(rank_pid: int, hydra: int | None) -> None:
    if os.getpid() != rank_pid or fatal_exception() is None:
        return
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
    time.sleep(0.2)  # The launcher drops the output that it has not yet forwarded.
    if "mpi4py.MPI" in sys.modules:
        abort_at_exit()
    elif hydra is not None:
        # The others wait in MPI_Init, and this launcher ignores a rank that never got there.
        with suppress(OSError):
            os.write(hydra, b"cmd=abort exitcode=1\n")

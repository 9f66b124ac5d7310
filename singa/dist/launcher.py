"""What an MPI launcher tells a process, and how a failing rank has it end the job."""

import atexit
import os
import sys
import time
from contextlib import suppress

from singa.dist.hydra import Hydra
from singa.errors import DistributedError

_SIZE_VARIABLES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"
_RANK_VARIABLES = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"

_survived: BaseException | None = None


def size() -> int | None:
    """How many ranks the launcher says it started."""
    said = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return next((int(text) for text in said if text.isdecimal()), None)


def started_several() -> bool:
    ranks = size()
    return "PMIX_RANK" in os.environ if ranks is None else ranks > 1


def forget_earlier_exception() -> None:
    """Python keeps the last one that it showed, such as that of an earlier cell of a notebook."""
    global _survived
    _survived = getattr(sys, "last_value", None)


def fatal_exception() -> BaseException | None:
    """In an exit hook: the exception that is ending this process, where Python tells."""
    shown = getattr(sys, "last_value", None)
    error = sys.exc_info()[1] if shown is None or shown is _survived else shown
    return None if isinstance(error, SystemExit) else error


def end_job_on_exception() -> None:
    """Left alone, a rank that raises waits in MPI_Finalize while the others wait for it."""
    if started_several():
        atexit.register(_end_job_if_failed, os.getpid(), Hydra.find())


def abort_at_exit() -> None:
    """Have MPI end all ranks when this one exits. MPI must have started."""
    from mpi4py.run import set_abort_status

    set_abort_status(1)


def require_all_ranks_alive() -> None:
    """Call this just before starting MPI, which would wait for a rank that has gone."""
    hydra = None if "mpi4py.MPI" in sys.modules else Hydra.find()
    if hydra and (gone := hydra.announce_start()):
        raise DistributedError(f"rank {gone} exited before it had joined the job")


def _end_job_if_failed(rank_pid: int, hydra: Hydra | None) -> None:
    if os.getpid() != rank_pid:
        return
    in_mpi = "mpi4py.MPI" in sys.modules
    if error := fatal_exception():
        what = f"raised {type(error).__name__}"
    elif not in_mpi and hydra and hydra.announce_exit():
        what = "exited before it had joined the job"
    else:
        return
    rank = next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "?")
    sys.stderr.write(f"singa: ending the job, since rank {rank} {what}\n")
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
    time.sleep(0.2)  # The launcher drops the output that it has not yet forwarded.
    if in_mpi:
        abort_at_exit()
    elif hydra:
        hydra.abort()

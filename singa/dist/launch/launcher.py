"""What a launcher tells a process, and how a rank that an MPI launcher started ends."""

import atexit
import ctypes
import os
import re
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from singa._core.process import override_exit_status
from singa.dist.launch.hydra import Hydra
from singa.errors import DistributedError

_SIZE_VARIABLES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"
_RANK_VARIABLES = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "SLURM_PROCID"

_UNSUPPORTED = {  # Each one's variables for the rank and for the size.
    "torchrun, or a launcher like it": ("RANK", "WORLD_SIZE"),
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE"),
    "MVAPICH's mpirun_rsh": ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    "Flux": ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    "jsrun": ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
}
_UNSUPPORTED_WITHOUT_SIZE = {"Cray's PALS": "PALS_RANKID", "aprun": "ALPS_APP_PE"}

_RANK_PID = "_SINGA_RANK_PID"
"""A rank's children inherit the launcher's variables, and by this one know that they are none."""

_survived: BaseException | None = None
_hooked_pid: int | None = None
_must_finalize = False


def _number(names: Iterable[str]) -> int | None:
    said = (os.environ.get(name, "") for name in names)
    return next((int(text) for text in said if text.isdecimal()), None)


def rank() -> int | None:
    """Which rank the MPI launcher says this is."""
    return _number(_RANK_VARIABLES)


def size() -> int | None:
    """How many ranks the MPI launcher says it started. Some leave that to MPI."""
    if "PMI_PORT" in os.environ:  # Slurm's count would be that of `mpiexec -pmi-port`'s proxies.
        return _number(["PMI_SIZE"])
    return _number(_SIZE_VARIABLES)


def started_several() -> bool:
    """Whether an MPI launcher started this process, unless it says that there is no other."""
    if (ranks := size()) is not None:
        return ranks > 1
    return _number(["PMI_RANK", "PMI_ID", "PMIX_RANK"]) is not None


def require_supported() -> None:
    """Processes that did not know of each other would each train a copy, and say nothing."""
    if _is_child_of_rank():
        raise DistributedError(
            f"this process is no rank, but a child of one (pid {os.environ[_RANK_PID]})."
            " Only the rank itself can use DistOpt"
        )
    by_mpi = started_several()
    for name, variables in _UNSUPPORTED.items():
        own, ranks = (_number([each]) for each in variables)
        if own is None or ranks is None or ranks < 2:
            continue
        # Under mpiexec, programs copy their places into these variables for other libraries.
        if not by_mpi or (ranks != size() and (size() or "TORCHELASTIC_RUN_ID" in os.environ)):
            raise _unsupported(name, variables)
    for name, variable in _UNSUPPORTED_WITHOUT_SIZE.items():
        if _number([variable]) and not by_mpi:
            raise _unsupported(name, [variable])


def _unsupported(name: str, variables: Iterable[str]) -> DistributedError:
    said = " and ".join(f"{each}={os.environ[each]}" for each in variables)
    return DistributedError(
        f"this process is one of several that were started by {name} ({said}). singa does not"
        " support that launcher, so each would train a copy of its own. Start the job with mpiexec,"
        " srun or multiprocessing, or unset those variables if separate copies are what you want"
    )


def _is_child_of_rank() -> bool:
    """A rank of an mpiexec that another rank has started is a rank."""
    if _number([_RANK_PID]) in (None, os.getpid()):
        return False
    return not ((hydra := Hydra.find()) and hydra.is_parent())


# The start of MPI.


def prepare_for_mpi() -> None:
    """Call this just before starting MPI, which would wait for a rank that has gone."""
    global _must_finalize
    if "mpi4py.MPI" not in sys.modules:
        if (hydra := Hydra.find()) and (gone := hydra.announce_start()):
            raise DistributedError(f"rank {gone} exited before it had joined the job")
        # mpi4py would finalize MPI at the exit of a forked child too, in the rank's name.
        if _hooked_pid == os.getpid() and _mpi4py_finalizes():
            from mpi4py import rc

            rc.finalize, _must_finalize = False, True
    os.environ[_RANK_PID] = str(os.getpid())


def _mpi4py_finalizes() -> bool:
    from mpi4py import rc

    return bool(rc.initialize if rc.finalize is None else rc.finalize)


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _note_fork() -> None:
    """The program may have started MPI itself."""
    if _running_mpi():
        os.environ.setdefault(_RANK_PID, str(os.getppid()))


# The end of a rank.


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
    global _hooked_pid
    if started_several() and not _is_child_of_rank():
        _hooked_pid = os.getpid()
        atexit.register(_at_exit, Hydra.find())
        os.register_at_fork(after_in_child=_note_fork)


def abort_at_exit() -> None:
    """Have MPI end all ranks when this one exits. MPI must have started."""
    from mpi4py.run import set_abort_status

    global _must_finalize
    _must_finalize = False
    set_abort_status(1)


def _at_exit(hydra: Hydra | None) -> None:
    if os.getpid() != _hooked_pid:
        _keep_child_out_of_mpi()
    elif error := fatal_exception():
        _end_job(f"raised {type(error).__name__}", hydra)
    elif "mpi4py.MPI" not in sys.modules and hydra and hydra.announce_exit():
        _end_job("exited before it had joined the job", hydra)
    elif _must_finalize and (mpi := _running_mpi()):
        # As mpi4py does it: after all other exit hooks, when the interpreter has shut down.
        ctypes.pythonapi.Py_AtExit(ctypes.CDLL(mpi.__file__).MPI_Finalize)


def _keep_child_out_of_mpi() -> None:
    """The only way round mpi4py's own exit function loses the child's status, so it says why."""
    if _is_child_of_rank() and _running_mpi() and _mpi4py_finalizes():
        sys.stderr.write(
            "singa: a child that a rank has forked exits with status 1, since it would otherwise"
            " finalize the rank's MPI. End it with os._exit, or import mpi4py.MPI only after"
            " creating DistOpt\n"
        )
        override_exit_status(1)


def _end_job(what: str, hydra: Hydra | None) -> None:
    own = rank()
    sys.stderr.write(f"singa: ending the job, since rank {'?' if own is None else own} {what}\n")
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
    time.sleep(0.2)  # The launcher drops the output that it has not yet forwarded.
    if "mpi4py.MPI" in sys.modules:
        unlink_mpi_memory()
        abort_at_exit()
    elif hydra:
        hydra.abort()
    elif "PMI_PORT" in os.environ:  # We have no line to Hydra, which overlooks a mere exit.
        os.kill(os.getpid(), signal.SIGKILL)


def unlink_mpi_memory() -> None:
    """MPICH removes its shared-memory file only in MPI_Finalize, which a failed job never reaches.

    The file needs no name once all ranks of the host have started MPI.
    """
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for path in set(re.findall(rb" (/dev/shm/mpich_shm_\w+)$", maps.read(), re.MULTILINE)):
            with suppress(FileNotFoundError):  # Another rank was faster.
                os.unlink(path)

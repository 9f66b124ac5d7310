"""Which launcher started this process."""

import os
from collections.abc import Iterable

from singa.dist.control.channel import Alone, Channel
from singa.dist.launch.base import RANK_PID, Launcher, number
from singa.dist.launch.hydra import Hydra
from singa.dist.launch.mpi import MpiLauncher
from singa.dist.launch.open_mpi import OpenMpi
from singa.dist.launch.slurm import Slurm
from singa.dist.launch.torchrun import Torchrun
from singa.errors import DistributedError

_SIGNS: dict[str, type[Launcher]] = {  # Each may run inside those that follow it.
    "TORCHELASTIC_RESTART_COUNT": Torchrun,
    "OMPI_COMM_WORLD_SIZE": OpenMpi,
    "MPI_LOCALRANKID": Hydra,
    "PMI_PORT": Hydra,
    "SLURM_STEP_NUM_TASKS": Slurm,
}
_UNSUPPORTED = {  # Each one's variables for the rank and for the size.
    "a launcher that imitates torchrun": ("RANK", "WORLD_SIZE"),
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE"),
    "MVAPICH's mpirun_rsh": ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    "Flux": ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    "jsrun": ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
}
_UNSUPPORTED_WITHOUT_SIZE = {"Cray's PALS": "PALS_RANKID", "aprun": "ALPS_APP_PE"}


def find() -> Launcher:
    return next((kind for sign, kind in _SIGNS.items() if sign in os.environ), MpiLauncher)()


def started_several() -> bool:
    return find().started_several


def meet() -> Channel:
    """Wait for the other ranks, if there are any."""
    require_supported()
    return find().meet() if started_several() else Alone()


def require_supported() -> None:
    """Processes that did not know of each other would each train a copy, and say nothing."""
    launcher = find()
    if launcher.started_parent():
        raise DistributedError(
            f"this process is no rank, but a child of one (pid {os.environ[RANK_PID]})."
            " Only the rank itself can use DistOpt"
        )
    for name, variables in _UNSUPPORTED.items():
        own, ranks = map(number, variables)
        # Under mpiexec, programs copy their places into these variables for other libraries.
        copied = launcher.started_several and launcher.size in (None, ranks)
        if own is not None and (ranks or 0) > 1 and not copied:
            raise _unsupported(name, variables)
    for name, variable in _UNSUPPORTED_WITHOUT_SIZE.items():
        if number(variable) and not launcher.started_several:
            raise _unsupported(name, [variable])


def _unsupported(name: str, variables: Iterable[str]) -> DistributedError:
    said = " and ".join(f"{each}={os.environ[each]}" for each in variables)
    return DistributedError(
        f"this process is one of several that were started by {name} ({said}). singa does not"
        " support that launcher, so each would train a copy of its own. Start the job with mpiexec,"
        " srun, torchrun or multiprocessing, or unset those variables to train separate copies"
    )

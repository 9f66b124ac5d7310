"""Open MPI's launcher. It ends the job by itself when a rank is killed."""

from singa.dist.launch.base import number
from singa.dist.launch.mpi import MpiLauncher


class OpenMpi(MpiLauncher):
    name = "Open MPI's mpiexec"

    def __init__(self) -> None:
        self.rank, self.size = number("OMPI_COMM_WORLD_RANK"), number("OMPI_COMM_WORLD_SIZE")
        self.local_rank = number("OMPI_COMM_WORLD_LOCAL_RANK")

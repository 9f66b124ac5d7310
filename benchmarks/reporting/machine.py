"""What a report runs on. As a program, it starts the GPU and prints its name."""

import hashlib
import os
import platform
import shutil
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_STAND_INS = {"NULL_DRIVER_BUILD": "the null driver", "SIMULATOR_BUILD": "the simulator"}
_PACKAGES = (
    "setuptools", "cython", "numpy", "threadpoolctl", "tqdm", "mpi4py", "cuda-pathfinder", "torch",
    "pytest", "hypothesis", "cloudpickle", "onednn-cpu-gomp",
)  # fmt: skip
_SOURCE_FOLDERS = "singa", "src", "include", "test", "examples", "benchmarks"
_SOURCE_ENDINGS = ".py", ".pyx", ".pxd", ".pxi", ".h", ".cu", ".cuh"


def stand_in() -> str | None:
    """What takes the place of NVIDIA's driver, if anything does."""
    return next((name for variable, name in _STAND_INS.items() if variable in os.environ), None)


def mpiexec() -> str | None:
    beside_python = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return shutil.which("mpiexec", path=beside_python)


def software() -> dict[str, str | None]:
    """Each version or path, or None for what is missing. The doctor finds NVIDIA's libraries."""
    found: dict[str, str | None] = {"Python": platform.python_version()}
    for name in _PACKAGES:
        found[name] = next((each.version for each in metadata.distributions(name=name)), None)
    return found | {"mpiexec": mpiexec()}


def source_digest() -> str:
    """The tree may have come without its history, or have been edited."""
    digest = hashlib.sha256()
    for path in sorted(each for name in _SOURCE_FOLDERS for each in (ROOT / name).rglob("*")):
        if path.suffix in _SOURCE_ENDINGS and path.parent != ROOT / "singa/_core/kernels":
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def environment() -> dict[str, str]:
    """For every task: this tree's singa, and leave for Open MPI to start two ranks as anyone."""
    defaults = {
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
    }
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return defaults | dict(os.environ) | {"PYTHONPATH": path}


def _name_the_gpu() -> None:
    from singa import device

    gpu = device.create_cuda_gpu()
    if gpu.id() < 0:
        sys.exit("SINGA_DEVICE=cpu puts the CPU in the GPU's place")
    name = stand_in() or gpu.backend.xp.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"GPU: {name}")


if __name__ == "__main__":
    _name_the_gpu()

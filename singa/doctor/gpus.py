"""The driver, CuPy, the GPUs, cuDNN and NCCL."""

import ctypes
import shutil
from collections import Counter
from collections.abc import Iterator
from importlib import metadata

from singa import device
from singa._core import cudnn, nccl
from singa.backend.cuda import libraries as cuda
from singa.doctor.findings import Finding, install, ok, problem, warning
from singa.doctor.host import computes_correctly
from singa.errors import DeviceError

CHECK_DRIVER = "see whether nvidia-smi works, or set SINGA_DEVICE=cpu"
_NCCL_SHARED_BYTES = 256 << 20
_BUILDS = (
    ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x"),
    ("nvidia-cudnn-cu11", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"),
    ("nvidia-nccl-cu11", "nvidia-nccl-cu12", "nvidia-nccl-cu13"),
)


def _driver_version() -> int | None:
    """The newest CUDA that the driver runs, as 12040 for 12.4, if there is a driver."""
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    if ask := getattr(driver, "cuDriverGetVersion", None):
        ask(ctypes.byref(version))
    return version.value


def packages() -> Iterator[Finding]:
    """The builds for CUDA 12 and 13 have the same files."""
    found = []
    for builds in _BUILDS:
        rivals = {name: version for name in builds if (version := _version(name))}
        found += [f"{name} {version}" for name, version in rivals.items()]
        if len(rivals) > 1:
            text = f"{' and '.join(rivals)} are both installed, and overwrite each other's files"
            fix = f"pip uninstall {' '.join(rivals)}, then install one of singa's CUDA extras"
            yield problem("GPU packages", text, fix)
    yield ok("GPU packages", ", ".join(found) or "pip has installed no CuPy, cuDNN or NCCL")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def check(local_rank: int) -> Iterator[Finding]:
    yield from packages()
    if (driver := _driver_version()) is None:
        if shutil.which("nvidia-smi"):
            text = "nvidia-smi is here, but the driver's libcuda.so.1 does not load"
            yield warning("GPUs", text, "install NVIDIA's driver; in Docker, pass --gpus all")
        else:
            yield ok("GPUs", "no NVIDIA driver. Programs that ask for a GPU need SINGA_DEVICE=cpu")
        return
    reinstall = install("cuda13" if driver >= 13000 else "cuda12")
    try:
        count = cuda.count_gpus()
    except DeviceError as error:
        yield _why_none(str(error), driver, reinstall)
        return
    import cupy

    runtime = cupy.cuda.runtime
    versions = map(_spelt, (runtime.runtimeGetVersion(), runtime.driverGetVersion()))
    yield ok("CuPy", "{}, on CUDA {}; the driver runs up to {}".format(cupy.__version__, *versions))
    kinds = Counter(
        f"{gpu['name'].decode()} ({gpu['totalGlobalMem'] / 2**30:.0f} GB,"
        f" compute capability {gpu['major']}.{gpu['minor']})"
        for gpu in map(runtime.getDeviceProperties, range(count))
    )
    yield ok("GPUs", ", ".join(f"{number} x {kind}" for kind, number in kinds.items()))
    yield _nccl(reinstall)
    if count > 1 and (free := _free_shared_bytes()) < _NCCL_SHARED_BYTES:
        text = f"it may run out of /dev/shm, where {free >> 20} MB are free"
        yield warning("NCCL", text, "enlarge /dev/shm (in Docker, with --shm-size=1g)")
    try:
        cudnn.load(path := cuda.library_path("cudnn"))
    except DeviceError as error:
        yield problem("cuDNN", str(error), reinstall)
        return
    yield ok("cuDNN", f"{_cudnn_version(path)}{path}")
    gpu = device.create_cuda_gpu_on(local_rank % count)
    if computes_correctly(gpu):
        yield ok("GPU kernels", f"ours compile, and with cuDNN and cuBLAS are right on {gpu}")
    else:
        yield problem("GPU kernels", f"a convolution on {gpu} is wrong", reinstall)


def _why_none(cause: str, driver: int, reinstall: str) -> Finding:
    text = f"the driver runs CUDA up to {_spelt(driver)}, but {cause.partition('; install')[0]}"
    if "cudaErrorNoDevice" in cause or "sees no device" in cause:
        return warning("GPUs", text, "check CUDA_VISIBLE_DEVICES; under Slurm, ask for --gpus")
    if driver < 12000:
        reinstall = "update the driver to one for CUDA 12 or later"
    if "is not installed" in cause:
        return warning("GPUs", text, reinstall)
    if "cudaErrorInsufficientDriver" in cause:
        return problem("GPUs", text, f"pip uninstall CuPy, cuDNN and NCCL; then {reinstall}")
    return problem("GPUs", text, reinstall if cause.startswith("CuPy") else CHECK_DRIVER)


def _nccl(reinstall: str) -> Finding:
    try:
        version = nccl.load(path := cuda.library_path("nccl"))
    except DeviceError as error:
        return problem("NCCL", str(error), reinstall)
    return ok("NCCL", f"{_dotted(version)}, {path}")


def _cudnn_version(path: str) -> str:
    ask = getattr(ctypes.CDLL(path), "cudnnGetVersion", None)
    return f"{_dotted(ask())}, " if ask else ""


def _free_shared_bytes() -> int:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return 0


def _spelt(cuda_version: int) -> str:
    return f"{cuda_version // 1000}.{cuda_version % 1000 // 10}"


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"

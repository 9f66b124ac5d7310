"""One simulated library stands for all of NVIDIA's."""

from types import SimpleNamespace

from simulated import BUILD


def load_nvidia_dynamic_lib(libname):
    if libname not in ("cublas", "cudnn", "nccl"):
        raise RuntimeError(f"{libname} is not simulated")
    return SimpleNamespace(abs_path=str(BUILD / "libcuda.so.1"))

"""Run a command on a GPU that does nothing: python test/gpu/null_driver/run.py python train.py

CuPy is the real one, with its memory pools, argument checks, kernel compilation and refusals
during a capture. `library` stands in for the CUDA driver and runtime, cuBLAS, cuDNN and NCCL. It
counts work and drops it, so every value reads as zero. The command can `import null_gpu` for the
counters. Environment variables alone switch it on, so subprocesses inherit it.

It needs a C compiler and the `vendor-checks` extra. There is one GPU, which ranks may share.
"""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
BUILDS = ROOT / "build/null_driver"
INCLUDES = [
    Path(sysconfig.get_path("platlib"), "nvidia", package, "include")
    for package in ("cuda_runtime", "cuda_nvcc")
]
LIBRARIES = "libcublasLt.so.12", "libcublas.so.12", "libcudnn.so.9", "libnccl.so.2"
COMPILER = "cc -std=gnu11 -O1 -Wall -shared -fPIC -Wl,-Bsymbolic,--no-as-needed"


def fallbacks():
    """Our bindings refuse a library that lacks a function, even one that they never call."""
    headers = (ROOT / f"include/singa/{each}.h" for each in ("driver", "cublas", "cudnn", "nccl"))
    names = re.findall(r"X\([^,()]+, (\w+),", "".join(map(Path.read_text, headers)))
    define = "__attribute__((weak)) int {}() {{ return null_missing(); }}\n".format
    return "int null_missing();\n" + "".join(map(define, names))


def commands():
    def link(name, *arguments):
        return [*COMPILER.split(), f"-Wl,-soname,{name}", *arguments, "-o", name]

    options = [f"-isystem{each}" for each in INCLUDES] + ["-finstrument-functions"]  # For gil.c.
    driver = link("libcuda.so.1", *options, "unit.c", "fallbacks.c", "-ldl")
    # The others are empty: dlsym finds their functions in what they depend on.
    return [driver, *(link(name, "libcuda.so.1") for name in LIBRARIES)]


def build():
    """The folder that holds the libraries."""
    sources, weak = sorted((HERE / "library").iterdir()), fallbacks()
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)))
    digest.update(f"{weak}{commands()}".encode())
    folder = BUILDS / digest.hexdigest()[:16]
    if not folder.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as scratch:
            compile_into(draft := Path(scratch, "draft"), sources, weak)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # Otherwise another process was quicker.
                    raise
    return folder


def compile_into(folder, sources, weak):
    folder.mkdir()
    unit = "".join(f'#include "{each}"\n' for each in sources if each.suffix == ".c")
    (folder / "unit.c").write_text(unit)
    (folder / "fallbacks.c").write_text(weak)
    for command in commands():
        subprocess.run(command, cwd=folder, check=True)


def environment():
    """This process's environment, with the null driver on."""

    def in_front(name, folder):
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

    folder = build()
    return os.environ | {
        "PYTHONPATH": in_front("PYTHONPATH", HERE / "site"),
        "LD_LIBRARY_PATH": in_front("LD_LIBRARY_PATH", folder),
        "NULL_DRIVER_BUILD": str(folder),
        "CUPY_CACHE_DIR": str(BUILDS / "kernels"),
        "CUPY_NVRTC_USE_PCH": "1",  # It halves the time that a kernel takes to compile.
        "CUPY_ACCELERATORS": "",  # CuPy's CUB module has NVIDIA's runtime linked in too.
    }


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.execvpe(sys.argv[1], sys.argv[1:], environment())

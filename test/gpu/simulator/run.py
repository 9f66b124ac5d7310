"""Run a command on four simulated GPUs: python test/gpu/simulator/run.py pytest -m gpu test/dist

`site` stands in for CuPy and cuda.pathfinder, and `library` for the driver, cuBLAS, cuDNN and NCCL.
Our bindings run unchanged, and our kernels are compiled by g++ and run thread by thread.
Environment variables alone switch it on, so subprocesses inherit it. CUDA_VISIBLE_DEVICES works.

It is strict where it can be. New memory holds NaNs, and so does a buffer until its exchange has
been waited for. A misuse becomes a sticky CUDA error that names it, and a misaligned access traps.
It shows nothing of speed, of races between threads, or of what NVIDIA's libraries accept.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
FLAGS = "-std=c++17 -O2 -Wall -shared -fPIC -U_FORTIFY_SOURCE -Wl,-soname,libcuda.so.1"


def build():
    """The folder that holds the library and, in time, the compiled kernels."""
    sources = sorted((HERE / "library").iterdir())
    headers = sorted((ROOT / "include/singa").glob("*.h"))
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sources + headers))
    digest.update(FLAGS.encode())
    folder = ROOT / "build/simulator" / digest.hexdigest()[:16]
    if not (folder / "libcuda.so.1").exists():
        folder.mkdir(parents=True, exist_ok=True)
        # As one unit, which reads the standard headers once.
        unit = "".join(f'#include "{each}"\n' for each in sources if each.suffix == ".cpp")
        draft = folder / f"draft-{os.getpid()}"
        command = ["g++", *FLAGS.split(), f"-I{ROOT / 'include'}", "-xc++", "-", "-o", draft]
        subprocess.run(command, input=unit, text=True, check=True)
        draft.replace(folder / "libcuda.so.1")
    return folder


def environment(scratch):
    """This process's environment, with the simulator on. Ranks exchange files in `scratch`."""

    def in_front(name, folder):
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

    folder = build()
    return os.environ | {
        "PYTHONPATH": in_front("PYTHONPATH", HERE / "site"),
        "LD_LIBRARY_PATH": in_front("LD_LIBRARY_PATH", folder),
        "CUDA_VISIBLE_DEVICES": "0,1,2,3",
        "SIMULATOR_BUILD": str(folder),
        "SIMULATOR_SCRATCH": str(scratch),
    }


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(prefix="singa-simulator-") as scratch:
        sys.exit(subprocess.call(sys.argv[1:], env=environment(scratch)))

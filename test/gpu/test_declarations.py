"""The C declarations in include/singa agree with the vendors' headers."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from gpu.simulation import require_compiler
from support.devices import missing

HERE = Path(__file__).parent
OURS = HERE.parents[1] / "include/singa"
FOLDERS = [
    Path(sys.prefix, "include"),
    *Path(sysconfig.get_path("platlib")).glob("nvidia/*/include"),
]
RUNTIME = ["cuda_runtime.h", "crt/host_defines.h", "nv/target"]
# What each of our headers is compared with, and what those need in turn.
THEIRS = {
    "driver": (["cuda.h"], []),
    "cublas": (["cublas_v2.h"], RUNTIME),
    "cudnn": (["cudnn.h"], RUNTIME),
    "nccl": (["nccl.h"], RUNTIME),
    "dnnl": (["dnnl.h", "dnnl_debug.h"], []),
}


def misdeclared(library, declarations):
    require_compiler()
    headers, needed = THEIRS[library]
    for header in headers + needed:
        if not any((folder / header).exists() for folder in FOLDERS):
            missing(header)
    includes = "".join(f"#include <{each}>\n" for each in [*headers, "omp.h", "declarations.h"])
    search = [f"-isystem{folder}" for folder in FOLDERS] + [f"-I{HERE}", f"-iquote{OURS}"]
    command = ["g++", "-std=c++17", "-fsyntax-only", *search, "-xc++", "-"]
    result = subprocess.run(command, input=includes + declarations, capture_output=True, text=True)
    names = re.findall(r"error: .*we misdeclare (\w+)", result.stderr)
    assert names or result.returncode == 0, result.stderr
    return names


@pytest.mark.parametrize("library", THEIRS)
def test_declarations_agree(library):
    assert misdeclared(library, (OURS / f"{library}.h").read_text()) == []


def test_every_library_is_checked():
    declaring = {each.stem for each in OURS.glob("*.h") if "\nSINGA_DECLARE(" in each.read_text()}
    assert declaring == set(THEIRS)


def test_mistakes_are_found():
    mistakes = {
        "cuInit": "X(int, cuInit, (unsigned, int))",
        "cuDeviceGet": "X(int, cuDeviceGet, (int64_t *, int))",
        "cuDeviceGetName": "X(int, cuDeviceGetName, (char *, float, int))",
        "cuEventQuery": "X(void, cuEventQuery, (void *))",
        "cuEventRecord": "X(int, cuEventRecord, (void *, int))",
        "cuEventDestroy": "X(int, cuEventDestroy, (void *))",
    }
    declarations = f"""
#define FUNCTIONS(X) X(int, cuStreamQuery, (void *)) {" ".join(mistakes.values())}
#define CONSTANTS(X) X(CUDA_SUCCESS, 0) X(CUDA_ERROR_NOT_READY, 601)
SINGA_DECLARE(load, FUNCTIONS, CONSTANTS)
"""
    assert misdeclared("driver", declarations) == [*mistakes, "CUDA_ERROR_NOT_READY"]

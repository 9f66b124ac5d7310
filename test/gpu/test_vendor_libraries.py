"""Our kernels and bindings against NVIDIA's real compiler and libraries. No GPU is needed."""

import ctypes
import re
import subprocess
import sys
from functools import cache

import pytest
from support.devices import missing

from singa.backend.cuda import kernels
from singa.backend.cuda.libraries import library_path
from singa.errors import DeviceError


def path_of(library):
    try:
        return library_path(library)
    except DeviceError:
        missing(library)


@cache
def compile_with_nvrtc(source, architecture):
    """The machine code, which is empty after an error, the compiler's messages, and the PTX."""
    nvrtc, program, size = ctypes.CDLL(path_of("nvrtc")), ctypes.c_void_p(), ctypes.c_size_t()

    def fetch(what):
        size.value = 0
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        nvrtc[f"nvrtcGet{what}"](program, buffer := ctypes.create_string_buffer(size.value))
        return buffer

    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, 0, 0) == 0
    flags = f"-arch={architecture} -ftz=true -Xptxas=-warn-spills -Xptxas=-warn-lmem-usage"
    options = (ctypes.c_char_p * 4)(*flags.encode().split())
    failed = nvrtc.nvrtcCompileProgram(program, len(options), options)
    code, ptx = (b"", "") if failed else (fetch("CUBIN").raw, fetch("PTX").value.decode())
    results = code, fetch("ProgramLog").value.decode(), ptx
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return results


FIRST, *OTHERS = kernels.VARIANTS
TYPED = sorted(file for file, text in kernels.sources().items() if "#define WIDTH" in text)
# These read or write no activations, or rearrange them one by one.
ONLY_WIDE_IN = {
    "channel_moments": {"ld"},
    "layer_norm_parameter_grads": {"ld"},
    "space_to_depth": {"st"},
    "depth_to_space": set(),
    "weigh_labels": set(),
}


@pytest.mark.parametrize(
    ("file", "variant", "architecture"),
    [(file, FIRST, each) for file in sorted(kernels.sources()) for each in ("sm_75", "sm_90")]
    + [(file, variant, "sm_90") for file in TYPED for variant in OTHERS],
)
def test_kernels_compile_without_a_warning_or_a_spill(file, variant, architecture):
    source = kernels.sources(variant)[file]
    code, messages, _ = compile_with_nvrtc(source, architecture)
    assert messages == ""
    compiled = {name[6:].decode() for name in code.split(b"\0") if name.startswith(b".text.")}
    assert compiled >= set(kernels.signatures(source)) != set()


@pytest.mark.parametrize("variant", [each for each in kernels.VARIANTS if each.width > 1])
@pytest.mark.parametrize("file", TYPED)
def test_activations_move_16_bytes_at_a_time(file, variant):
    *_, ptx = compile_with_nvrtc(kernels.sources(variant)[file], "sm_90")
    for kernel in ptx.split(".entry ")[1:]:
        name = kernel.partition("(")[0]
        wide = set(re.findall(r"\b(ld|st)\.global\S*\.v4\.[fub]32", kernel))
        assert wide >= ONLY_WIDE_IN.get(name, {"ld", "st"}), name


def adds_floats_atomically(source):
    return bool(re.search(r"\b(atom|red)\.\S*f(16|32|64)", compile_with_nvrtc(source, "sm_90")[2]))


def test_no_kernel_adds_floats_in_the_order_that_threads_arrive():
    assert adds_floats_atomically("__global__ void race(float* x) { atomicAdd(x, 1); }")
    assert [file for file, text in kernels.sources().items() if adds_floats_atomically(text)] == []


def test_a_broken_kernel_does_not_compile():
    code, messages, _ = compile_with_nvrtc("__global__ void broken() { nowhere = 1; }", "sm_90")
    assert not code
    assert "nowhere" in messages


def test_no_two_kernels_share_a_name():
    names = [name for text in kernels.sources().values() for name in kernels.signatures(text)]
    assert len(names) == len(set(names))


def load_binding(binding, library):
    script = f"""
from singa._core import {binding}
from singa.backend.cuda.libraries import library_path
{binding}.load(library_path({library!r}))
"""
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


@pytest.mark.parametrize("library", ["cublas", "cudnn", "nccl"])
def test_every_symbol_resolves(library):
    path_of(library)
    result = load_binding(library, library)
    assert result.returncode == 0, result.stderr


def test_a_missing_symbol_is_named():
    path_of("cublas")
    assert "undefined symbol: ncclGetErrorString" in load_binding("nccl", "cublas").stderr

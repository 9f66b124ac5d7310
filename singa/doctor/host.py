"""Python, the CPU, oneDNN and shared memory."""

import ctypes
import hashlib
import os
import platform
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from singa import autograd, device, layer, tensor
from singa._runtime import cores as _cores
from singa._runtime import environment
from singa.backend.cpu import backend as cpu
from singa.doctor.findings import Finding, ok, problem, warning
from singa.errors import DeviceError

PACKAGE = Path(__file__).parents[1]
_FEATURES = "sse4_2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512_bf16", "amx_bf16", "asimd"
_SHARED_BYTES = 4 << 20


def software() -> dict[str, str]:
    """What all ranks should have in common."""
    code = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        code.update(path.read_bytes())
    return {
        "Python": platform.python_version(),
        "singa": f"source #{code.hexdigest()[:8]}",
        "NumPy": np.__version__,
    }


def installation() -> Iterator[Finding]:
    places = sys.executable, PACKAGE, Path(np.__file__).parent
    for (topic, version), place in zip(software().items(), places, strict=True):
        yield ok(topic, f"{version}, {place}")


def processor() -> Iterator[Finding]:
    facts: dict[str, str] = {}
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines():
            key, _, value = line.partition(":")
            facts[key.strip()] = value.strip()
    flags = facts.get("flags", facts.get("Features", "")).split()
    features = " ".join(each for each in _FEATURES if each in flags) or "features unknown"
    yield ok("CPU", f"{facts.get('model name', platform.machine())}: {features}")
    cores, threads = len(_cores.cores()), _cores.threads()
    text = f"{threads}, on {cores} of this host's {os.cpu_count()} cores"
    if threads > cores:
        yield warning("Threads", f"{text}: they will take turns", "unset or lower OMP_NUM_THREADS")
    else:
        yield ok("Threads", text)


def shared_memory(folder: str = "/dev/shm") -> Iterator[Finding]:
    enlarge = "free or enlarge it (in Docker, with --shm-size=1g)"
    if not os.access(folder, os.W_OK):
        text = f"{folder} is missing or read-only, so ranks will share a temporary file"
        yield warning("Shared memory", text, f"mount a writable tmpfs on {folder}")
        return
    free = shutil.disk_usage(folder).free
    text = f"{free / 2**20:,.1f} MB free in {folder}"
    if free < _SHARED_BYTES:
        yield problem("Shared memory", f"{text}, and a job needs up to 4", enlarge)
    else:
        yield ok("Shared memory", text)


def computes_correctly(dev: device.Device) -> bool:
    """A convolution, a ReLU and a product, whose answer is exact in any precision."""
    image = np.arange(2 * 8 * 6 * 6).reshape(2, 8, 6, 6) % 5 - 2.0
    x, conv = tensor.from_numpy(image, dev), layer.Conv2d(8, 3, bias=False)
    conv(x)
    conv.W.set_value(1)
    rows = autograd.flatten(autograd.relu(conv(x)))
    result = autograd.matmul(rows, tensor.ones((rows.shape[1], 1), dev))
    sums = np.lib.stride_tricks.sliding_window_view(image, (8, 3, 3), (1, 2, 3)).sum((4, 5, 6))
    return np.array_equal(tensor.to_numpy(result)[:, 0], 8 * sums.clip(0).sum((1, 2, 3)))


REINSTALL_ONEDNN = (
    "install the system's libgomp (libgomp1 on Debian), and run:"
    " pip install --force-reinstall --no-deps 'onednn-cpu-gomp==2023.2.*'"
)


def loaded(library: str) -> str:
    """The file of a library that this process has loaded, where the system tells."""
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            if f"/{library}" in line:
                return line[line.index("/") :]
    return library


def onednn() -> Iterator[Finding]:
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        try:
            found = cpu.has_dnnl()
        except DeviceError as error:
            yield problem("oneDNN", str(error), "correct or unset SINGA_ONEDNN")
            return
    if not computes_correctly(device.create_cpu_device()):
        yield problem("oneDNN", "a convolution on the CPU is wrong", REINSTALL_ONEDNN)
    elif found:
        path = environment.onednn() or loaded("libdnnl")
        version = ctypes.CDLL(path).dnnl_version
        version.restype = ctypes.POINTER(ctypes.c_int)
        yield ok("oneDNN", f"{'.'.join(map(str, version()[:3]))}, {path}; a convolution is right")
    elif complaints:
        cause = str(complaints[0].message).partition(" oneDNN is the")[0]
        yield warning("oneDNN", cause, REINSTALL_ONEDNN)
    else:
        yield ok("oneDNN", "none for this platform; convolutions run in NumPy")

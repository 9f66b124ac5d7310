"""The doctor, on simulated GPUs."""

import sys

from gpu.simulation import run_command

# Only the doctor asks for these.
DESCRIBE = """
import cupy

runtime, cupy.__version__ = cupy.cuda.runtime, "14.0"
runtime.runtimeGetVersion, runtime.driverGetVersion = lambda: 12090, lambda: 13000
runtime.getDeviceProperties = lambda _: dict(name=b"Sim", totalGlobalMem=2**33, major=9, minor=0)
"""


def test_the_doctor_tries_the_kernels_and_nccl(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(DESCRIBE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), ":")
    output = run_command(tmp_path, sys.executable, "-m", "singa", "doctor", OMP_NUM_THREADS="1")
    assert "14.0, on CUDA 12.9; the driver runs up to 13.0" in output
    assert "4 x Sim (8 GB, compute capability 9.0)" in output
    assert "are right on cuda:0" in output
    assert "2 ranks, GPU tensors, by NCCL: right" in output

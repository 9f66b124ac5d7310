"""The host's back end: plain NumPy, and over it oneDNN and our compiled loops."""

from singa.backend.cpu.backend import CpuBackend, NumpyBackend

__all__ = ["CpuBackend", "NumpyBackend"]

"""SINGA's low-level names. Here `Tensor` is the raw tensor, `t.data`."""

from singa import device as _device
from singa._core.tensor import Tensor, kFloat16, kFloat32, kInt
from singa.backend.cpu import has_dnnl as _has_dnnl
from singa.device import Device
from singa.dist.communicator import Communicator
from singa.dist.rendezvous import NcclIdHolder
from singa.tensor import sizeof as SizeOf

__all__ = [
    "SINGA_VERSION",
    "USE_DIST",
    "USE_OPENCL",
    "Communicator",
    "Device",
    "NcclIdHolder",
    "SizeOf",
    "Tensor",
    "kFloat16",
    "kFloat32",
    "kInt",
    "synch",
]

SINGA_VERSION = 5100
"""The release of SINGA whose interface this package follows."""

USE_DIST = True
USE_OPENCL = False


def __getattr__(name: str) -> bool:
    """The flags that take a library to answer are answered only when asked."""
    if name in ("USE_CUDA", "USE_CUDNN"):
        return _device.get_num_gpus() > 0
    if name == "USE_DNNL":
        return _has_dnnl()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def synch(t: Tensor, communicator: Communicator) -> None:
    communicator.synch(t)

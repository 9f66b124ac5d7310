"""SINGA's low-level names. Here `Tensor` is the raw tensor, `t.data`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from singa import device as _device
from singa._core.tensor import Tensor as Tensor
from singa._core.tensor import kFloat16 as kFloat16
from singa._core.tensor import kFloat32 as kFloat32
from singa._core.tensor import kInt as kInt
from singa.autograd.handles import BatchNormHandle as BatchNormHandle
from singa.autograd.handles import ConvHandle as ConvHandle
from singa.autograd.handles import PoolingHandle as PoolingHandle
from singa.backend.cpu.backend import has_dnnl as _has_dnnl
from singa.compat import rnn_calls as _rnn_calls
from singa.compat.rnn_calls import *
from singa.device import Device as Device
from singa.singa_wrap import arithmetic, matrices, neural
from singa.singa_wrap.arithmetic import *
from singa.singa_wrap.matrices import *
from singa.singa_wrap.neural import *
from singa.tensor import sizeof as _sizeof

if TYPE_CHECKING:
    from singa.dist.communicator import Communicator as Communicator
    from singa.dist.launch.rendezvous import NcclIdHolder as NcclIdHolder

SINGA_VERSION = 5100
"""The release of SINGA whose interface this package follows."""

USE_DIST = True
USE_OPENCL = False

SizeOf = _sizeof

if TYPE_CHECKING:
    USE_CUDA: bool
    USE_CUDNN: bool
    USE_DNNL: bool
else:  # A type checker cannot follow this list, and goes by the imports.
    __all__ = [
        "SINGA_VERSION", "USE_DIST", "USE_OPENCL", "BatchNormHandle", "Communicator", "ConvHandle",
        "Device", "NcclIdHolder", "Platform", "PoolingHandle", "SizeOf", "Tensor", "kFloat16",
        "kFloat32", "kInt", "synch",
    ]  # fmt: skip
    __all__ += arithmetic.__all__ + matrices.__all__ + neural.__all__ + _rnn_calls.__all__

    def __getattr__(name: str) -> Any:
        """What takes a library or a slow import to answer is answered only when asked."""
        if name == "Communicator":
            return import_module("singa.dist.communicator").Communicator
        if name == "NcclIdHolder":
            return import_module("singa.dist.launch.rendezvous").NcclIdHolder
        if name in ("USE_CUDA", "USE_CUDNN"):
            return _device.get_num_gpus() > 0
        if name == "USE_DNNL":
            return _has_dnnl()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


class Platform:
    """`singa.device`, by other names."""

    GetDefaultDevice = staticmethod(_device.get_default_device)
    GetNumGPUs = staticmethod(_device.get_num_gpus)
    GetGPUIDs = staticmethod(_device.get_gpu_ids)
    GetGPUMemSize = staticmethod(_device.get_gpu_mem_size)
    DeviceQuery = staticmethod(_device.device_query)
    CreateCudaGPUs = staticmethod(_device.create_cuda_gpus)
    CreateCudaGPUsOn = staticmethod(_device.create_cuda_gpus_on)


def synch(t: Tensor, communicator: "Communicator") -> None:
    communicator.synch(t)

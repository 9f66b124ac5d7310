"""SINGA's low-level names. Here `Tensor` is the raw tensor, `t.data`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from singa import device as _device
from singa._core.tensor import Tensor, kFloat16, kFloat32, kInt
from singa.autograd.handles import BatchNormHandle, ConvHandle, PoolingHandle
from singa.backend.cpu.backend import has_dnnl as _has_dnnl
from singa.compat.rnn_calls import (
    CudnnRNNHandle,
    GpuRNNBackwardW,
    GpuRNNBackwardWEx,
    GpuRNNBackwardx,
    GpuRNNBackwardxEx,
    GpuRNNForwardInference,
    GpuRNNForwardInferenceEx,
    GpuRNNForwardTraining,
    GpuRNNForwardTrainingEx,
)
from singa.device import Device
from singa.singa_wrap.arithmetic import (
    Abs,
    Acos,
    Acosh,
    Add,
    AddFloat,
    AddFloatWithRet,
    Asin,
    Asinh,
    Atan,
    Atanh,
    Axpy,
    Bernoulli,
    Ceil,
    Cos,
    Cosh,
    Div,
    DivFloat,
    DivFloatWithRet,
    EltwiseMult,
    EltwiseMultFloatWithRet,
    EQFloat,
    Erf,
    Exp,
    Floor,
    Gaussian,
    GEFloat,
    GTFloat,
    LEFloat,
    Log,
    LTFloat,
    MultFloat,
    Pow,
    PowFloat,
    PowFloatWithRet,
    PowWithRet,
    Round,
    RoundE,
    Sigmoid,
    Sign,
    Sin,
    Sinh,
    Sqrt,
    Square,
    Sub,
    SubFloat,
    SubFloatWithRet,
    Tan,
    Tanh,
    Uniform,
    __add__,
    __div__,
    __eq__,
    __ge__,
    __gt__,
    __le__,
    __lt__,
    __mul__,
    __sub__,
)
from singa.singa_wrap.matrices import (
    AddColumn,
    AddColumnWithScale,
    AddRow,
    AddRowWithScale,
    Average,
    ConcatOn,
    Contiguous,
    CopyDataToFrom,
    DefaultTranspose,
    DivColumn,
    DivRow,
    Mult,
    MultColumn,
    MultRow,
    MultWithRet,
    MultWithScale,
    Reshape,
    SliceOn,
    SubColumn,
    SubRow,
    Sum,
    SumAll,
    SumAsFloat,
    SumColumns,
    SumRows,
    Transpose,
    VecTensor,
)
from singa.singa_wrap.neural import (
    CpuBatchNormBackwardx,
    CpuBatchNormForwardInference,
    CpuBatchNormForwardTraining,
    CpuConvBackwardb,
    CpuConvBackwardW,
    CpuConvBackwardx,
    CpuConvForward,
    CpuPoolingBackward,
    CpuPoolingForward,
    CrossEntropyFwd,
    CudnnBatchNormHandle,
    CudnnConvHandle,
    CudnnPoolingHandle,
    GpuBatchNormBackward,
    GpuBatchNormForwardInference,
    GpuBatchNormForwardTraining,
    GpuConvBackwardb,
    GpuConvBackwardW,
    GpuConvBackwardx,
    GpuConvForward,
    GpuPoolingBackward,
    GpuPoolingForward,
    ReLU,
    ReLUBackward,
    SoftMax,
    SoftMaxBackward,
    SoftmaxCrossEntropyBwd,
)
from singa.tensor import sizeof as SizeOf

if TYPE_CHECKING:
    from singa.dist.communicator import Communicator
    from singa.dist.launch.rendezvous import NcclIdHolder

__all__ = [
    "SINGA_VERSION", "USE_DIST", "USE_OPENCL", "Abs", "Acos", "Acosh", "Add", "AddColumn",
    "AddColumnWithScale", "AddFloat", "AddFloatWithRet", "AddRow", "AddRowWithScale", "Asin",
    "Asinh", "Atan", "Atanh", "Average", "Axpy", "BatchNormHandle", "Bernoulli", "Ceil",
    "Communicator", "ConcatOn", "Contiguous", "ConvHandle", "CopyDataToFrom", "Cos", "Cosh",
    "CpuBatchNormBackwardx", "CpuBatchNormForwardInference", "CpuBatchNormForwardTraining",
    "CpuConvBackwardW", "CpuConvBackwardb", "CpuConvBackwardx", "CpuConvForward",
    "CpuPoolingBackward", "CpuPoolingForward", "CrossEntropyFwd", "CudnnBatchNormHandle",
    "CudnnConvHandle", "CudnnPoolingHandle", "CudnnRNNHandle", "DefaultTranspose", "Device", "Div",
    "DivColumn", "DivFloat", "DivFloatWithRet", "DivRow", "EQFloat", "EltwiseMult",
    "EltwiseMultFloatWithRet", "Erf", "Exp", "Floor", "GEFloat", "GTFloat", "Gaussian",
    "GpuBatchNormBackward", "GpuBatchNormForwardInference", "GpuBatchNormForwardTraining",
    "GpuConvBackwardW", "GpuConvBackwardb", "GpuConvBackwardx", "GpuConvForward",
    "GpuPoolingBackward", "GpuPoolingForward", "GpuRNNBackwardW", "GpuRNNBackwardWEx",
    "GpuRNNBackwardx", "GpuRNNBackwardxEx", "GpuRNNForwardInference", "GpuRNNForwardInferenceEx",
    "GpuRNNForwardTraining", "GpuRNNForwardTrainingEx", "LEFloat", "LTFloat", "Log", "Mult",
    "MultColumn", "MultFloat", "MultRow", "MultWithRet", "MultWithScale", "NcclIdHolder",
    "Platform", "PoolingHandle", "Pow", "PowFloat", "PowFloatWithRet", "PowWithRet", "ReLU",
    "ReLUBackward", "Reshape", "Round", "RoundE", "Sigmoid", "Sign", "Sin", "Sinh", "SizeOf",
    "SliceOn", "SoftMax", "SoftMaxBackward", "SoftmaxCrossEntropyBwd", "Sqrt", "Square", "Sub",
    "SubColumn", "SubFloat", "SubFloatWithRet", "SubRow", "Sum", "SumAll", "SumAsFloat",
    "SumColumns", "SumRows", "Tan", "Tanh", "Tensor", "Transpose", "Uniform", "VecTensor",
    "__add__", "__div__", "__eq__", "__ge__", "__gt__", "__le__", "__lt__", "__mul__", "__sub__",
    "kFloat16", "kFloat32", "kInt", "synch",
]  # fmt: skip

SINGA_VERSION = 5100
"""The release of SINGA whose interface this package follows."""

USE_DIST = True
USE_OPENCL = False

if TYPE_CHECKING:
    USE_CUDA: bool
    USE_CUDNN: bool
    USE_DNNL: bool
else:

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

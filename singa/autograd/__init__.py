"""Differentiable operations. Write a step in `with autograd.record():` to differentiate it."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from singa._core import mode as _mode
from singa.autograd import twins as _twins  # noqa: F401  It registers them.
from singa.autograd.activation import Elu as Elu
from singa.autograd.activation import Gelu as Gelu
from singa.autograd.activation import HardSigmoid as HardSigmoid
from singa.autograd.activation import LeakyRelu as LeakyRelu
from singa.autograd.activation import PRelu as PRelu
from singa.autograd.activation import ReLU as ReLU
from singa.autograd.activation import SeLU as SeLU
from singa.autograd.activation import Sigmoid as Sigmoid
from singa.autograd.activation import SiLU as SiLU
from singa.autograd.activation import SoftMax as SoftMax
from singa.autograd.activation import SoftPlus as SoftPlus
from singa.autograd.activation import SoftSign as SoftSign
from singa.autograd.activation import elu as elu
from singa.autograd.activation import gelu as gelu
from singa.autograd.activation import hardsigmoid as hardsigmoid
from singa.autograd.activation import leakyrelu as leakyrelu
from singa.autograd.activation import prelu as prelu
from singa.autograd.activation import relu as relu
from singa.autograd.activation import selu as selu
from singa.autograd.activation import sigmoid as sigmoid
from singa.autograd.activation import silu as silu
from singa.autograd.activation import softmax as softmax
from singa.autograd.activation import softplus as softplus
from singa.autograd.activation import softsign as softsign
from singa.autograd.arithmetic import Add as Add
from singa.autograd.arithmetic import Div as Div
from singa.autograd.arithmetic import Max as Max
from singa.autograd.arithmetic import Mean as Mean
from singa.autograd.arithmetic import Min as Min
from singa.autograd.arithmetic import Mul as Mul
from singa.autograd.arithmetic import Pow as Pow
from singa.autograd.arithmetic import Sub as Sub
from singa.autograd.arithmetic import Sum as Sum
from singa.autograd.arithmetic import add as add
from singa.autograd.arithmetic import add_all as add_all
from singa.autograd.arithmetic import div as div
from singa.autograd.arithmetic import max as max
from singa.autograd.arithmetic import mean as mean
from singa.autograd.arithmetic import min as min
from singa.autograd.arithmetic import mul as mul
from singa.autograd.arithmetic import pow as pow
from singa.autograd.arithmetic import sub as sub
from singa.autograd.arithmetic import sum as sum
from singa.autograd.conversion import Cast as Cast
from singa.autograd.conversion import ConstantOfShape as ConstantOfShape
from singa.autograd.conversion import Identity as Identity
from singa.autograd.conversion import NonZero as NonZero
from singa.autograd.conversion import OneHot as OneHot
from singa.autograd.conversion import Shape as Shape
from singa.autograd.conversion import cast as cast
from singa.autograd.conversion import constant_of_shape as constant_of_shape
from singa.autograd.conversion import identity as identity
from singa.autograd.conversion import nonzero as nonzero
from singa.autograd.conversion import onehot as onehot
from singa.autograd.conversion import shape as shape
from singa.autograd.engine import backward as backward
from singa.autograd.engine import gradients as gradients
from singa.autograd.handles import _BatchNorm2d as _BatchNorm2d
from singa.autograd.handles import _Conv2d as _Conv2d
from singa.autograd.handles import _Pooling2d as _Pooling2d
from singa.autograd.handles import batchnorm_2d as batchnorm_2d
from singa.autograd.handles import conv2d as conv2d
from singa.autograd.handles import pooling_2d as pooling_2d
from singa.autograd.linalg import AddBias as AddBias
from singa.autograd.linalg import CosSim as CosSim
from singa.autograd.linalg import Gemm as Gemm
from singa.autograd.linalg import Matmul as Matmul
from singa.autograd.linalg import add_bias as add_bias
from singa.autograd.linalg import cossim as cossim
from singa.autograd.linalg import gemm as gemm
from singa.autograd.linalg import matmul as matmul
from singa.autograd.logic import And as And
from singa.autograd.logic import Equal as Equal
from singa.autograd.logic import Greater as Greater
from singa.autograd.logic import Less as Less
from singa.autograd.logic import Not as Not
from singa.autograd.logic import Or as Or
from singa.autograd.logic import Xor as Xor
from singa.autograd.logic import _and as _and
from singa.autograd.logic import _not as _not
from singa.autograd.logic import _or as _or
from singa.autograd.logic import _xor as _xor
from singa.autograd.logic import equal as equal
from singa.autograd.logic import greater as greater
from singa.autograd.logic import less as less
from singa.autograd.loss import BinaryCrossEntropy as BinaryCrossEntropy
from singa.autograd.loss import CrossEntropy as CrossEntropy
from singa.autograd.loss import MeanSquareError as MeanSquareError
from singa.autograd.loss import RankingLoss as RankingLoss
from singa.autograd.loss import SoftMaxCrossEntropy as SoftMaxCrossEntropy
from singa.autograd.loss import binary_cross_entropy as binary_cross_entropy
from singa.autograd.loss import cross_entropy as cross_entropy
from singa.autograd.loss import mse_loss as mse_loss
from singa.autograd.loss import ranking_loss as ranking_loss
from singa.autograd.loss import softmax_cross_entropy as softmax_cross_entropy
from singa.autograd.normalization import GroupNorm as GroupNorm
from singa.autograd.normalization import LayerNorm as LayerNorm
from singa.autograd.normalization import RMSNorm as RMSNorm
from singa.autograd.normalization import group_norm as group_norm
from singa.autograd.normalization import layer_norm as layer_norm
from singa.autograd.normalization import rms_norm as rms_norm
from singa.autograd.operator import Dummy as Dummy
from singa.autograd.operator import Operator as Operator
from singa.autograd.pointwise import Abs as Abs
from singa.autograd.pointwise import Acos as Acos
from singa.autograd.pointwise import Acosh as Acosh
from singa.autograd.pointwise import Asin as Asin
from singa.autograd.pointwise import Asinh as Asinh
from singa.autograd.pointwise import Atan as Atan
from singa.autograd.pointwise import Atanh as Atanh
from singa.autograd.pointwise import Ceil as Ceil
from singa.autograd.pointwise import Clip as Clip
from singa.autograd.pointwise import Cos as Cos
from singa.autograd.pointwise import Cosh as Cosh
from singa.autograd.pointwise import Erf as Erf
from singa.autograd.pointwise import Exp as Exp
from singa.autograd.pointwise import Floor as Floor
from singa.autograd.pointwise import Log as Log
from singa.autograd.pointwise import Negative as Negative
from singa.autograd.pointwise import Reciprocal as Reciprocal
from singa.autograd.pointwise import Round as Round
from singa.autograd.pointwise import Rounde as Rounde
from singa.autograd.pointwise import Sign as Sign
from singa.autograd.pointwise import Sin as Sin
from singa.autograd.pointwise import Sinh as Sinh
from singa.autograd.pointwise import Sqrt as Sqrt
from singa.autograd.pointwise import Tan as Tan
from singa.autograd.pointwise import Tanh as Tanh
from singa.autograd.pointwise import abs as abs
from singa.autograd.pointwise import acos as acos
from singa.autograd.pointwise import acosh as acosh
from singa.autograd.pointwise import asin as asin
from singa.autograd.pointwise import asinh as asinh
from singa.autograd.pointwise import atan as atan
from singa.autograd.pointwise import atanh as atanh
from singa.autograd.pointwise import ceil as ceil
from singa.autograd.pointwise import clip as clip
from singa.autograd.pointwise import cos as cos
from singa.autograd.pointwise import cosh as cosh
from singa.autograd.pointwise import erf as erf
from singa.autograd.pointwise import exp as exp
from singa.autograd.pointwise import floor as floor
from singa.autograd.pointwise import log as log
from singa.autograd.pointwise import negative as negative
from singa.autograd.pointwise import reciprocal as reciprocal
from singa.autograd.pointwise import round as round
from singa.autograd.pointwise import rounde as rounde
from singa.autograd.pointwise import sign as sign
from singa.autograd.pointwise import sin as sin
from singa.autograd.pointwise import sinh as sinh
from singa.autograd.pointwise import sqrt as sqrt
from singa.autograd.pointwise import tan as tan
from singa.autograd.pointwise import tanh as tanh
from singa.autograd.recording import no_grad as no_grad
from singa.autograd.recording import record as record
from singa.autograd.recurrent import _RNN as _RNN
from singa.autograd.reduction import ReduceMean as ReduceMean
from singa.autograd.reduction import ReduceSum as ReduceSum
from singa.autograd.reduction import reduce_mean as reduce_mean
from singa.autograd.reduction import reduce_sum as reduce_sum
from singa.autograd.regularization import Dropout as Dropout
from singa.autograd.regularization import dropout as dropout
from singa.autograd.repetition import Expand as Expand
from singa.autograd.repetition import Tile as Tile
from singa.autograd.repetition import UpSample as UpSample
from singa.autograd.repetition import expand as expand
from singa.autograd.repetition import tile as tile
from singa.autograd.repetition import upsample as upsample
from singa.autograd.selection import Embedding as Embedding
from singa.autograd.selection import Gather as Gather
from singa.autograd.selection import ScatterElements as ScatterElements
from singa.autograd.selection import Where as Where
from singa.autograd.selection import embedding as embedding
from singa.autograd.selection import gather as gather
from singa.autograd.selection import scatter_elements as scatter_elements
from singa.autograd.selection import where as where
from singa.autograd.shaping import DepthToSpace as DepthToSpace
from singa.autograd.shaping import Flatten as Flatten
from singa.autograd.shaping import Reshape as Reshape
from singa.autograd.shaping import SpaceToDepth as SpaceToDepth
from singa.autograd.shaping import Squeeze as Squeeze
from singa.autograd.shaping import Transpose as Transpose
from singa.autograd.shaping import Unsqueeze as Unsqueeze
from singa.autograd.shaping import depth_to_space as depth_to_space
from singa.autograd.shaping import flatten as flatten
from singa.autograd.shaping import reshape as reshape
from singa.autograd.shaping import space_to_depth as space_to_depth
from singa.autograd.shaping import squeeze as squeeze
from singa.autograd.shaping import transpose as transpose
from singa.autograd.shaping import unsqueeze as unsqueeze
from singa.autograd.slicing import Concat as Concat
from singa.autograd.slicing import Pad as Pad
from singa.autograd.slicing import Slice as Slice
from singa.autograd.slicing import Split as Split
from singa.autograd.slicing import cat as cat
from singa.autograd.slicing import pad as pad
from singa.autograd.slicing import slice as slice
from singa.autograd.slicing import split as split
from singa.autograd.spatial import ConvTranspose as ConvTranspose
from singa.autograd.spatial import GlobalAveragePool as GlobalAveragePool
from singa.autograd.spatial import conv_transpose2d as conv_transpose2d
from singa.autograd.spatial import globalaveragepool as globalaveragepool
from singa.autograd.transformer import Attention as Attention
from singa.autograd.transformer import Rotary as Rotary
from singa.autograd.transformer import attention as attention
from singa.autograd.transformer import rotary as rotary
from singa.autograd.utilities import axis_helper as axis_helper
from singa.autograd.utilities import back_broadcast as back_broadcast
from singa.autograd.utilities import ctensor2numpy as ctensor2numpy
from singa.autograd.utilities import infer_dependency as infer_dependency
from singa.tensor import CTensor as CTensor

Operation = Operator
training: bool

_LAYERS = (
    "AvgPool1d", "AvgPool2d", "BatchNorm2d", "Conv2d", "LSTM", "Linear", "MaxPool1d", "MaxPool2d",
    "Pooling2d", "RNN", "RNN_Base", "SeparableConv2d",
)  # fmt: skip

if TYPE_CHECKING:
    from singa.compat.layer import Layer as Layer
    from singa.layer import LSTM as LSTM
    from singa.layer import RNN as RNN
    from singa.layer import AvgPool1d as AvgPool1d
    from singa.layer import AvgPool2d as AvgPool2d
    from singa.layer import BatchNorm2d as BatchNorm2d
    from singa.layer import Conv2d as Conv2d
    from singa.layer import Linear as Linear
    from singa.layer import MaxPool1d as MaxPool1d
    from singa.layer import MaxPool2d as MaxPool2d
    from singa.layer import Pooling2d as Pooling2d
    from singa.layer import RNN_Base as RNN_Base
    from singa.layer import SeparableConv2d as SeparableConv2d
else:
    # What is imported from singa above, so that a new operator is listed once.
    __all__ = [k for k, v in globals().items() if callable(v) and v.__module__.startswith("singa.")]
    __all__ += _LAYERS

    def __getattr__(name: str) -> Any:
        """Classic programs find the layers here, though those are built on this package."""
        if name in _LAYERS:
            return getattr(import_module("singa.layer"), name)
        if name == "Layer":
            return import_module("singa.compat.layer").Layer
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class _Autograd(ModuleType):
    @property
    def training(self) -> bool:
        return _mode.get_flag()

    @training.setter
    def training(self, training: bool) -> None:
        _mode.assign_flag(bool(training))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_LAYERS, "Layer", "training"]

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle sends plain modules by name, but knows no subclass."""
        return import_module, (self.__name__,)


sys.modules[__name__].__class__ = _Autograd

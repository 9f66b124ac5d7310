"""Differentiable operations. Write a step in `with autograd.record():` to differentiate it."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from singa._core import mode as _mode
from singa._core.tensor import Tensor as CTensor
from singa.autograd import twins as _twins  # noqa: F401  It registers them.
from singa.autograd.activation import (
    Elu,
    Gelu,
    HardSigmoid,
    LeakyRelu,
    PRelu,
    ReLU,
    SeLU,
    Sigmoid,
    SiLU,
    SoftMax,
    SoftPlus,
    SoftSign,
    elu,
    gelu,
    hardsigmoid,
    leakyrelu,
    prelu,
    relu,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    softsign,
)
from singa.autograd.arithmetic import (
    Add,
    Div,
    Max,
    Mean,
    Min,
    Mul,
    Pow,
    Sub,
    Sum,
    add,
    add_all,
    div,
    max,
    mean,
    min,
    mul,
    pow,
    sub,
    sum,
)
from singa.autograd.conversion import (
    Cast,
    ConstantOfShape,
    Identity,
    NonZero,
    OneHot,
    Shape,
    cast,
    constant_of_shape,
    identity,
    nonzero,
    onehot,
    shape,
)
from singa.autograd.engine import backward, gradients
from singa.autograd.handles import (
    _BatchNorm2d,
    _Conv2d,
    _Pooling2d,
    batchnorm_2d,
    conv2d,
    pooling_2d,
)
from singa.autograd.linalg import AddBias, CosSim, Gemm, Matmul, add_bias, cossim, gemm, matmul
from singa.autograd.logic import (
    And,
    Equal,
    Greater,
    Less,
    Not,
    Or,
    Xor,
    _and,
    _not,
    _or,
    _xor,
    equal,
    greater,
    less,
)
from singa.autograd.loss import (
    BinaryCrossEntropy,
    CrossEntropy,
    MeanSquareError,
    RankingLoss,
    SoftMaxCrossEntropy,
    binary_cross_entropy,
    cross_entropy,
    mse_loss,
    ranking_loss,
    softmax_cross_entropy,
)
from singa.autograd.normalization import (
    GroupNorm,
    LayerNorm,
    RMSNorm,
    group_norm,
    layer_norm,
    rms_norm,
)
from singa.autograd.operator import Dummy, Operator
from singa.autograd.pointwise import (
    Abs,
    Acos,
    Acosh,
    Asin,
    Asinh,
    Atan,
    Atanh,
    Ceil,
    Clip,
    Cos,
    Cosh,
    Erf,
    Exp,
    Floor,
    Log,
    Negative,
    Reciprocal,
    Round,
    Rounde,
    Sign,
    Sin,
    Sinh,
    Sqrt,
    Tan,
    Tanh,
    abs,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    ceil,
    clip,
    cos,
    cosh,
    erf,
    exp,
    floor,
    log,
    negative,
    reciprocal,
    round,
    rounde,
    sign,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from singa.autograd.recording import no_grad, record
from singa.autograd.recurrent import _RNN
from singa.autograd.reduction import ReduceMean, ReduceSum, reduce_mean, reduce_sum
from singa.autograd.regularization import Dropout, dropout
from singa.autograd.repetition import Expand, Tile, UpSample, expand, tile, upsample
from singa.autograd.selection import (
    Embedding,
    Gather,
    ScatterElements,
    Where,
    embedding,
    gather,
    scatter_elements,
    where,
)
from singa.autograd.shaping import (
    DepthToSpace,
    Flatten,
    Reshape,
    SpaceToDepth,
    Squeeze,
    Transpose,
    Unsqueeze,
    depth_to_space,
    flatten,
    reshape,
    space_to_depth,
    squeeze,
    transpose,
    unsqueeze,
)
from singa.autograd.slicing import Concat, Pad, Slice, Split, cat, pad, slice, split
from singa.autograd.spatial import (
    ConvTranspose,
    GlobalAveragePool,
    conv_transpose2d,
    globalaveragepool,
)
from singa.autograd.transformer import Attention, Rotary, attention, rotary
from singa.autograd.utilities import axis_helper, back_broadcast, ctensor2numpy, infer_dependency

Operation = Operator
training: bool

__all__ = [
    "_RNN",
    "Abs",
    "Acos",
    "Acosh",
    "Add",
    "AddBias",
    "And",
    "Asin",
    "Asinh",
    "Atan",
    "Atanh",
    "Attention",
    "BinaryCrossEntropy",
    "CTensor",
    "Cast",
    "Ceil",
    "Clip",
    "Concat",
    "ConstantOfShape",
    "ConvTranspose",
    "Cos",
    "CosSim",
    "Cosh",
    "CrossEntropy",
    "DepthToSpace",
    "Div",
    "Dropout",
    "Dummy",
    "Elu",
    "Embedding",
    "Equal",
    "Erf",
    "Exp",
    "Expand",
    "Flatten",
    "Floor",
    "Gather",
    "Gelu",
    "Gemm",
    "GlobalAveragePool",
    "Greater",
    "GroupNorm",
    "HardSigmoid",
    "Identity",
    "LayerNorm",
    "LeakyRelu",
    "Less",
    "Log",
    "Matmul",
    "Max",
    "Mean",
    "MeanSquareError",
    "Min",
    "Mul",
    "Negative",
    "NonZero",
    "Not",
    "OneHot",
    "Operation",
    "Operator",
    "Or",
    "PRelu",
    "Pad",
    "Pow",
    "RMSNorm",
    "RankingLoss",
    "ReLU",
    "Reciprocal",
    "ReduceMean",
    "ReduceSum",
    "Reshape",
    "Rotary",
    "Round",
    "Rounde",
    "ScatterElements",
    "SeLU",
    "Shape",
    "SiLU",
    "Sigmoid",
    "Sign",
    "Sin",
    "Sinh",
    "Slice",
    "SoftMax",
    "SoftMaxCrossEntropy",
    "SoftPlus",
    "SoftSign",
    "SpaceToDepth",
    "Split",
    "Sqrt",
    "Squeeze",
    "Sub",
    "Sum",
    "Tan",
    "Tanh",
    "Tile",
    "Transpose",
    "Unsqueeze",
    "UpSample",
    "Where",
    "Xor",
    "_BatchNorm2d",
    "_Conv2d",
    "_Pooling2d",
    "_and",
    "_not",
    "_or",
    "_xor",
    "abs",
    "acos",
    "acosh",
    "add",
    "add_all",
    "add_bias",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "attention",
    "axis_helper",
    "back_broadcast",
    "backward",
    "batchnorm_2d",
    "binary_cross_entropy",
    "cast",
    "cat",
    "ceil",
    "clip",
    "constant_of_shape",
    "conv2d",
    "conv_transpose2d",
    "cos",
    "cosh",
    "cossim",
    "cross_entropy",
    "ctensor2numpy",
    "depth_to_space",
    "div",
    "dropout",
    "elu",
    "embedding",
    "equal",
    "erf",
    "exp",
    "expand",
    "flatten",
    "floor",
    "gather",
    "gelu",
    "gemm",
    "globalaveragepool",
    "gradients",
    "greater",
    "group_norm",
    "hardsigmoid",
    "identity",
    "infer_dependency",
    "layer_norm",
    "leakyrelu",
    "less",
    "log",
    "matmul",
    "max",
    "mean",
    "min",
    "mse_loss",
    "mul",
    "negative",
    "no_grad",
    "nonzero",
    "onehot",
    "pad",
    "pooling_2d",
    "pow",
    "prelu",
    "ranking_loss",
    "reciprocal",
    "record",
    "reduce_mean",
    "reduce_sum",
    "relu",
    "reshape",
    "rms_norm",
    "rotary",
    "round",
    "rounde",
    "scatter_elements",
    "selu",
    "shape",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "slice",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "softsign",
    "space_to_depth",
    "split",
    "sqrt",
    "squeeze",
    "sub",
    "sum",
    "tan",
    "tanh",
    "tile",
    "transpose",
    "unsqueeze",
    "upsample",
    "where",
]  # fmt: skip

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

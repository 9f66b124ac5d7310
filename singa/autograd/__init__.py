"""Differentiable operations. Set `autograd.training = True` before those to be differentiated."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from singa.autograd.activation import ReLU, SoftMax, relu, softmax
from singa.autograd.arithmetic import Add, AddBias, Matmul, Mul, add, add_bias, matmul, mul
from singa.autograd.engine import backward, gradients
from singa.autograd.loss import (
    CrossEntropy,
    SoftMaxCrossEntropy,
    cross_entropy,
    softmax_cross_entropy,
)
from singa.autograd.operator import Dummy, Operator
from singa.autograd.operator import Mode as _Mode
from singa.autograd.shaping import Flatten, Reshape, flatten, reshape
from singa.autograd.spatial import GlobalAveragePool, globalaveragepool

Operation = Operator
training: bool

__all__ = [
    "Add",
    "AddBias",
    "CrossEntropy",
    "Dummy",
    "Flatten",
    "GlobalAveragePool",
    "Matmul",
    "Mul",
    "Operation",
    "Operator",
    "ReLU",
    "Reshape",
    "SoftMax",
    "SoftMaxCrossEntropy",
    "add",
    "add_bias",
    "backward",
    "cross_entropy",
    "flatten",
    "globalaveragepool",
    "gradients",
    "matmul",
    "mul",
    "relu",
    "reshape",
    "softmax",
    "softmax_cross_entropy",
]

_LAYERS = (
    "AvgPool2d",
    "BatchNorm2d",
    "Conv2d",
    "Linear",
    "MaxPool2d",
    "Pooling2d",
    "SeparableConv2d",
)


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
        return _Mode.training

    @training.setter
    def training(self, training: bool) -> None:
        _Mode.training = bool(training)


sys.modules[__name__].__class__ = _Autograd

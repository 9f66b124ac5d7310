"""Differentiable operations. Write a step in `with autograd.record():` to differentiate it."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from singa._core import mode as _mode
from singa.autograd import twins as _twins  # noqa: F401  It registers them.
from singa.autograd.activation import *
from singa.autograd.arithmetic import *
from singa.autograd.conversion import *
from singa.autograd.engine import *
from singa.autograd.handles import *
from singa.autograd.linalg import *
from singa.autograd.logic import *
from singa.autograd.loss import *
from singa.autograd.normalization import *
from singa.autograd.operator import Dummy as Dummy
from singa.autograd.operator import Operator as Operator
from singa.autograd.pointwise import *
from singa.autograd.recording import *
from singa.autograd.recurrent import *
from singa.autograd.reduction import *
from singa.autograd.regularization import *
from singa.autograd.repetition import *
from singa.autograd.selection import *
from singa.autograd.shaping import *
from singa.autograd.slicing import *
from singa.autograd.spatial import *
from singa.autograd.transformer import *
from singa.autograd.utilities import *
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

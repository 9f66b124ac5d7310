"""Tensors. Their operations are differentiated only inside `autograd.record()`."""

from typing import TYPE_CHECKING

from singa._core.tensor import Tensor as _Raw
from singa.tensor import base, creation, functions
from singa.tensor.base import *
from singa.tensor.creation import *
from singa.tensor.functions import *

CTensor = _Raw
PlaceHolder = base.Tensor

if not TYPE_CHECKING:  # A type checker cannot follow this, and goes by the imports.
    __all__ = ["CTensor", "PlaceHolder", *base.__all__, *creation.__all__, *functions.__all__]

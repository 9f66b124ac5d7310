"""Layers around one matrix of weights."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from singa import autograd
from singa._core.tensor import Tensor as Raw
from singa.device import Device, get_default_device
from singa.errors import ArgumentError
from singa.layer.arguments import at_least, bind
from singa.layer.base import new_parameter
from singa.layer.settings import Weighted
from singa.tensor import Tensor


class Linear(Weighted):
    """x @ W + b, along x's last axis.

    `Linear(out)`, or `Linear(in, out[, bias])`, which has its parameters at once.
    """

    parameter_names = "W", "b"
    _sizes = "out_features", "bias"
    W: Tensor
    b: Tensor | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        classic = len(args) > 1 or "out_features" in kwargs
        names = ("in_features", "out_features", "bias") if classic else ("out_features",)
        self._configure(**bind("Linear", names, args, kwargs))

    def _configure(
        self, out_features: int, in_features: int | None = None, bias: bool = True
    ) -> None:
        self.out_features = at_least(1, "Linear: out_features", out_features)
        self.in_features = in_features
        self.bias = bias
        if in_features is not None:
            self._create(at_least(1, "Linear: in_features", in_features), get_default_device())

    def _create(self, in_features: int, device: Device) -> None:
        self.in_features = in_features
        self.W = new_parameter("W", (in_features, self.out_features), device)
        self.W.gaussian(0, math.sqrt(2 / (in_features + self.out_features)))
        self.b = new_parameter("b", (self.out_features,), device) if self.bias else None

    def initialize(self, x: Tensor) -> None:
        if not (isinstance(x, Tensor) and x.ndim() > 2):
            self._channels(x, 2)
        features = x.shape[-1]
        if not hasattr(self, "W") or self.W.shape[0] != features:
            self._create(features, x.device)
        elif not hasattr(self, "b"):  # The program has assigned a W of its own.
            self.b = new_parameter("b", (self.out_features,), x.device) if self.bias else None

    def forward(self, x: Tensor) -> Tensor:
        self._follow(x, self.W, self.b)
        y = autograd.matmul(x, self.W)
        return y if self.b is None else autograd.add_bias(y, self.b)


class Gemm(Weighted):
    """alpha * x @ W + beta * b, with x and W transposed as asked."""

    parameter_names = "W", "b"
    _sizes = "nb_kernels", "bias"
    W: Tensor
    b: Tensor | None

    def __init__(
        self,
        nb_kernels: int,
        alpha: float = 1.0,
        beta: float = 1.0,
        transA: bool = False,
        transB: bool = True,
        bias: bool = True,
        bias_shape: Sequence[int] | None = None,
    ) -> None:
        self.nb_kernels = at_least(1, "Gemm: nb_kernels", nb_kernels)
        self.alpha, self.beta = alpha, beta
        self.transA, self.transB = int(transA), int(transB)
        self.bias, self.bias_shape = bias, bias_shape

    def initialize(self, x: Tensor) -> None:
        self._channels(x, 2)
        self.in_features = inputs = x.shape[0 if self.transA else 1]
        outputs = self.nb_kernels
        self.W = new_parameter(
            "W", (outputs, inputs) if self.transB else (inputs, outputs), x.device
        )
        self.W.gaussian(0, math.sqrt(2 / (inputs + outputs)))
        lengths = (at_least(1, "Gemm: bias_shape", n) for n in self.bias_shape or (1, outputs))
        self.b = new_parameter("b", tuple(lengths), x.device) if self.bias else None

    def forward(self, x: Tensor) -> Tensor:
        self._follow(x, self.W, self.b)
        return autograd.gemm(x, self.W, self.b, self.alpha, self.beta, self.transA, self.transB)


class _EarlyDraw:
    """Fills a table that is used before its layer's first call, and disturbs no other draw."""

    def __init__(self, table: Raw, initializer: str) -> None:
        self.table, self.initializer, self.cancelled = Raw(table), initializer, False

    def wait(self) -> None:
        if self.cancelled:
            return
        (random,), size = self.table.device().random.spawn(1), self.table.size
        if self.initializer == "uniform":
            self.table.copy_from_array(random.uniform(-1, 1, size))
        else:
            self.table.copy_from_array(random.standard_normal(size, np.float32))


class Embedding(Weighted):
    """The rows of W that the input indexes.

    W exists at once, and its values are drawn when it is first used. If that is in the layer's
    first call, they come from the input's device, in turn with those of the other lazy layers.
    """

    parameter_names = ("W",)
    _sizes = "input_dim", "output_dim"
    W: Tensor

    def __init__(self, input_dim: int, output_dim: int, initializer: str = "gaussian") -> None:
        self.input_dim = at_least(1, "Embedding: input_dim", input_dim)
        self.output_dim = at_least(1, "Embedding: output_dim", output_dim)
        if initializer not in ("gaussian", "normal", "uniform"):
            raise ArgumentError(
                f"Embedding: initializer is 'gaussian' or 'uniform', not {initializer!r}"
            )
        self.initializer = initializer
        self.W = new_parameter("W", (self.input_dim, self.output_dim), get_default_device())
        self.W.data.storage.defer(_EarlyDraw(self.W.data, initializer))

    def _is_too_late(self, name: str, value: Any) -> bool:
        return super()._is_too_late(name, value) and not is_undrawn(self.W)

    @property
    def _is_unused(self) -> bool:
        return not self._initialized

    def initialize(self, x: Tensor) -> None:
        """Programs call this on every step, so the table is drawn only once."""
        if not isinstance(x, Tensor):
            raise ArgumentError(f"Embedding takes a Tensor, not {type(x).__name__}")
        if hasattr(self, "W") and not is_undrawn(self.W):
            return
        table = new_parameter("W", (self.input_dim, self.output_dim), x.device)
        table.uniform(-1, 1) if self.initializer == "uniform" else table.gaussian(0, 1)
        if not hasattr(self, "W"):
            self.W = table
        elif self.W.shape == table.shape and self.W.data.backend is table.data.backend:
            cast(_EarlyDraw, self.W.data.storage.pending).cancelled = True
            self.W.data.CopyData(table.data)  # In place, since there may be views of it.
        else:
            self.W.data = table.data  # An optimizer or another layer may hold the tensor.

    def from_pretrained(self, W: Tensor | NDArray[Any], freeze: bool = True) -> None:
        Embedding.initialize(self, W if isinstance(W, Tensor) else Tensor())
        self.set_params(W=W)
        self.W.requires_grad = self.W.stores_grad = not freeze

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor):
            self.W.to_device(x.device)  # Not its type: indices may be floats of any width.
        return autograd.embedding(x, self.W)

    def attend(self, x: Tensor) -> Tensor:
        """x @ W.T, which has a score for each row of the table: an output layer tied to this."""
        self._follow(x, self.W)
        return autograd.matmul(x, autograd.transpose(self.W, (1, 0)))


def is_undrawn(table: Tensor) -> bool:
    """Whether it is an embedding's table that nothing has read or written yet."""
    return isinstance(table.data.storage.pending, _EarlyDraw)

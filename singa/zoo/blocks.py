"""The parts that the transformers are made of."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from singa import autograd, layer
from singa.device import Device
from singa.errors import ArgumentError
from singa.tensor import Tensor, from_numpy
from singa.zoo.config import Config

Input = Tensor | ArrayLike

_ACTIVATIONS: dict[str, Callable[[], layer.Layer]] = {
    "gelu": layer.GELU,
    "gelu_new": lambda: layer.GELU("tanh"),
    "gelu_pytorch_tanh": lambda: layer.GELU("tanh"),
    "relu": layer.ReLU,
    "silu": layer.SiLU,
    "swish": layer.SiLU,
}


def activation(config: Config, name: str, default: str) -> layer.Layer:
    return _ACTIVATIONS[config.choice(name, _ACTIVATIONS, default)]()


class FeedForward(layer.Layer):
    """With a gate, the activation is of the gate, and multiplies `up` (Shazeer, 2020)."""

    def __init__(
        self,
        width: int,
        inner: int,
        activation: layer.Layer,
        bias: bool = True,
        gated: bool = False,
    ) -> None:
        self.gate = layer.Linear(width, inner, bias) if gated else None
        self.up, self.activation = layer.Linear(width, inner, bias), activation
        self.down = layer.Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Any:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(autograd.mul(self.activation(self.gate(x)), self.up(x)))


class Block(layer.Layer):
    """Attention and then a feed-forward layer, each on a normalised copy of what it is added to."""

    def __init__(
        self,
        attention: layer.Layer,
        feed_forward: FeedForward,
        new_norm: Callable[[], layer.Layer],
        dropout: float = 0.0,
    ) -> None:
        self.norm1, self.attention = new_norm(), attention
        self.norm2, self.feed_forward = new_norm(), feed_forward
        self.dropout = layer.Dropout(dropout)

    def forward(self, x: Tensor, **context: Any) -> Tensor:
        x = autograd.add(x, self.dropout(self.attention(self.norm1(x), **context)))
        return autograd.add(x, self.dropout(self.feed_forward(self.norm2(x))))


class Tokens(layer.Embedding):
    """Looking up the `padding` token gives its row no gradient."""

    def __init__(self, vocabulary: int, width: int, padding: int | None) -> None:
        super().__init__(vocabulary, width)
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        self.W.to_device(x.device)
        return autograd.embedding(x, self.W, padding_idx=self.padding)


class Positions(layer.Embedding):
    """A learned vector for each place in a sequence."""

    def beside(self, ids: Tensor, position_ids: Tensor | None, start: int = 0) -> Any:
        """Those of the tokens `ids`, which by default are at `start` and after it."""
        if position_ids is not None:
            return self(position_ids)
        if (end := start + ids.shape[1]) > self.input_dim:
            raise ArgumentError(
                f"the input has {end} tokens, and the model {self.input_dim} positions; truncate it"
            )
        self.W.to_device(ids.device)
        return autograd.slice(self.W, [start], [end])


def as_tensor(name: str, values: Input, device: Device) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        array = np.asarray(values)
    except ValueError:
        raise ArgumentError(f"the rows of {name} differ in length; pad them") from None
    if array.dtype.kind not in "biuf" or not array.size:
        raise ArgumentError(f"{name} must be one or more numbers, not {values!r:.80}")
    tensor = from_numpy(array, device)
    tensor.requires_grad = False
    return tensor


def token_ids(values: Input, device: Device) -> Tensor:
    ids = as_tensor("input_ids", values, device)
    if ids.ndim() != 2:
        raise ArgumentError(f"input_ids must be (batch, length), not {ids.shape}")
    return ids


def for_each_token(name: str, values: Input | None, ids: Tensor) -> Tensor | None:
    """A mask, or ids of another kind, on the device of the tokens."""
    if values is None:
        return None
    tensor = as_tensor(name, values, ids.device)
    shared = name == "position_ids" and tensor.shape == (1, ids.shape[1])
    if tensor.shape != ids.shape and not shared:
        raise ArgumentError(f"{name} must be {ids.shape}, as input_ids is, not {tensor.shape}")
    return tensor


def pixels(values: Input, device: Device, channels: int) -> Tensor:
    images = as_tensor("pixel_values", values, device)
    if images.ndim() != 4 or images.shape[1] != channels:
        raise ArgumentError(
            f"pixel_values must be (batch, {channels}, height, width), not {images.shape}"
        )
    return images


def first_token(states: Tensor) -> Tensor:
    return autograd.flatten(autograd.slice(states, [0], [1], [1]))


def paths_of_blocks(depth: int, theirs: str, paths: Mapping[str, str]) -> dict[str, str]:
    """The paths within one block, repeated for all. `theirs` is the files' name for `blocks`."""
    return {
        f"blocks.{i}.{ours}": f"{theirs}.{i}.{path}"
        for i in range(depth)
        for ours, path in paths.items()
    }

"""The vision transformer (Dosovitskiy et al., 2020)."""

from functools import partial
from typing import Any, ClassVar

from singa import autograd, layer
from singa.errors import ArgumentError
from singa.layer.base import new_parameter
from singa.tensor import Tensor
from singa.zoo.blocks import (
    Block,
    FeedForward,
    Input,
    activation,
    first_token,
    paths_of_blocks,
    pixels,
)
from singa.zoo.config import Config
from singa.zoo.network import CLASSIFIER, NO_HEAD, Pretrained

_PATHS = {
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "patches": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
    "pooler": "pooler.dense",
    "head": "classifier",
}
_BLOCK = {
    "norm1": "layernorm_before",
    "attention.query": "attention.attention.query",
    "attention.key": "attention.attention.key",
    "attention.value": "attention.attention.value",
    "attention.output": "attention.output.dense",
    "norm2": "layernorm_after",
    "feed_forward.up": "intermediate.dense",
    "feed_forward.down": "output.dense",
}


class ViT(Pretrained):
    """A file with no head may have a `pooler`, which no call uses. It is kept to be saved."""

    class_prefixes: ClassVar = {"vit": "ViT"}
    architectures: ClassVar = {NO_HEAD: "Model", CLASSIFIER: "ForImageClassification"}
    trunk_prefix = "vit"
    parameter_names = "class_token", "positions"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.width = width = config.count("hidden_size", 768)
        heads = config.divisor("num_attention_heads", width, 12)
        config.only(head_dim=width // heads)
        depth, inner = (
            config.depth("num_hidden_layers", 12),
            config.count("intermediate_size", 3072),
        )
        self.channels, self.image_size = (
            config.count("num_channels", 3),
            _pair(config, "image_size", 224),
        )
        patch = _pair(config, "patch_size", 16)
        places = 1 + (self.image_size[0] // patch[0]) * (self.image_size[1] // patch[1])
        self._pooled_width = config.count("pooler_output_size", width)
        rows = places + self.channels * patch[0] * patch[1]
        config.expect_elements(width * (rows + depth * (width + inner)))
        dropout = config.probability("hidden_dropout_prob", 0.0)
        attention_dropout = config.probability("attention_probs_dropout_prob", 0.0)
        new_norm = partial(layer.LayerNorm, width, config.positive("layer_norm_eps", 1e-12))

        self.patches = layer.Conv2d(self.channels, width, patch, patch)
        self.class_token = new_parameter("class_token", (1, 1, width), self.patches.W.device)
        self.positions = new_parameter("positions", (1, places, width), self.patches.W.device)
        self.dropout, self.blocks = layer.Dropout(dropout), []
        for _ in range(depth):
            attention = layer.MultiHeadAttention(width, heads, dropout=attention_dropout)
            if not config.flag("qkv_bias", True):
                attention.query.bias = attention.key.bias = attention.value.bias = False
            feed_forward = FeedForward(width, inner, activation(config, "hidden_act", "gelu"))
            self.blocks.append(Block(attention, feed_forward, new_norm, dropout))
        self.norm = new_norm()

    def forward(self, pixel_values: Input) -> Any:
        """The images are (batch, channels, height, width), as a tensor or an array."""
        states = self.hidden_states(pixel_values)
        return states if self.head is None else self.head(first_token(states))

    def hidden_states(self, pixel_values: Input) -> Tensor:
        """(batch, 1 + patches, width), with the class token first."""
        images = pixels(pixel_values, self.positions.device, self.channels)
        if images.shape[2:] != self.image_size:
            raise ArgumentError(f"ViT takes images of {self.image_size}, not {images.shape[2:]}")
        self._follow(images, self.class_token, self.positions)
        grid = autograd.transpose(self.patches(images), (0, 2, 3, 1))
        patches = autograd.reshape(grid, (0, -1, self.width))
        # Adding to zeros repeats the token, and leaves the batch size free in an export.
        padded = autograd.pad(patches, "constant", [0, 1, 0, 0, 0, 0])
        token = autograd.pad(self.class_token, "constant", [0, 0, 0, 0, patches.shape[1], 0])
        x: Tensor = self.dropout(autograd.add(padded, autograd.add(token, self.positions)))
        for block in self.blocks:
            x = block(x)
        states: Tensor = self.norm(x)
        return states

    def _new_head(self, pooler: bool) -> layer.Layer | None:
        headless = self.head_kind == NO_HEAD
        self.pooler = self._linear(self.width, self._pooled_width) if headless and pooler else None
        return None if headless else self._linear(self.width, len(self.labels))

    def _paths(self) -> dict[str, str]:
        return _PATHS | paths_of_blocks(len(self.blocks), "encoder.layer", _BLOCK)


def _pair(config: Config, name: str, default: int) -> tuple[int, ...]:
    if isinstance(config.get(name), list | tuple):
        return tuple(config.counts(name, [default] * 2))
    return (config.count(name, default),) * 2

"""GPT-2's network, as a user would write it with singa."""

import numpy as np

from singa import autograd, layer, opt, tensor
from singa.tensor import Tensor
from workloads import ADAMW_DECAY, ADAMW_LR, CLIP_NORM, GptSizes, first_gpt_value

_NAMES = {"W": "weight", "scale": "weight", "b": "bias", "bias": "bias"}


class Block(layer.Layer):
    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.norm1, self.norm2 = layer.LayerNorm(width), layer.LayerNorm(width)
        self.qkv, self.mix = layer.Linear(width, 3 * width), layer.Linear(width, width)
        self.up, self.down = layer.Linear(width, 4 * width), layer.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (
            each.reshape((batch, length, self.heads, width // self.heads)).transpose((0, 2, 1, 3))
            for each in autograd.split(self.qkv(self.norm1(x)), 2, None, 3)
        )
        y = autograd.attention(q, k, v, causal=True)
        x = x + self.mix(y.transpose((0, 2, 1, 3)).reshape(x.shape))
        result: Tensor = x + self.down(autograd.gelu(self.up(self.norm2(x))))
        return result


class Gpt(layer.Layer):
    def __init__(self, sizes: GptSizes) -> None:
        self.tokens = layer.Embedding(sizes.vocabulary, sizes.width)
        self.places = layer.Embedding(sizes.length, sizes.width)
        self.blocks = [Block(sizes.width, sizes.heads) for _ in range(sizes.layers)]
        self.norm = layer.LayerNorm(sizes.width)
        self.positions = tensor.from_numpy(np.arange(sizes.length, dtype=np.int32))
        for path, parameter in self.get_params().items():
            owner, _, attribute = path.rpartition(".")
            name = f"{owner}.{_NAMES[attribute]}"
            if attribute == "W" and owner.startswith("blocks"):  # PyTorch's is the transpose.
                parameter.copy_from_numpy(first_gpt_value(name, parameter.shape[::-1]).T)
            else:
                parameter.copy_from_numpy(first_gpt_value(name, parameter.shape))

    def forward(self, ids: Tensor) -> Tensor:
        self.positions.to_device(ids.device)
        x = self.tokens(ids) + self.places(self.positions)
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x))


def build_adamw() -> opt.AdamW:
    return opt.AdamW(ADAMW_LR, weight_decay=ADAMW_DECAY, clip_norm=CLIP_NORM)

"""GPT-2's network in PyTorch, with its fused attention."""

from typing import Any

import torch
from torch import nn

from workloads import ADAMW_DECAY, ADAMW_LR, GptSizes


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Any) -> Any:
        batch, length, width = x.shape
        q, k, v = (
            each.view(batch, length, self.heads, -1).transpose(1, 2)
            for each in self.qkv(self.norm1(x)).split(width, 2)
        )
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(y.transpose(1, 2).reshape(x.shape))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class Gpt(nn.Module):  # type: ignore[misc]
    """It returns the loss, so that `torch.compile` can fuse that too."""

    def __init__(self, sizes: GptSizes) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.vocabulary, sizes.width)
        self.places = nn.Embedding(sizes.length, sizes.width)
        self.blocks = nn.Sequential(*(Block(sizes.width, sizes.heads) for _ in range(sizes.layers)))
        self.norm = nn.LayerNorm(sizes.width)

    def forward(self, ids: Any, targets: Any) -> Any:
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        logits = nn.functional.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def build_adamw(network: Any, fused: bool, capturable: bool) -> Any:
    return torch.optim.AdamW(
        network.parameters(),
        ADAMW_LR,
        weight_decay=ADAMW_DECAY,
        fused=fused or None,
        capturable=capturable,
    )

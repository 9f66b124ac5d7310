"""A small language model, in the style of GPT-2 or of Llama."""

import numpy as np

from singa import autograd, layer, tensor

WIDTH = 16


class TinyGpt(layer.Layer):
    def __init__(self, llama, dropout=0.0, vocabulary=24):
        norm = layer.RMSNorm if llama else layer.LayerNorm
        settings = {"key_heads": 1, "rotary_base": 100.0} if llama else {}
        self.words, self.dropout = layer.Embedding(vocabulary, WIDTH), dropout
        self.norm1, self.norm2, self.norm3 = norm(WIDTH), norm(WIDTH), norm(WIDTH)
        self.attend = layer.MultiHeadAttention(WIDTH, 2, causal=True, dropout=dropout, **settings)
        self.up, self.down = layer.Linear(WIDTH, 2 * WIDTH), layer.Linear(2 * WIDTH, WIDTH)
        self.activation = layer.SiLU() if llama else layer.GELU("tanh")

    def forward(self, ids):
        h = autograd.dropout(self.words(ids), ratio=self.dropout)
        h = autograd.add(h, self.attend(self.norm1(h)))
        h = autograd.add(h, self.down(self.activation(self.up(self.norm2(h)))))
        return self.words.attend(self.norm3(h))


def tokens(dev, length=5, seed=0):
    """Ids and their targets, of which the first is ignored."""
    ids, targets = np.random.default_rng(seed).integers(24, size=(2, 2, length), dtype=np.int32)
    targets[0, 0] = -100
    return tensor.from_numpy(ids, dev), tensor.from_numpy(targets, dev)

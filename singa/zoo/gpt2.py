"""GPT-2 (Radford et al., 2019)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from singa import autograd, layer
from singa.model.weights import Place
from singa.tensor import Tensor
from singa.zoo.blocks import Block, FeedForward, Positions, activation, paths_of_blocks
from singa.zoo.config import Config
from singa.zoo.decoder import CausalAttention, Decoder
from singa.zoo.network import CLASSIFIER, LANGUAGE_MODEL, NO_HEAD, TOKEN_CLASSIFIER

_BLOCK = {
    "norm1": "ln_1",
    "attention.inputs": "attn.c_attn",
    "attention.output": "attn.c_proj",
    "norm2": "ln_2",
    "feed_forward.up": "mlp.c_fc",
    "feed_forward.down": "mlp.c_proj",
}


class JointAttention(CausalAttention):
    """One layer, `inputs`, gives the queries, keys and values."""

    def __init__(self, width: int, heads: int, dropout: float, scale: float) -> None:
        super().__init__(width // heads, dropout, scale)
        self.inputs, self.output = layer.Linear(width, 3 * width), layer.Linear(width, width)

    def project(self, x: Tensor, positions: Tensor | None, start: int) -> Sequence[Tensor]:
        parts = autograd.split(self.inputs(x), 2, [x.shape[2]] * 3)
        return [self.split_heads(each) for each in parts]


class GPT2(Decoder):
    class_prefixes: ClassVar = {"gpt2": "GPT2"}
    architectures: ClassVar = {
        NO_HEAD: "Model",
        LANGUAGE_MODEL: "LMHeadModel",
        CLASSIFIER: "ForSequenceClassification",
        TOKEN_CLASSIFIER: "ForTokenClassification",
    }
    trunk_prefix = "transformer"
    _token_head = "classifier"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.width = width = config.count("n_embd", 768)
        heads, depth = config.divisor("n_head", width, 12), config.depth("n_layer", 12)
        vocabulary, inner = config.count("vocab_size", 50257), config.count("n_inner", 4 * width)
        self.max_length = config.count("n_positions", 1024)
        # `transformers` takes these as second names of the sizes.
        config.only(hidden_size=width, num_attention_heads=heads, num_hidden_layers=depth)
        config.only(max_position_embeddings=self.max_length)
        config.expect_elements(width * (vocabulary + self.max_length + depth * (width + inner)))
        self._configure_heads(config, tied=True)
        new_norm = partial(layer.LayerNorm, width, config.positive("layer_norm_epsilon", 1e-5))
        scale = math.sqrt(heads / width) if config.flag("scale_attn_weights", True) else 1.0
        by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)

        self.tokens = layer.Embedding(vocabulary, width)
        self.positions = Positions(self.max_length, width)
        self.dropout = layer.Dropout(config.probability("embd_pdrop", 0.1))
        self.blocks = [
            Block(
                JointAttention(
                    width, heads, config.probability("attn_pdrop", 0.1), scale / (1 + i * by_depth)
                ),
                FeedForward(width, inner, activation(config, "activation_function", "gelu_new")),
                new_norm,
                config.probability("resid_pdrop", 0.1),
            )
            for i in range(depth)
        ]
        self.norm = new_norm()

    def _embed(self, ids: Tensor, positions: Tensor | None, start: int) -> Tensor:
        places = self.positions.beside(ids, positions, start)
        x: Tensor = self.dropout(autograd.add(self.tokens(ids), places))
        return x

    def _paths(self) -> dict[str, str]:
        own = {"tokens": "wte", "positions": "wpe", "norm": "ln_f"}
        return super()._paths() | own | paths_of_blocks(len(self.blocks), "h", _BLOCK)

    def places(self) -> tuple[dict[str, Place], dict[str, Place]]:
        """Unlike PyTorch's linear layers, these blocks are stored as (in, out)."""
        trunk, head = super().places()
        return {name: place._replace(transposed=False) for name, place in trunk.items()}, head

    def _scale_of(self, name: str) -> float:
        """What is added to the residual stream starts smaller in a deeper model."""
        is_added = name.endswith((".output.weight", ".down.weight"))
        return 1 / math.sqrt(2 * len(self.blocks)) if is_added else 1.0

"""Llama (Touvron et al., 2023), and Mistral, Qwen2 and Qwen3, which differ from it in details."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from singa import autograd, layer
from singa.tensor import Tensor
from singa.zoo.blocks import Block, FeedForward, Tokens, activation, paths_of_blocks
from singa.zoo.config import Config
from singa.zoo.decoder import CausalAttention, Decoder
from singa.zoo.network import CLASSIFIER, LANGUAGE_MODEL, NO_HEAD, TOKEN_CLASSIFIER

_BLOCK = {
    "norm1": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "norm2": "post_attention_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}
"""What a field that is left out stands for, where the members of the family differ."""
_ROTARY_SECTIONS = "rope_scaling", "rope_parameters"
_USUAL_BASE = 10000.0


class RotaryAttention(CausalAttention):
    def __init__(self, config: Config, width: int, depth: int, epsilon: float) -> None:
        kind, heads = config.get("model_type"), config.count("num_attention_heads")
        key_heads = config.divisor("num_key_value_heads", heads, heads)
        head_width = config.count("head_dim", width // heads)
        if head_width % 2:
            config.refuse("head_dim", f"the width of a head must be even, not {head_width}")
        config.expect_elements(depth * width * heads * head_width)
        super().__init__(head_width, config.probability("attention_dropout", 0.0))
        self.frequencies = _frequencies(config, head_width)
        bias = kind in ("llama", "qwen3") and config.flag("attention_bias", False)
        self.query, self.key, self.value = (
            layer.Linear(width, count * head_width, bias or kind == "qwen2")
            for count in (heads, key_heads, key_heads)
        )
        self.output = layer.Linear(heads * head_width, width, bias)
        self.query_norm, self.key_norm = (
            layer.RMSNorm(head_width, epsilon) if kind == "qwen3" else None for _ in range(2)
        )

    def project(self, x: Tensor, positions: Tensor | None, start: int) -> Sequence[Tensor]:
        q, k, v = (self.split_heads(each(x)) for each in (self.query, self.key, self.value))
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        rotate = partial(
            autograd.rotary, offset=start, frequencies=self.frequencies, positions=positions
        )
        return rotate(q), rotate(k), v


def _rotary_settings(config: Config) -> Config:
    older, newer = map(config.section, _ROTARY_SECTIONS)
    return older if older.fields else newer


def _frequencies(config: Config, head_width: int) -> tuple[float, ...]:
    """The angle by which each pair of a head turns from one position to the next."""
    rope = _rotary_settings(config)
    for each in config, rope:
        each.only(partial_rotary_factor=1.0, rope_interleaved=False)
    field = "type" if "type" in rope.fields and "rope_type" not in rope.fields else "rope_type"
    kind = rope.choice(field, ("default", "linear", "llama3"), "default")
    base = rope.positive("rope_theta", config.positive("rope_theta", _USUAL_BASE))
    frequencies = base ** -(np.arange(0, head_width, 2) / head_width)
    if kind == "linear":
        frequencies /= rope.positive("factor")
    elif kind == "llama3":
        # Pairs that turned often within the first training length stay, and slow ones are slowed.
        first = "original_max_position_embeddings"
        turns = frequencies * config.count(first, rope.get(first)) / (2 * math.pi)
        few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        if many < few:
            rope.refuse("high_freq_factor", "must be at least low_freq_factor")
        frequencies *= np.interp(turns, (few, many), (1 / rope.positive("factor"), 1))
    if unknown := rope.fields.keys() - rope.read - {"type"}:
        rope.only(**dict.fromkeys(unknown))
    return tuple(frequencies.tolist())


class Llama(Decoder):
    class_prefixes: ClassVar = {
        "llama": "Llama",
        "mistral": "Mistral",
        "qwen2": "Qwen2",
        "qwen3": "Qwen3",
    }
    architectures: ClassVar = {
        NO_HEAD: "Model",
        LANGUAGE_MODEL: "ForCausalLM",
        CLASSIFIER: "ForSequenceClassification",
        TOKEN_CLASSIFIER: "ForTokenClassification",
    }
    trunk_prefix = "model"
    _token_head = "score"

    @classmethod
    def changed(cls, config: Config, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The rotary settings have two names, and the base may be among them or beside them."""
        fields, asked = super().changed(config, changes), Config(changes, "from_pretrained")
        if changes.keys() & {"rope_theta", *_ROTARY_SECTIONS}:
            old, new = _rotary_settings(config), _rotary_settings(asked)
            base = old.positive("rope_theta", config.positive("rope_theta", _USUAL_BASE))
            base = asked.positive("rope_theta", new.positive("rope_theta", base))
            new.only(rope_theta=base)
            rope = new if changes.keys() & _ROTARY_SECTIONS else old
            others = {name: each for name, each in rope.fields.items() if name != "rope_theta"}
            fields.pop("rope_parameters", None)
            fields |= {"rope_theta": base, "rope_scaling": others or None}
        return fields

    def __init__(self, config: Config) -> None:
        kind = config.get("model_type")
        config.fields = _DEFAULTS[kind] | dict(config.fields)
        super().__init__(config)
        self.width = width = config.count("hidden_size")
        depth, inner = config.depth("num_hidden_layers"), config.count("intermediate_size")
        vocabulary, epsilon = config.count("vocab_size"), config.positive("rms_norm_eps", 1e-6)
        config.only(use_sliding_window=False, layer_types=["full_attention"] * depth)
        config.expect_elements(width * (vocabulary + depth * inner))
        self.max_length = config.count(
            "max_position_embeddings", _DEFAULTS[kind]["max_position_embeddings"]
        )
        if kind == "mistral" and config.get("sliding_window") is not None:
            config.only(layer_types=None)
            self._window = config.count("sliding_window")
        self._configure_heads(config, tied=False)
        bias = kind == "llama" and config.flag("mlp_bias", False)
        new_norm = partial(layer.RMSNorm, width, epsilon)

        self.blocks = [
            Block(
                RotaryAttention(config, width, depth, epsilon),
                FeedForward(width, inner, activation(config, "hidden_act", "silu"), bias, True),
                new_norm,
            )
            for _ in range(depth)
        ]
        self.tokens = Tokens(vocabulary, width, config.token("pad_token_id", vocabulary))
        self.norm = new_norm()

    def _embed(self, ids: Tensor, positions: Tensor | None, start: int) -> Tensor:
        x: Tensor = self.tokens(ids)
        return x

    def _paths(self) -> dict[str, str]:
        own = {"tokens": "embed_tokens", "norm": "norm"}
        return super()._paths() | own | paths_of_blocks(len(self.blocks), "layers", _BLOCK)

"""BERT (Devlin et al., 2018)."""

from functools import partial
from typing import Any, ClassVar

from singa import autograd, layer
from singa.layer.base import new_parameter
from singa.tensor import Tensor
from singa.zoo.blocks import (
    Block,
    FeedForward,
    Input,
    Positions,
    Tokens,
    activation,
    first_token,
    for_each_token,
    paths_of_blocks,
    token_ids,
)
from singa.zoo.config import Config
from singa.zoo.network import CLASSIFIER, LANGUAGE_MODEL, NO_HEAD, TOKEN_CLASSIFIER, Pretrained

_PATHS = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "pooler": "pooler.dense",
    "head.1": "classifier",
    "head.dense": "cls.predictions.transform.dense",
    "head.norm": "cls.predictions.transform.LayerNorm",
    "head.bias": "cls.predictions.bias",
}
_BLOCK = {
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.output": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "feed_forward.up": "intermediate.dense",
    "feed_forward.down": "output.dense",
    "norm2": "output.LayerNorm",
}


class PostNormBlock(Block):
    """It normalises each sum."""

    def forward(self, x: Tensor, **context: Any) -> Any:
        x = self.norm1(autograd.add(x, self.dropout(self.attention(x, **context))))
        return self.norm2(autograd.add(x, self.dropout(self.feed_forward(x))))


class MaskedTokenHead(layer.Layer):
    """A score for each token of the vocabulary, by the embedding that it is tied to."""

    parameter_names = ("bias",)

    def __init__(
        self, dense: layer.Linear, activation: layer.Layer, norm: layer.Layer, vocabulary: int
    ) -> None:
        self.dense, self.activation, self.norm = dense, activation, norm
        self.bias = new_parameter("bias", (vocabulary,), dense.W.device)

    def forward(self, x: Tensor, tokens: layer.Embedding) -> Tensor:
        self._follow(x, self.bias)
        scores = tokens.attend(self.norm(self.activation(self.dense(x))))
        return autograd.add_bias(scores, self.bias)


class Bert(Pretrained):
    class_prefixes: ClassVar = {"bert": "Bert"}
    architectures: ClassVar = {
        NO_HEAD: "Model",
        LANGUAGE_MODEL: "ForMaskedLM",
        CLASSIFIER: "ForSequenceClassification",
        TOKEN_CLASSIFIER: "ForTokenClassification",
    }
    trunk_prefix = "bert"
    pooler: layer.Linear | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.only(position_embedding_type="absolute", is_decoder=False)
        self.width = width = config.count("hidden_size", 768)
        heads = config.divisor("num_attention_heads", width, 12)
        depth = config.depth("num_hidden_layers", 12)
        inner = config.count("intermediate_size", 3072)
        vocabulary, types = config.count("vocab_size", 30522), config.count("type_vocab_size", 2)
        self.max_length = config.count("max_position_embeddings", 512)
        rows = vocabulary + types + self.max_length
        config.expect_elements(width * (rows + depth * (width + inner)))
        dropout = config.probability("hidden_dropout_prob", 0.1)
        attention_dropout = config.probability("attention_probs_dropout_prob", 0.1)
        self._head_dropout = config.probability("classifier_dropout", dropout)
        self._epsilon = config.positive("layer_norm_eps", 1e-12)
        config.get("tie_word_embeddings")
        new_norm = partial(layer.LayerNorm, width, self._epsilon)

        self.tokens = Tokens(vocabulary, width, config.token("pad_token_id", vocabulary, 0))
        self.positions = Positions(self.max_length, width)
        self.token_types = layer.Embedding(types, width)
        self.norm, self.dropout = new_norm(), layer.Dropout(dropout)
        self.blocks = [
            PostNormBlock(
                layer.MultiHeadAttention(width, heads, dropout=attention_dropout),
                FeedForward(width, inner, activation(config, "hidden_act", "gelu")),
                new_norm,
                dropout,
            )
            for _ in range(depth)
        ]

    def forward(
        self,
        input_ids: Input,
        attention_mask: Input | None = None,
        token_type_ids: Input | None = None,
        *,
        position_ids: Input | None = None,
    ) -> Any:
        """All are (batch, length), as tensors or arrays. The mask is 0 at padding."""
        x = self.hidden_states(input_ids, attention_mask, token_type_ids, position_ids=position_ids)
        if self.head is None:
            return x
        if self.head_kind == LANGUAGE_MODEL:
            return self.head(x, self.tokens)
        if self.head_kind == CLASSIFIER and self.pooler is not None:
            x = autograd.tanh(self.pooler(first_token(x)))
        return self.head(x)

    def hidden_states(
        self,
        input_ids: Input,
        attention_mask: Input | None = None,
        token_type_ids: Input | None = None,
        *,
        position_ids: Input | None = None,
    ) -> Tensor:
        ids = token_ids(input_ids, self.tokens.W.device)
        mask = for_each_token("attention_mask", attention_mask, ids)
        places = self.positions.beside(ids, for_each_token("position_ids", position_ids, ids))
        if (types := for_each_token("token_type_ids", token_type_ids, ids)) is None:
            self.token_types.W.to_device(ids.device)
            kinds = autograd.slice(self.token_types.W, [0], [1])
        else:
            kinds = self.token_types(types)
        x: Tensor = self.dropout(
            self.norm(autograd.add(self.tokens(ids), autograd.add(places, kinds)))
        )
        for block in self.blocks:
            x = block(x, key_mask=mask)
        return x

    def _new_head(self, pooler: bool) -> layer.Layer | None:
        width, kind = self.width, self.head_kind
        if kind == CLASSIFIER or (kind == NO_HEAD and pooler):
            self.pooler = self._linear(width, width) if self.pooler is None else self.pooler
        else:
            self.pooler = None
        if kind == NO_HEAD:
            return None
        if kind == LANGUAGE_MODEL:
            config = Config(self._fields, "the config")
            config.only(tie_word_embeddings=True)
            return MaskedTokenHead(
                self._linear(width, width),
                activation(config, "hidden_act", "gelu"),
                layer.LayerNorm(width, self._epsilon),
                self.tokens.input_dim,
            )
        dropout = layer.Dropout(self._head_dropout)
        return layer.Sequential(dropout, self._linear(width, len(self.labels)))

    def _paths(self) -> dict[str, str]:
        return _PATHS | paths_of_blocks(len(self.blocks), "encoder.layer", _BLOCK)

    def ties(self) -> dict[str, str]:
        if self.head_kind != LANGUAGE_MODEL:
            return {}
        return {
            "cls.predictions.decoder.weight": f"{_PATHS['tokens']}.weight",
            "cls.predictions.decoder.bias": _PATHS["head.bias"],
        }

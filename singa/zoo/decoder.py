"""What GPT-2 and Llama share: causal attention, their heads, and generating text."""

import warnings
from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from singa import autograd, layer
from singa._core import mode
from singa.device import Device
from singa.errors import ArgumentError, DivergenceError
from singa.layer.arguments import at_least
from singa.tensor import Tensor, float32, to_numpy
from singa.zoo.blocks import Block, Input, as_tensor, for_each_token, token_ids
from singa.zoo.config import Config
from singa.zoo.network import CLASSIFIER, LANGUAGE_MODEL, NO_HEAD, Pretrained


class Cache:
    """The keys and values of the tokens so far, for each attention layer."""

    def __init__(self) -> None:
        self.length = 0
        self._held: dict[int, tuple[Tensor, Tensor]] = {}

    def extended(self, owner: layer.Layer, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if earlier := self._held.get(id(owner)):
            k, v = autograd.cat([earlier[0], k], 2), autograd.cat([earlier[1], v], 2)
        self._held[id(owner)] = k, v
        return k, v


class CausalAttention(layer.Layer):
    """A subclass says how the queries, keys and values come about."""

    output: layer.Linear

    def __init__(self, head_width: int, dropout: float, scale: float | None = None) -> None:
        self.head_width, self.dropout, self.scale = head_width, dropout, scale

    def project(self, x: Tensor, positions: Tensor | None, start: int) -> Sequence[Tensor]:
        raise NotImplementedError

    def split_heads(self, x: Tensor) -> Tensor:
        return autograd.transpose(autograd.reshape(x, (0, 0, -1, self.head_width)), (0, 2, 1, 3))

    def forward(
        self, x: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None
    ) -> Any:
        q, k, v = self.project(x, positions, cache.length if cache else 0)
        if cache:
            k, v = cache.extended(self, k, v)
        y = autograd.attention(q, k, v, True, mask, self.dropout, self.scale)
        return self.output(autograd.reshape(autograd.transpose(y, (0, 2, 1, 3)), (0, 0, -1)))


class Decoder(Pretrained):
    """A language model's `head` is None if it is tied to the embedding, `tokens`."""

    tokens: layer.Embedding
    blocks: list[Block]
    norm: layer.Layer
    max_length: int
    _window: int | None = None  # How many of the latest tokens a token sees, itself included.
    _token_head: ClassVar[str]

    def _configure_heads(self, config: Config, tied: bool) -> None:
        self._tied = config.flag("tie_word_embeddings", tied)
        self._padding = config.get("pad_token_id")  # One outside the vocabulary matches no token.
        if not isinstance(self._padding, int | None):
            config.refuse("pad_token_id", "must be an integer")
        dropout = config.probability("hidden_dropout", 0.1)
        self._token_dropout = config.probability("classifier_dropout", dropout)

    def forward(
        self,
        input_ids: Input,
        attention_mask: Input | None = None,
        *,
        position_ids: Input | None = None,
    ) -> Any:
        """All are (batch, length), as tensors or arrays. The mask is 0 at padding."""
        ids = token_ids(input_ids, self.tokens.W.device)
        mask = for_each_token("attention_mask", attention_mask, ids)
        states = self.hidden_states(ids, mask, position_ids=position_ids)
        return self._logits(
            self._last(states, ids, mask) if self.head_kind == CLASSIFIER else states
        )

    def hidden_states(
        self,
        input_ids: Input,
        attention_mask: Input | None = None,
        *,
        position_ids: Input | None = None,
    ) -> Tensor:
        ids = token_ids(input_ids, self.tokens.W.device)
        mask = for_each_token("attention_mask", attention_mask, ids)
        return self._run(ids, mask, for_each_token("position_ids", position_ids, ids), None)

    def _run(
        self, ids: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None
    ) -> Tensor:
        start = cache.length if cache else 0
        x, visible = self._embed(ids, positions, start), self._visible(ids, mask, start)
        for block in self.blocks:
            x = block(x, mask=visible, positions=positions, cache=cache)
        if cache:
            cache.length += ids.shape[1]
        states: Tensor = self.norm(x)
        return states

    def _embed(self, ids: Tensor, positions: Tensor | None, start: int) -> Tensor:
        raise NotImplementedError

    def _visible(self, ids: Tensor, mask: Tensor | None, start: int) -> Tensor | None:
        """Which keys a query may see, apart from the rule that it sees no later one."""
        keys = None if mask is None else autograd.unsqueeze(mask, (1, 2))
        end = start + ids.shape[1]
        if self._window is None:
            return keys
        # An export records what it evaluates, and its model must also serve longer inputs.
        if end <= self._window and (not mode.records() or mode.trains()):
            return keys
        queries, places = (_places(first, end, ids.device) for first in (start, 0))
        distances = autograd.sub(autograd.unsqueeze(queries, (1,)), places)
        near = autograd.less(distances, as_tensor("the window", [float(self._window)], ids.device))
        return near if keys is None else autograd.mul(autograd.cast(keys, float32), near)

    def _logits(self, states: Tensor) -> Any:
        if self.head is not None:
            return self.head(states)
        return states if self.head_kind == NO_HEAD else self.tokens.attend(states)

    def _last(self, states: Tensor, ids: Tensor, mask: Tensor | None) -> Tensor:
        """The state at each row's last token that is not padding, found with no wait for a GPU."""
        length, device = ids.shape[1], ids.device
        if self._padding is not None:  # As in `transformers`, whose mask has no say in this.
            pad = as_tensor("pad_token_id", [float(self._padding)], device)
            real = autograd._not(autograd.equal(autograd.cast(ids, float32), pad))
        elif mask is not None:
            real = autograd.cast(mask, float32)
        else:
            return autograd.flatten(autograd.slice(states, [-1], [length], [1]))
        first = autograd._not(_places(0, length, device))  # It serves a row that is all padding.
        real = autograd.max(real, first)
        later = autograd.matmul(real, as_tensor("later", np.tri(length, k=-1), device))
        last = autograd.cast(autograd.mul(real, autograd._not(later)), states.dtype)
        return autograd.flatten(autograd.matmul(autograd.unsqueeze(last, (1,)), states))

    def _new_head(self, pooler: bool) -> layer.Layer | None:
        if self.head_kind == NO_HEAD or (self.head_kind == LANGUAGE_MODEL and self._tied):
            return None
        if self.head_kind == LANGUAGE_MODEL:
            return self._linear(self.width, self.tokens.input_dim, bias=False)
        if self.head_kind == CLASSIFIER:
            return self._linear(self.width, len(self.labels), bias=False)
        dropout = layer.Dropout(self._token_dropout)
        return layer.Sequential(dropout, self._linear(self.width, len(self.labels)))

    def _paths(self) -> dict[str, str]:
        return {"head": "score" if self.labels else "lm_head", "head.1": self._token_head}

    def ties(self) -> dict[str, str]:
        tied = self.head_kind == LANGUAGE_MODEL and self._tied
        return {"lm_head.weight": f"{self._paths()['tokens']}.weight"} if tied else {}

    def generate(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        stop: Collection[int] = (),
        seed: int | np.random.Generator | None = None,
    ) -> list[int]:
        """The tokens that follow those of one prompt. They end before any token in `stop`.

        A temperature of 0 takes the likeliest token each time. When the text has filled
        `max_length`, the model goes on from the later half of it.
        """
        if self.head_kind != LANGUAGE_MODEL:
            raise ArgumentError(
                f"generate needs a language model, but the head is {self.head_kind!r}"
            )
        given = np.asarray(prompt)
        if given.ndim != 1 or not given.size or given.dtype.kind not in "iu":
            raise ArgumentError(f"generate: the prompt is a list of token ids, not {prompt!r:.80}")
        if not 0 <= temperature < np.inf:
            raise ArgumentError(f"generate: the temperature must be 0 or more, not {temperature}")
        if not (isinstance(stop, Collection) and all(isinstance(each, Integral) for each in stop)):
            raise ArgumentError(f"generate: stop is a list of token ids, not {stop!r:.80}")
        if given.size > self.max_length:
            message = f"generate reads only the last {self.max_length} of {given.size} tokens"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        top_k = None if top_k is None else at_least(1, "generate: top_k", top_k)
        text, cache, random = given.tolist(), Cache(), np.random.default_rng(seed)
        unread = text[-self.max_length :]
        with autograd.no_grad(), mode.paused():
            for _ in range(at_least(0, "generate: max_new_tokens", max_new_tokens)):
                if cache.length + len(unread) > self.max_length:
                    cache, unread = Cache(), text[-((self.max_length + 1) // 2) :]
                states = self._run(token_ids([unread], self.tokens.W.device), None, None, cache)
                logits = self._logits(autograd.slice(states, [-1], [len(unread)], [1]))
                token = _sample(to_numpy(logits).ravel(), temperature, top_k, random)
                if token in stop:
                    break
                text.append(token)
                unread = [token]
        return list(text[given.size :])


def _places(start: int, stop: int, device: Device) -> Tensor:
    return autograd.cast(as_tensor("the positions", np.arange(start, stop), device), float32)


def _sample(
    logits: NDArray[Any], temperature: float, top_k: int | None, random: np.random.Generator
) -> int:
    if not np.isfinite(logits.max()):
        raise DivergenceError("generate: the logits are not finite. Has the training diverged?")
    if temperature == 0:
        return int(logits.argmax())
    best = np.arange(logits.size) if top_k is None else np.argsort(-logits, kind="stable")[:top_k]
    # The largest of the logits plus Gumbel noise is a draw from their softmax.
    return int(best[(logits[best] + temperature * random.gumbel(size=best.size)).argmax()])

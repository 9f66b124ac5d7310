"""Attention, and the rotary positions of its queries and keys."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from singa._core import mode
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine, from_array, kFloat32
from singa.autograd.lost_gradients import check_constant, setting
from singa.autograd.operator import Builtin
from singa.backend.settings import Attending, Shape
from singa.errors import ArgumentError
from singa.ops import checks, sampling
from singa.tensor import Tensor, from_raw_tensor

__all__ = ["Attention", "Rotary", "attention", "rotary"]


class Attention(Builtin):
    """Its inputs are q, k and v, then the mask if it is `masked`, and then the bias if any."""

    what = "attention"

    def __init__(
        self,
        causal: bool = False,
        masked: bool = False,
        dropout: float = 0.0,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        self.causal, self.masked = bool(causal), masked
        self.dropout = sampling.probability(self.what, "dropout", dropout)
        self.scale = None if scale is None else setting(self.what, "scale", scale)

    def forward(self, q: Raw, k: Raw, v: Raw, *others: Raw) -> Raw:
        scores = _shape_of_scores(q, k, v)
        mask = others[0] if self.masked else None
        bias = others[-1] if len(others) > self.masked else None
        self.bias_shape = None if bias is None else bias.dims
        drops = self.dropout > 0 and mode.trains()
        self.how = Attending(
            self.causal,
            1 / math.sqrt(q.dims[3]) if self.scale is None else self.scale,
            self.dropout if drops else 0.0,
            q.device().random_key() if drops else None,
            only_masked=bias is None,
        )
        addend = _addend(mask, bias, scores)
        y, statistics = q.backend.attention(q, k, v, addend, self.how)
        self.save(q, k, v, addend, y, statistics)
        return y

    def backward(self, dy: Raw) -> tuple[Raw | None, ...]:
        dy, (q, k, v, addend, y, statistics) = self.checked(dy), self.saved
        learns = self.bias_shape is not None and self.wants(3 + self.masked)
        *gradients, dbias = dy.backend.attention_grad(
            dy, q, k, v, addend, y, statistics, self.how, learns
        )
        if self.bias_shape is None:
            return *gradients, *[None] * self.masked
        return (
            *gradients,
            *[None] * self.masked,
            dbias and dy.backend.sum_to(dbias, self.bias_shape),
        )


def _shape_of_scores(q: Raw, k: Raw, v: Raw) -> Shape:
    for role, each in ("queries", q), ("keys", k), ("values", v):
        checks.rank("attention", role, each, 4)
    checks.same_floats("attention", q, k, v)
    (batch, heads, queries, width), key_heads = q.dims, k.dims[1]
    if k.dims != (batch, *v.dims[1:3], width) or v.dims[0] != batch:
        raise ArgumentError(
            f"attention: q {q.dims}, k {k.dims} and v {v.dims} are (batch, heads, length, width)."
            " All must have one batch, q and k one width, and k and v the same heads and length"
        )
    if heads % key_heads:
        raise ArgumentError(f"attention: {key_heads} key heads do not divide {heads} query heads")
    return batch, heads, queries, k.dims[2]


def _addend(mask: Raw | None, bias: Raw | None, scores: Shape) -> Raw | None:
    """The mask and the bias as one float32 tensor of four axes, to add to the scores."""

    def aligned(role: str, x: Raw) -> Raw:
        checks.fits("attention", role, x.dims, scores)
        return x if len(x.dims) == 4 else x.reshaped((1,) * (4 - len(x.dims)) + x.dims)

    if bias is not None:
        checks.same_floats("attention", bias)
        bias = aligned("bias", bias if bias.dtype == kFloat32 else bias.AsType(kFloat32))
    if mask is None:
        return bias
    mask = aligned("mask", mask)
    if mask.device().id() < 0:  # A GPU would be waited for.
        _check_mask(mask.read())
    hidden = mask.backend.evaluate(lambda xp, m: xp.where(m != 0, 0, -np.inf), mask, dtype=kFloat32)
    return hidden if bias is None else combine("add", bias, hidden)


def _check_mask(values: Any) -> None:
    if (odd := values[(values != 0) & (values != 1)]).size:
        raise ArgumentError(
            f"attention: a mask has 1 where a query may see a key and 0 elsewhere, not {odd[0]:g};"
            " pass what is to be added to the scores as bias="
        )


class Rotary(Builtin):
    """Its inputs are x and, if they are given, the positions. Otherwise they count from `offset`.

    After `forward`, `frequencies` is the float32 array that it used.
    """

    what = "rotary"

    def __init__(
        self, base: float = 10000.0, offset: int = 0, frequencies: ArrayLike | None = None
    ) -> None:
        super().__init__()
        self.base = setting(self.what, "base", base)
        self.offset = checks.integer(self.what, "offset", offset)
        if not self.base > 0:
            raise ArgumentError(f"rotary: the base must be positive, not {base}")
        check_constant(self.what, "frequencies", frequencies)
        self._given = frequencies

    def forward(self, x: Raw, positions: Raw | None = None) -> Raw:
        checks.rank(self.what, "input", x, 4)
        checks.same_floats(self.what, x)
        batch, _, length, width = x.dims
        self.frequencies = self._frequencies(width)
        self.has_positions = positions is not None
        if positions is None:
            positions = from_array(np.arange(length), x.device(), kFloat32)
        if positions.dims not in ((length,), (1, length), (batch, length)):
            raise ArgumentError(
                f"rotary: for an input {x.dims} the positions must be ({length},)"
                f" or ({batch}, {length}), not {positions.dims}"
            )
        positions = positions.reshaped((positions.size // length, length, 1))
        frequencies, offset = from_array(self.frequencies, x.device(), kFloat32), self.offset
        evaluate = x.backend.evaluate
        cos = evaluate(lambda xp, p, f: xp.cos((p + offset) * f), positions, frequencies)
        sin = evaluate(lambda xp, p, f: xp.sin((p + offset) * f), positions, frequencies)
        self.save(cos, sin)
        return x.backend.rotate(x, cos, sin, False)

    def _frequencies(self, width: int) -> Any:
        if self._given is None:
            if width % 2:
                raise ArgumentError(f"rotary: the width of a head must be even, not {width}")
            return (self.base ** -(np.arange(0, width, 2) / width)).astype(np.float32)
        given = checks.numbers(self.what, "frequencies", self._given)
        if given.ndim != 1 or not 0 < 2 * given.size <= width:
            raise ArgumentError(
                f"rotary: a head of width {width} takes a vector of up to {width // 2} frequencies,"
                f" not {given.shape}"
            )
        return given.astype(np.float32)

    def backward(self, dy: Raw) -> Raw | tuple[Raw, None]:
        dy, (cos, sin) = self.checked(dy), self.saved
        dx = dy.backend.rotate(dy, cos, sin, True)
        return (dx, None) if self.has_positions else dx


def constant_beside(x: Tensor, what: str, role: str, values: Tensor | ArrayLike) -> Tensor:
    """A Tensor as it is, or an array as a Tensor on x's device."""
    if isinstance(values, Tensor):
        return values
    if not isinstance(x, Tensor):
        raise ArgumentError(f"{what} takes Tensors, not {type(x).__name__}")
    constant = from_raw_tensor(from_array(checks.numbers(what, role, values), x.device, kFloat32))
    constant.requires_grad = False
    return constant


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    mask: Tensor | ArrayLike | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    *,
    bias: Tensor | ArrayLike | None = None,
) -> Tensor:
    """softmax(scale * q @ k.T + bias) @ v, on (batch, heads, length, width).

    k and v may have fewer heads, each of which serves neighbouring heads of q. `mask` is 1 where a
    query may see a key and 0 elsewhere. It and `bias` broadcast to (batch, heads, queries, keys).
    With `causal` the last query sees all keys, and each one before it sees one fewer. A query
    that sees no key gives zeros. `scale` defaults to 1 / sqrt(width).
    """
    if not isinstance(causal, bool | int | np.bool_):
        raise ArgumentError("attention: causal is True or False; pass a mask as mask=")
    others = [
        constant_beside(q, "attention", role, each)
        for role, each in (("mask", mask), ("bias", bias))
        if each is not None
    ]
    return Attention(causal, mask is not None, dropout, scale)(q, k, v, *others)[0]


def rotary(
    x: Tensor,
    base: float = 10000.0,
    offset: int = 0,
    *,
    frequencies: ArrayLike | None = None,
    positions: Tensor | ArrayLike | None = None,
) -> Tensor:
    """Turns elements i and i + n of each head by the angle position * frequencies[i], as Llama.

    x is (batch, heads, length, width). The n frequencies default to base ** (-2 * i / width); if
    they are fewer than half the width, the rest of each head stays. `positions` is (length,) or
    (batch, length), and defaults to 0, 1, 2 and so on. `offset` is added to them.
    """
    operator = Rotary(base, offset, frequencies)
    if positions is None:
        return operator(x)[0]
    return operator(x, constant_beside(x, "rotary", "positions", positions))[0]

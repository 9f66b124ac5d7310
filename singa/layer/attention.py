"""Multi-head attention."""

from numpy.typing import ArrayLike

from singa import autograd
from singa.autograd.transformer import constant_beside
from singa.errors import ArgumentError
from singa.layer.arguments import at_least
from singa.layer.dense import Linear
from singa.layer.settings import BuiltIn
from singa.ops import sampling
from singa.tensor import Tensor


class MultiHeadAttention(BuiltIn):
    """`autograd.attention` between the linear layers `query`, `key`, `value` and `output`.

    With a `rotary_base`, the queries and keys get rotary positions.
    """

    _sizes = "width", "heads", "key_heads", "bias"

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_heads: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        rotary_base: float | None = None,
    ) -> None:
        what = "MultiHeadAttention"
        self.width = width = at_least(1, f"{what}: width", width)
        self.heads = heads = at_least(1, f"{what}: heads", heads)
        self.key_heads = at_least(
            1, f"{what}: key_heads", heads if key_heads is None else key_heads
        )
        if width % heads or heads % self.key_heads:
            raise ArgumentError(
                f"{what}: heads={heads} must divide width={width},"
                f" and key_heads={self.key_heads} must divide heads"
            )
        self.causal, self.bias, self.rotary_base = causal, bias, rotary_base
        self.dropout = sampling.probability(what, "dropout", dropout)
        self._head_width = width // heads
        self.query = Linear(width, width, bias)
        self.key = Linear(width, self.key_heads * self._head_width, bias)
        self.value = Linear(width, self.key_heads * self._head_width, bias)
        self.output = Linear(width, width, bias)

    def _is_too_late(self, name: str, value: object) -> bool:
        return bool(value != vars(self)[name])

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | ArrayLike | None = None,
        key_mask: Tensor | ArrayLike | None = None,
    ) -> Tensor:
        """x is (batch, length, width). The keys and values come from `context`, or else from x.

        `key_mask` is (batch, keys), and 0 at padding. `mask` is that of `autograd.attention`.
        """
        context = x if context is None else context
        self._channels(x, 3)
        self._channels(context, 3)
        for each in x, context:
            if each.shape[2] != self.query.in_features:
                raise ArgumentError(
                    f"MultiHeadAttention: the input {each.shape} is not {self.width} wide"
                )
        q = self._split_heads(self.query(x))
        k, v = self._split_heads(self.key(context)), self._split_heads(self.value(context))
        if self.rotary_base is not None:
            q = autograd.rotary(q, self.rotary_base, k.shape[2] - q.shape[2])
            k = autograd.rotary(k, self.rotary_base)
        if key_mask is not None:
            mask = _with_key_mask(mask, key_mask, context)
        y = autograd.attention(q, k, v, self.causal, mask, self.dropout)
        result: Tensor = self.output(autograd.reshape(_swap_heads(y), (0, 0, -1)))
        return result

    def _split_heads(self, x: Tensor) -> Tensor:
        return _swap_heads(autograd.reshape(x, (0, 0, -1, self._head_width)))


def _swap_heads(x: Tensor) -> Tensor:
    return autograd.transpose(x, (0, 2, 1, 3))


def _with_key_mask(
    mask: Tensor | ArrayLike | None, key_mask: Tensor | ArrayLike, context: Tensor
) -> Tensor:
    what = "MultiHeadAttention"
    keys = constant_beside(context, what, "key_mask", key_mask)
    if keys.shape != context.shape[:2]:
        raise ArgumentError(f"{what}: key_mask must be {context.shape[:2]}, not {keys.shape}")
    keys = autograd.unsqueeze(keys, (1, 2))
    return (
        keys if mask is None else autograd.mul(constant_beside(context, what, "mask", mask), keys)
    )

"""The host's kernels for what transformers are made of."""

from __future__ import annotations

import numpy as np

from singa._core import attention, dropout, groupnorm, pointwise, products, recipes, rows
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kFloat32, kInt, row_major, tunable
from singa._runtime.cores import threads
from singa.backend import heads
from singa.backend.array import ArrayBackend, heads_inside
from singa.backend.settings import Attending, OutPair, Shape, Weighing

_SMALL = 1 << 15
"""Programs expect NumPy's bits of the functions that it has, and below this it is about as fast."""
_NUMPYS = "exp", "tanh", "sigmoid"


class CpuTransformer(ArrayBackend):
    def pointwise(self, name: str, x: Raw, settings: tuple[float, ...] = ()) -> Raw:
        if not (name in pointwise.FUNCTIONS and tunable(x)) or (
            name in _NUMPYS and x.size < _SMALL
        ):
            return super().pointwise(name, x, settings)
        y = x.empty_like()
        pointwise.apply(name, None, *_less_bias(x), y, threads())
        return y

    def pointwise_grad(self, name: str, dy: Raw, at: Raw, settings: tuple[float, ...] = ()) -> Raw:
        if not (name in pointwise.FUNCTIONS and tunable(dy, at)):
            return super().pointwise_grad(name, dy, at, settings)
        dx = at.empty_like()
        pointwise.apply(name, dy.with_strides(at.strides), *_less_bias(at), dx, threads())
        return dx

    def draw_dropout_mask(self, mask: Raw, generator: np.random.Generator, ratio: float) -> None:
        bits = generator.bit_generator
        if not (tunable(mask) and mask.size >= _SMALL and type(bits) is np.random.PCG64):
            super().draw_dropout_mask(mask, generator, ratio)
            return
        drawn = mask if mask.is_row_major() else empty(self, mask.dims, kFloat32)
        # A draw is two elements. NumPy keeps the spare half of one, so it does the ends.
        start = bits.state["has_uint32"]
        stop = mask.size - (mask.size - start) % 2
        super().draw_dropout_mask(drawn.window(0, (start,)), generator, ratio)
        with bits.lock:
            state = bits.state["state"]
            bits.advance((stop - start) // 2)
        middle = drawn.window(start, (stop - start,))
        dropout.fill(middle, state["state"], state["inc"], 1 - ratio, threads())
        super().draw_dropout_mask(drawn.window(stop, (mask.size - stop,)), generator, ratio)
        if drawn is not mask:
            self.copy(mask, drawn)

    def embedding_grad(self, dy: Raw, indices: Raw, table: Shape, out: Raw | None = None) -> Raw:
        if not tunable(dy):
            return super().embedding_grad(dy, indices, table, out)
        out = self.result(table, out=out)
        rows.embedding_grad(dy.as_row_major(), indices, out, threads())
        return out

    def layer_norm(
        self, x: Raw, scale: Raw, bias: Raw | None, epsilon: float, centred: bool
    ) -> tuple[Raw, Raw | None, Raw]:
        if not tunable(x, scale, bias):
            return super().layer_norm(x, scale, bias, epsilon, centred)
        y, inverse_std = empty(self, x.dims, kFloat32), self.result((x.size // scale.size,))
        mean = inverse_std.empty_like() if centred else None
        arguments = scale, bias, epsilon, y, mean, inverse_std, threads()
        if recipe := recipes.biased_rows(x):
            total = self.result(recipe.dims)
            rows.layer_norm(recipe.x, *arguments, recipe.bias, recipe.residual, total)
            x.storage.fulfil(total.storage)
        else:
            rows.layer_norm(x.as_row_major(), *arguments)
        return y, mean, inverse_std

    def layer_norm_grad(
        self, dy: Raw, x: Raw, mean: Raw | None, inverse_std: Raw, scale: Raw,
        out: OutPair = (None, None),
    ) -> tuple[Raw, Raw, Raw]:  # fmt: skip
        if not tunable(dy, x, scale):
            return super().layer_norm_grad(dy, x, mean, inverse_std, scale, out)
        dx = empty(self, x.dims, kFloat32)
        dscale, dbias = (self.result(scale.dims, out=each) for each in out)
        dy, x = dy.as_row_major(), x.as_row_major()
        rows.layer_norm_grad(dy, x, mean, inverse_std, scale, dx, dscale, dbias, threads())
        return dx, dscale, dbias

    def group_norm(
        self, x: Raw, groups: int, scale: Raw, bias: Raw | None, epsilon: float
    ) -> tuple[Raw, Raw | None, Raw]:
        if not tunable(x, scale, bias):
            return super().group_norm(x, groups, scale, bias, epsilon)
        x, mean = _channels_adjacent(x), self.result((x.dims[0] * groups,))
        y, inverse_std = x.empty_like(), mean.empty_like()
        groupnorm.forward(x, groups, scale, bias, epsilon, y, mean, inverse_std, threads())
        return y, mean, inverse_std

    def group_norm_grad(
        self, dy: Raw, x: Raw, groups: int, mean: Raw, inverse_std: Raw, scale: Raw,
        out: OutPair = (None, None),
    ) -> tuple[Raw, Raw, Raw]:  # fmt: skip
        if not tunable(dy, x, scale):
            return super().group_norm_grad(dy, x, groups, mean, inverse_std, scale, out)
        dy, x = _channels_adjacent(dy), _channels_adjacent(x)
        dx, (dscale, dbias) = x.empty_like(), (self.result(scale.dims, out=each) for each in out)
        groupnorm.backward(dy, x, groups, mean, inverse_std, scale, dx, dscale, dbias, threads())
        return dx, dscale, dbias

    def attention(
        self, q: Raw, k: Raw, v: Raw, bias: Raw | None, how: Attending
    ) -> tuple[Raw, Raw | None]:
        if not (tunable(q, k, v) and products.VECTOR_WIDTHS):
            return super().attention(q, k, v, bias, how)
        dims = (*q.dims[:3], v.dims[3])
        y = empty(self, dims, kFloat32, heads_inside(dims))
        statistics = empty(self, (*dims[:3], 2), kFloat32)
        attention.forward(q, k, v, bias, y, statistics, how, products.VECTOR_WIDTHS[0], threads())
        return y, statistics

    def attention_grad(
        self, dy: Raw, q: Raw, k: Raw, v: Raw, bias: Raw | None, y: Raw, statistics: Raw | None,
        how: Attending, bias_learns: bool = False,
    ) -> tuple[Raw, Raw, Raw, Raw | None]:  # fmt: skip
        if statistics is None or bias_learns or not tunable(dy):
            return super().attention_grad(dy, q, k, v, bias, y, statistics, how, bias_learns)
        places, lanes = heads.places_of_gradients(q, k, v), products.VECTOR_WIDTHS[0]
        attention.backward(dy, q, k, v, bias, y, statistics, places, how, lanes, threads())
        dq, dk, dv = (heads.at(*at, x.dims) for at, x in zip(places, (q, k, v), strict=True))
        return dq, dk, dv, None

    def rotate(self, x: Raw, cos: Raw, sin: Raw, backwards: bool) -> Raw:
        if not tunable(x, cos, sin):
            return super().rotate(x, cos, sin, backwards)
        x = x if x.strides[3] == 1 else x.as_row_major()
        y = x.empty_like()
        attention.rotate(x, cos.as_row_major(), sin.as_row_major(), backwards, y, threads())
        return y

    def softmax(self, x: Raw) -> Raw:
        if not tunable(x) or x.size < _SMALL:
            return super().softmax(x)
        y = self.result(x.dims)
        rows.softmax(x.as_row_major(), y, threads())
        return y

    def softmax_grad(self, dy: Raw, y: Raw) -> Raw:
        if not tunable(dy, y) or y.size < _SMALL:
            return super().softmax_grad(dy, y)
        dx = self.result(y.dims)
        rows.softmax_grad(dy.as_row_major(), y.as_row_major(), dx, threads())
        return dx

    def weighted_softmax_cross_entropy(self, x: Raw, target: Raw, how: Weighing) -> tuple[Raw, Raw]:
        if not tunable(x) or target.size != x.dims[0]:
            return super().weighted_softmax_cross_entropy(x, target, how)
        self.check_labels(target.read(), x.dims[1], how.ignore_index)
        labels = target.AsType(kInt)
        if how.ignore_index is not None:
            labels.write()[target.read() == how.ignore_index] = -1
        loss, dx, x = self.result((1,)), self.result(x.dims), x.as_row_major()
        mean = rows.softmax_cross_entropy(x, labels, how.weights, how.smoothing, dx, threads())
        self.fill(loss, mean)
        return loss, dx


def _channels_adjacent(x: Raw) -> Raw:
    batch, *pixels, channels = row_major((x.dims[0], *x.dims[2:], x.dims[1]))
    return x.with_strides((batch, channels, *pixels))


def _less_bias(x: Raw) -> tuple[Raw, Raw | None]:
    """x, or the two terms of it if it is a deferred sum with a bias, which then stays deferred."""
    recipe = recipes.biased_rows(x)
    return (recipe.x, recipe.bias) if recipe and recipe.residual is None else (x, None)

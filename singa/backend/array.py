"""Every operation, written against the array module. The tuned kernels are tested against it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import (
    combine,
    empty,
    kFloat32,
    kInt,
)
from singa.backend import attention, windows
from singa.backend.base import Backend, result_type
from singa.backend.formulas import FORMULAS
from singa.backend.settings import Attending, OutPair, Shape, Weighing, Window
from singa.backend.updates import Updates
from singa.errors import ArgumentError

LARGEST_LOSS = -float(np.log(np.finfo(np.float32).tiny))


class ArrayBackend(Backend):
    """Operations take raw tensors of any layout and return new ones.

    Layout belongs to the operation. Those on images give channels-last, those on each element keep
    their input's, products are row-major, and attention keeps a position's heads together.

    An `out` argument is a suggestion: use the result, which is `out` where its layout suits.
    """

    @cached_property
    def updates(self) -> Updates:
        return Updates(self)

    # Moving elements about. Indices are int32 vectors, in range.

    def broadcast(self, x: Raw, dims: Shape) -> Raw:
        y = empty(self, dims, x.dtype)
        y.write()[...] = x.read()
        return y

    def cut(self, x: Raw, region: tuple[slice, ...]) -> Raw:
        return self.adopt(x.read()[region], x.dtype)

    def surround(self, x: Raw, region: tuple[slice, ...], dims: Shape, value: float = 0) -> Raw:
        """A tensor of shape `dims` that is x in `region` and `value` elsewhere."""
        y = empty(self, dims, x.dtype)
        self.fill(y, value)
        y.write()[region] = x.read()
        return y

    def concatenate(self, parts: Sequence[Raw], axis: int) -> Raw:
        """Part by part: CuPy's own uploads a table for more than eight, which no graph can do."""
        dims, start = list(parts[0].dims), 0
        dims[axis] = sum(part.dims[axis] for part in parts)
        y = empty(self, tuple(dims), result_type(*parts))
        joined = y.write().swapaxes(0, axis)
        for part in parts:
            joined[start : (start := start + part.dims[axis])] = part.read().swapaxes(0, axis)
        return y

    def join_gradients(self, parts: Sequence[Raw], axis: int) -> Raw:
        """`concatenate`, but the result may share memory, since nothing writes to a gradient."""
        return self.concatenate(parts, axis)

    def take(self, x: Raw, indices: Raw, axis: int) -> Raw:
        return self.adopt(x.read().take(indices.read(), axis=axis), x.dtype)

    def take_grad(self, dy: Raw, indices: Raw, axis: int, x_dims: Shape) -> Raw:
        dx = self.xp.zeros(x_dims, np.float32)
        self.xp.add.at(dx, (*[slice(None)] * axis, indices.read()), self._floats(dy))
        return self.adopt(dx, dy.dtype)

    def embedding_indices(self, indices: Raw, length: int) -> Raw:
        """A copy as an int32 vector, if all are whole and from 0 to length - 1."""
        values = indices.to_array().reshape(-1)
        bad = values[(values < 0) | (values >= length) | (values != np.floor(values))]
        if bad.size:
            raise bad_index(float(bad[0]), length)
        rows = empty(self, values.shape, kInt)
        rows.copy_from_array(values)
        return rows

    def embedding_grad(self, dy: Raw, indices: Raw, table: Shape, out: Raw | None = None) -> Raw:
        return self.take_grad(dy, indices, 0, table)

    def put(self, x: Raw, positions: Raw, values: Raw | None) -> Raw:
        """A copy of x with a vector of values, or zeros, at these row-major positions."""
        y = self.broadcast(x, x.dims)
        y.write().reshape(-1)[positions.read()] = 0 if values is None else values.read()
        return y

    # Element by element.

    def copy(self, target: Raw, source: Raw) -> None:
        """Between tensors of one shape, converting layout and type."""
        target.write()[...] = source.read()

    def fill(self, target: Raw, value: float) -> None:
        target.write()[...] = value

    def binary(
        self, name: str, left: Raw | float, right: Raw | float, dims: Shape, out: Raw | None
    ) -> Raw:
        """The ufunc `name`, with SINGA's result types. Here `out` is binding."""
        tensors = [each for each in (left, right) if isinstance(each, Raw)]
        dtype = result_type(*tensors)
        whole = dtype == kInt and len(tensors) == 2
        if out is None:
            dtype = kFloat32 if dtype == kInt and not whole else dtype
            alike = tensors[0].dims == dims
            out = empty(self, dims, dtype, tensors[0].strides if alike else None)
        # float64 holds every int32, and its quotients truncate as integer division does.
        exact = np.float64 if whole or out.dtype == kInt else np.float32
        a, b = (
            each.read().astype(exact, copy=False) if isinstance(each, Raw) else np.float32(each)
            for each in (left, right)
        )
        with np.errstate(all="ignore"):
            getattr(self.xp, name)(a, b, out=out.write(), casting="unsafe")
        return out

    def add_gradients(self, first: Raw, second: Raw) -> Raw:
        """The gradient of a tensor that was used twice."""
        return combine("add", first, second)

    def draw_dropout_mask(self, mask: Raw, generator: np.random.Generator, ratio: float) -> None:
        """Seeded programs and checkpoints rely on one float32 for each element, in row order."""
        mask.copy_from_array(generator.random(mask.size, "f") < 1 - ratio)
        if ratio < 1:
            mask /= 1 - ratio

    def sum_to(self, x: Raw, dims: Shape) -> Raw:
        """Sum over the axes along which `dims` was broadcast to x's shape."""
        if x.dims == dims:
            return x
        aligned = (1,) * (len(x.dims) - len(dims)) + dims
        axes = tuple(axis for axis, length in enumerate(aligned) if length == 1)
        total = self._floats(x).sum(axis=axes).reshape(dims)
        return self._store(total, x.dtype) if x.is_channels_last() else self.adopt(total, x.dtype)

    def pointwise(self, name: str, x: Raw, settings: tuple[float, ...] = ()) -> Raw:
        """The function of that name in `FORMULAS`, in x's layout."""
        formula = FORMULAS[name]
        dtype = kFloat32 if x.dtype == kInt and not formula.keeps_integers else x.dtype
        return self.evaluate(lambda xp, x: formula.value(xp, x, *settings), x, dtype=dtype)

    def pointwise_grad(self, name: str, dy: Raw, at: Raw, settings: tuple[float, ...] = ()) -> Raw:
        """`at` is the function's argument, or its result if the formula's slope takes that."""
        slope = FORMULAS[name].slope
        assert slope is not None
        return self.evaluate(lambda xp, dy, at: slope(xp, at, *settings) * dy, dy, at)

    def relu(self, x: Raw) -> Raw:
        return self._like(x, self.xp.maximum(x.read(), 0))

    def relu_grad(self, dy: Raw, y: Raw) -> Raw:
        return self._like(dy, self.xp.where(y.read() > 0, dy.read(), 0))

    # Dense layers. The channels are axis 1.

    def matmul(self, a: Raw, b: Raw, out: Raw | None = None) -> Raw:
        product = self._floats(as_matrices(a)) @ self._floats(as_matrices(b))
        if product.ndim == 4:  # Not an image.
            return self.adopt(product, a.dtype)
        return self._store(product, a.dtype, out)

    def project(self, rows: Raw, w: Raw) -> Raw:
        """`matmul` of a sequence's rows, whose result mixed precision may round."""
        return self.matmul(rows, w)

    def full_precision_matmul(self, a: Raw, b: Raw) -> Raw:
        """The array module's own, since programs compare with NumPy's to the last bit."""
        return self.evaluate(lambda xp, a, b: a @ b, as_matrices(a), as_matrices(b))

    def add_bias(self, x: Raw, bias: Raw) -> Raw:
        return self._store(x.read() + self._per_channel(bias.read(), x), x.dtype)

    def channel_sum(self, x: Raw, out: Raw | None = None) -> Raw:
        return self._store(x.read().sum(self._batch_axes(x), np.float64), x.dtype, out)

    def _per_channel(self, values: Any, x: Raw) -> Any:
        return values.reshape((-1,) + (1,) * (len(x.dims) - 2))

    def _batch_axes(self, x: Raw) -> Shape:
        return (0, *range(2, len(x.dims)))

    # Convolution. There are as many groups as w's channels go into x's.

    def conv2d(self, x: Raw, w: Raw, bias: Raw | None, window: Window) -> Raw:
        groups = x.dims[1] // w.dims[1]
        patches = windows.patches(self.xp, self._floats(x), window, groups)
        rows = patches @ windows.filters(self._floats(w), groups).swapaxes(1, 2)
        y = windows.as_image(rows, window.output_shape(x.dims, w.dims[0]))
        return self._store(y if bias is None else y + self._per_channel(bias.read(), x), x.dtype)

    def conv2d_input_grad(self, dy: Raw, w: Raw, x_dims: Shape, window: Window) -> Raw:
        channels = w.dims[1]
        groups = x_dims[1] // channels
        rows = windows.as_rows(self._floats(dy), groups)
        patches = rows @ windows.filters(self._floats(w), groups)
        whole, dx = windows.padded(self.xp, x_dims, window, np.float32, 0)
        for i, cell in enumerate(windows.cells(whole, window)):
            cell += windows.as_image(patches[:, :, i * channels : (i + 1) * channels], cell.shape)
        return self._store(dx, dy.dtype)

    def conv2d_weight_grad(
        self, dy: Raw, x: Raw, w_dims: Shape, window: Window, out: Raw | None = None
    ) -> Raw:
        outputs, channels, height, width = w_dims
        groups = x.dims[1] // channels
        rows = windows.as_rows(self._floats(dy), groups).swapaxes(1, 2)
        dw = rows @ windows.patches(self.xp, self._floats(x), window, groups)
        dw = dw.reshape(outputs, height, width, channels).transpose(0, 3, 1, 2)
        return self._store(dw, dy.dtype, out)

    # Pooling. Padding never wins a maximum and does not count in an average.

    def max_pool(self, x: Raw, window: Window) -> tuple[Raw, Raw]:
        """The maxima, and the pixel that gave each, counted along the rows of its image."""
        xp, (height, width) = self.xp, x.dims[2:]
        pixels = xp.arange(height * width, dtype=np.int32).reshape(1, 1, height, width)
        dims = window.output_shape(x.dims, x.dims[1])
        best, winners = xp.full(dims, -np.inf, np.float32), xp.full(dims, -1, np.int32)
        for value, pixel in zip(
            windows.cells_of(xp, self._floats(x), window, -np.inf),
            windows.cells_of(xp, pixels, window, -1),
            strict=True,
        ):
            wins = (value > best) | xp.isnan(value) | (winners < 0)
            best, winners = xp.where(wins, value, best), xp.where(wins, pixel, winners)
        return self._store(best, x.dtype), self._store(winners, kInt)

    def max_pool_grad(self, dy: Raw, winners: Raw, x_dims: Shape, window: Window) -> Raw:
        xp, (batch, channels, height, width) = self.xp, x_dims
        dx = xp.zeros((batch, channels, height * width), np.float32)
        image = xp.arange(batch).reshape(-1, 1, 1, 1)
        channel = xp.arange(channels).reshape(-1, 1, 1)
        xp.add.at(dx, (image, channel, winners.read()), self._floats(dy))
        return self._store(dx.reshape(x_dims), dy.dtype)

    def avg_pool(self, x: Raw, window: Window) -> Raw:
        total = sum(windows.cells_of(self.xp, self._floats(x), window))
        return self._store(total / self._cells_inside(x.dims, window), x.dtype)

    def avg_pool_grad(self, dy: Raw, x_dims: Shape, window: Window) -> Raw:
        share = self._floats(dy) / self._cells_inside(x_dims, window)
        whole, dx = windows.padded(self.xp, x_dims, window, np.float32, 0)
        for cell in windows.cells(whole, window):
            cell += share
        return self._store(dx, dy.dtype)

    def _cells_inside(self, dims: Shape, window: Window) -> Any:
        return sum(windows.cells_of(self.xp, self.xp.ones((1, 1, *dims[2:]), np.float32), window))

    # Batch norm. Statistics are float32.

    def channel_moments(self, x: Raw) -> tuple[Raw, Raw]:
        """Each channel's mean and biased variance."""
        values, axes = x.read(), self._batch_axes(x)
        mean, variance = values.mean(axes, np.float64), values.var(axes, np.float64)
        return self._store(mean, kFloat32), self._store(variance, kFloat32)

    def track(self, running: Raw, batch: Raw, keep: float, gain: float) -> None:
        """running = keep * running + gain * batch, in place. Each has one value per channel."""
        newest = self.binary("multiply", batch, gain, batch.dims, None).reshaped(running.dims)
        self.binary("multiply", running, keep, running.dims, running)
        self.binary("add", running, newest, running.dims, running)

    def tracked_moments(
        self, x: Raw, running_mean: Raw, running_var: Raw, momentum: float
    ) -> tuple[Raw, Raw]:
        """`channel_moments`. The running ones move towards the mean and the unbiased variance."""
        mean, variance = self.channel_moments(x)
        count = x.size // x.dims[1]
        self.track(running_mean, mean, 1 - momentum, momentum)
        self.track(running_var, variance, 1 - momentum, momentum * (count / max(count - 1, 1)))
        return mean, variance

    def batch_norm(
        self, x: Raw, mean: Raw, variance: Raw, scale: Raw, bias: Raw, epsilon: float
    ) -> Raw:
        normal, _ = self._normalise(x, mean, variance, epsilon)
        y = normal * self._per_channel(scale.read(), x) + self._per_channel(bias.read(), x)
        return self._store(y, x.dtype)

    def batch_norm_grad(
        self, dy: Raw, x: Raw, mean: Raw, variance: Raw, scale: Raw, epsilon: float,
        out: OutPair = (None, None),
    ) -> tuple[Raw, Raw, Raw]:  # fmt: skip
        """dx, dscale and dbias, where `mean` and `variance` are those of x."""
        normal, inverse_std = self._normalise(x, mean, variance, epsilon)
        gradient, axes, count = self._floats(dy), self._batch_axes(x), x.size // x.dims[1]
        dbias = gradient.sum(axes, np.float64).astype(np.float32)
        dscale = (gradient * normal).sum(axes, np.float64).astype(np.float32)
        moved = (self._per_channel(dbias, x) + normal * self._per_channel(dscale, x)) / count
        dx = (gradient - moved) * (self._per_channel(scale.read(), x) * inverse_std)
        return (
            self._store(dx, x.dtype),
            self._store(dscale, scale.dtype, out[0]),
            self._store(dbias, scale.dtype, out[1]),
        )

    def _normalise(self, x: Raw, mean: Raw, variance: Raw, epsilon: float) -> tuple[Any, Any]:
        inverse_std = self._per_channel(1 / self.xp.sqrt(self._floats(variance) + epsilon), x)
        return (self._floats(x) - self._per_channel(mean.read(), x)) * inverse_std, inverse_std

    # Norms within one example. Their statistics are float32, and their gradients vectors.

    def layer_norm(
        self, x: Raw, scale: Raw, bias: Raw | None, epsilon: float, centred: bool
    ) -> tuple[Raw, Raw | None, Raw]:
        """Along the last axis: the row-major result, and each row's mean and 1 / deviation.

        If it is not `centred` it is RMS norm, and there is no mean.
        """
        rows = self._floats(x).reshape(-1, x.dims[-1])
        normal, mean, inverse_std = self._standardise(rows, epsilon, centred)
        y = normal * self._floats(scale) + (0 if bias is None else self._floats(bias))
        return self.adopt(y.reshape(x.dims), x.dtype), mean, inverse_std

    def layer_norm_grad(
        self, dy: Raw, x: Raw, mean: Raw | None, inverse_std: Raw, scale: Raw,
        out: OutPair = (None, None),
    ) -> tuple[Raw, Raw, Raw]:  # fmt: skip
        """dx, dscale and dbias."""
        rows, gradient = (self._floats(each).reshape(-1, x.dims[-1]) for each in (x, dy))
        normal, dx = self._standardise_grad(gradient * self._floats(scale), rows, mean, inverse_std)
        return (
            self.adopt(dx.reshape(x.dims), x.dtype),
            self._store((gradient * normal).sum(0, np.float64), scale.dtype, out[0]),
            self._store(gradient.sum(0, np.float64), scale.dtype, out[1]),
        )

    def group_norm(
        self, x: Raw, groups: int, scale: Raw, bias: Raw | None, epsilon: float
    ) -> tuple[Raw, Raw | None, Raw]:
        """The result, and the mean and 1 / deviation of each example's groups of channels."""
        rows = self._floats(x).reshape(-1, _group_size(x, groups))
        normal, mean, inverse_std = self._standardise(rows, epsilon, True)
        y = normal.reshape(x.dims) * self._per_channel(self._floats(scale), x)
        y = y if bias is None else y + self._per_channel(self._floats(bias), x)
        return self._store(y, x.dtype), mean, inverse_std

    def group_norm_grad(
        self, dy: Raw, x: Raw, groups: int, mean: Raw, inverse_std: Raw, scale: Raw,
        out: OutPair = (None, None),
    ) -> tuple[Raw, Raw, Raw]:  # fmt: skip
        gradient, axes, size = self._floats(dy), self._batch_axes(x), _group_size(x, groups)
        dnormal = (gradient * self._per_channel(self._floats(scale), x)).reshape(-1, size)
        rows = self._floats(x).reshape(-1, size)
        normal, dx = self._standardise_grad(dnormal, rows, mean, inverse_std)
        dscale = (gradient * normal.reshape(x.dims)).sum(axes, np.float64)
        return (
            self._store(dx.reshape(x.dims), x.dtype),
            self._store(dscale, scale.dtype, out[0]),
            self._store(gradient.sum(axes, np.float64), scale.dtype, out[1]),
        )

    def _standardise(self, rows: Any, epsilon: float, centred: bool) -> tuple[Any, Raw | None, Raw]:
        mean = self._store(rows.mean(1, np.float64), kFloat32) if centred else None
        with np.errstate(all="ignore"):
            rows = rows if mean is None else rows - mean.read().reshape(-1, 1)
            variance = (rows * rows).mean(1, np.float64)
            inverse_std = self._store(1 / self.xp.sqrt(variance + epsilon), kFloat32)
            return rows * inverse_std.read().reshape(-1, 1), mean, inverse_std

    def _standardise_grad(
        self, dnormal: Any, rows: Any, mean: Raw | None, inverse_std: Raw
    ) -> tuple[Any, Any]:
        """The standardised rows, and the rows' gradient."""
        factor = inverse_std.read().reshape(-1, 1)
        with np.errstate(all="ignore"):
            normal = (rows if mean is None else rows - mean.read().reshape(-1, 1)) * factor
            moved = normal * (dnormal * normal).mean(1, keepdims=True)
            moved = moved if mean is None else moved + dnormal.mean(1, keepdims=True)
            return normal, (dnormal - moved) * factor

    # Attention, on (batch, heads, length, width). Results are laid out by `heads_inside`.

    def attention(
        self, q: Raw, k: Raw, v: Raw, bias: Raw | None, how: Attending
    ) -> tuple[Raw, Raw | None]:
        """The result, and whatever statistics of the scores `attention_grad` wants.

        `bias` is float32 of four axes, broadcasts to the scores, and is -inf where a key is hidden.
        """
        arrays = self._floats(q), self._floats(k), self._floats(v), bias and bias.read()
        with np.errstate(all="ignore"):
            y = attention.forward(self.xp, *arrays, how)
        return self.adopt(y, q.dtype, heads_inside(y.shape)), None

    def attention_grad(
        self, dy: Raw, q: Raw, k: Raw, v: Raw, bias: Raw | None, y: Raw, statistics: Raw | None,
        how: Attending, bias_learns: bool = False,
    ) -> tuple[Raw, Raw, Raw, Raw | None]:  # fmt: skip
        """dq, dk, dv, and dbias if it learns. This version needs neither y nor the statistics."""
        arrays = self._floats(q), self._floats(k), self._floats(v), bias and bias.read()
        with np.errstate(all="ignore"):
            *gradients, dbias = attention.backward(
                self.xp, self._floats(dy), *arrays, how, bias_learns
            )
        dq, dk, dv = (self.adopt(each, q.dtype, heads_inside(each.shape)) for each in gradients)
        return dq, dk, dv, self.adopt(dbias, kFloat32) if bias_learns else None

    def rotate(self, x: Raw, cos: Raw, sin: Raw, backwards: bool) -> Raw:
        """Turn elements i and i + n of each head. cos and sin are (1 or batch, length, n)."""
        values, y, n = self._floats(x), x.Clone(), cos.dims[2]
        first, second = values[..., :n], values[..., n : 2 * n]
        c, s = cos.read()[:, None], sin.read()[:, None] * (-1 if backwards else 1)
        y.write()[..., :n] = first * c - second * s
        y.write()[..., n : 2 * n] = second * c + first * s
        return y

    # Losses, over the rows of a matrix. Each returns the loss and its gradient.

    def softmax(self, x: Raw) -> Raw:
        return self._store(self.xp.exp(self._log_softmax(x)), x.dtype)

    def softmax_grad(self, dy: Raw, y: Raw) -> Raw:
        weighted = self._floats(dy) * self._floats(y)
        return self._store(weighted - self._floats(y) * weighted.sum(1, keepdims=True), y.dtype)

    def _log_softmax(self, x: Raw) -> Any:
        with np.errstate(invalid="ignore"):
            shifted = self._floats(x) - x.read().max(1, keepdims=True)
        return shifted - self.xp.log(self.xp.exp(shifted).sum(1, keepdims=True))

    def softmax_cross_entropy(self, x: Raw, target: Raw) -> tuple[Raw, Raw]:
        """`target` is a class per row, or weights of x's shape."""
        return ArrayBackend.weighted_softmax_cross_entropy(self, x, target, Weighing())

    def weighted_softmax_cross_entropy(self, x: Raw, target: Raw, how: Weighing) -> tuple[Raw, Raw]:
        """With a class per row, the mean is over the weights of the classes that are not ignored.

        It is 0 if those add up to 0. With a target of x's shape, it is over the rows.
        """
        xp, (rows, classes) = self.xp, x.dims
        weights = np.float32(1) if how.weights is None else how.weights.read()
        if target.size == rows:
            labels = target.read().reshape(rows, 1)
            counted = labels != (np.inf if how.ignore_index is None else how.ignore_index)
            self.check_labels(target.read(), classes, how.ignore_index)
            shares = ((labels == xp.arange(classes)) & counted).astype(np.float32)
            count = (shares * weights).sum()
        else:
            mass = self._floats(target).sum(1, keepdims=True)
            counted, count = mass != 0, xp.full((1,), rows, np.float32)
            shares = self._floats(target) / xp.where(counted, mass, 1)
        shares = xp.where(counted, (shares * (1 - how.smoothing) + how.smoothing / classes), 0)
        shares, log_p = shares * weights / xp.where(count == 0, np.inf, count), self._log_softmax(x)
        losses = xp.where(shares != 0, shares * xp.minimum(-log_p, LARGEST_LOSS), 0)
        dx = xp.where(counted, xp.exp(log_p) * shares.sum(1, keepdims=True) - shares, 0)
        return self._store(losses.sum().reshape(1), x.dtype), self._store(dx, x.dtype)

    def class_weights(self, target: Raw, dims: Shape) -> Raw:
        """One-hot rows if `target` is a class per row; otherwise `target` itself."""
        rows, classes = dims
        if target.size != rows:
            return target
        self.check_labels(target.read(), classes)
        return self.adopt(target.read().reshape(rows, 1) == self.xp.arange(classes), kFloat32)

    def check_labels(self, labels: Any, classes: int, ignored: int | None = None) -> None:
        good = (labels >= 0) & (labels < classes) & (labels == self.xp.floor(labels))
        good = good if ignored is None else good | (labels == ignored)
        if not good.all():
            row = int(good.argmin())
            raise bad_label(float(labels.reshape(-1)[row]), row, classes)

    def cross_entropy(self, p: Raw, target: Raw) -> tuple[Raw, Raw]:
        weights, rows = self._floats(target), p.dims[0]
        counted = self.xp.where(weights == 0, 1, self._floats(p))
        with np.errstate(all="ignore"):
            loss, dp = -(weights * self.xp.log(counted)).sum().reshape(1), -weights / counted
        return self._store(loss / rows, p.dtype), self._store(dp / rows, p.dtype)


def bad_label(label: float, row: int, classes: int) -> ArgumentError:
    return ArgumentError(
        f"softmax_cross_entropy: label {label:g} in row {row} is not one of"
        f" the {classes} classes 0 to {classes - 1}"
    )


def bad_index(index: float, length: int) -> ArgumentError:
    if not index.is_integer():
        return ArgumentError(f"embedding: the indices must be whole, not {index:g}")
    return ArgumentError(f"embedding: index {int(index)} is not from 0 to {length - 1}")


def heads_inside(dims: Shape) -> Shape:
    """The strides that store (batch, heads, length, width) with each position's heads together."""
    _, heads, length, width = dims
    return length * heads * width, width, heads * width, 1


def _group_size(x: Raw, groups: int) -> int:
    return math.prod(x.dims[1:]) // groups


def as_matrices(x: Raw) -> Raw:
    """Laid out for BLAS, which needs rows or columns without gaps."""
    return x if 1 in x.strides[-2:] else x.as_row_major()

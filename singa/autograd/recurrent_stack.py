"""A stack of recurrent layers run over a batch of sequences, and back.

Products go to the back end's matmul; the rest is written against its array module, in float32.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, from_array, kFloat32, kInt
from singa.autograd.recurrent_cells import CELLS
from singa.backend.base import with_dtype
from singa.backend.settings import Shape
from singa.errors import ArgumentError
from singa.ops import checks


class Weights(NamedTuple):
    """Of one direction of one layer, as views on the flat tensor."""

    x: Raw
    h: Raw
    x_bias: Raw
    h_bias: Raw


@dataclass
class RnnSettings:
    """What a stack is made of. The length and the batch size are those of each input."""

    feature_size: int
    hidden_size: int
    mode: int = 0
    num_layers: int = 1
    bias: bool = True
    dropout: float = 0
    bidirectional: bool = False

    def __post_init__(self) -> None:
        for name in "feature_size", "hidden_size", "num_layers":
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or value < 1:
                raise ArgumentError(f"rnn: {name} must be a positive integer, not {value!r}")
            setattr(self, name, int(value))
        if self.mode not in range(len(CELLS)):
            raise ArgumentError(
                f"rnn: mode must be 0 (relu), 1 (tanh), 2 (LSTM) or 3 (GRU), not {self.mode!r}"
            )
        if not 0 <= self.dropout < 1:
            raise ArgumentError(f"rnn: dropout must be from 0 to below 1, not {self.dropout!r}")

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def weights_size(self) -> int:
        return sum(map(math.prod, self._weight_shapes()))

    def state_shape(self, batch: int) -> Shape:
        return self.num_layers * self.directions, batch, self.hidden_size

    def split(self, flat: Raw) -> list[Weights]:
        """By layer, then by direction."""
        views, start = [], 0
        for dims in self._weight_shapes():
            views.append(flat.window(start, dims))
            start += math.prod(dims)
        matrices, biases = views[: len(views) // 2], views[len(views) // 2 :]
        return [Weights(*matrices[i : i + 2], *biases[i : i + 2]) for i in range(0, len(biases), 2)]

    def _weight_shapes(self) -> list[Shape]:
        """In cuDNN's order, which SINGA's checkpoints have: all the matrices, then the biases."""
        rows = CELLS[self.mode].gates * self.hidden_size
        matrices: list[Shape] = []
        for layer in range(self.num_layers):
            width = self.directions * self.hidden_size if layer else self.feature_size
            matrices += [(rows, width), (rows, self.hidden_size)] * self.directions
        return matrices + [(rows,)] * len(matrices)


class _Timeline:
    """The steps of a batch, and which of its sequences have not ended at each."""

    def __init__(self, x: Raw, lengths: Raw | None) -> None:
        self.steps, self.batch = x.dims[:2]
        self._xp, self._live = x.backend.xp, None
        if lengths is not None:
            counts = lengths.to_array().reshape(-1)
            if counts.size != self.batch or not np.isin(counts, range(self.steps + 1)).all():
                raise ArgumentError(
                    f"rnn: seq_lengths must be {self.batch} whole numbers from 0 to {self.steps},"
                    f" not {np.array2string(counts, threshold=16)}"
                )
            live = np.arange(self.steps).reshape(-1, 1, 1) < counts.reshape(-1, 1)
            self._live = from_array(live, x.device(), kInt).read() > 0

    def masked(self, values: Any, otherwise: Any = 0, step: int | slice = slice(None)) -> Any:
        """`values` where a sequence has not ended, at one step or at all of them."""
        return values if self._live is None else self._xp.where(self._live[step], values, otherwise)

    def at(self, step: int, rows: Raw) -> Raw:
        """One step of a matrix that has a row for each step of each sequence."""
        return rows.window(step * self.batch * rows.dims[1], (self.batch, rows.dims[1]))


class Unrolling:
    """One run of a stack over time-major `x`, whose results are `y`, `hy` and `cy`.

    Past its length a sequence gives zeros and keeps its state. Only a run made for `training`
    drops anything out, and only one that `keeps` its steps can be differentiated.
    """

    def __init__(
        self,
        settings: RnnSettings,
        x: Raw,
        hx: Raw,
        cx: Raw,
        w: Raw,
        lengths: Raw | None,
        training: bool,
        keeps: bool,
    ) -> None:
        _check(settings, x, hx, cx, w)
        self._settings, self._training, self._keeps = settings, training, keeps
        self._backend, self._dtype, self._w_dims = x.backend, x.dtype, w.dims
        self._time = _Timeline(x, lengths)
        flat = with_dtype(w, kFloat32).reshaped((w.size,))
        self._sweeps = [
            _Sweep(settings, self._time, weights, backwards=index % settings.directions == 1)
            for index, weights in enumerate(settings.split(flat))
        ]
        self._dropout_scales: dict[int, Raw] = {}
        self.y, self.hy, self.cy = self._forward(x, hx, cx)

    def _forward(self, x: Raw, hx: Raw, cx: Raw) -> tuple[Raw, Raw, Raw]:
        # Whatever the padding holds, NaN included, must not reach the weights' gradient.
        flowing, h, c = self._time.masked(_floats(x)), _floats(hx), _floats(cx)
        hy, cy = hx.empty_like(), cx.empty_like()
        for layer in range(self._settings.num_layers):
            if layer and self._training and self._settings.dropout:
                self._dropout_scales[layer] = self._draw_dropout(flowing.shape)
                flowing = flowing * self._dropout_scales[layer].read()
            rows, outputs = self._backend.adopt(flowing, kFloat32).as_rows(), []
            for i in self._sweeps_of(layer):
                y, hy.write()[i], cy.write()[i] = self._sweeps[i].forward(
                    rows, h[i], c[i], keep=self._keeps
                )
                outputs.append(y)
            flowing = self._time.masked(self._backend.xp.concatenate(outputs, 2))
        return self._backend.adopt(flowing, self._dtype), hy, cy

    def gradients(
        self, dy: Raw, dhy: Raw | None = None, dcy: Raw | None = None
    ) -> tuple[Raw, Raw, Raw, Raw]:
        """Of x, hx, cx and w, given those of the results."""
        for given, result in (dy, self.y), (dhy, self.hy), (dcy, self.cy):
            if given is not None:
                checks.gradient_of("rnn", given, result.dims, result)
        settings, width = self._settings, self._settings.hidden_size
        zeros = self._backend.xp.zeros(self.hy.dims, np.float32)
        dh, dc = (zeros if given is None else _floats(given) for given in (dhy, dcy))
        dhx, dcx = self.hy.empty_like(), self.cy.empty_like()
        dw = Raw((settings.weights_size,), self._backend.device)
        slots, flowing = settings.split(dw), _floats(dy)
        for layer in reversed(range(settings.num_layers)):
            douts, flowing = self._time.masked(flowing), 0
            for direction, i in enumerate(self._sweeps_of(layer)):
                dout = douts[:, :, direction * width : (direction + 1) * width]
                dx, dhx.write()[i], dcx.write()[i] = self._sweeps[i].backward(
                    dout, dh[i], dc[i], slots[i]
                )
                flowing = flowing + dx
            if layer in self._dropout_scales:
                flowing = flowing * self._dropout_scales[layer].read()
        dw.ToType(self._dtype)
        return self._backend.adopt(flowing, self._dtype), dhx, dcx, dw.reshaped(self._w_dims)

    def _sweeps_of(self, layer: int) -> range:
        return range(layer * self._settings.directions, (layer + 1) * self._settings.directions)

    def _draw_dropout(self, dims: Shape) -> Raw:
        device, ratio = self._backend.device, self._settings.dropout
        survives = device.noise().random(dims, np.float32) >= ratio
        return from_array(survives / np.float32(1 - ratio), device, kFloat32)


class _Sweep:
    """One direction of one layer. Only the products with h are made step by step."""

    def __init__(
        self, settings: RnnSettings, time: _Timeline, weights: Weights, backwards: bool
    ) -> None:
        self._settings, self._time, self._weights = settings, time, weights
        self._order = range(time.steps)[:: -1 if backwards else 1]
        self._kept: dict[int, Any] = {}

    def forward(self, x: Raw, h: Any, c: Any, keep: bool) -> tuple[Any, Any, Any]:
        """The outputs, and the last h and c. x has a row for each step of each sequence."""
        time, weights, backend = self._time, self._weights, x.backend
        cell, h_weights = CELLS[self._settings.mode](backend.xp), weights.h.permuted()
        from_x, h_bias = backend.matmul(x, weights.x.permuted()), None
        if self._settings.bias:
            from_x, h_bias = backend.add_bias(from_x, weights.x_bias), weights.h_bias.read()
        earlier = empty(backend, (x.dims[0], self._settings.hidden_size), kFloat32)
        y = backend.xp.zeros((time.steps, *h.shape), np.float32)
        for t in self._order:
            previous = time.at(t, earlier)
            previous.write()[...] = h
            from_h = backend.matmul(previous, h_weights).read()
            from_h = from_h if h_bias is None else from_h + h_bias
            step = cell.step(time.at(t, from_x).read(), from_h, h, c)
            y[t], h, c = step.h, time.masked(step.h, h, t), time.masked(step.c, c, t)
            if keep:
                self._kept[t] = step.kept
        if keep:
            self._x, self._earlier = x, earlier
        return y, h, c

    def backward(self, dy: Any, dh: Any, dc: Any, dw: Weights) -> tuple[Any, Any, Any]:
        """The gradients of x and of the first h and c. Those of the weights go into `dw`."""
        time, weights, backend = self._time, self._weights, self._x.backend
        cell = CELLS[self._settings.mode](backend.xp)
        dfrom_x = empty(backend, (self._x.dims[0], weights.h.dims[0]), kFloat32)
        dfrom_h = dfrom_x.empty_like()
        for t in reversed(self._order):
            step = cell.step_grad(self._kept[t], dh + dy[t], dc)
            time.at(t, dfrom_x).write()[...] = time.masked(step.from_x, 0, t)
            time.at(t, dfrom_h).write()[...] = time.masked(step.from_h, 0, t)
            through_weights = backend.matmul(time.at(t, dfrom_h), weights.h).read()
            dh, dc = time.masked(step.h + through_weights, dh, t), time.masked(step.c, dc, t)
        backend.copy(dw.x, backend.matmul(dfrom_x.permuted(), self._x))
        backend.copy(dw.h, backend.matmul(dfrom_h.permuted(), self._earlier))
        if self._settings.bias:
            backend.copy(dw.x_bias, backend.channel_sum(dfrom_x))
            backend.copy(dw.h_bias, backend.channel_sum(dfrom_h))
        dx = backend.matmul(dfrom_x, weights.x)
        return dx.read().reshape(time.steps, time.batch, -1), dh, dc


def _check(settings: RnnSettings, x: Raw, hx: Raw, cx: Raw, w: Raw) -> None:
    checks.rank("rnn", "input", x, 3)
    checks.same_floats("rnn", x, hx, cx, w)
    if x.dims[2] != settings.feature_size:
        raise ArgumentError(
            f"rnn: the input has {x.dims[2]} features but the weights are for"
            f" {settings.feature_size}"
        )
    if w.size != settings.weights_size:
        raise ArgumentError(f"rnn: W must have shape ({settings.weights_size},), not {w.dims}")
    for name, state in ("hx", hx), ("cx", cx):
        if state.dims != (due := settings.state_shape(x.dims[1])):
            raise ArgumentError(
                f"rnn: {name} must have shape {due}, which is"
                f" (layers * directions, batch, hidden_size), not {state.dims}"
            )
    for name, other in ("hx", hx), ("cx", cx), ("W", w):
        if other.backend is not x.backend:
            raise ArgumentError(f"rnn: the input is on {x.device()} but {name} on {other.device()}")


def _floats(x: Raw) -> Any:
    """A copy, so that it may be kept."""
    return x.read().astype(np.float32)

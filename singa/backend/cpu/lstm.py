"""An LSTM over a whole sequence on the host. Only the products with h are made step by step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singa._core import lstm, products
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kFloat32
from singa.backend.base import with_dtype
from singa.backend.cpu.convolution import team

_LEAST_STEPS, _FEW_WEIGHTS = 4, 1 << 17


def pays(steps: int, inputs: int, width: int) -> bool:
    """A call first copies the weights, which a step or two do not make up for if they are many."""
    enough = steps >= _LEAST_STEPS or 4 * width * (inputs + width) <= _FEW_WEIGHTS
    return enough and bool(products.VECTOR_WIDTHS)


class Kept(NamedTuple):
    """All in float32, with a row for each step of each sequence."""

    x: Raw
    wx: Raw
    wh: Raw
    gates: Raw
    h: Raw
    c: Raw


def forward(
    xs: Sequence[Raw], h0: Raw, c0: Raw, parameters: Sequence[Raw]
) -> tuple[list[Raw], Kept]:
    """Each step's h and then the last c. The parameters are Wx, Wh, Bx and Bh of each gate."""
    backend, steps, (batch, width) = h0.backend, len(xs), h0.dims
    pitch = -(-4 * width // lstm.STRIP) * lstm.STRIP
    x = lstm.stacked(xs)
    wx, wh = _beside(parameters[:4], pitch), _beside(parameters[4:8], 4 * width)
    bias = _beside(parameters[8:12], 4 * width)
    bias += _beside(parameters[12:], 4 * width)
    h, c = (empty(backend, (steps + 1, batch, width), kFloat32) for _ in range(2))
    backend.copy(h.window(0, h0.dims), h0)
    backend.copy(c.window(0, h0.dims), c0)
    gates = backend.matmul(x, wx)
    lstm.forward(gates, wh, bias, h, c, products.VECTOR_WIDTHS[0], team(x.dims[0] * wh.size))
    outputs = lstm.unstacked(h.window(h0.size, (steps * batch, width)), batch, h0.dtype)
    last = c.window(steps * h0.size, h0.dims).AsType(h0.dtype)
    return [*outputs, last], Kept(x, wx, wh, gates, h, c)


def backward(
    kept: Kept, dys: Sequence[Raw], dc: Raw, of_inputs: bool, of_parameters: bool
) -> list[Raw | None]:
    """The gradients of `forward`'s arguments, in one list."""
    (x, wx, wh, gates, h, c), backend, dtype = kept, dc.backend, dc.dtype
    (batch, width), rows = dc.dims, x.dims[0]
    dc = lstm.stacked([dc])
    dsums, dh, lanes = gates.empty_like(), dc.empty_like(), products.VECTOR_WIDTHS[0]
    lstm.backward(gates, wh, c, lstm.stacked(dys), dsums, dh, dc, lanes, team(rows * wh.size))
    found: list[Raw | None] = [None] * len(dys)
    if of_inputs:
        found = [*lstm.unstacked(backend.matmul(dsums, wx.permuted()), batch, dtype)]
    found += dh.AsType(dtype), dc.AsType(dtype)
    if not of_parameters:
        return found + [None] * 16
    for factor in x, h.window(0, (rows, width)):
        found += _by_gate(backend.matmul(factor.permuted(), dsums), width, dtype)
    return found + 2 * [*_by_gate(backend.channel_sum(dsums), width, dtype)]


def _beside(by_gate: Sequence[Raw], pitch: int) -> Raw:
    """Along their last axis, which is filled up with zeros."""
    *others, width = by_gate[0].dims
    whole = empty(by_gate[0].backend, (*others, pitch), kFloat32)
    values = whole.write()
    wide = [with_dtype(each, kFloat32) for each in by_gate]
    np.concatenate([each.read() for each in wide], -1, out=values[..., : 4 * width])
    values[..., 4 * width :] = 0
    return whole


def _by_gate(whole: Raw, width: int, dtype: int) -> list[Raw]:
    parts = (whole.read()[..., gate * width : (gate + 1) * width] for gate in range(4))
    return [with_dtype(whole.backend.adopt(each, kFloat32), dtype) for each in parts]

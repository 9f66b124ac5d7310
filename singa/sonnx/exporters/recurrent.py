"""Recurrent stacks, as an LSTM, GRU or RNN node for each layer."""

import math
from typing import Any

import numpy as np

from singa.autograd.recurrent import _RNN
from singa.autograd.recurrent_stack import RnnSettings
from singa.backend.settings import Shape
from singa.sonnx.builder import Builder, Wire
from singa.sonnx.errors import UnsupportedError
from singa.sonnx.exporters.registry import exports
from singa.sonnx.recurrence import GATES, GRU, LSTM, RELU, TANH, Recurrence

_OP_TYPES = {RELU: "RNN", TANH: "RNN", LSTM: "LSTM", GRU: "GRU"}


@exports(_RNN)
def _stack(graph: Builder, op: _RNN, x: Wire, h: Wire, c: Wire, w: Wire) -> Wire:
    if op.use_mask:
        raise UnsupportedError("to_onnx cannot export a CudnnRNN with use_mask=True")
    settings, y = op.handle, graph.add("Transpose", x, perm=[1, 0, 2]) if op.batch_first else x
    for layer, weights in enumerate(_weights(graph, settings, w)):
        own = graph.constant("layer", np.arange(settings.directions) + layer * settings.directions)
        states = [
            None if graph.is_zero(each) else graph.add("Gather", each, own) for each in (h, c)
        ]
        y, *_ = _layer(graph, settings, y, weights, None, states)
    if not op.return_sequences:
        return graph.add("Gather", y, graph.constant("last", -1))
    return graph.add("Transpose", y, perm=[1, 0, 2]) if op.batch_first else y


@exports(Recurrence)
def _recurrence(
    graph: Builder, op: Recurrence, x: Wire, h: Wire, c: Wire, w: Wire, *given: Wire
) -> list[Wire]:
    (weights,) = _weights(graph, op.handle, w)
    lengths = graph.cast(given[0], np.int32) if given else None
    states = [None if graph.is_zero(each) else each for each in (h, c)]
    return [*_layer(graph, op.handle, x, weights, lengths, states), c][:3]  # Only LSTM changes c.


def _weights(graph: Builder, settings: RnnSettings, flat: Wire) -> list[list[Wire | None]]:
    """W, R and B of each layer. The flat tensor stays the initializer, and runtimes fold this."""
    count, width, layers = settings.directions, settings.hidden_size, settings.num_layers
    order = (np.argsort(GATES[settings.mode])[:, None] * width + np.arange(width)).ravel()
    inputs = [settings.feature_size] + [count * width] * (layers - 1)
    shapes: list[Shape] = [(count, order.size * (each + width)) for each in inputs]
    shapes += [(count, 2, order.size)] * layers
    parts = graph.split(graph.vector(flat), 0, [math.prod(each) for each in shapes])
    parts = [graph.reshape(*each) for each in zip(parts, shapes, strict=True)]
    rows, found = graph.constant("gates", order), list[list[Wire | None]]()
    for features, matrices, biases in zip(inputs, parts[:layers], parts[layers:], strict=True):
        w, r = (
            graph.add("Gather", graph.reshape(each, [count, order.size, -1]), rows, axis=1)
            for each in graph.split(matrices, 1, [order.size * features, order.size * width])
        )
        b = graph.add("Flatten", graph.add("Gather", biases, rows, axis=2))
        found.append([w, r, b if settings.bias else None])
    return found


def _layer(
    graph: Builder,
    settings: RnnSettings,
    x: Wire,
    weights: list[Wire | None],
    lengths: Wire | None,
    states: list[Wire | None],
) -> list[Wire]:
    """The outputs, as (steps, batch, directions * hidden size), and the last states."""
    attributes: dict[str, Any] = {"hidden_size": settings.hidden_size}
    if settings.bidirectional:
        attributes["direction"] = "bidirectional"
    if settings.mode == RELU:
        attributes["activations"] = ["Relu"] * settings.directions
    if settings.mode == GRU:
        attributes["linear_before_reset"] = 1
    states = states if settings.mode == LSTM else states[:1]
    inputs = [x, *weights, lengths, *states]
    names = graph.node(_OP_TYPES[settings.mode], inputs, 1 + len(states), **attributes)
    y, *last = (Wire(name, x.dtype) for name in names)
    return [graph.reshape(graph.add("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1]), *last]

"""LSTM, GRU and RNN."""

from collections.abc import Callable

import numpy as np

from singa import autograd
from singa.autograd.recurrent_stack import RnnSettings
from singa.errors import ArgumentError
from singa.sonnx.importers.registry import imports
from singa.sonnx.recurrence import GATES, GRU, LSTM, RELU, TANH, Recurrence
from singa.sonnx.values import Value, reshaped
from singa.tensor import Tensor

_DIRECTIONS = "forward", "reverse", "bidirectional"


def _importer(usual_cell: int) -> Callable[..., list[Value]]:
    def run(
        x: Value,
        w: Value,
        r: Value,
        b: Value | None = None,
        lengths: Value | None = None,
        h: Value | None = None,
        c: Value | None = None,
        *,
        direction: str,
        hidden_size: int | None = None,
        layout: int = 0,
        activations: list[bytes] | None = None,
    ) -> list[Value]:
        cell = RELU if activations and activations[0] == b"Relu" else usual_cell
        if len(x.shape) != 3 or len(r.shape) != 3:
            raise ArgumentError("X and R must have three axes")
        count, width = 1 + (direction == "bidirectional"), hidden_size or r.shape[2]
        rows = len(GATES[cell]) * width
        for role, given, due in (
            ("W", w, (count, rows, x.shape[2])),
            ("R", r, (count, rows, width)),
            ("B", b, (count, 2 * rows)),
        ):
            if given and given.shape != due:
                raise ArgumentError(f"{role} must have shape {due}")

        def time_major(each: Tensor) -> Tensor:
            return autograd.transpose(each, (1, 0, 2)) if layout else each

        def zeros(*shape: int) -> Tensor:
            return Tensor(shape, x.tensor.device, requires_grad=False)

        steps = time_major(x.tensor)
        weights = [w.tensor, r.tensor, b.tensor if b else zeros(count, 2 * rows)]
        states = [time_major(s.tensor) if s else None for s in (h, c)]
        if direction == "reverse":  # Our cells go backwards only as the second of two.
            weights = [autograd.cat([each, each]) for each in weights]
            states = [each and autograd.cat([each, each]) for each in states]
        settings = RnnSettings(x.shape[2], width, cell, bidirectional=direction != "forward")
        y, *last = Recurrence(settings)(
            steps,
            *(each or zeros(*settings.state_shape(steps.shape[1])) for each in states),
            _flat(settings, *weights),
            *([lengths.tensor] if lengths else []),
        )
        y = autograd.reshape(y, (0, 0, settings.directions, width))
        if direction == "reverse":
            y, last = autograd.gather(y, 2, [1]), [autograd.gather(each, 0, [1]) for each in last]
        y = autograd.transpose(y, (1, 0, 2, 3) if layout else (0, 2, 1, 3))
        return [x.with_tensor(each) for each in (y, *map(time_major, last))]

    return run


def _flat(settings: RnnSettings, w: Tensor, r: Tensor, b: Tensor) -> Tensor:
    """In the order of `RnnSettings.split`."""
    count, width = settings.directions, settings.hidden_size
    rows = (np.array(GATES[settings.mode])[:, None] * width + np.arange(width)).ravel()
    matrices = autograd.cat([autograd.flatten(autograd.gather(m, 1, rows)) for m in (w, r)], 1)
    biases = autograd.gather(reshaped(b, (count, 2, rows.size)), 2, rows)
    return autograd.cat([autograd.reshape(each, (-1,)) for each in (matrices, biases)])


def _in_each_direction(*names: bytes) -> tuple[list[bytes], list[bytes]]:
    return [*names], [*names, *names]


imports(
    "LSTM",
    direction=_DIRECTIONS,
    activations=_in_each_direction(b"Sigmoid", b"Tanh", b"Tanh"),
    input_forget=(0,),
)(_importer(LSTM))
imports(
    "GRU",
    direction=_DIRECTIONS,
    activations=_in_each_direction(b"Sigmoid", b"Tanh"),
    linear_before_reset=(1,),
)(_importer(GRU))
imports(
    "RNN",
    direction=_DIRECTIONS,
    activations=(*_in_each_direction(b"Tanh"), *_in_each_direction(b"Relu")),
)(_importer(TANH))

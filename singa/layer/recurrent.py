"""Recurrent layers: RNN and LSTM over lists of steps, and the stacked CudnnRNN over one tensor."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from singa import autograd
from singa.autograd.lstm import LstmSequence, lstm_step
from singa.autograd.recurrent import _RNN
from singa.autograd.recurrent_stack import RnnSettings
from singa.device import get_default_device
from singa.errors import ArgumentError
from singa.layer.arguments import at_least
from singa.layer.base import new_parameter
from singa.layer.settings import BuiltIn
from singa.ops import checks
from singa.tensor import Tensor

_GATES = "ifog"
_MODES = {"relu": 0, "tanh": 1, "vanilla": 1, "lstm": 2, "gru": 3}


class RNN_Base(BuiltIn):
    """One layer in one direction, over a list of (batch, input_size) tensors."""

    input_size: int
    hidden_size: int

    def step_forward(self, *args: Any, **kwargs: Any) -> Any:
        """One time step."""
        raise NotImplementedError(f"{type(self).__name__} has no step_forward")

    def _set_sizes(self, input_size: int, hidden_size: int) -> None:
        self.input_size = at_least(1, f"{type(self).__name__}: input_size", input_size)
        self.hidden_size = at_least(1, f"{type(self).__name__}: hidden_size", hidden_size)

    def _warn_if_ignoring(self, **changed: object) -> None:
        if ignored := [name for name, differs in changed.items() if differs]:
            warnings.warn(
                f"{type(self).__name__} ignores {' and '.join(ignored)}, as SINGA's does;"
                " layer.CudnnRNN honours such settings, on any device",
                stacklevel=3,
            )

    def _steps(self, xs: Iterable[Tensor]) -> list[Tensor]:
        what = type(self).__name__
        if isinstance(xs, Tensor) or not (steps := list(xs)):
            raise ArgumentError(f"{what} takes a list of one or more Tensors, one for each step")
        for index, x in enumerate(steps):
            if self._channels(x, 2) != self.input_size or x.shape != steps[0].shape:
                due = steps[0].shape[0], self.input_size
                raise ArgumentError(f"{what}: step {index} must have shape {due}, not {x.shape}")
        return steps


class RNN(RNN_Base):
    """h = f(x @ Wx + h @ Wh + b). A call gives each step's h, and the last."""

    parameter_names = "Wx", "Wh", "b"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ArgumentError(f"RNN: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        self._set_sizes(input_size, hidden_size)
        self._warn_if_ignoring(
            num_layers=num_layers != 1,
            bias=not bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
        )
        self.nonlinearity = nonlinearity
        device, width = get_default_device(), self.hidden_size
        self.Wx = new_parameter("Wx", (self.input_size, width), device).gaussian(0, 1)
        self.Wh = new_parameter("Wh", (width, width), device).gaussian(0, 1)
        self.b = new_parameter("b", (width,), device)

    @property
    def params(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.Wx, self.Wh, self.b

    def forward(self, xs: Iterable[Tensor], h0: Tensor) -> tuple[list[Tensor], Tensor]:
        steps, outputs, h = self._steps(xs), [], h0
        self._follow(steps[0], *self.params)
        for x in steps:
            h = self.step_forward(x, h, *self.params)
            outputs.append(h)
        return outputs, h

    def step_forward(self, x: Tensor, h: Tensor, Wx: Tensor, Wh: Tensor, b: Tensor) -> Tensor:
        total = autograd.add(autograd.add_bias(autograd.matmul(x, Wx), b), autograd.matmul(h, Wh))
        return autograd.tanh(total) if self.nonlinearity == "tanh" else autograd.relu(total)


def _by_gate(kind: str) -> property:
    return property(lambda self: [getattr(self, f"{kind}_{gate}") for gate in _GATES])


class LSTM(RNN_Base):
    """A call on `(xs, (h0, c0))` gives each step's h, the last h and the last c.

    Each gate of i, f, o and g has its own parameters: `Wx_i`, `Wh_i`, `Bx_i`, `Bh_i` and so on.
    """

    parameter_names = tuple(
        f"{kind}_{gate}" for kind in ("Wx", "Wh", "Bx", "Bh") for gate in _GATES
    )
    Wx, Wh, Bx, Bh = _by_gate("Wx"), _by_gate("Wh"), _by_gate("Bx"), _by_gate("Bh")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        nonlinearity: str = "tanh",
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
    ) -> None:
        self._set_sizes(input_size, hidden_size)
        self._warn_if_ignoring(
            num_layers=num_layers != 1,
            bias=not bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            nonlinearity=nonlinearity != "tanh",
        )
        self.nonlinearity = nonlinearity
        device, width = get_default_device(), self.hidden_size
        shapes = {"Wx": (self.input_size, width), "Wh": (width, width)}
        for name in self.parameter_names:
            parameter = new_parameter(name, shapes.get(name[:2], (width,)), device)
            setattr(self, name, parameter.gaussian(0, 0.01) if name[:2] in shapes else parameter)

    @property
    def params(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.parameter_names]

    def forward(
        self, xs: Iterable[Tensor], h0_c0: Sequence[Tensor]
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        if not isinstance(h0_c0, Sequence) or len(h0_c0) != 2:
            raise ArgumentError("LSTM: the second argument must be the pair (h0, c0)")
        steps, outputs, (h, c) = self._steps(xs), [], h0_c0
        self._follow(steps[0], *self.params)
        others = h, c, *self.Wx, *self.Wh, *self.Bx, *self.Bh
        is_ours = getattr(self.step_forward, "__func__", None) is _LSTM_STEP
        if is_ours and LstmSequence.suits(steps, others):
            *outputs, c = LstmSequence()(*steps, *others)
            return outputs, outputs[-1], c
        for x in steps:
            h, c = self.step_forward(x, h, c)
            outputs.append(h)
        return outputs, h, c

    def step_forward(
        self,
        x: Tensor,
        h: Tensor,
        c: Tensor,
        Wx: Sequence[Tensor] | None = None,
        Wh: Sequence[Tensor] | None = None,
        Bx: Sequence[Tensor] | None = None,
        Bh: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        return lstm_step(x, h, c, Wx or self.Wx, Wh or self.Wh, Bx or self.Bx, Bh or self.Bh)


_LSTM_STEP = LSTM.step_forward  # A program may replace it, and must then have it called.


class CudnnRNN(BuiltIn):
    """A stack with cuDNN's equations and its one flat `W`, on any device.

    `rnn_mode` chooses the cell; `activation` has no effect. hx and cx are
    (num_layers * directions, batch, hidden_size), and zero by default.
    """

    parameter_names = ("W",)
    _sizes = "hidden_size", "num_layers", "bias", "dropout", "bidirectional", "rnn_mode"
    W: Tensor
    handle: RnnSettings

    def __init__(
        self,
        hidden_size: int,
        activation: str = "tanh",
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0,
        bidirectional: bool = False,
        rnn_mode: str = "lstm",
        use_mask: bool = False,
        return_sequences: bool = True,
    ) -> None:
        if rnn_mode not in _MODES:
            raise ArgumentError(
                f"CudnnRNN: rnn_mode must be one of {', '.join(_MODES)}, not {rnn_mode!r}"
            )
        if not 0 <= checks.number("CudnnRNN", "dropout", dropout) < 1:
            raise ArgumentError(f"CudnnRNN: dropout must be from 0 to below 1, not {dropout!r}")
        if activation not in ("tanh", rnn_mode):
            message = f"CudnnRNN ignores activation={activation!r}, as SINGA's does; use rnn_mode"
            warnings.warn(message, stacklevel=2)
        self.hidden_size = at_least(1, "CudnnRNN: hidden_size", hidden_size)
        self.num_layers = at_least(1, "CudnnRNN: num_layers", num_layers)
        self.activation = activation
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = dropout
        self.bidirectional = bidirectional
        self.rnn_mode = rnn_mode
        self.use_mask = use_mask
        self.return_sequences = return_sequences

    def initialize(
        self,
        x: Tensor,
        hx: Tensor | None = None,
        cx: Tensor | None = None,
        seq_lengths: Tensor | None = None,
    ) -> None:
        self._channels(x, 3)
        self.input_size = x.shape[2]
        self.handle = RnnSettings(
            self.input_size,
            self.hidden_size,
            _MODES[self.rnn_mode],
            self.num_layers,
            self.bias,
            self.dropout,
            self.bidirectional,
        )
        bound = 1 / math.sqrt(self.hidden_size)
        self.W = new_parameter("W", (self.handle.weights_size,), x.device).uniform(-bound, bound)

    def forward(
        self,
        x: Tensor,
        hx: Tensor | None = None,
        cx: Tensor | None = None,
        seq_lengths: Tensor | None = None,
    ) -> Tensor:
        self._channels(x, 3)
        self._follow(x, self.W)
        if seq_lengths is not None and not self.use_mask:
            warnings.warn("CudnnRNN ignores seq_lengths without use_mask=True", stacklevel=1)
        dims = self.handle.state_shape(x.shape[0 if self.batch_first else 1])
        hx, cx = (
            Tensor(dims, x.device, x.dtype, requires_grad=False) if state is None else state
            for state in (hx, cx)
        )
        run = _RNN(self.handle, self.return_sequences, self.use_mask, seq_lengths, self.batch_first)
        return run(x, hx, cx, self.W)[0]

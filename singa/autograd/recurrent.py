"""The operator behind `layer.CudnnRNN`. Despite that name, it runs on every device."""

from singa._core import mode
from singa._core.tensor import Tensor as Raw
from singa.autograd.operator import Builtin
from singa.autograd.recurrent_stack import RnnSettings, Unrolling
from singa.errors import ArgumentError
from singa.ops import checks
from singa.tensor import Tensor, unwrap

__all__ = ["_RNN"]


class _RNN(Builtin):
    """Takes (x, hx, cx, w), and gives the top layer's output at every step or only the last.

    x is (steps, batch, features), or with `batch_first` (batch, steps, features).
    """

    def __init__(
        self,
        handle: RnnSettings,
        return_sequences: bool = False,
        use_mask: bool = False,
        seq_lengths: Tensor | Raw | None = None,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(handle, RnnSettings):
            raise ArgumentError(f"rnn: expected a CudnnRNNHandle, not {type(handle).__name__}")
        if use_mask and not isinstance(seq_lengths, Tensor | Raw):
            raise ArgumentError(
                f"rnn: use_mask needs seq_lengths as a Tensor, not {type(seq_lengths).__name__}"
            )
        self.handle = handle
        self.return_sequences = return_sequences
        self.use_mask = use_mask
        self.seq_lengths = seq_lengths
        self.batch_first = batch_first

    def forward(self, x: Raw, hx: Raw, cx: Raw, w: Raw) -> Raw:
        checks.rank("rnn", "input", x, 3)
        lengths = unwrap(self.seq_lengths) if self.use_mask else None
        drops = bool(self.handle.dropout) and mode.trains()
        run = Unrolling(self.handle, self._swapped(x), hx, cx, w, lengths, drops, mode.keeps())
        self.save(run, w)  # The run reads w again, so a write to it must be noticed.
        y = self._swapped(run.y) if self.return_sequences else _last_step(run.y).Clone()
        self.output_shape = y.dims
        return y

    def backward(self, dy: Raw) -> tuple[Raw, Raw, Raw, Raw]:
        run, _ = self.saved
        checks.gradient_of("rnn", dy, self.output_shape, run.y)
        if self.return_sequences:
            every_step = self._swapped(dy)
        else:
            every_step = Raw(run.y.dims, dy.device(), dy.dtype)
            _last_step(every_step).CopyData(dy)
        dx, dhx, dcx, dw = run.gradients(every_step)
        return self._swapped(dx), dhx, dcx, dw

    def _swapped(self, sequences: Raw) -> Raw:
        """From the caller's order of the axes to time-major, or back."""
        if not self.batch_first:
            return sequences
        view = sequences.permuted((1, 0, 2))
        return view.reshaped(view.dims)


def _last_step(sequences: Raw) -> Raw:
    steps, batch, width = sequences.dims
    return sequences.window((steps - 1) * batch * width, (batch, width))

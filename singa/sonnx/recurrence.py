"""ONNX's recurrent operators, on the cells of `layer.CudnnRNN`."""

from singa._core import mode
from singa._core.tensor import Tensor as Raw
from singa.autograd.operator import Builtin
from singa.autograd.recurrent_stack import RnnSettings, Unrolling

RELU, TANH, LSTM, GRU = range(4)
GATES = {RELU: [0], TANH: [0], LSTM: [0, 2, 3, 1], GRU: [1, 0, 2]}
"""For each of our cells, where ONNX has each of its gates."""


class Recurrence(Builtin):
    """From time-major x, h, c, the flat weights and perhaps the lengths, to y and the last h, c."""

    what = "recurrence"

    def __init__(self, handle: RnnSettings) -> None:
        super().__init__()
        self.handle = handle

    def forward(
        self, x: Raw, h: Raw, c: Raw, w: Raw, lengths: Raw | None = None
    ) -> tuple[Raw, Raw, Raw]:
        run = Unrolling(self.handle, x, h, c, w, lengths, False, mode.keeps())
        self.has_lengths = lengths is not None
        self.save(run, w)  # The run reads w again, so a write to it must be noticed.
        return run.y, run.hy, run.cy

    def backward(self, *dys: Raw) -> tuple[Raw | None, ...]:
        run, _ = self.saved
        gradients = run.gradients(*(self.checked(dy, index) for index, dy in enumerate(dys)))
        return *gradients, *[None] * self.has_lengths

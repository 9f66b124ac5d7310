"""`singa_wrap`'s recurrent calls, on raw time-major tensors. They run on every device.

The calls follow cuDNN's protocol, forward, then backward for x, then backward for W, and the
handle carries what each leaves for the next.
"""

from singa._core.tensor import Tensor as Raw
from singa.autograd.recurrent_stack import RnnSettings, Unrolling
from singa.errors import ArgumentError, GraphError
from singa.ops import checks

__all__ = [
    "CudnnRNNHandle", "GpuRNNBackwardW", "GpuRNNBackwardWEx", "GpuRNNBackwardx",
    "GpuRNNBackwardxEx", "GpuRNNForwardInference", "GpuRNNForwardInferenceEx",
    "GpuRNNForwardTraining", "GpuRNNForwardTrainingEx",
]  # fmt: skip

_Three = tuple[Raw, Raw, Raw]


class CudnnRNNHandle(RnnSettings):
    """For inputs like x: (steps, batch, features). The modes are relu, tanh, LSTM and GRU."""

    def __init__(
        self,
        x: Raw,
        hidden_size: int,
        mode: int = 0,
        num_layers: int = 1,
        bias: int = 1,
        dropout: float = 0,
        bidirectional: int = 0,
    ) -> None:
        _require_raw("CudnnRNNHandle", x)
        checks.rank("CudnnRNNHandle", "input", x, 3)
        self.seq_length, self.batch_size, features = x.dims
        super().__init__(
            features, hidden_size, mode, num_layers, bool(bias), dropout, bool(bidirectional)
        )
        self.example = Raw(x)
        self.last_run: Unrolling | None = None
        self.last_dw: Raw | None = None


def GpuRNNForwardInferenceEx(
    x: Raw, hx: Raw, cx: Raw, W: Raw, seq_lengths: Raw | None, h: CudnnRNNHandle
) -> _Three:
    run = _unroll(x, hx, cx, W, seq_lengths, h, training=False)
    return run.y, _padded(run.hy, hx), _padded(run.cy, cx)


def GpuRNNForwardTrainingEx(
    x: Raw, hx: Raw, cx: Raw, W: Raw, seq_lengths: Raw | None, h: CudnnRNNHandle
) -> _Three:
    run = _unroll(x, hx, cx, W, seq_lengths, h, training=True)
    h.last_run, h.last_dw = run, None
    return Raw(run.y), _padded(run.hy, hx), _padded(run.cy, cx)


def GpuRNNBackwardxEx(
    y: Raw,
    dy: Raw,
    dhy: Raw,
    dcy: Raw,
    W: Raw,
    hx: Raw,
    cx: Raw,
    seq_lengths: Raw | None,
    h: CudnnRNNHandle,
) -> _Three:
    """Of the last training run, or if there was none, of one on the x that made the handle."""
    _require_raw("rnn", dy, dhy, dcy, hx, cx)
    run = h.last_run or _unroll(h.example, hx, cx, W, seq_lengths, h, training=True)
    dx, dhx, dcx, h.last_dw = run.gradients(dy, _used(dhy, h), _used(dcy, h))
    return dx, _padded(dhx, hx), _padded(dcx, cx)


def GpuRNNBackwardWEx(x: Raw, hx: Raw, y: Raw, seq_lengths: Raw | None, h: CudnnRNNHandle) -> Raw:
    if h.last_dw is None:
        raise GraphError("GpuRNNBackwardW: call GpuRNNBackwardx with this handle first")
    return h.last_dw.Clone()


def GpuRNNForwardInference(x: Raw, hx: Raw, cx: Raw, W: Raw, h: CudnnRNNHandle) -> _Three:
    return GpuRNNForwardInferenceEx(x, hx, cx, W, None, h)


def GpuRNNForwardTraining(x: Raw, hx: Raw, cx: Raw, W: Raw, h: CudnnRNNHandle) -> _Three:
    return GpuRNNForwardTrainingEx(x, hx, cx, W, None, h)


def GpuRNNBackwardx(
    y: Raw, dy: Raw, dhy: Raw, dcy: Raw, W: Raw, hx: Raw, cx: Raw, h: CudnnRNNHandle
) -> _Three:
    return GpuRNNBackwardxEx(y, dy, dhy, dcy, W, hx, cx, None, h)


def GpuRNNBackwardW(x: Raw, hx: Raw, y: Raw, h: CudnnRNNHandle) -> Raw:
    return GpuRNNBackwardWEx(x, hx, y, None, h)


def _require_raw(what: str, *tensors: object) -> None:
    for each in tensors:
        if not isinstance(each, Raw):
            raise ArgumentError(f"{what} takes raw tensors (`t.data`), not {type(each).__name__}")


def _unroll(
    x: Raw, hx: Raw, cx: Raw, w: Raw, lengths: Raw | None, h: CudnnRNNHandle, training: bool
) -> Unrolling:
    _require_raw("rnn", x, hx, cx, w, *([] if lengths is None else [lengths]))
    return Unrolling(h, x, _used(hx, h), _used(cx, h), w, lengths, training, training)


def _used(state: Raw, h: CudnnRNNHandle) -> Raw:
    """cuDNN reads the states that its layers have, and no more."""
    count = h.num_layers * h.directions
    if len(state.dims) != 3 or state.dims[0] <= count:
        return state
    return state.as_row_major().window(0, (count, *state.dims[1:]))


def _padded(state: Raw, like: Raw) -> Raw:
    result = Raw(like.dims, state.device(), state.dtype)
    result.window(0, state.dims).CopyData(state)
    return result

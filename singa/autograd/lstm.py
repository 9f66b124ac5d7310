"""`layer.LSTM`'s equations: a step made of other operators, and a whole sequence as one."""

from collections.abc import Iterable, Sequence

from singa._core import mode
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kInt
from singa.autograd.activation import sigmoid
from singa.autograd.arithmetic import add, mul
from singa.autograd.linalg import add_bias, matmul
from singa.autograd.operator import Builtin, Node, Origin
from singa.autograd.pointwise import tanh
from singa.backend.cpu import CpuBackend, lstm
from singa.tensor import Tensor, from_raw_tensor

PARAMETERS = 16
"""Wx, Wh, Bx and Bh, each for the gates i, f, o and g."""


def lstm_step(
    x: Tensor, h: Tensor, c: Tensor,
    Wx: Sequence[Tensor], Wh: Sequence[Tensor], Bx: Sequence[Tensor], Bh: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    i, f, o, g = (
        add(add_bias(matmul(x, wx), bx), add_bias(matmul(h, wh), bh))
        for wx, bx, wh, bh in zip(Wx, Bx, Wh, Bh, strict=True)
    )
    c = add(mul(sigmoid(f), c), mul(sigmoid(i), tanh(g)))
    return mul(sigmoid(o), tanh(c)), c


class LstmSequence(Builtin):
    """Takes each step's x, h0, c0 and the parameters, and gives each step's h and the last c."""

    what = "lstm"
    _unrolled: list[Origin] | None = None

    @staticmethod
    def suits(xs: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
        """Otherwise the steps are taken one by one, and broadcast, convert or say what is wrong.

        The xs have one shape.
        """
        first = xs[0].data
        if not (isinstance(first.backend, CpuBackend) and first.size and first.dtype != kInt):
            return False
        if not all(isinstance(each, Tensor) and each.data.size for each in others):
            return False
        (batch, inputs), width = first.dims, others[0].shape[-1]
        due = [(batch, width)] * 2 + [(inputs, width)] * 4 + [(width, width)] * 4 + [(width,)] * 8
        kinds = {(each.data.backend, each.data.dtype) for each in (*xs, *others)}
        alike = len(kinds) == 1 and [each.data.dims for each in others] == due
        return alike and lstm.pays(len(xs), inputs, width)

    def forward(self, *inputs: Raw) -> list[Raw]:
        *xs, h0, c0 = inputs[:-PARAMETERS]
        outputs, kept = lstm.forward(xs, h0, c0, inputs[-PARAMETERS:])
        self.save(kept)
        return outputs

    def backward(self, *gradients: Raw) -> list[Raw | None]:
        *dys, dc = map(self.checked, gradients, range(len(gradients)))
        wanted = list(map(self.wants, range(len(dys) + 2 + PARAMETERS)))
        of_inputs, of_parameters = any(wanted[: len(dys)]), any(wanted[-PARAMETERS:])
        return lstm.backward(self.saved[0], dys, dc, of_inputs, of_parameters)

    def unrolled(self, call: Node, inputs: Iterable[Origin | Tensor]) -> list[Origin]:
        """The outputs of this call as if `lstm_step` had made them from these sources.

        An export needs only their history, so what was computed is stood in for by any values.
        """
        if self._unrolled is None:
            _, backend, dtype = call.outputs[0]
            tensors = []
            for edge, source in zip(call.edges, inputs, strict=True):
                if not isinstance(source, Tensor):
                    origin, source = source, from_raw_tensor(empty(backend, edge.dims, dtype))
                    source.origin = origin
                tensors.append(source)
            (*xs, h, c), parameters, outputs = tensors[:-PARAMETERS], tensors[-PARAMETERS:], []
            with mode.record():
                for x in xs:
                    h, c = lstm_step(x, h, c, *(parameters[i : i + 4] for i in (0, 4, 8, 12)))
                    outputs.append(h.origin)
            self._unrolled = [*outputs, c.origin]
        return self._unrolled

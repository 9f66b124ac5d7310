"""A convolution's three passes on a GPU, with all that its shapes decide worked out once."""

from singa._core.operands cimport activation, packed, published
from singa._core.tensor cimport FLOAT32, Tensor, result_for

from singa._core import cudnn
from singa._core.operands import is_aligned


cdef class Passes:
    """The tensors that these take may have any layout. A pass's plan is made when it first runs."""

    cdef readonly object backend, window
    cdef readonly tuple x_dims, w_dims, y_dims
    cdef readonly bint bf16
    cdef str precision
    cdef list plans

    def __init__(self, backend, tuple x_dims, tuple w_dims, window):
        self.backend, self.x_dims, self.w_dims, self.window = backend, x_dims, w_dims, window
        self.y_dims = window.output_shape(x_dims, w_dims[0])
        self.precision, self.bf16 = backend.precision, backend.mixed
        self.plans = [None] * 3

    cpdef run(self, direction, Tensor x, Tensor w, Tensor y):
        """One pass, over tensors that are `packed` already."""
        plan = self.plans[direction]
        if plan is None:
            plan = self.plans[direction] = cudnn.Convolution(
                self.backend.cudnn, direction, self.x_dims, self.w_dims, self.y_dims, self.window,
                self.precision,
            )
        plan(x, w, y)

    def forward(self, Tensor x not None, Tensor w not None):
        cdef Tensor y = activation(self.backend, self.y_dims, self.bf16)
        self.run(cudnn.FORWARD, packed(x, self.bf16), packed(w, self.bf16), y)
        return published(y)

    def input_grad(self, Tensor dy not None, Tensor w not None):
        cdef Tensor dx = activation(self.backend, self.x_dims, self.bf16)
        self.run(cudnn.INPUT_GRAD, dx, packed(w, self.bf16), packed(dy, self.bf16))
        return published(dx)

    def weight_grad(self, Tensor dy not None, Tensor x not None, Tensor out):
        dy = packed(dy, self.bf16)
        cdef Tensor dw = result_for(self.backend, self.w_dims, FLOAT32, out), result = dw
        # Asking cuDNN for float32 from bfloat16 inputs takes nearly twice as long.
        if self.bf16 or not is_aligned(dw):
            result = activation(self.backend, self.w_dims, self.bf16)
        self.run(cudnn.WEIGHT_GRAD, packed(x, self.bf16), result, dy)
        if not self.bf16:
            return result
        self.backend.convert(dw, result)
        return dw

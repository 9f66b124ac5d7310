"""Matrix products on the host. The way follows from the shapes and the CPU, never from timings."""

import numpy as np

from singa._core import dnnl, products
from singa._core.tensor import Tensor as Raw
from singa.backend.cpu.convolution import team

SMALL_PRODUCT = 1 << 18
"""Programs expect NumPy's rounding, and below this its BLAS sums in another order than oneDNN.
Products with a transposed factor, as in a backward pass, stay with oneDNN, which starts sooner."""

_LEAST_LENGTH = 128  # Of all three sides, for packing both factors to pay.


def multiply_matrices(a: Raw, b: Raw, out: Raw) -> None:
    multiplications = out.size * a.dims[1]
    if multiplications < SMALL_PRODUCT and a.strides[1] == b.strides[1] == 1:
        with np.errstate(all="ignore"):
            np.matmul(a.read(), b.read(), out=out.write())
    elif products.VECTOR_WIDTHS == (8,) and min(*a.dims, *b.dims) >= _LEAST_LENGTH:
        multiply_batches(a, b, out)  # With AVX2 alone, it is ahead of oneDNN.
    else:
        dnnl.matmul(a, b, out, team(multiplications))


def multiply_batches(a: Raw, b: Raw, out: Raw) -> None:
    products.multiply(a, b, out, products.VECTOR_WIDTHS[0], team(out.size * a.dims[-1]))

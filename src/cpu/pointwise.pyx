# cython: boundscheck=False, wraparound=False, cdivision=True
"""Smooth functions of each element of a float32 tensor, and their gradients.

The formulas are in elementary.h. No result depends on the number of threads or the vector width.
"""

from cython.parallel cimport prange

from singa._core.tensor cimport Tensor
from singa._core.threaded cimport CHUNK, team, wide

cdef extern from "singa/elementary.h" nogil:
    float singa_exp(float)
    float singa_decay(float)
    float singa_erf(float)
    float singa_tanh(float)
    float singa_sigmoid(float)
    float singa_gate(float)
    float singa_tanh_gate(float)
    float singa_gelu(float)
    float singa_gelu_slope(float)
    float singa_gelu_tanh_slope(float)
    float singa_silu_slope(float)

cdef extern from "singa/prefetch.h" nogil:
    void prefetch "singa_prefetch"(const float*, long)

cdef enum Function:
    EXP, ERF, TANH, SIGMOID, GELU, GELU_TANH, SILU

cdef enum:
    SPAN = 128  # Elements between prefetches.

FUNCTIONS = {
    "exp": EXP, "erf": ERF, "tanh": TANH, "sigmoid": SIGMOID, "gelu": GELU, "gelu_tanh": GELU_TANH,
    "silu": SILU,
}


cdef wide values(Function function, const float* x, float* y, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    if function == EXP:
        for i in range(size):
            y[i] = singa_exp(x[i])
    elif function == ERF:
        for i in range(size):
            y[i] = singa_erf(x[i])
    elif function == TANH:
        for i in range(size):
            y[i] = singa_tanh(x[i])
    elif function == SIGMOID:
        for i in range(size):
            y[i] = singa_sigmoid(x[i])
    elif function == GELU:
        for i in range(size):
            y[i] = singa_gelu(x[i])
    elif function == GELU_TANH:
        for i in range(size):
            y[i] = x[i] * singa_tanh_gate(x[i])
    else:
        for i in range(size):
            y[i] = x[i] * singa_gate(x[i])


cdef wide gradients(
    Function function, const float* dy, const float* at, float* dx, Py_ssize_t size
) noexcept nogil:
    cdef Py_ssize_t i
    cdef float one = 1, erf_slope = 1.12837917
    if function == EXP:
        for i in range(size):
            dx[i] = at[i] * dy[i]
    elif function == ERF:
        for i in range(size):
            dx[i] = erf_slope * singa_decay(-at[i] * at[i]) * dy[i]
    elif function == TANH:
        for i in range(size):
            dx[i] = (one - at[i] * at[i]) * dy[i]
    elif function == SIGMOID:
        for i in range(size):
            dx[i] = at[i] * (one - at[i]) * dy[i]
    elif function == GELU:
        for i in range(size):
            dx[i] = singa_gelu_slope(at[i]) * dy[i]
    elif function == GELU_TANH:
        for i in range(size):
            dx[i] = singa_gelu_tanh_slope(at[i]) * dy[i]
    else:
        for i in range(size):
            dx[i] = singa_silu_slope(at[i]) * dy[i]


cdef wide apply_to_chunk(
    Function function, const float* dy, const float* x, const float* bias, Py_ssize_t width,
    float* y, Py_ssize_t at, Py_ssize_t stop,
) noexcept nogil:
    cdef float[SPAN] biased
    cdef const float* source
    cdef const float* row
    cdef Py_ssize_t i, size
    while at < stop:
        source, size = x + at, min(stop - at, <Py_ssize_t>SPAN)
        prefetch(x + at + 4 * SPAN, SPAN)
        prefetch(y + at + 4 * SPAN, SPAN)
        if dy:
            prefetch(dy + at + 4 * SPAN, SPAN)
        if bias:
            row, size = bias + at % width, min(size, width - at % width)
            for i in range(size):
                biased[i] = source[i] + row[i]
            source = biased
        if dy:
            gradients(function, dy + at, source, y + at, size)
        else:
            values(function, source, y + at, size)
        at += size


def apply(str name, Tensor dy, Tensor x, Tensor bias, Tensor y, int threads):
    """y is the function of x + bias or, given dy, its gradient there. All have one layout.

    The bias may be None, and repeats along the memory. For a gradient, x is what the slope takes.
    """
    cdef Function function = FUNCTIONS[name]
    cdef const float* gradient = NULL if dy is None else <float*>dy.read_pointer()
    cdef const float* source = <float*>x.read_pointer()
    cdef const float* row = NULL if bias is None else <float*>bias.read_pointer()
    cdef float* target = <float*>y.write_pointer()
    cdef Py_ssize_t at, size = x.size, width = 0 if bias is None else bias.size
    threads = team(threads, size)
    for at in prange(0, size, <int>CHUNK, nogil=True, num_threads=threads, schedule="guided"):
        apply_to_chunk(function, gradient, source, row, width, target, at, min(at + CHUNK, size))

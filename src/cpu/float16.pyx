# cython: boundscheck=False, wraparound=False, cdivision=True
"""Threaded loops over float16 tensors of one layout. Arithmetic is float32's, rounded once."""

from cython.parallel cimport prange
from libc.stdint cimport uint16_t

from singa._core.tensor cimport FLOAT16, Tensor
from singa._core.threaded cimport CHUNK, team, wide

cdef extern from "singa/half.h" nogil:
    void singa_to_half(const float*, uint16_t*, size_t)
    void singa_widen(const uint16_t*, float*, size_t)

cdef enum:
    SPAN = 1024  # Elements whose float32 copies stay in the first-level cache.

cdef enum Operation:
    ADD, SUBTRACT, MULTIPLY, DIVIDE, RELU, RELU_GRAD

OPERATIONS = {
    "add": ADD, "subtract": SUBTRACT, "multiply": MULTIPLY, "divide": DIVIDE,
    "relu": RELU, "relu_grad": RELU_GRAD,
}


def convert(Tensor source not None, Tensor target not None, int threads):
    """One is float16 and the other float32, and they do not overlap."""
    cdef const void* old = source.read_pointer()
    cdef void* new = target.write_pointer()
    cdef bint widens = source.dtype == FLOAT16
    cdef Py_ssize_t at, count, size = source.size
    for at in prange(0, size, <int>CHUNK, nogil=True, num_threads=team(threads, size)):
        count = min(<Py_ssize_t>CHUNK, size - at)
        if widens:
            singa_widen(<const uint16_t*>old + at, <float*>new + at, count)
        else:
            singa_to_half(<const float*>old + at, <uint16_t*>new + at, count)


cdef inline void fetch(
    const uint16_t* halves, Py_ssize_t at, float number, float* values, Py_ssize_t size
) noexcept nogil:
    cdef Py_ssize_t i
    if halves:
        singa_widen(halves + at, values, size)
    else:
        for i in range(size):
            values[i] = number


cdef wide combine_span(
    Operation op, const uint16_t* left, const uint16_t* right, float number, uint16_t* y,
    Py_ssize_t at, Py_ssize_t size,
) noexcept nogil:
    cdef float a[SPAN]
    cdef float b[SPAN]
    cdef Py_ssize_t i
    fetch(left, at, number, a, size)
    fetch(right, at, number, b, size)
    if op == ADD:
        for i in range(size):
            a[i] += b[i]
    elif op == SUBTRACT:
        for i in range(size):
            a[i] -= b[i]
    elif op == MULTIPLY:
        for i in range(size):
            a[i] *= b[i]
    elif op == DIVIDE:
        for i in range(size):
            a[i] /= b[i]
    elif op == RELU:
        for i in range(size):
            a[i] = b[i] if a[i] < b[i] else a[i]  # Keeps a NaN.
    else:
        for i in range(size):
            a[i] = a[i] if b[i] > 0 else 0
    singa_to_half(a, y + at, size)


cdef const uint16_t* halves_of(operand) except? NULL:
    return <uint16_t*>(<Tensor>operand).read_pointer() if isinstance(operand, Tensor) else NULL


def combine(str name, left, right, Tensor y not None, int threads):
    """One operand may be a number, as ReLU's 0 is. A tensor is y or does not overlap it."""
    cdef Operation op = OPERATIONS[name]
    cdef const uint16_t* a = halves_of(left)
    cdef const uint16_t* b = halves_of(right)
    cdef float number = 0
    if not (a and b):
        number = right if a else left
    cdef uint16_t* result = <uint16_t*>y.write_pointer()
    cdef Py_ssize_t at, size = y.size
    for at in prange(0, size, <int>SPAN, nogil=True, num_threads=team(threads, size)):
        combine_span(op, a, b, number, result, at, min(<Py_ssize_t>SPAN, size - at))

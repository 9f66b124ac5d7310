# cython: boundscheck=False, wraparound=False, cdivision=True
"""The optimizers' updates of dense float32 tensors: one threaded pass over all of them."""

from cython.parallel cimport prange
from libc.math cimport sqrt

from singa._core.memory cimport HostBlock
from singa._core.tensor cimport Tensor
from singa._core.threaded cimport CHUNK, team, wide

cdef extern from "<math.h>" nogil:
    """
    /* GCC vectorises no call that may set errno, which nothing here reads. */
    #if defined(__GNUC__) && !defined(__clang__)
    extern float sqrtf(float) __attribute__((const));
    #endif
    """
    float sqrtf(float)

cdef enum:
    LANES = 32  # Partial sums, so that a sum is vectorised and is the same at any vector width.


cdef struct Rule:
    float lr, weight_decay, shrink, first_keep, first_gain, first_unbias
    float second_keep, second_gain, second_unbias, epsilon, nesterov, grad_scale


cdef struct Span:
    float* value
    const float* gradient
    float* first
    float* second
    Py_ssize_t size


cdef struct Squares:
    const float* values
    Py_ssize_t size
    double total


cdef inline Py_ssize_t chunks_of(Py_ssize_t size) noexcept nogil:
    return (size + CHUNK - 1) // CHUNK


cdef wide sgd_span(Rule rule, Span span) noexcept nogil:
    cdef Py_ssize_t i
    cdef float step, mean
    for i in range(span.size):
        step = span.gradient[i] * rule.grad_scale + rule.weight_decay * span.value[i]
        if span.first:
            mean = rule.first_keep * span.first[i] + rule.first_gain * step
            span.first[i] = mean
            step = step + rule.first_keep * mean if rule.nesterov else mean
        span.value[i] = rule.shrink * span.value[i] - rule.lr * step


cdef wide adaptive_span(Rule rule, Span span) noexcept nogil:
    cdef Py_ssize_t i
    cdef float step, mean, square
    for i in range(span.size):
        step = span.gradient[i] * rule.grad_scale + rule.weight_decay * span.value[i]
        square = rule.second_keep * span.second[i] + rule.second_gain * (step * step)
        span.second[i] = square
        if span.first:
            mean = rule.first_keep * span.first[i] + rule.first_gain * step
            span.first[i] = mean
            step = mean * rule.first_unbias / (sqrtf(square * rule.second_unbias) + rule.epsilon)
        else:
            step = step / sqrtf(square + rule.epsilon)
        span.value[i] = rule.shrink * span.value[i] - rule.lr * step


def step(list updates, settings, int threads):
    """`Updates.step_floats` without clipping."""
    cdef Rule rule = settings._asdict()
    cdef Tensor value, gradient, first, second
    cdef Py_ssize_t at, i = 0, spans = 0, size = 0
    for value, _, _, _ in updates:
        spans += chunks_of(value.size)
        size += value.size
    cdef HostBlock scratch = HostBlock(spans * sizeof(Span))
    cdef Span* table = <Span*>scratch.pointer
    for value, gradient, first, second in updates:
        for at in range(0, value.size, CHUNK):
            table[i].value = <float*>value.write_pointer() + at
            table[i].gradient = <float*>gradient.read_pointer() + at
            table[i].first = NULL if first is None else <float*>first.write_pointer() + at
            table[i].second = NULL if second is None else <float*>second.write_pointer() + at
            table[i].size = min(<Py_ssize_t>CHUNK, value.size - at)
            i += 1
    for i in prange(spans, nogil=True, num_threads=team(threads, size)):
        if table[i].second:
            adaptive_span(rule, table[i])
        else:
            sgd_span(rule, table[i])


cdef wide sum_squares(Squares* span) noexcept nogil:
    cdef double sums[LANES]
    cdef double value
    cdef Py_ssize_t row, lane, rows = span.size // LANES
    for lane in range(LANES):
        value = span.values[rows * LANES + lane] if rows * LANES + lane < span.size else 0
        sums[lane] = value * value
    for row in range(rows):
        for lane in range(LANES):
            value = span.values[row * LANES + lane]
            sums[lane] += value * value
    span.total = 0
    for lane in range(LANES):
        span.total += sums[lane]


def norm(list tensors, Tensor result not None, int threads):
    """The order of the sum depends on the sizes alone, so ranks agree whatever their threads."""
    cdef Tensor each
    cdef Py_ssize_t at, i = 0, spans = 0, size = 0
    cdef double total = 0
    for each in tensors:
        spans += chunks_of(each.size)
        size += each.size
    cdef HostBlock scratch = HostBlock(spans * sizeof(Squares))
    cdef Squares* table = <Squares*>scratch.pointer
    for each in tensors:
        for at in range(0, each.size, CHUNK):
            table[i].values = <float*>each.read_pointer() + at
            table[i].size = min(<Py_ssize_t>CHUNK, each.size - at)
            i += 1
    for i in prange(spans, nogil=True, num_threads=team(threads, size)):
        sum_squares(&table[i])
    for i in range(spans):
        total += table[i].total
    (<float*>result.write_pointer())[0] = <float>sqrt(total)

# cython: boundscheck=False, wraparound=False, cdivision=True
"""The optimizers' updates of dense tensors: one threaded pass over all of them."""

from cython.parallel cimport prange
from libc.math cimport sqrt
from libc.stdint cimport uint16_t

from singa._core.memory cimport HostBlock
from singa._core.tensor cimport FLOAT16, Tensor
from singa._core.threaded cimport CHUNK, team, wide

cdef extern from "<math.h>" nogil:
    """
    /* GCC vectorises no call that may set errno, which nothing here reads. */
    #if defined(__GNUC__) && !defined(__clang__)
    extern float sqrtf(float) __attribute__((const));
    #endif
    """
    float sqrtf(float)

cdef extern from "singa/half.h" nogil:
    void singa_to_half(const float*, uint16_t*, size_t)
    void singa_widen(const uint16_t*, float*, size_t)

cdef enum:
    GRADIENT = 1  # Its place in an update.
    PIECE = 1024  # Of float16, whose float32 copies stay in the first-level cache.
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


cdef struct Chunk:
    # The value, gradient and moments. Each is null, float32 or float16.
    char* parts[4]
    bint is_half[4]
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


cdef void step_chunk(Rule rule, const Chunk* chunk) noexcept nogil:
    cdef float copies[4][PIECE]
    cdef float* parts[4]
    cdef Py_ssize_t i, size, at = 0
    cdef Span span
    cdef bint has_halves = (
        chunk.is_half[0] or chunk.is_half[1] or chunk.is_half[2] or chunk.is_half[3])
    while at < chunk.size:
        size = min(<Py_ssize_t>PIECE, chunk.size - at) if has_halves else chunk.size
        for i in range(4):
            parts[i] = <float*>chunk.parts[i] + at if chunk.parts[i] else NULL
            if chunk.is_half[i]:
                parts[i] = copies[i]
                singa_widen(<uint16_t*>chunk.parts[i] + at, parts[i], size)
        span = Span(parts[0], parts[1], parts[2], parts[3], size)
        if span.second:
            adaptive_span(rule, span)
        else:
            sgd_span(rule, span)
        for i in range(4):
            if chunk.is_half[i] and i != GRADIENT:
                singa_to_half(parts[i], <uint16_t*>chunk.parts[i] + at, size)
        at += size


def step(list updates, settings, int threads):
    """`Updates.step_floats` without clipping."""
    cdef Rule rule = settings._asdict()
    cdef Tensor value, part
    cdef Chunk whole
    cdef Py_ssize_t at, k, i = 0, chunks = 0, size = 0
    for value, _, _, _ in updates:
        chunks += chunks_of(value.size)
        size += value.size
    cdef HostBlock scratch = HostBlock(chunks * sizeof(Chunk))
    cdef Chunk* table = <Chunk*>scratch.pointer
    for update in updates:
        value = update[0]
        for k in range(4):
            part, whole.parts[k] = update[k], NULL
            whole.is_half[k] = part is not None and part.dtype == FLOAT16
            if part is not None:
                whole.parts[k] = <char*>(
                    part.read_pointer() if k == GRADIENT else part.write_pointer())
        for at in range(0, value.size, CHUNK):
            table[i] = whole
            table[i].size = min(<Py_ssize_t>CHUNK, value.size - at)
            for k in range(4):
                if whole.parts[k]:
                    table[i].parts[k] += at * (2 if whole.is_half[k] else 4)
            i += 1
    for i in prange(chunks, nogil=True, num_threads=team(threads, size), schedule="guided"):
        step_chunk(rule, &table[i])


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
    for i in prange(spans, nogil=True, num_threads=team(threads, size), schedule="guided"):
        sum_squares(&table[i])
    for i in range(spans):
        total += table[i].total
    (<float*>result.write_pointer())[0] = <float>sqrt(total)

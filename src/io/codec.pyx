# cython: boundscheck=False, wraparound=False, cdivision=True
"""The host's loops for half-precision and sparse exchange. `transport/codec.py` says what they do.

They run beside backward, on the exchange thread alone. float16 comes as uint16.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint16_t, uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from singa._core.threaded cimport wide

cdef extern from "singa/half.h" nogil:
    uint32_t singa_bits(float)
    float singa_float(uint32_t)
    void singa_to_half(const float*, uint16_t*, size_t)
    void singa_widen(const uint16_t*, float*, size_t)
    void singa_sum_halves(const uint16_t*, size_t, size_t, uint16_t*, size_t)

cdef extern from "singa/magnitudes.h" nogil:
    size_t singa_find_above(const float*, size_t, int32_t, int32_t*)

cdef enum:
    BLOCK = 128
    INFINITE = 0x7f800000
    DIGIT_BITS = 11
    DIGITS = 1 << DIGIT_BITS
    LANES = 2  # Counters for each digit, so that a run of equal values does not wait on one.
    SPAN = 1024
    SAMPLING = 61  # A prime, so that the sample falls on all columns of a matrix.

BLOCK_SIZE = BLOCK


cdef inline int32_t magnitude(float value) noexcept nogil:
    """Ordered as |value| is, with NaN above infinity."""
    return singa_bits(value) & 0x7fffffff


cdef inline float clipped(float value, float limit) noexcept nogil:
    value = limit if value > limit else value
    return -limit if value < -limit else value


cdef inline int exponent_for(float bound) noexcept nogil:
    """Divided by 2 to this power, the bound is from 0.4 to 0.8 of float16's range."""
    return max(<int>(singa_bits(bound * <float>1.25) >> 23), 16) - 142


cdef inline float power_of_two(int exponent) noexcept nogil:
    return singa_float((127 + exponent) << 23)


cdef wide bound_block(const float* values, Py_ssize_t n, float limit, float* bound) noexcept nogil:
    cdef int32_t size, largest = 0
    cdef Py_ssize_t i
    for i in range(n):
        size = magnitude(clipped(values[i], limit))
        size = size if size < INFINITE else 0
        largest = size if size > largest else largest
    bound[0] = singa_float(largest)


cdef wide scale_block(
    const float* values, Py_ssize_t n, float limit, float scale, float* scaled
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        scaled[i] = clipped(values[i], limit) * scale


def find_bounds(const float[::1] values, float limit, float[::1] bounds):
    cdef Py_ssize_t block, size
    with nogil:
        for block in range(bounds.shape[0]):
            size = min(<Py_ssize_t>BLOCK, values.shape[0] - block * BLOCK)
            bound_block(&values[block * BLOCK], size, limit, &bounds[block])


def to_half(const float[::1] values, float limit, const float[::1] bounds, uint16_t[::1] halves):
    cdef Py_ssize_t block, size
    cdef float scale
    cdef float scaled[BLOCK]
    with nogil:
        for block in range(bounds.shape[0]):
            size = min(<Py_ssize_t>BLOCK, values.shape[0] - block * BLOCK)
            scale = power_of_two(-exponent_for(bounds[block]))
            scale_block(&values[block * BLOCK], size, limit, scale, scaled)
            singa_to_half(scaled, &halves[block * BLOCK], size)


def widen(const uint16_t[::1] halves, const float[::1] bounds, float[::1] values):
    cdef Py_ssize_t block, size
    cdef float scale
    cdef float scaled[BLOCK]
    with nogil:
        for block in range(bounds.shape[0]):
            size = min(<Py_ssize_t>BLOCK, values.shape[0] - block * BLOCK)
            scale = power_of_two(exponent_for(bounds[block]))
            singa_widen(&halves[block * BLOCK], scaled, size)
            scale_block(scaled, size, INFINITY, scale, &values[block * BLOCK])


def sum_halves(const uint16_t[:, ::1] terms, uint16_t[::1] total):
    """The sum of the rows, formed in float32."""
    with nogil:
        singa_sum_halves(&terms[0, 0], terms.shape[0], terms.shape[1], &total[0], total.shape[0])


def count(const float[::1] values, int32_t least):
    cdef Py_ssize_t i, found = 0
    with nogil:
        for i in range(values.shape[0]):
            found += magnitude(values[i]) >= least
    return found


def find_cut(const float[::1] values, Py_ssize_t wanted):
    """The `wanted`-th largest magnitude, and how many that equal it are wanted.

    A sample suggests a bar that a few more than the wanted pass, and only those are searched.
    If it has misled, all are.
    """
    cdef Py_ssize_t size = values.shape[0], sampled = size // SAMPLING, found = 0
    cdef Py_ssize_t rank = wanted // SAMPLING * 5 // 4 + 16, room = 2 * rank * SAMPLING
    cdef float* passed = <float*>malloc(room * sizeof(float)) if 2 * room < size else NULL
    cdef int32_t least
    with nogil:
        if passed:
            least = nth_largest(&values[0], sampled, SAMPLING, &rank)
            found = copy_above(&values[0], size, least, passed, room)
        if passed and wanted <= found <= room:
            least = nth_largest(passed, found, 1, &wanted)
        else:
            least = nth_largest(&values[0], size, 1, &wanted)
        free(passed)
    return least, wanted


cdef Py_ssize_t copy_above(
    const float* values, Py_ssize_t size, int32_t bar, float* passed, Py_ssize_t room
) noexcept nogil:
    """Returns how many there are, or some number above `room` if they do not fit."""
    cdef int32_t positions[SPAN]
    cdef Py_ssize_t at = 0, found = 0, here, i
    while at < size:
        here = singa_find_above(values + at, min(<Py_ssize_t>SPAN, size - at), bar, positions)
        if found + here > room:
            return found + here
        for i in range(here):
            passed[found + i] = values[at + positions[i]]
        found += here
        at += SPAN
    return found


cdef int32_t nth_largest(
    const float* values, Py_ssize_t size, Py_ssize_t stride, Py_ssize_t* wanted
) noexcept nogil:
    """It leaves in `wanted` how many that equal the result are wanted.

    It is found a digit at a time, by counting. numpy.partition slows down thirtyfold when most
    values are equal, as the zeros of a gradient are.
    """
    cdef Py_ssize_t counts[DIGITS][LANES]
    cdef Py_ssize_t i, here, _round
    cdef int32_t head, digit, prefix = 0, shift = 3 * DIGIT_BITS
    for _round in range(3):
        shift -= DIGIT_BITS
        memset(counts, 0, sizeof(counts))
        for i in range(size):
            head = magnitude(values[i * stride]) >> shift
            if head >> DIGIT_BITS == prefix:
                counts[head & (DIGITS - 1)][i & (LANES - 1)] += 1
        for digit in range(DIGITS - 1, -1, -1):
            here = 0
            for i in range(<int>LANES):
                here += counts[digit][i]
            if here >= wanted[0]:
                break
            wanted[0] -= here
        prefix = prefix << DIGIT_BITS | digit
    return prefix


def select(
    float[::1] values, float[::1] residual, int32_t least, Py_ssize_t ties, int32_t[::1] pairs
):
    """Selected are the magnitudes above `least`, and the first `ties` that equal it."""
    cdef bint keeps = residual is not None, moves = pairs is not None
    cdef Py_ssize_t at = 0, i, j, size, found, filled = 0, room = pairs.shape[0] if moves else 0
    cdef int32_t candidates[SPAN]
    cdef float span[SPAN]
    with nogil:
        while at < values.shape[0]:
            size = min(<Py_ssize_t>SPAN, values.shape[0] - at)
            memcpy(span, &values[at], size * sizeof(float))
            memset(&values[at], 0, size * sizeof(float))
            found = singa_find_above(span, size, least - (ties > 0), candidates)
            for j in range(found):
                i = candidates[j]
                if magnitude(span[i]) == least:
                    if not ties:
                        continue
                    ties -= 1
                if not moves:
                    values[at + i] = span[i]
                elif filled < room:
                    pairs[filled], pairs[filled + 1] = <int32_t>(at + i), singa_bits(span[i])
                    filled += 2
                span[i] = 0
            if keeps:
                memcpy(&residual[at], span, size * sizeof(float))
            at += size
        for i in range(filled, room):
            pairs[i] = -1


def scatter(const int32_t[::1] pairs, float[::1] values):
    cdef Py_ssize_t i
    with nogil:
        for i in range(0, pairs.shape[0], 2):
            if 0 <= pairs[i] < values.shape[0]:
                values[pairs[i]] += singa_float(pairs[i + 1])

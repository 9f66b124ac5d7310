# cython: boundscheck=False, wraparound=False, cdivision=True
"""The host's loops for half-precision and sparse exchange. singa.dist.codec says what they do.

They run beside backward, on the exchange thread alone. float16 comes as uint16.
"""

from libc.stdint cimport int32_t, uint16_t, uint32_t

cdef extern from "singa/half.h" nogil:
    uint32_t singa_bits(float)
    float singa_float(uint32_t)
    void singa_narrow(const float*, uint16_t*, size_t)
    void singa_widen(const uint16_t*, float*, size_t)
    void singa_sum_halves(const uint16_t*, size_t, size_t, uint16_t*, size_t)

cdef enum:
    BLOCK = 128
    INFINITE = 0x7f800000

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


def find_bounds(const float[::1] values, float limit, float[::1] bounds):
    cdef Py_ssize_t block, i
    cdef int32_t largest, size
    with nogil:
        for block in range(bounds.shape[0]):
            largest = 0
            for i in range(block * BLOCK, min((block + 1) * BLOCK, values.shape[0])):
                size = magnitude(clipped(values[i], limit))
                size = size if size < INFINITE else 0
                largest = size if size > largest else largest
            bounds[block] = singa_float(largest)


def narrow(const float[::1] values, float limit, const float[::1] bounds, uint16_t[::1] halves):
    cdef Py_ssize_t block, i, size
    cdef float scale
    cdef float scaled[BLOCK]
    with nogil:
        for block in range(bounds.shape[0]):
            size = min(<Py_ssize_t>BLOCK, values.shape[0] - block * BLOCK)
            scale = power_of_two(-exponent_for(bounds[block]))
            for i in range(size):
                scaled[i] = clipped(values[block * BLOCK + i], limit) * scale
            singa_narrow(scaled, &halves[block * BLOCK], size)


def widen(const uint16_t[::1] halves, const float[::1] bounds, float[::1] values):
    cdef Py_ssize_t block, i, size
    cdef float scale
    cdef float scaled[BLOCK]
    with nogil:
        for block in range(bounds.shape[0]):
            size = min(<Py_ssize_t>BLOCK, values.shape[0] - block * BLOCK)
            scale = power_of_two(exponent_for(bounds[block]))
            singa_widen(&halves[block * BLOCK], scaled, size)
            for i in range(size):
                values[block * BLOCK + i] = scaled[i] * scale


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


def select(
    float[::1] values, float[::1] residual, int32_t least, Py_ssize_t ties, int32_t[::1] pairs
):
    """Selected are the magnitudes above `least`, and the first `ties` that equal it."""
    cdef bint keeps = residual is not None, moves = pairs is not None
    cdef Py_ssize_t i, filled = 0, room = pairs.shape[0] if moves else 0
    cdef float value
    cdef int32_t size
    with nogil:
        for i in range(values.shape[0]):
            value = values[i]
            size = magnitude(value)
            values[i] = 0
            if size >= least and (size > least or ties > 0):
                ties -= size == least
                if not moves:
                    values[i] = value
                elif filled < room:
                    pairs[filled], pairs[filled + 1] = <int32_t>i, <int32_t>singa_bits(value)
                    filled += 2
                value = 0
            if keeps:
                residual[i] = value
        for i in range(filled, room):
            pairs[i] = -1


def scatter(const int32_t[::1] pairs, float[::1] values):
    cdef Py_ssize_t i
    with nogil:
        for i in range(0, pairs.shape[0], 2):
            if 0 <= pairs[i] < values.shape[0]:
                values[pairs[i]] += singa_float(pairs[i + 1])

# cython: boundscheck=False, wraparound=False, cdivision=True
"""Batch norm over float32 rows of channels, which is what a channels-last image is.

Sums are in double, over blocks of rows that are fixed by the shape alone and added in order. So
no result depends on the number of threads, or on the vector width.
"""

from cython.parallel cimport prange
from libc.math cimport sqrt
from libc.string cimport memset

from singa._core.memory cimport HostBlock
from singa._core.tensor cimport Tensor
from singa._core.threaded cimport CHUNK, team, wide


cdef inline Py_ssize_t rows_per_block(Py_ssize_t width) noexcept nogil:
    return max(<Py_ssize_t>64, CHUNK // width)


cdef wide sum_block(
    const float* x, const float* dy, const float* centre, double* first, double* second,
    Py_ssize_t rows, Py_ssize_t width,
) noexcept nogil:
    """With d = x - centre: the sums of dy and dy * d, or without `dy` those of d and d * d."""
    cdef Py_ssize_t c, _row
    cdef double d, weight
    memset(first, 0, width * sizeof(double))
    memset(second, 0, width * sizeof(double))
    for _row in range(rows):
        if dy:
            for c in range(width):
                weight = dy[c]
                first[c] += weight
                second[c] += weight * (x[c] - centre[c])
            dy += width
        else:
            for c in range(width):
                d = x[c] - centre[c]
                first[c] += d
                second[c] += d * d
        x += width


cdef HostBlock sum_channels(
    const float* x, const float* dy, const float* centre, Py_ssize_t rows, Py_ssize_t width,
    int threads,
):
    """The two sums of `sum_block` over all rows, one after the other."""
    cdef Py_ssize_t block, c, at, per_block = rows_per_block(width)
    cdef Py_ssize_t blocks = (rows + per_block - 1) // per_block
    cdef Py_ssize_t padded = (2 * width + 7) // 8 * 8  # Threads do not share a cache line.
    cdef HostBlock scratch = HostBlock(blocks * padded * sizeof(double))
    cdef double* sums = <double*>scratch.pointer
    for block in prange(blocks, nogil=True, num_threads=team(threads, rows * width)):
        at = block * per_block * width
        sum_block(
            x + at, dy + at if dy else NULL, centre,
            sums + block * padded, sums + block * padded + width,
            min(per_block, rows - block * per_block), width,
        )
    for block in range(1, blocks):
        for c in range(2 * width):
            sums[c] += sums[block * padded + c]
    return scratch


def moments(Tensor x, Tensor mean, Tensor variance, int threads):
    """One pass. Measuring from the first row keeps a large mean from swamping the variance."""
    cdef const float* source = <float*>x.read_pointer()
    cdef float* means = <float*>mean.write_pointer()
    cdef float* variances = <float*>variance.write_pointer()
    cdef Py_ssize_t c, width = mean.size, rows = x.size // width
    cdef HostBlock scratch = sum_channels(source, NULL, source, rows, width, threads)
    cdef const double* sums = <double*>scratch.pointer
    cdef double shift, spread
    for c in range(width):
        shift = sums[c] / rows
        spread = sums[width + c] / rows - shift * shift
        means[c] = <float>(source[c] + shift)
        variances[c] = <float>(0 if spread < 0 else spread)


def track(Tensor running, Tensor batch, float keep, float gain):
    cdef const float* newest = <float*>batch.read_pointer()
    cdef float* average = <float*>running.write_pointer()
    cdef Py_ssize_t c
    for c in range(running.size):
        average[c] = keep * average[c] + gain * newest[c]


cdef wide normalise_block(
    const float* x, const float* mean, const float* gain, const float* bias, float* y,
    Py_ssize_t rows, Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t c, _row
    for _row in range(rows):
        for c in range(width):
            y[c] = (x[c] - mean[c]) * gain[c] + bias[c]
        x += width
        y += width


def forward(
    Tensor x, Tensor mean, Tensor variance, Tensor scale, Tensor bias, double epsilon, Tensor y,
    int threads,
):
    cdef const float* source = <float*>x.read_pointer()
    cdef const float* means = <float*>mean.read_pointer()
    cdef const float* variances = <float*>variance.read_pointer()
    cdef const float* scales = <float*>scale.read_pointer()
    cdef const float* biases = <float*>bias.read_pointer()
    cdef float* target = <float*>y.write_pointer()
    cdef Py_ssize_t c, block, at, width = mean.size, rows = x.size // width
    cdef Py_ssize_t per_block = rows_per_block(width), blocks = (rows + per_block - 1) // per_block
    cdef HostBlock scratch = HostBlock(width * sizeof(float))
    cdef float* gain = <float*>scratch.pointer
    for c in range(width):
        gain[c] = <float>(scales[c] / sqrt(variances[c] + epsilon))
    for block in prange(blocks, nogil=True, num_threads=team(threads, x.size)):
        at = block * per_block * width
        normalise_block(
            source + at, means, gain, biases, target + at,
            min(per_block, rows - block * per_block), width,
        )


cdef wide gradient_block(
    const float* dy, const float* x, const float* mean, const float* terms, float* dx,
    Py_ssize_t rows, Py_ssize_t width,
) noexcept nogil:
    cdef const float* offset = terms
    cdef const float* slope = terms + width
    cdef const float* gain = terms + 2 * width
    cdef Py_ssize_t c, _row
    for _row in range(rows):
        for c in range(width):
            dx[c] = (dy[c] - offset[c] - (x[c] - mean[c]) * slope[c]) * gain[c]
        dy += width
        x += width
        dx += width


def backward(
    Tensor dy, Tensor x, Tensor mean, Tensor variance, Tensor scale, double epsilon,
    Tensor dx, Tensor dscale, Tensor dbias, int threads,
):
    cdef const float* gradient = <float*>dy.read_pointer()
    cdef const float* source = <float*>x.read_pointer()
    cdef const float* means = <float*>mean.read_pointer()
    cdef const float* variances = <float*>variance.read_pointer()
    cdef const float* scales = <float*>scale.read_pointer()
    cdef float* target = <float*>dx.write_pointer()
    cdef float* dscales = <float*>dscale.write_pointer()
    cdef float* dbiases = <float*>dbias.write_pointer()
    cdef Py_ssize_t c, block, at, width = mean.size, rows = x.size // width
    cdef Py_ssize_t per_block = rows_per_block(width), blocks = (rows + per_block - 1) // per_block
    cdef HostBlock totals = sum_channels(source, gradient, means, rows, width, threads)
    cdef HostBlock scratch = HostBlock(3 * width * sizeof(float))
    cdef const double* sums = <double*>totals.pointer
    cdef float* terms = <float*>scratch.pointer
    cdef double inverse_std
    for c in range(width):
        inverse_std = 1 / sqrt(variances[c] + epsilon)
        dbiases[c] = <float>sums[c]
        dscales[c] = <float>(sums[width + c] * inverse_std)
        terms[c] = <float>(sums[c] / rows)
        terms[width + c] = <float>(sums[width + c] * inverse_std * inverse_std / rows)
        terms[2 * width + c] = <float>(scales[c] * inverse_std)
    for block in prange(blocks, nogil=True, num_threads=team(threads, x.size)):
        at = block * per_block * width
        gradient_block(
            gradient + at, source + at, means, terms, target + at,
            min(per_block, rows - block * per_block), width,
        )

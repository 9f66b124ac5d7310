# cython: boundscheck=False, wraparound=False, cdivision=True
"""Group norm in float32, of tensors whose channels are adjacent. A thread takes whole examples.

Sums are by channel, in double, and then by group. No result depends on the number of threads.
"""

from cython.parallel cimport prange
from libc.math cimport sqrt
from libc.string cimport memset

from singa._core.memory cimport HostBlock
from singa._core.tensor cimport Tensor
from singa._core.threaded cimport team, wide


cdef struct Sizes:
    Py_ssize_t pixels, channels, groups, members


cdef Sizes sizes_of(Tensor x, Py_ssize_t groups):
    return Sizes(x.size // (x.dims[0] * x.dims[1]), x.dims[1], groups, x.dims[1] // groups)


cdef wide sum_channels(
    Sizes n, const float* dy, const float* x, const float* centre, double* sums
) noexcept nogil:
    """With d = x - centre: those of dy and then of dy * d. Without dy, of d and d * d."""
    cdef Py_ssize_t _pixel, c
    cdef double offset
    cdef double* products = sums + n.channels
    memset(sums, 0, 2 * n.channels * sizeof(double))
    for _pixel in range(n.pixels):
        if dy:
            for c in range(n.channels):
                sums[c] += dy[c]
                products[c] += dy[c] * (x[c] - centre[c])
            dy += n.channels
        else:
            for c in range(n.channels):
                offset = x[c] - centre[c]
                sums[c] += offset
                products[c] += offset * offset
        x += n.channels


cdef wide combine(
    Sizes n, const float* dy, const float* x, const float* terms, float* y
) noexcept nogil:
    """y = (x - centre) * slope + shift + dy * gain. `terms` has those four vectors."""
    cdef Py_ssize_t _pixel, c, width = n.channels
    for _pixel in range(n.pixels):
        for c in range(width):
            y[c] = (x[c] - terms[c]) * terms[width + c] + terms[2 * width + c]
        if dy:
            for c in range(width):
                y[c] += dy[c] * terms[3 * width + c]
            dy += width
        x, y = x + width, y + width


cdef void normalise(
    Sizes n, const float* x, const float* scale, const float* bias, double epsilon, float* y,
    float* mean, float* inverse_std, double* sums, float* terms,
) noexcept nogil:
    cdef Py_ssize_t group, c, count = n.pixels * n.members
    cdef double total, squares
    for c in range(n.channels):  # One of the group's values, so that a large mean costs no digits.
        terms[c] = x[c - c % n.members]
    sum_channels(n, NULL, x, terms, sums)
    for group in range(n.groups):
        total = squares = 0
        for c in range(group * n.members, (group + 1) * n.members):
            total, squares = total + sums[c] / count, squares + sums[n.channels + c] / count
        mean[group] = <float>(terms[group * n.members] + total)
        inverse_std[group] = <float>(1 / sqrt(max(squares - total * total, 0.0) + epsilon))
    for c in range(n.channels):
        terms[c] = mean[c // n.members]
        terms[n.channels + c] = inverse_std[c // n.members] * scale[c]
        terms[2 * n.channels + c] = bias[c] if bias else 0
    combine(n, NULL, x, terms, y)


def forward(
    Tensor x, Py_ssize_t groups, Tensor scale, Tensor bias, double epsilon, Tensor y, Tensor mean,
    Tensor inverse_std, int threads,
):
    cdef Sizes n = sizes_of(x, groups)
    cdef const float* source = <float*>x.read_pointer()
    cdef const float* factors = <float*>scale.read_pointer()
    cdef const float* shifts = NULL if bias is None else <float*>bias.read_pointer()
    cdef float* target = <float*>y.write_pointer()
    cdef float* means = <float*>mean.write_pointer()
    cdef float* inverses = <float*>inverse_std.write_pointer()
    cdef Py_ssize_t i, batch = x.dims[0], size = n.pixels * n.channels
    cdef HostBlock scratch = HostBlock(batch * 4 * n.channels * sizeof(double))
    cdef double* sums
    for i in prange(batch, nogil=True, num_threads=team(threads, x.size)):
        sums = <double*>scratch.pointer + i * 4 * n.channels
        normalise(
            n, source + i * size, factors, shifts, epsilon, target + i * size, means + i * groups,
            inverses + i * groups, sums, <float*>(sums + 2 * n.channels),
        )


cdef void normalise_grad(
    Sizes n, const float* dy, const float* x, const float* mean, const float* inverse_std,
    const float* scale, float* dx, double* sums, float* terms,
) noexcept nogil:
    """It leaves this example's dbias and dscale in `sums`."""
    cdef Py_ssize_t group, c, count = n.pixels * n.members
    cdef double total, along, factor
    for c in range(n.channels):
        terms[c] = mean[c // n.members]
    sum_channels(n, dy, x, terms, sums)
    for group in range(n.groups):
        total, along, factor = 0, 0, inverse_std[group]
        for c in range(group * n.members, (group + 1) * n.members):
            sums[n.channels + c] *= factor
            total, along = total + sums[c] * scale[c], along + sums[n.channels + c] * scale[c]
        for c in range(group * n.members, (group + 1) * n.members):
            terms[n.channels + c] = <float>(-along * factor * factor / count)
            terms[2 * n.channels + c] = <float>(-total * factor / count)
            terms[3 * n.channels + c] = <float>(scale[c] * factor)
    combine(n, dy, x, terms, dx)


def backward(
    Tensor dy, Tensor x, Py_ssize_t groups, Tensor mean, Tensor inverse_std, Tensor scale,
    Tensor dx, Tensor dscale, Tensor dbias, int threads,
):
    cdef Sizes n = sizes_of(x, groups)
    cdef const float* gradient = <float*>dy.read_pointer()
    cdef const float* source = <float*>x.read_pointer()
    cdef const float* means = <float*>mean.read_pointer()
    cdef const float* inverses = <float*>inverse_std.read_pointer()
    cdef const float* factors = <float*>scale.read_pointer()
    cdef float* target = <float*>dx.write_pointer()
    cdef float* of_scale = <float*>dscale.write_pointer()
    cdef float* of_bias = <float*>dbias.write_pointer()
    cdef Py_ssize_t i, c, batch = x.dims[0], size = n.pixels * n.channels
    cdef HostBlock scratch = HostBlock(batch * 4 * n.channels * sizeof(double))
    cdef double* sums
    for i in prange(batch, nogil=True, num_threads=team(threads, x.size)):
        sums = <double*>scratch.pointer + i * 4 * n.channels
        normalise_grad(
            n, gradient + i * size, source + i * size, means + i * groups, inverses + i * groups,
            factors, target + i * size, sums, <float*>(sums + 2 * n.channels),
        )
    sums = <double*>scratch.pointer
    for i in range(1, batch):
        for c in range(2 * n.channels):
            sums[c] += sums[i * 4 * n.channels + c]
    for c in range(n.channels):
        of_bias[c], of_scale[c] = <float>sums[c], <float>sums[n.channels + c]

# cython: boundscheck=False, wraparound=False, cdivision=True
"""Batch norm, fused with a residual and ReLU, over float32 rows of channels.

That is what a channels-last image is. Sums go by blocks of rows that the shape alone fixes, and
are added in order, so no result depends on the number of threads or on the vector width.

ReLU's mask has a word for each channel and group of 32 rows, with a bit for each row. A loop over
the channels can then make and use it with plain vector operations.
"""

from cython.parallel cimport prange
from libc.math cimport sqrt
from libc.stdint cimport uint32_t
from libc.string cimport memset

from singa._core.memory cimport HostBlock
from singa._core.tensor cimport Tensor
from singa._core.threaded cimport CHUNK, team, wide

cdef extern from "singa/normalise.h" nogil:
    enum:
        GROUP "SINGA_GROUP"
    ctypedef struct Affine "singa_affine":
        const float* x
        const float* mean
        const float* gain
        const float* bias
        const float* residual
        float* y
        uint32_t* signs
    ctypedef struct Flow "singa_flow":
        const float* first
        const float* second
        const uint32_t* signs
        float* kept
        const float* x
        const float* mean
    void affine_rows "singa_affine_rows"(const Affine*, Py_ssize_t, Py_ssize_t, Py_ssize_t)
    void sum_moments "singa_sum_moments"(const float*, Py_ssize_t, Py_ssize_t, Py_ssize_t, double*)
    void sum_flow "singa_sum_flow"(const Flow*, Py_ssize_t, Py_ssize_t, Py_ssize_t, double*)
    void gradient_rows "singa_gradient_rows"(
        const Flow*, const float*, float*, Py_ssize_t, Py_ssize_t, Py_ssize_t)


cdef inline const float* floats(Tensor x) except? NULL:
    return NULL if x is None else <float*>x.read_pointer()


cdef inline Py_ssize_t rows_per_block(Py_ssize_t width) noexcept nogil:
    return GROUP * max(<Py_ssize_t>4, CHUNK // (GROUP * width))


cdef HostBlock sum_channels(const Flow* flow, Py_ssize_t rows, Py_ssize_t width, int threads):
    """The two sums of `sum_flow`, or without a gradient those of `sum_moments`, over all rows."""
    cdef Py_ssize_t block, start, stop, per_block = rows_per_block(width)
    cdef Py_ssize_t blocks = (rows + per_block - 1) // per_block
    cdef Py_ssize_t padded = (2 * width + 7) // 8 * 8  # Threads do not share a cache line.
    cdef HostBlock scratch = HostBlock(blocks * padded * sizeof(double))
    cdef double* sums = <double*>scratch.pointer
    for block in prange(blocks, nogil=True, num_threads=team(threads, rows * width)):
        start = block * per_block
        stop = min(start + per_block, rows)
        memset(sums + block * padded, 0, 2 * width * sizeof(double))
        if flow.first:
            sum_flow(flow, start, stop, width, sums + block * padded)
        else:
            sum_moments(flow.x, start, stop, width, sums + block * padded)
    for block in range(1, blocks):
        add_sums(sums, sums + block * padded, 2 * width)
    return scratch


cdef wide add_sums(double* total, const double* more, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t c
    for c in range(size):
        total[c] += more[c]


def moments(Tensor x, Tensor mean, Tensor variance, int threads):
    """One pass. Measuring from the first row keeps a large mean from swamping the variance."""
    cdef Flow flow = Flow(NULL, NULL, NULL, NULL, floats(x), NULL)
    cdef float* means = <float*>mean.write_pointer()
    cdef float* variances = <float*>variance.write_pointer()
    cdef Py_ssize_t c, width = mean.size, rows = x.size // width
    cdef HostBlock scratch = sum_channels(&flow, rows, width, threads)
    cdef const double* sums = <double*>scratch.pointer
    cdef double shift, spread
    for c in range(width):
        shift = sums[c] / rows
        spread = sums[width + c] / rows - shift * shift
        means[c] = <float>(flow.x[c] + shift)
        variances[c] = <float>(0 if spread < 0 else spread)


def track(Tensor running, Tensor batch, float keep, float gain):
    cdef const float* newest = floats(batch)
    cdef float* average = <float*>running.write_pointer()
    cdef Py_ssize_t c
    for c in range(running.size):
        average[c] = keep * average[c] + gain * newest[c]


cdef class Signs(HostBlock):
    """ReLU's mask."""

    cdef readonly tuple dims
    cdef readonly bint forked  # Whether the gradient that it masks also goes to a residual.


def affine(recipe, Tensor y, int threads):
    """Compute an `Affine`, and return the mask if it has a ReLU."""
    cdef Py_ssize_t c, start, width = y.dims[1], rows = y.size // width
    cdef HostBlock scratch = HostBlock(2 * width * sizeof(float))
    cdef float* gain = <float*>scratch.pointer
    cdef const float* mean = gain + width
    cdef const float* variance
    cdef const float* scale
    cdef double epsilon
    norm = recipe.norm
    if norm is None:
        for c in range(width):
            gain[c], gain[width + c] = 1, 0
    else:
        mean, variance, scale = floats(norm.mean), floats(norm.variance), floats(norm.scale)
        epsilon = norm.epsilon
        for c in range(width):
            gain[c] = <float>(scale[c] / sqrt(variance[c] + epsilon))
    cdef Affine terms = Affine(
        floats(recipe.x), mean, gain, floats(recipe.bias), floats(recipe.residual),
        <float*>y.write_pointer(), NULL,
    )
    cdef Signs signs = None
    if recipe.relu:
        signs = Signs((rows + GROUP - 1) // GROUP * width * sizeof(uint32_t))
        signs.dims, signs.forked = y.dims, terms.residual != NULL
        terms.signs = <uint32_t*>signs.pointer
    for start in prange(0, rows, <int>GROUP, nogil=True, num_threads=team(threads, y.size)):
        affine_rows(&terms, start, min(start + GROUP, rows), width)
    return signs


def backward(
    Tensor first, Tensor second, Signs signs, Tensor kept, Tensor x, norm,
    Tensor dx, Tensor dscale, Tensor dbias, int threads,
):
    """Batch norm's gradients, given first + second where `signs` allows. That is stored in `kept`.

    `second`, `signs` and `kept` may be None, but `second` needs `kept`.
    """
    cdef Flow flow = Flow(floats(first), floats(second), NULL, NULL, floats(x), floats(norm.mean))
    if signs is not None:
        flow.signs = <uint32_t*>signs.pointer
    if kept is not None:
        flow.kept = <float*>kept.write_pointer()
    cdef const float* variances = floats(norm.variance)
    cdef const float* scales = floats(norm.scale)
    cdef float* target = <float*>dx.write_pointer()
    cdef float* dscales = <float*>dscale.write_pointer()
    cdef float* dbiases = <float*>dbias.write_pointer()
    cdef Py_ssize_t c, start, width = dscale.size, rows = x.size // width
    cdef HostBlock totals = sum_channels(&flow, rows, width, threads)
    cdef HostBlock scratch = HostBlock(3 * width * sizeof(float))
    cdef const double* sums = <double*>totals.pointer
    cdef float* terms = <float*>scratch.pointer
    cdef double inverse_std, epsilon = norm.epsilon
    for c in range(width):
        inverse_std = 1 / sqrt(variances[c] + epsilon)
        dbiases[c] = <float>sums[c]
        dscales[c] = <float>(sums[width + c] * inverse_std)
        terms[c] = <float>(sums[c] / rows)
        terms[width + c] = <float>(sums[width + c] * inverse_std * inverse_std / rows)
        terms[2 * width + c] = <float>(scales[c] * inverse_std)
    if flow.kept:
        flow.first, flow.signs = flow.kept, NULL
    for start in prange(0, rows, <int>GROUP, nogil=True, num_threads=team(threads, x.size)):
        gradient_rows(&flow, terms, target, start, min(start + GROUP, rows), width)

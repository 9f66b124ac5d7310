# cython: boundscheck=False, wraparound=False, cdivision=True
"""Layer norm, softmax and its loss, and embeddings: loops over the rows of float32 matrices.

Tensors are row-major. No result depends on the number of threads or on the vector width.
"""

from cython.parallel cimport prange
from libc.math cimport logf
from libc.stdint cimport int32_t
from libc.string cimport memset

from singa._core.memory cimport HostBlock
from singa._core.tensor cimport Tensor
from singa._core.threaded cimport team, wide

cdef extern from "singa/rows.h" nogil:
    void singa_normalise_row(
        const float*, const float*, const float*, float*, Py_ssize_t, float, float*, float*)
    void singa_normalise_row_grad(
        const float*, const float*, const float*, float*, float*, float*, Py_ssize_t, const float*,
        float)
    double singa_exponentials(const float*, float*, Py_ssize_t, float*, bint)
    double singa_surprise(const float*, const float*, Py_ssize_t, float, float, float)
    void singa_softmax_row_grad(const float*, const float*, float*, Py_ssize_t)

cdef float LARGEST_LOSS = -logf(1.17549435e-38)

cdef enum:
    GROUP = 64  # Rows whose gradients of the scale and bias one thread adds up.


cdef inline float* reading(Tensor x) except? NULL:
    return NULL if x is None else <float*>x.read_pointer()


cdef inline float* writing(Tensor x) except? NULL:
    return NULL if x is None else <float*>x.write_pointer()


cdef wide add(const float* a, const float* b, float* y, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        y[i] = a[i] + b[i]


cdef wide rescale(
    float* y, float factor, const float* less, float share, Py_ssize_t size
) noexcept nogil:
    """y = y * factor - less * share. A null `less` is all ones."""
    cdef Py_ssize_t i
    if less:
        for i in range(size):
            y[i] = y[i] * factor - less[i] * share
    else:
        for i in range(size):
            y[i] = y[i] * factor - share


def layer_norm(
    Tensor x, Tensor scale, Tensor bias, float epsilon, Tensor y, Tensor mean, Tensor inverse_std,
    int threads, Tensor addend=None, Tensor residual=None, Tensor total=None,
):
    """Without a `mean` to store, it is RMS norm.

    With `total`, it normalises x + addend + residual, which it stores there. The addend is a row.
    """
    cdef const float* source = reading(x)
    cdef const float* factors = reading(scale)
    cdef const float* shifts = reading(bias)
    cdef const float* row = reading(addend)
    cdef const float* skipped = reading(residual)
    cdef float* sums = writing(total)
    cdef float* target = writing(y)
    cdef float* means = writing(mean)
    cdef float* inverses = writing(inverse_std)
    cdef const float* normalised = <const float*>sums if sums else source
    cdef Py_ssize_t i, at, width = scale.size, size = x.size
    for i in prange(size // width, nogil=True, num_threads=team(threads, size), schedule="guided"):
        at = i * width
        if sums:
            add(source + at, row, sums + at, width)
        if skipped:
            add(sums + at, skipped + at, sums + at, width)
        singa_normalise_row(
            normalised + at, factors, shifts, target + at, width, epsilon,
            means + i if means else NULL, inverses + i,
        )


def layer_norm_grad(
    Tensor dy, Tensor x, Tensor mean, Tensor inverse_std, Tensor scale, Tensor dx, Tensor dscale,
    Tensor dbias, int threads,
):
    cdef const float* gradient = reading(dy)
    cdef const float* source = reading(x)
    cdef const float* means = reading(mean)
    cdef const float* inverses = reading(inverse_std)
    cdef const float* factors = reading(scale)
    cdef float* target = writing(dx)
    cdef Py_ssize_t group, i, at, width = scale.size, rows = x.size // width
    cdef Py_ssize_t groups = (rows + GROUP - 1) // GROUP
    cdef Py_ssize_t padded = (width + 15) // 16 * 16  # Threads do not share a cache line.
    cdef HostBlock scratch = HostBlock(groups * 2 * padded * sizeof(float))
    cdef float* sums
    for group in prange(groups, nogil=True, num_threads=team(threads, x.size), schedule="guided"):
        sums = <float*>scratch.pointer + group * 2 * padded
        memset(sums, 0, 2 * padded * sizeof(float))
        for i in range(group * GROUP, min(rows, (group + 1) * GROUP)):
            at = i * width
            singa_normalise_row_grad(
                gradient + at, source + at, factors, target + at, sums, sums + padded, width,
                means + i if means else NULL, inverses[i],
            )
    for i, result in enumerate((dscale, dbias)):
        sums = writing(result)
        memset(sums, 0, width * sizeof(float))
        for group in range(groups):
            add(sums, <float*>scratch.pointer + (2 * group + i) * padded, sums, width)


cdef void softmax_row(const float* x, float* y, Py_ssize_t size) noexcept nogil:
    cdef float top
    rescale(y, <float>(1 / singa_exponentials(x, y, size, &top, True)), NULL, 0, size)


def softmax(Tensor x, Tensor y, int threads):
    cdef const float* source = reading(x)
    cdef float* target = writing(y)
    cdef Py_ssize_t i, rows = x.dims[0], width = x.dims[1]
    for i in prange(rows, nogil=True, num_threads=team(threads, x.size), schedule="guided"):
        softmax_row(source + i * width, target + i * width, width)


def softmax_grad(Tensor dy, Tensor y, Tensor dx, int threads):
    cdef const float* gradient = reading(dy)
    cdef const float* source = reading(y)
    cdef float* target = writing(dx)
    cdef Py_ssize_t i, rows = y.dims[0], width = y.dims[1]
    for i in prange(rows, nogil=True, num_threads=team(threads, y.size), schedule="guided"):
        singa_softmax_row_grad(gradient + i * width, source + i * width, target + i * width, width)


cdef struct Weighing:
    const float* weights  # Null for ones.
    float own, even  # The shares of a row's class, and of every class, per unit of weight.
    float all_even  # The sum of the latter over the classes.


cdef double loss_of_row(
    const float* x, int32_t label, const Weighing* how, float* dx, Py_ssize_t classes
) noexcept nogil:
    if label < 0:
        memset(dx, 0, classes * sizeof(float))
        return 0
    cdef float top, own = how.own * (how.weights[label] if how.weights else <float>1)
    cdef double total = singa_exponentials(x, dx, classes, &top, False)
    cdef float log_total = logf(<float>total)
    rescale(dx, <float>((own + how.all_even) / total), how.weights, how.even, classes)
    dx[label] -= own
    cdef double loss = own * singa_surprise(x + label, NULL, 1, top, log_total, LARGEST_LOSS)
    if how.even:
        loss += how.even * singa_surprise(x, how.weights, classes, top, log_total, LARGEST_LOSS)
    return loss


def softmax_cross_entropy(
    Tensor x, Tensor labels, Tensor weights, double smoothing, Tensor dx, int threads
):
    """The mean loss. The int32 labels are in range, or negative in the rows that do not count."""
    cdef const float* logits = reading(x)
    cdef const int32_t* label = <int32_t*>labels.read_pointer()
    cdef Weighing how = Weighing(reading(weights), 0, 0, 0)
    cdef float* gradient = writing(dx)
    cdef Py_ssize_t i, rows = x.dims[0], classes = x.dims[1]
    cdef HostBlock scratch = HostBlock(rows * sizeof(double))
    cdef double* losses = <double*>scratch.pointer
    cdef double total = 0, counted = 0, all_weights = 0 if how.weights else classes
    for i in range(rows):
        if label[i] >= 0:
            counted += how.weights[label[i]] if how.weights else 1
    for i in range(classes if how.weights else 0):
        all_weights += how.weights[i]
    if counted:
        how.own, how.even = (1 - smoothing) / counted, smoothing / classes / counted
        how.all_even = how.even * all_weights
    for i in prange(rows, nogil=True, num_threads=team(threads, x.size), schedule="guided"):
        losses[i] = loss_of_row(
            logits + i * classes, label[i], &how, gradient + i * classes, classes)
    for i in range(rows):
        total += losses[i]
    return total


def embedding_grad(Tensor dy, Tensor indices, Tensor table, int threads):
    """Each thread has some rows of the table, and adds to them in the order of the indices."""
    cdef const float* gradient = reading(dy)
    cdef const int32_t* index = <int32_t*>indices.read_pointer()
    cdef float* target = writing(table)
    cdef Py_ssize_t i, at, first, last
    cdef Py_ssize_t count = indices.size, rows = table.dims[0], width = table.dims[1]
    cdef int thread, parts = team(threads, table.size + dy.size)
    for thread in prange(parts, nogil=True, num_threads=parts):
        first, last = rows * thread // parts, rows * (thread + 1) // parts
        memset(target + first * width, 0, (last - first) * width * sizeof(float))
        for i in range(count):
            if first <= index[i] < last:
                at = index[i] * width
                add(target + at, gradient + i * width, target + at, width)

# cython: boundscheck=False, wraparound=False, cdivision=True
"""An LSTM's recurrence over a whole sequence, on row-major float32 tensors.

Each thread takes some of the batch through every step, so none waits for another, and no result
depends on their number. A row of gates is i, f, o and g, and is filled up to whole strips.
"""

from cython.parallel cimport prange
from libc.string cimport memcpy, memset

from singa._core.memory cimport HostBlock
from singa._core.tensor cimport FLOAT32, Tensor, empty
from singa._core.threaded cimport wide

cdef extern from "singa/products.h" nogil:
    enum:
        SINGA_STRIP
    ctypedef struct Matrix "singa_matrix":
        float* values
        Py_ssize_t row, column
    ctypedef struct Products "singa_products":
        void (*multiply_tiles)(
            Matrix, Matrix, Matrix, Py_ssize_t, Py_ssize_t, Py_ssize_t, int) noexcept nogil
    const Products* singa_products_for(int)
    Matrix singa_from(Matrix, Py_ssize_t, Py_ssize_t)
    void singa_copy_matrix(Matrix, Matrix, Py_ssize_t, Py_ssize_t, float)

cdef extern from "singa/elementary.h" nogil:
    float singa_gate(float)
    float singa_tanh(float)

STRIP = SINGA_STRIP


cdef struct Factor:
    # The right factor of every step's product, in panels of `panel` columns.
    const Products* products
    float* values
    Py_ssize_t depth, columns, panel


cdef HostBlock pack(Factor* factor, Tensor w, int lanes, int threads):
    """Its columns are filled up to whole strips with zeros. The result holds the memory."""
    cdef Py_ssize_t depth = w.dims[0], columns = w.dims[1], first
    cdef Py_ssize_t panel = 4 * SINGA_STRIP if lanes == 16 else SINGA_STRIP  # What registers hold.
    cdef HostBlock block = HostBlock(depth * (columns + panel) * sizeof(float))
    cdef float* packed = <float*>block.pointer
    cdef Matrix source = Matrix(<float*>w.read_pointer(), w.strides[0], w.strides[1])
    for first in prange(0, columns, panel, nogil=True, num_threads=threads):
        if first + panel > columns:
            memset(packed + first * depth, 0, depth * panel * sizeof(float))
        singa_copy_matrix(
            singa_from(source, 0, first), Matrix(packed + first * depth, panel, 1), depth,
            min(panel, columns - first), 1,
        )
    factor[0] = Factor(singa_products_for(lanes), packed, depth, in_strips(columns), panel)
    return block


cdef inline Py_ssize_t in_strips(Py_ssize_t columns) noexcept nogil:
    return (columns + SINGA_STRIP - 1) // SINGA_STRIP * SINGA_STRIP


cdef void multiply(Matrix a, const Factor* b, Matrix c, Py_ssize_t rows, bint adds) noexcept nogil:
    cdef Py_ssize_t first = 0
    while first < b.columns:
        b.products.multiply_tiles(
            a, Matrix(b.values + first * b.depth, b.panel, 1), singa_from(c, 0, first), rows,
            min(b.panel, b.columns - first), b.depth, adds,
        )
        first += b.panel


cdef wide step(
    float* gates, const float* bias, const float* earlier, float* c, float* h, Py_ssize_t width
) noexcept nogil:
    """`gates` goes in as sums, and comes out squashed."""
    cdef Py_ssize_t j
    for j in range(3 * width):
        gates[j] = singa_gate(gates[j] + bias[j])
    for j in range(3 * width, 4 * width):
        gates[j] = singa_tanh(gates[j] + bias[j])
    for j in range(width):
        c[j] = gates[width + j] * earlier[j] + gates[j] * gates[3 * width + j]
    for j in range(width):
        h[j] = gates[2 * width + j] * singa_tanh(c[j])


cdef wide step_grad(
    const float* gates, const float* earlier, const float* c, const float* dy, float* dh,
    float* dc, float* dsums, Py_ssize_t width,
) noexcept nogil:
    """dc becomes the earlier c's gradient. Each loop has few enough arrays to be vectorised."""
    cdef const float* i = gates
    cdef const float* f = gates + width
    cdef const float* o = gates + 2 * width
    cdef const float* g = gates + 3 * width
    cdef float* squashed = dsums + 2 * width
    cdef Py_ssize_t j
    for j in range(width):
        squashed[j] = singa_tanh(c[j])
    for j in range(width):
        dh[j] += dy[j]
    for j in range(width):
        dc[j] += dh[j] * o[j] * (1 - squashed[j] * squashed[j])
    for j in range(width):
        squashed[j] *= dh[j] * o[j] * (1 - o[j])
    for j in range(width):
        dsums[j] = dc[j] * g[j] * i[j] * (1 - i[j])
    for j in range(width):
        dsums[width + j] = dc[j] * earlier[j] * f[j] * (1 - f[j])
    for j in range(width):
        dsums[3 * width + j] = dc[j] * i[j] * (1 - g[j] * g[j])
    for j in range(width):
        dc[j] *= f[j]


def forward(Tensor gates, Tensor w, Tensor bias, Tensor h, Tensor c, int lanes, int threads):
    """h and c are (steps + 1, batch, width), and have their first step.

    `gates` has a row for each step of each sequence, with its input's product.
    """
    cdef Factor factor
    cdef HostBlock _packed = pack(&factor, w, lanes, threads)
    cdef Py_ssize_t steps = h.dims[0] - 1, batch = h.dims[1], width = h.dims[2]
    cdef Py_ssize_t pitch = gates.dims[1], share = (batch + threads - 1) // threads
    cdef float* sums = <float*>gates.write_pointer()
    cdef float* hs = <float*>h.write_pointer()
    cdef float* cs = <float*>c.write_pointer()
    cdef const float* biases = <float*>bias.read_pointer()
    cdef Py_ssize_t first, rows, t, top, row
    for first in prange(0, batch, share, nogil=True, num_threads=threads):
        rows = min(share, batch - first)
        for t in range(steps):
            top = t * batch + first
            multiply(
                Matrix(hs + top * width, width, 1), &factor, Matrix(sums + top * pitch, pitch, 1),
                rows, True,
            )
            for row in range(top, top + rows):
                step(
                    sums + row * pitch, biases, cs + row * width, cs + (row + batch) * width,
                    hs + (row + batch) * width, width,
                )


def backward(
    Tensor gates, Tensor w, Tensor c, Tensor dy, Tensor dsums, Tensor dh, Tensor dc, int lanes,
    int threads,
):
    """Fills dsums, and dh for the first h. dc goes in as the last c's, and ends as the first's."""
    cdef Factor factor
    cdef HostBlock _packed = pack(&factor, w.permuted(), lanes, threads)
    cdef Py_ssize_t steps = c.dims[0] - 1, batch = c.dims[1], width = c.dims[2]
    cdef Py_ssize_t pitch = gates.dims[1], share = (batch + threads - 1) // threads
    cdef Py_ssize_t h_pitch = factor.columns
    cdef HostBlock flowing = HostBlock(batch * h_pitch * sizeof(float))
    cdef float* dhs = <float*>memset(flowing.pointer, 0, batch * h_pitch * sizeof(float))
    cdef const float* squashed = <float*>gates.read_pointer()
    cdef const float* cs = <float*>c.read_pointer()
    cdef const float* dys = <float*>dy.read_pointer()
    cdef float* found = <float*>dsums.write_pointer()
    cdef float* dcs = <float*>dc.write_pointer()
    cdef Py_ssize_t first, rows, t, own, row
    for first in prange(0, batch, share, nogil=True, num_threads=threads):
        rows = min(share, batch - first)
        for t in range(steps - 1, -1, -1):
            for own in range(first, first + rows):
                row = t * batch + own
                step_grad(
                    squashed + row * pitch, cs + row * width, cs + (row + batch) * width,
                    dys + row * width, dhs + own * h_pitch, dcs + own * width, found + row * pitch,
                    width,
                )
                memset(found + row * pitch + 4 * width, 0, (pitch - 4 * width) * sizeof(float))
            multiply(
                Matrix(found + (t * batch + first) * pitch, pitch, 1), &factor,
                Matrix(dhs + first * h_pitch, h_pitch, 1), rows, False,
            )
    singa_copy_matrix(
        Matrix(dhs, h_pitch, 1), Matrix(<float*>dh.write_pointer(), width, 1), batch, width, 1)


def stacked(steps):
    """Matrices of one shape, one below another. Per step this costs far less than NumPy."""
    cdef Tensor each = steps[0]
    cdef Tensor whole = empty(each.backend, (len(steps) * each.dims[0], each.dims[1]), FLOAT32)
    cdef float* place = <float*>whole.write_pointer()
    for each in steps:
        if each.dtype != FLOAT32 or not each.is_row_major():
            each = each.AsType(FLOAT32).as_row_major()
        memcpy(place, each.read_pointer(), each.size * sizeof(float))
        place += each.size
    return whole


def unstacked(Tensor whole, Py_ssize_t batch, int dtype):
    """Each `batch` rows of a matrix, in memory of their own."""
    cdef tuple dims = (batch, whole.dims[1])
    cdef const float* place = <float*>whole.read_pointer()
    cdef list steps = []
    cdef Tensor each
    for _ in range(whole.dims[0] // batch):
        each = empty(whole.storage.backend, dims, FLOAT32)
        memcpy(each.write_pointer(), place, each.size * sizeof(float))
        place += each.size
        steps.append(each if dtype == FLOAT32 else each.AsType(dtype))
    return steps

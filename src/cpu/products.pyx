# cython: boundscheck=False, wraparound=False, cdivision=True
"""Products of float32 matrices, or of batches of them, in any layout. The method is in products.h.

No result depends on the number of threads or on the vector width.
"""

from cython.parallel cimport prange, threadid

from singa._core.matrices cimport (
    PRODUCT_SCRATCH, Matrix, Product, Products, products_for, starting_at,
)
from singa._core.memory cimport HostBlock
from singa._core.tensor cimport Tensor

VECTOR_WIDTHS = tuple([lanes for lanes in (16, 8) if products_for(lanes) != NULL])
"""Those that this CPU has, widest first."""


cdef Matrix first_matrix(Tensor x, void* values):
    cdef Py_ssize_t rank = len(x.dims)
    return Matrix(<float*>values, x.strides[rank - 2], x.strides[rank - 1])


cdef HostBlock offsets_of(Tensor x, tuple batch, Py_ssize_t count):
    """Where each of x's matrices starts, when its leading axes are broadcast to `batch`."""
    cdef HostBlock block = HostBlock(count * sizeof(Py_ssize_t))
    cdef Py_ssize_t* offsets = <Py_ssize_t*>block.pointer
    cdef Py_ssize_t i, axis, own, stride, length, filled = 1
    offsets[0] = 0
    for axis in range(len(batch) - 1, -1, -1):
        own, length = axis - len(batch) + len(x.dims) - 2, batch[axis]
        stride = x.strides[own] if own >= 0 and x.dims[own] > 1 else 0
        for i in range(filled, filled * length):
            offsets[i] = offsets[i - filled] + stride
        filled *= length
    return block


cdef inline Matrix moved(Matrix matrix, Py_ssize_t floats) noexcept nogil:
    matrix.values += floats
    return matrix


cdef inline Py_ssize_t share_of(Py_ssize_t size, Py_ssize_t parts, Py_ssize_t unit) noexcept:
    return ((size + parts - 1) // parts + unit - 1) // unit * unit


def multiply(Tensor a, Tensor b, Tensor out, int lanes, int threads):
    """`out` is row-major, and its leading axes are those of a and b, broadcast."""
    cdef const Products* products = products_for(lanes)
    cdef Matrix left = first_matrix(a, a.read_pointer()), right = first_matrix(b, b.read_pointer())
    cdef float* result = <float*>out.write_pointer()
    cdef Py_ssize_t rank = len(out.dims), depth = a.dims[len(a.dims) - 1]
    cdef Py_ssize_t rows = out.dims[rank - 2], columns = out.dims[rank - 1]
    cdef Py_ssize_t count = out.size // (rows * columns)
    cdef HostBlock left_offsets = offsets_of(a, out.dims[:rank - 2], count)
    cdef HostBlock right_offsets = offsets_of(b, out.dims[:rank - 2], count)
    cdef HostBlock scratch = HostBlock(<Py_ssize_t>threads * PRODUCT_SCRATCH * sizeof(float))
    # Each thread packs its own factors, which costs least if its part of the result is square.
    cdef Py_ssize_t parts = 1 if count >= 4 * threads or count % threads == 0 else threads
    cdef Py_ssize_t i, down = 1, least = rows + columns // parts
    for i in range(2, parts + 1):
        if parts % i == 0 and rows // i + columns * i // parts < least:
            down, least = i, rows // i + columns * i // parts
    cdef Py_ssize_t across = parts // down
    cdef Py_ssize_t height = share_of(rows, down, 6), width = share_of(columns, across, 16)
    cdef Py_ssize_t number, top, first, total = count * parts
    cdef HostBlock table = HostBlock(total * sizeof(Product))
    cdef Product* part = <Product*>table.pointer
    for number in range(total):
        i, top, first = number // parts, number % parts // across * height, number % across * width
        part[number] = Product(
            starting_at(moved(left, (<Py_ssize_t*>left_offsets.pointer)[i]), top, 0),
            starting_at(moved(right, (<Py_ssize_t*>right_offsets.pointer)[i]), 0, first),
            Matrix(result + (i * rows + top) * columns + first, columns, 1),
            max(0, min(height, rows - top)), max(0, min(width, columns - first)), depth, 0, 0,
        )
    # Cores differ in speed, so a thread that finds no part left helps with the last ones.
    cdef Py_ssize_t helped = min(total, threads) if threads > 1 else 0
    cdef int _run = total // (16 * threads) + 1
    for number in prange(
        total + helped, nogil=True, num_threads=threads, schedule="dynamic", chunksize=_run
    ):
        products.work_on(
            part + (number if number < total else number - helped),
            <float*>scratch.pointer + <Py_ssize_t>threadid() * PRODUCT_SCRATCH,
        )

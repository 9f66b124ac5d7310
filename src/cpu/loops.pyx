# cython: boundscheck=False, wraparound=False, cdivision=True
"""Threaded loops over dense float32 tensors. Images are channels-last.

The backend has checked shapes and layouts. No result depends on the number of threads.
"""

from cython.parallel cimport prange
from libc.math cimport INFINITY, expf, logf
from libc.stdint cimport uint16_t, uint32_t
from libc.string cimport memcpy, memset

from singa._core.memory cimport HostBlock
from singa._core.tensor cimport Tensor
from singa._core.threaded cimport CHUNK, team, wide

cdef float LARGEST_LOSS = -logf(1.17549435e-38)


def copy(Tensor source, Tensor target, int threads):
    """Between tensors of one layout that do not overlap."""
    cdef const float* old = <float*>source.read_pointer()
    cdef float* new = <float*>target.write_pointer()
    cdef Py_ssize_t at, size = source.size
    for at in prange(0, size, <int>CHUNK, nogil=True, num_threads=team(threads, size)):
        memcpy(new + at, old + at, min(<Py_ssize_t>CHUNK, size - at) * sizeof(float))


cdef wide bf16_span(const uint32_t* x, uint16_t* y, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint32_t rounded
    for i in range(size):
        rounded = (x[i] + 0x7FFFu + (x[i] >> 16 & 1u)) >> 16
        y[i] = <uint16_t>(0x7FC0u if x[i] & 0x7FFFFFFFu > 0x7F800000u else rounded)


def to_bfloat16(Tensor source, Tensor target, int threads):
    cdef const uint32_t* bits = <uint32_t*>source.read_pointer()
    cdef uint16_t* bf16 = <uint16_t*>target.write_pointer()
    cdef Py_ssize_t at, size = source.size
    for at in prange(0, size, <int>CHUNK, nogil=True, num_threads=team(threads, size)):
        bf16_span(bits + at, bf16 + at, min(<Py_ssize_t>CHUNK, size - at))


cdef enum Arithmetic:
    ADD, SUBTRACT, MULTIPLY, DIVIDE

ARITHMETIC = {"add": ADD, "subtract": SUBTRACT, "multiply": MULTIPLY, "divide": DIVIDE}


cdef inline float calculate(Arithmetic op, float a, float b) noexcept nogil:
    return a + b if op == ADD else a - b if op == SUBTRACT else a * b if op == MULTIPLY else a / b


cdef inline void apply_to_span(
    Arithmetic op, const float* a, const float* b, float number, float* y, Py_ssize_t size
) noexcept nogil:
    cdef Py_ssize_t i
    if not a:
        for i in range(size):
            y[i] = calculate(op, number, b[i])
    elif not b:
        for i in range(size):
            y[i] = calculate(op, a[i], number)
    else:
        for i in range(size):
            y[i] = calculate(op, a[i], b[i])


cdef wide binary_span(
    Arithmetic op, const float* a, const float* b, float number, float* y, Py_ssize_t size
) noexcept nogil:
    # A constant in each call lets the compiler vectorise each loop.
    if op == ADD:
        apply_to_span(ADD, a, b, number, y, size)
    elif op == SUBTRACT:
        apply_to_span(SUBTRACT, a, b, number, y, size)
    elif op == MULTIPLY:
        apply_to_span(MULTIPLY, a, b, number, y, size)
    else:
        apply_to_span(DIVIDE, a, b, number, y, size)


def binary(str name, left, right, Tensor y, int threads):
    """One operand may be a number. A tensor has y's layout, and is y or does not overlap it."""
    cdef Arithmetic op = ARITHMETIC[name]
    cdef const float* a = NULL
    cdef const float* b = NULL
    cdef float number = 0
    if isinstance(left, Tensor):
        a = <float*>(<Tensor>left).read_pointer()
    else:
        number = left
    if isinstance(right, Tensor):
        b = <float*>(<Tensor>right).read_pointer()
    else:
        number = right
    cdef float* target = <float*>y.write_pointer()
    cdef Py_ssize_t at, size = y.size
    for at in prange(0, size, <int>CHUNK, nogil=True, num_threads=team(threads, size)):
        binary_span(
            op, a + at if a else NULL, b + at if b else NULL, number, target + at,
            min(<Py_ssize_t>CHUNK, size - at),
        )


cdef wide relu_span(const float* x, float* y, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        y[i] = <float>0 if x[i] < 0 else x[i]


def relu(Tensor x, Tensor y, int threads):
    cdef const float* source = <float*>x.read_pointer()
    cdef float* target = <float*>y.write_pointer()
    cdef Py_ssize_t at, size = x.size
    for at in prange(0, size, <int>CHUNK, nogil=True, num_threads=team(threads, size)):
        relu_span(source + at, target + at, min(<Py_ssize_t>CHUNK, size - at))


cdef wide mask_span(const float* dy, const float* y, float* dx, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    cdef float gradient
    for i in range(size):
        gradient = dy[i]
        dx[i] = gradient if y[i] > 0 else <float>0


def relu_grad(Tensor dy, Tensor y, Tensor dx, int threads):
    cdef const float* gradient = <float*>dy.read_pointer()
    cdef const float* output = <float*>y.read_pointer()
    cdef float* target = <float*>dx.write_pointer()
    cdef Py_ssize_t at, size = y.size
    for at in prange(0, size, <int>CHUNK, nogil=True, num_threads=team(threads, size)):
        mask_span(gradient + at, output + at, target + at, min(<Py_ssize_t>CHUNK, size - at))


cdef void add_span(const float* a, const float* b, float* y, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        y[i] = a[i] + b[i]


def add_bias(Tensor x, Tensor bias, Tensor y, int threads):
    cdef const float* source = <float*>x.read_pointer()
    cdef const float* row = <float*>bias.read_pointer()
    cdef float* target = <float*>y.write_pointer()
    cdef Py_ssize_t i, width = bias.size, size = x.size
    for i in prange(size // width, nogil=True, num_threads=team(threads, size)):
        add_span(source + i * width, row, target + i * width, width)


cdef wide sum_rows(const float* x, float* total, Py_ssize_t rows, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t row, c
    cdef const float* four
    memset(total, 0, width * sizeof(float))
    for row in range(rows // 4):  # Each row would otherwise wait for the store of the one before.
        four = x + 4 * row * width
        for c in range(width):
            total[c] += (four[c] + four[width + c]) + (four[2 * width + c] + four[3 * width + c])
    for row in range(rows - rows % 4, rows):
        add_span(total, x + row * width, total, width)


def channel_sum(Tensor x, Tensor total, int threads, Tensor gate=None, Tensor masked=None):
    """Sum in two levels, which also keeps the rounding error of a long sum small.

    With `gate`, x counts only where that is positive, and is stored in `masked` as it counts.
    """
    cdef const float* source = <float*>x.read_pointer()
    cdef const float* gates = NULL if gate is None else <float*>gate.read_pointer()
    cdef float* kept = NULL if gate is None else <float*>masked.write_pointer()
    cdef const float* counted = <const float*>kept if gates else source
    cdef float* target = <float*>total.write_pointer()
    cdef Py_ssize_t group, at, count, width = total.size, rows = x.size // width, per_group = 256
    cdef Py_ssize_t groups = (rows + per_group - 1) // per_group
    cdef Py_ssize_t padded = (width + 15) // 16 * 16  # Threads do not share a cache line.
    cdef HostBlock scratch = HostBlock(groups * padded * sizeof(float))
    cdef float* partial = <float*>scratch.pointer
    for group in prange(groups, nogil=True, num_threads=team(threads, x.size)):
        at = group * per_group * width
        count = min(per_group, rows - group * per_group)
        if gates:
            mask_span(source + at, gates + at, kept + at, count * width)
        sum_rows(counted + at, partial + group * padded, count, width)
    memset(target, 0, width * sizeof(float))
    for group in range(groups):
        add_span(target, partial + group * padded, target, width)


cdef float cross_entropy_row(
    const float* x, const float* dense, float* dx, Py_ssize_t classes, float scale
) noexcept nogil:
    cdef Py_ssize_t c
    cdef float top = -INFINITY, share, surprise, loss = 0
    cdef double total = 0, mass = 0
    for c in range(classes):
        top = max(top, x[c])
        mass += dense[c]
    for c in range(classes):
        dx[c] = expf(x[c] - top)
        total += dx[c]
    cdef float log_total = logf(<float>total)
    for c in range(classes):
        if mass == 0:
            dx[c] = 0
            continue
        share = <float>(dense[c] / mass)
        dx[c] = (dx[c] / <float>total - share) * scale
        if share != 0:
            surprise = log_total - (x[c] - top)
            loss += share * (LARGEST_LOSS if surprise > LARGEST_LOSS else surprise)
    return loss


def softmax_cross_entropy(Tensor x, Tensor dense, Tensor dx, int threads):
    """The mean loss, given float32 targets of x's shape. Those for labels are in rows.pyx."""
    cdef const float* logits = <float*>x.read_pointer()
    cdef const float* target = <float*>dense.read_pointer()
    cdef float* gradient = <float*>dx.write_pointer()
    cdef Py_ssize_t row, rows = x.dims[0], classes = x.dims[1]
    cdef HostBlock scratch = HostBlock(rows * sizeof(float))
    cdef float* losses = <float*>scratch.pointer
    cdef double total = 0
    for row in prange(rows, nogil=True, num_threads=team(threads, x.size)):
        losses[row] = cross_entropy_row(
            logits + row * classes,
            target + row * classes,
            gradient + row * classes,
            classes,
            <float>(1.0 / rows),
        )
    for row in range(rows):
        total += losses[row]
    return total / rows

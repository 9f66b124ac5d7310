# cython: boundscheck=False, wraparound=False, cdivision=True
"""Threaded loops over dense float32 tensors. Images are channels-last.

The backend has checked shapes and layouts. No result depends on the number of threads.
"""

from cython.parallel cimport prange
from libc.math cimport INFINITY, expf, logf
from libc.stdint cimport int32_t
from libc.string cimport memset

from singa._core.memory cimport HostBlock
from singa._core.tensor cimport Tensor

cdef enum:
    CHUNK = 16384  # Elements: less than this is not worth waking a thread for.

cdef float LARGEST_LOSS = -logf(1.17549435e-38)


cdef inline Py_ssize_t chunks_of(Py_ssize_t size) noexcept nogil:
    return (size + CHUNK - 1) // CHUNK


cdef inline int team(int threads, Py_ssize_t size) noexcept nogil:
    # All or one: OpenMP runtimes end the threads that a smaller team leaves idle.
    return threads if size > 2 * CHUNK else 1


cdef void relu_span(const float* x, float* y, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        y[i] = <float>0 if x[i] < 0 else x[i]


def relu(Tensor x, Tensor y, int threads):
    cdef const float* source = <float*>x.read_pointer()
    cdef float* target = <float*>y.write_pointer()
    cdef Py_ssize_t at, size = x.size
    for at in prange(0, size, <int>CHUNK, nogil=True, num_threads=team(threads, size)):
        relu_span(source + at, target + at, min(<Py_ssize_t>CHUNK, size - at))


cdef void mask_span(const float* dy, const float* y, float* dx, Py_ssize_t size) noexcept nogil:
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


cdef void sum_rows(const float* x, float* total, Py_ssize_t rows, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t row
    memset(total, 0, width * sizeof(float))
    for row in range(rows):
        add_span(total, x + row * width, total, width)


def channel_sum(Tensor x, Tensor total, int threads):
    """Sum in two levels, which also keeps the rounding error of a long sum small."""
    cdef const float* source = <float*>x.read_pointer()
    cdef float* target = <float*>total.write_pointer()
    cdef Py_ssize_t group, width = total.size, rows = x.size // width, per_group = 256
    cdef Py_ssize_t groups = (rows + per_group - 1) // per_group
    cdef Py_ssize_t padded = (width + 15) // 16 * 16  # Threads do not share a cache line.
    cdef HostBlock scratch = HostBlock(groups * padded * sizeof(float))
    cdef float* partial = <float*>scratch.pointer
    for group in prange(groups, nogil=True, num_threads=team(threads, x.size)):
        sum_rows(
            source + group * per_group * width,
            partial + group * padded,
            min(per_group, rows - group * per_group),
            width,
        )
    memset(target, 0, width * sizeof(float))
    for group in range(groups):
        add_span(target, partial + group * padded, target, width)


cdef struct Pooling:
    Py_ssize_t channels, height, width, out_height, out_width
    Py_ssize_t kernel_h, kernel_w, stride_h, stride_w, top, left


cdef void keep_larger(
    const float* x, int32_t pixel, float* best, int32_t* where, Py_ssize_t channels
) noexcept nogil:
    cdef Py_ssize_t c
    cdef float value, so_far
    cdef int32_t wins, previous
    for c in range(channels):
        value, so_far, previous = x[c], best[c], where[c]
        wins = (value > so_far) | (value != value)
        best[c] = value if wins else so_far
        where[c] = pixel if wins else previous


cdef void pool_row(
    const Pooling* p, const float* image, Py_ssize_t out_row, float* best, int32_t* where
) noexcept nogil:
    cdef Py_ssize_t out_column, row, column, c, left, pixel
    cdef Py_ssize_t top = out_row * p.stride_h - p.top
    for out_column in range(p.out_width):
        left = out_column * p.stride_w - p.left
        pixel = max(top, 0) * p.width + max(left, 0)
        for c in range(p.channels):
            best[c] = -INFINITY
            where[c] = <int32_t>pixel
        for row in range(max(top, 0), min(top + p.kernel_h, p.height)):
            for column in range(max(left, 0), min(left + p.kernel_w, p.width)):
                pixel = row * p.width + column
                keep_larger(image + pixel * p.channels, <int32_t>pixel, best, where, p.channels)
        best += p.channels
        where += p.channels


def max_pool(Tensor x, window, Tensor y, Tensor winners, int threads):
    """`winners` gets the pixel, counted along the rows of its image, that gave each maximum."""
    cdef Pooling p
    p.channels, p.height, p.width = x.dims[1:]
    p.out_height, p.out_width = y.dims[2:]
    p.kernel_h, p.kernel_w = window.kernel
    p.stride_h, p.stride_w = window.stride
    p.top, _, p.left, _ = window.padding
    cdef const float* source = <float*>x.read_pointer()
    cdef float* best = <float*>y.write_pointer()
    cdef int32_t* where = <int32_t*>winners.write_pointer()
    cdef Py_ssize_t row, rows = x.dims[0] * p.out_height, row_size = p.out_width * p.channels
    for row in prange(rows, nogil=True, num_threads=team(threads, x.size)):
        pool_row(
            &p,
            source + row // p.out_height * p.height * p.width * p.channels,
            row % p.out_height,
            best + row * row_size,
            where + row * row_size,
        )


cdef void scatter_image(
    const float* dy, const int32_t* where, float* dx, Py_ssize_t pixels, Py_ssize_t channels
) noexcept nogil:
    cdef Py_ssize_t pixel, c
    for pixel in range(pixels):
        for c in range(channels):
            dx[where[pixel * channels + c] * channels + c] += dy[pixel * channels + c]


def max_pool_grad(Tensor dy, Tensor winners, Tensor dx, int threads):
    cdef const float* gradient = <float*>dy.read_pointer()
    cdef const int32_t* where = <int32_t*>winners.read_pointer()
    cdef float* target = <float*>dx.write_pointer()
    cdef Py_ssize_t n, batch = dx.dims[0], channels = dx.dims[1]
    cdef Py_ssize_t image = dx.size // batch, pooled = dy.size // batch
    for n in prange(batch, nogil=True, num_threads=team(threads, dx.size)):
        memset(target + n * image, 0, image * sizeof(float))
        scatter_image(
            gradient + n * pooled, where + n * pooled, target + n * image,
            pooled // channels, channels,
        )


cdef float cross_entropy_row(
    const float* x, const float* dense, int32_t label, float* dx, Py_ssize_t classes, float scale
) noexcept nogil:
    cdef Py_ssize_t c
    cdef float top = -INFINITY, share, surprise, loss = 0
    cdef double total = 0, mass = 0 if dense else 1
    for c in range(classes):
        top = max(top, x[c])
        if dense:
            mass += dense[c]
    for c in range(classes):
        dx[c] = expf(x[c] - top)
        total += dx[c]
    cdef float log_total = logf(<float>total)
    for c in range(classes):
        if mass == 0:
            dx[c] = 0
            continue
        share = <float>(dense[c] / mass) if dense else <float>(c == label)
        dx[c] = (dx[c] / <float>total - share) * scale
        if share != 0:
            surprise = log_total - (x[c] - top)
            loss += share * (LARGEST_LOSS if surprise > LARGEST_LOSS else surprise)
    return loss


def softmax_cross_entropy(Tensor x, Tensor labels, Tensor dense, Tensor dx, int threads):
    """The mean loss, given int32 `labels` in range or else float32 `dense` targets."""
    cdef const float* logits = <float*>x.read_pointer()
    cdef const int32_t* label = NULL if labels is None else <int32_t*>labels.read_pointer()
    cdef const float* target = NULL if dense is None else <float*>dense.read_pointer()
    cdef float* gradient = <float*>dx.write_pointer()
    cdef Py_ssize_t row, rows = x.dims[0], classes = x.dims[1]
    cdef HostBlock scratch = HostBlock(rows * sizeof(float))
    cdef float* losses = <float*>scratch.pointer
    cdef double total = 0
    for row in prange(rows, nogil=True, num_threads=team(threads, x.size)):
        losses[row] = cross_entropy_row(
            logits + row * classes,
            target + row * classes if target else NULL,
            label[row] if label else -1,
            gradient + row * classes,
            classes,
            <float>(1.0 / rows),
        )
    for row in range(rows):
        total += losses[row]
    return total / rows


cdef struct SgdRule:
    float lr, momentum, gain, weight_decay, grad_scale
    bint nesterov


cdef struct SgdSpan:
    float* value
    const float* gradient
    float* velocity
    Py_ssize_t size


cdef void sgd_span(SgdRule rule, SgdSpan span) noexcept nogil:
    cdef Py_ssize_t i
    cdef float step, velocity
    for i in range(span.size):
        step = span.gradient[i] * rule.grad_scale + rule.weight_decay * span.value[i]
        if span.velocity:
            velocity = rule.momentum * span.velocity[i] + rule.gain * step
            span.velocity[i] = velocity
            step = step + rule.momentum * velocity if rule.nesterov else velocity
        span.value[i] -= rule.lr * step


def sgd(list updates, settings, int threads):
    """One pass over all (value, gradient, velocity or None), each triple in one layout."""
    cdef SgdRule rule = SgdRule(
        settings.lr, settings.momentum, 1 - settings.dampening, settings.weight_decay,
        settings.grad_scale, settings.nesterov,
    )
    cdef Tensor value, gradient, velocity
    cdef Py_ssize_t at, i, spans = 0, size = 0
    for value, _, _ in updates:
        spans += chunks_of(value.size)
        size += value.size
    cdef HostBlock scratch = HostBlock(spans * sizeof(SgdSpan))
    cdef SgdSpan* table = <SgdSpan*>scratch.pointer
    i = 0
    for value, gradient, velocity in updates:
        for at in range(0, value.size, CHUNK):
            table[i].value = <float*>value.write_pointer() + at
            table[i].gradient = <float*>gradient.read_pointer() + at
            table[i].velocity = NULL if velocity is None else <float*>velocity.write_pointer() + at
            table[i].size = min(<Py_ssize_t>CHUNK, value.size - at)
            i += 1
    for i in prange(spans, nogil=True, num_threads=team(threads, size)):
        sgd_span(rule, table[i])

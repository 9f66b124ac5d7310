# cython: boundscheck=False, wraparound=False, cdivision=True
"""Pooling, and other loops over the windows of float32, channels-last images.

The backend has checked shapes and layouts. No result depends on the number of threads.
"""

from cython.parallel cimport prange
from libc.stdint cimport int32_t
from libc.string cimport memset

from singa._core.tensor cimport Tensor
from singa._core.threaded cimport team, wide

cdef extern from "singa/largest.h" nogil:
    void find_largest "singa_find_largest"(
        const float* image, Py_ssize_t width, Py_ssize_t channels, Py_ssize_t top,
        Py_ssize_t bottom, Py_ssize_t left, Py_ssize_t right, float* best, int32_t* where)

cdef struct Pooling:
    Py_ssize_t channels, height, width, out_height, out_width
    Py_ssize_t kernel_h, kernel_w, stride_h, stride_w, top, left


cdef Pooling geometry(Tensor x, window, Tensor y):
    cdef Pooling p
    p.channels, p.height, p.width = x.dims[1:]
    p.out_height, p.out_width = y.dims[2:]
    p.kernel_h, p.kernel_w = window.kernel
    p.stride_h, p.stride_w = window.stride
    p.top, _, p.left, _ = window.padding
    return p


cdef struct Patch:
    Py_ssize_t top, bottom, left, right
    float cells


cdef inline Patch patch_at(const Pooling* p, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    """The part of one output's window that lies inside the image."""
    cdef Patch patch
    cdef Py_ssize_t top = row * p.stride_h - p.top, left = column * p.stride_w - p.left
    patch.top, patch.bottom = max(top, 0), min(top + p.kernel_h, p.height)
    patch.left, patch.right = max(left, 0), min(left + p.kernel_w, p.width)
    patch.cells = (patch.bottom - patch.top) * (patch.right - patch.left)
    return patch


cdef wide pool_row(
    const Pooling* p, const float* image, Py_ssize_t out_row, float* best, int32_t* where
) noexcept nogil:
    cdef Py_ssize_t out_column
    cdef Patch patch
    for out_column in range(p.out_width):
        patch = patch_at(p, out_row, out_column)
        find_largest(
            image, p.width, p.channels, patch.top, patch.bottom, patch.left, patch.right, best,
            where,
        )
        best += p.channels
        where += p.channels


def max_pool(Tensor x, window, Tensor y, Tensor winners, int threads):
    """`winners` gets the pixel, counted along the rows of its image, that gave each maximum."""
    cdef Pooling p = geometry(x, window, y)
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


cdef wide average_row(
    const Pooling* p, const float* image, Py_ssize_t out_row, float* y
) noexcept nogil:
    cdef Py_ssize_t out_column, row, column, c, channels = p.channels
    cdef const float* x
    cdef Patch patch
    for out_column in range(p.out_width):
        patch = patch_at(p, out_row, out_column)
        memset(y, 0, channels * sizeof(float))
        for row in range(patch.top, patch.bottom):
            for column in range(patch.left, patch.right):
                x = image + (row * p.width + column) * channels
                for c in range(channels):
                    y[c] += x[c]
        for c in range(channels):
            y[c] /= patch.cells
        y += channels


def avg_pool(Tensor x, window, Tensor y, int threads):
    cdef Pooling p = geometry(x, window, y)
    cdef const float* source = <float*>x.read_pointer()
    cdef float* target = <float*>y.write_pointer()
    cdef Py_ssize_t row, rows = x.dims[0] * p.out_height
    for row in prange(rows, nogil=True, num_threads=team(threads, x.size)):
        average_row(
            &p,
            source + row // p.out_height * p.height * p.width * p.channels,
            row % p.out_height,
            target + row * p.out_width * p.channels,
        )


cdef wide spread_image(const Pooling* p, const float* dy, float* image) noexcept nogil:
    cdef Py_ssize_t out_pixel, row, column, c, channels = p.channels
    cdef float* dx
    cdef float share
    cdef Patch patch
    memset(image, 0, p.height * p.width * channels * sizeof(float))
    for out_pixel in range(p.out_height * p.out_width):
        patch = patch_at(p, out_pixel // p.out_width, out_pixel % p.out_width)
        share = 1 / patch.cells
        for row in range(patch.top, patch.bottom):
            for column in range(patch.left, patch.right):
                dx = image + (row * p.width + column) * channels
                for c in range(channels):
                    dx[c] += dy[c] * share
        dy += channels


def avg_pool_grad(Tensor dy, window, Tensor dx, int threads):
    cdef Pooling p = geometry(dx, window, dy)
    cdef const float* gradient = <float*>dy.read_pointer()
    cdef float* target = <float*>dx.write_pointer()
    cdef Py_ssize_t n, batch = dx.dims[0], image = dx.size // batch, pooled = dy.size // batch
    for n in prange(batch, nogil=True, num_threads=team(threads, dx.size)):
        spread_image(&p, gradient + n * pooled, target + n * image)


cdef wide add_patches_of_image(const Pooling* p, const float* patch, float* image) noexcept nogil:
    cdef Py_ssize_t out_pixel, row, i, top, left, run, channels = p.channels
    cdef const float* source
    cdef float* target
    cdef Patch inside
    memset(image, 0, p.height * p.width * channels * sizeof(float))
    for out_pixel in range(p.out_height * p.out_width):
        inside = patch_at(p, out_pixel // p.out_width, out_pixel % p.out_width)
        top = out_pixel // p.out_width * p.stride_h - p.top
        left = out_pixel % p.out_width * p.stride_w - p.left
        run = (inside.right - inside.left) * channels
        for row in range(inside.top, inside.bottom):
            source = patch + ((row - top) * p.kernel_w + inside.left - left) * channels
            target = image + (row * p.width + inside.left) * channels
            for i in range(run):
                target[i] += source[i]
        patch += p.kernel_h * p.kernel_w * channels


def add_patches(Tensor patches, window, Tensor y, Tensor x, int threads):
    """x becomes the sum of its windows, one in each row of `patches`. y gives only its size."""
    cdef Pooling p = geometry(x, window, y)
    cdef const float* source = <float*>patches.read_pointer()
    cdef float* target = <float*>x.write_pointer()
    cdef Py_ssize_t n, batch = x.dims[0], image = x.size // batch, each = patches.size // batch
    for n in prange(batch, nogil=True, num_threads=team(threads, patches.size)):
        add_patches_of_image(&p, source + n * each, target + n * image)

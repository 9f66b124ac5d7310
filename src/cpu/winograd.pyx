# cython: boundscheck=False, wraparound=False, cdivision=True
"""The three passes of a 3x3 convolution at stride 1, in a quarter of the multiplications.

Tensors are float32 and channels-last, with channels in multiples of `PANEL`. The method is in
winograd.h. No result depends on the number of threads or on the vector width.
"""

from cython.parallel cimport prange

from singa._core.memory cimport HostBlock
from singa._core.tensor cimport Tensor

cdef extern from "singa/winograd.h" nogil:
    enum:
        POINTS "SINGA_POINTS"
        WIDTH "SINGA_PANEL"
    ctypedef struct Tiled "singa_tiled":
        float* pixels
        Py_ssize_t height, width, channels, top, left, tiles_high, tiles_wide
    ctypedef struct Points "singa_points":
        float* values
        Py_ssize_t point, row, column
    ctypedef struct Loops "singa_winograd":
        void (*evaluate_patch)(const Tiled*, Py_ssize_t, float*, Py_ssize_t) noexcept nogil
        void (*evaluate_tile)(const Tiled*, Py_ssize_t, float*, Py_ssize_t) noexcept nogil
        void (*evaluate_filters)(
            const float*, Py_ssize_t, Py_ssize_t, float*, Py_ssize_t) noexcept nogil
        void (*interpolate_tile)(
            const Tiled*, Py_ssize_t, Py_ssize_t, const float*, Py_ssize_t) noexcept nogil
        void (*interpolate_filter)(const float*, Py_ssize_t, Py_ssize_t, float*) noexcept nogil
        void (*multiply)(
            const Points*, const Points*, const Points*, Py_ssize_t, Py_ssize_t, Py_ssize_t, int
        ) noexcept nogil
    const Loops* singa_winograd_for(int)

cdef enum:
    LINE = 16  # Floats. Padding by one keeps strides from meeting in the cache.
    BATCH = 36  # Tiles.
    GRADIENT_BATCH = 64

PANEL = WIDTH
VECTOR_WIDTHS = tuple([lanes for lanes in (16, 8) if singa_winograd_for(lanes) != NULL])
"""Those that this CPU has, widest first."""


cdef Tiled tiled(Tensor image, void* pixels, Tensor result, Py_ssize_t top, Py_ssize_t left):
    """An image as the tiles of `result` see it."""
    cdef Tiled t
    t.pixels, t.top, t.left = <float*>pixels, top, left
    t.channels, t.height, t.width = image.dims[1:]
    t.tiles_high, t.tiles_wide = (result.dims[2] + 3) // 4, (result.dims[3] + 3) // 4
    return t


cdef HostBlock lay_out(Points* points, Py_ssize_t rows, Py_ssize_t row, Py_ssize_t copies):
    points.row, points.column, points.point = row, 1, rows * row + LINE
    cdef HostBlock block = HostBlock(copies * POINTS * points.point * sizeof(float))
    points.values = <float*>block.pointer
    return block


cdef inline Points moved(Points points, Py_ssize_t floats) noexcept nogil:
    points.values += floats
    return points


cdef inline Points copy_of(Points points, Py_ssize_t index) noexcept nogil:
    return moved(points, index * POINTS * points.point)


cdef void convolve_tiles(
    const Loops* loops, const Tiled* x, const Tiled* y, Points patches, Points filters,
    Points products, Py_ssize_t first, Py_ssize_t count,
) noexcept nogil:
    cdef Py_ssize_t i, panel, point
    cdef Points right
    for i in range(count):
        loops.evaluate_patch(x, first + i, patches.values + i * patches.row, patches.point)
    for panel in range(y.channels // WIDTH):
        right = copy_of(filters, panel)
        for point in range(POINTS):
            loops.multiply(&patches, &right, &products, point, count, x.channels, False)
        for i in range(count):
            loops.interpolate_tile(
                y, first + i, panel * WIDTH, products.values + i * products.row, products.point)


def convolve(Tensor x, Tensor w, Tensor y, window, bint backward, int lanes, int threads):
    """y from x, or with `backward` dx from dy: the same sum, with the filters turned around."""
    cdef const Loops* loops = singa_winograd_for(lanes)
    cdef Py_ssize_t top = window.padding[0], left = window.padding[2], channels = w.dims[1]
    cdef const float* weights = <float*>w.read_pointer()
    cdef Py_ssize_t cell = channels, by_input = 1, by_output = 9 * channels
    if backward:
        top, left, weights = 2 - top, 2 - left, weights + 8 * cell
        cell, by_input, by_output = -cell, by_output, by_input
    cdef Tiled source = tiled(x, x.read_pointer(), y, top, left)
    cdef Tiled target = tiled(y, y.write_pointer(), y, 0, 0)
    cdef Py_ssize_t inputs = source.channels, panels = target.channels // WIDTH
    cdef Py_ssize_t tiles = y.dims[0] * target.tiles_high * target.tiles_wide
    # A batch of tiles stays in the cache from patches to result, and shares a read of the filters.
    cdef Py_ssize_t share = (tiles + threads - 1) // threads, batch = min(share, <Py_ssize_t>BATCH)
    cdef Py_ssize_t i, thread, start, stop
    cdef Points filters, patches, products
    _memory = (
        lay_out(&filters, inputs, WIDTH, panels),
        lay_out(&patches, batch, inputs + LINE, threads),
        lay_out(&products, batch, WIDTH, threads),
    )
    for i in prange(panels * inputs, nogil=True, num_threads=threads):
        loops.evaluate_filters(
            weights + i // inputs * WIDTH * by_output + i % inputs * by_input, cell, by_output,
            copy_of(filters, i // inputs).values + i % inputs * WIDTH, filters.point,
        )
    for thread in prange(threads, nogil=True, num_threads=threads):
        start = thread * share
        stop = min(start + share, tiles)
        while start < stop:
            convolve_tiles(
                loops, &source, &target, copy_of(patches, thread), filters,
                copy_of(products, thread), start, min(batch, stop - start),
            )
            start = start + batch


cdef void add_panel(
    const Loops* loops, Points gradients, Points patches, Points sums, Py_ssize_t point,
    Py_ssize_t outputs, Py_ssize_t count, bint adds,
) noexcept nogil:
    gradients.row, gradients.column = gradients.column, gradients.row
    loops.multiply(&gradients, &patches, &sums, point, outputs, count, adds)


def weight_grad(Tensor x, Tensor dw, Tensor dy, window, int lanes, int threads):
    cdef const Loops* loops = singa_winograd_for(lanes)
    cdef Tiled source = tiled(x, x.read_pointer(), dy, window.padding[0], window.padding[2])
    cdef Tiled gradient = tiled(dy, dy.read_pointer(), dy, 0, 0)
    cdef float* target = <float*>dw.write_pointer()
    cdef Py_ssize_t inputs = source.channels, outputs = gradient.channels, panels = inputs // WIDTH
    cdef Py_ssize_t tiles = dy.dims[0] * gradient.tiles_high * gradient.tiles_wide
    cdef Py_ssize_t i, count, start = 0, batch = min(tiles, <Py_ssize_t>GRADIENT_BATCH)
    cdef Points patches, gradients, sums
    _memory = (
        lay_out(&patches, batch, inputs + LINE, 1),
        lay_out(&gradients, batch, outputs + LINE, 1),
        lay_out(&sums, outputs, inputs + LINE, 1),
    )
    with nogil:
        while start < tiles:
            count = min(batch, tiles - start)
            for i in prange(count, num_threads=threads):
                loops.evaluate_patch(
                    &source, start + i, patches.values + i * patches.row, patches.point)
                loops.evaluate_tile(
                    &gradient, start + i, gradients.values + i * gradients.row, gradients.point)
            for i in prange(POINTS * panels, num_threads=threads):
                add_panel(
                    loops, gradients, moved(patches, i % panels * WIDTH),
                    moved(sums, i % panels * WIDTH), i // panels, outputs, count, start > 0,
                )
            start = start + batch
        for i in prange(outputs, num_threads=threads):
            loops.interpolate_filter(
                sums.values + i * sums.row, sums.point, inputs, target + i * 9 * inputs)

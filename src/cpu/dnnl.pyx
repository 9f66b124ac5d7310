"""oneDNN: convolution, in float32 or bfloat16, and the matrix product."""

import os
import threading

from libc.stdint cimport int64_t
from libc.string cimport memset

from singa._core.memory cimport HostBlock
from singa._core.tensor cimport Tensor

from singa._core.tensor import channels_last
from singa.errors import DeviceError

cdef extern from "singa/dnnl.h" nogil:
    ctypedef struct singa_dnnl_argument:
        int arg
        void* memory
    ctypedef const int64_t* Dims "const int64_t*"
    enum:
        dnnl_cpu, dnnl_stream_in_order, dnnl_f32, dnnl_format_tag_any, dnnl_forward_training
        dnnl_convolution_direct, dnnl_scratchpad_mode_user
        dnnl_query_exec_arg_md, dnnl_bf16, dnnl_cpu_isa_avx512_core_bf16
        DNNL_ARG_SRC, DNNL_ARG_DST, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_SCRATCHPAD
        DNNL_ARG_DIFF_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_WEIGHTS
    const char* singa_load_dnnl(const char*)
    int omp_get_max_threads()
    void omp_set_num_threads(int)
    int omp_get_dynamic()
    void omp_set_dynamic(int)
    int omp_get_thread_limit()
    int omp_get_max_active_levels()
    const char* dnnl_status2str(int)
    int dnnl_get_effective_cpu_isa()
    int dnnl_engine_create(void**, int, size_t)
    int dnnl_stream_create(void**, void*, unsigned)
    int dnnl_stream_destroy(void*)
    int dnnl_memory_desc_create_with_strides(void**, int, Dims, int, Dims)
    int dnnl_memory_desc_create_with_tag(void**, int, Dims, int, int)
    int dnnl_memory_desc_clone(void**, const void*)
    int dnnl_memory_desc_equal(void*, void*)
    size_t dnnl_memory_desc_get_size(void*)
    int dnnl_memory_desc_destroy(void*)
    int dnnl_memory_create(void**, void*, void*, void*)
    int dnnl_memory_set_data_handle(void*, void*)
    int dnnl_memory_destroy(void*)
    int dnnl_primitive_attr_create(void**)
    int dnnl_primitive_attr_set_scratchpad_mode(void*, int)
    int dnnl_convolution_forward_primitive_desc_create(
        void**, void*, int, int, void*, void*, void*, void*, Dims, Dims, Dims, Dims, void*)
    int dnnl_convolution_backward_data_primitive_desc_create(
        void**, void*, int, void*, void*, void*, Dims, Dims, Dims, Dims, void*, void*)
    int dnnl_convolution_backward_weights_primitive_desc_create(
        void**, void*, int, void*, void*, void*, void*, Dims, Dims, Dims, Dims, void*, void*)
    int dnnl_reorder_primitive_desc_create(void**, void*, void*, void*, void*, void*)
    const void* dnnl_primitive_desc_query_md(void*, int, int)
    int dnnl_primitive_desc_destroy(void*)
    int dnnl_primitive_create(void**, void*)
    int dnnl_primitive_execute(void*, void*, int, const singa_dnnl_argument*)
    int dnnl_primitive_destroy(void*)
    int dnnl_sgemm(
        char, char, int64_t, int64_t, int64_t, float, const float*, int64_t, const float*,
        int64_t, float, float*, int64_t)

FORWARD, INPUT_GRAD, WEIGHT_GRAD = range(3)

cdef void* engine = NULL
cdef void* attributes = NULL


cdef int check(int status, str what) except -1:
    if status:
        raise DeviceError(f"oneDNN could not {what}: {dnnl_status2str(status).decode()}")
    return 0


def load(path):
    if attributes:
        return
    cdef const char* problem = singa_load_dnnl(os.fsencode(path))
    if problem:
        raise DeviceError(f"oneDNN does not load: {problem.decode()}")
    check(dnnl_engine_create(&engine, dnnl_cpu, 0), "start")
    check(dnnl_primitive_attr_create(&attributes), "start")
    # Scratch memory then comes from our pool.
    check(dnnl_primitive_attr_set_scratchpad_mode(attributes, dnnl_scratchpad_mode_user), "start")


def has_bfloat16():
    """Whether the CPU multiplies it. oneDNN would emulate that, more slowly than float32."""
    cdef int needed = dnnl_cpu_isa_avx512_core_bf16
    return dnnl_get_effective_cpu_isa() & needed == needed


cdef struct Team:
    int threads, dynamic


cdef Team use_threads(int threads) noexcept nogil:
    """oneDNN follows OpenMP's settings, which other libraries in this process read too.

    If it gets fewer threads than it has asked for, it skips their work or waits for them for ever.
    """
    cdef Team previous = Team(omp_get_max_threads(), omp_get_dynamic())
    omp_set_num_threads(min(threads, omp_get_thread_limit()) if omp_get_max_active_levels() else 1)
    omp_set_dynamic(False)
    return previous


cdef void restore(Team previous) noexcept nogil:
    omp_set_num_threads(previous.threads)
    omp_set_dynamic(previous.dynamic)


def matmul(Tensor a, Tensor b, Tensor out, int threads):
    """`a` and `b` are row-major or its transpose; `out` is row-major."""
    cdef int64_t m = a.dims[0], k = a.dims[1], n = b.dims[1]
    cdef bint plain_a = a.is_row_major(), plain_b = b.is_row_major()
    cdef const float* left = <float*>a.read_pointer()
    cdef const float* right = <float*>b.read_pointer()
    cdef float* result = <float*>out.write_pointer()
    cdef int status
    with nogil:
        previous = use_threads(threads)
        status = dnnl_sgemm(
            c"N" if plain_a else c"T", c"N" if plain_b else c"T", m, n, k,
            1, left, k if plain_a else m, right, n if plain_b else k, 0, result, n,
        )
        restore(previous)
    check(status, "multiply matrices")


def convolve_by_pixel(int direction, Tensor x, Tensor w, Tensor y, window, int threads):
    """One pass of a dense, undilated convolution, as products over the batch.

    Channels-last, the part of a window's row that lies inside the image is one run of memory in x
    and in w. So padding is never multiplied, and the weights are used where they are.
    """
    cdef bint gives_x = direction == INPUT_GRAD, gives_w = direction == WEIGHT_GRAD
    cdef Tensor result = x if gives_x else w if gives_w else y
    memset(result.write_pointer(), 0, result.size * sizeof(float))
    cdef float* images = <float*>x.read_pointer()
    cdef float* filters = <float*>w.read_pointer()
    cdef float* outputs = <float*>y.read_pointer()
    cdef int64_t batch, channels, height, width, count, kernel_h, kernel_w, out_height, out_width
    batch, channels, height, width = x.dims
    count, _, kernel_h, kernel_w = w.dims
    out_height, out_width = y.dims[2:]
    cdef int64_t stride_h = window.stride[0], stride_w = window.stride[1]
    cdef int64_t pad_top = window.padding[0], pad_left = window.padding[2]
    cdef int64_t x_step = x.size // batch, w_step = w.size // count, y_step = y.size // batch
    cdef int64_t pixel, row, top, left, first, run
    cdef float* a
    cdef float* b
    cdef float* c
    cdef int status = 0
    with nogil:
        previous = use_threads(threads)
        for pixel in range(out_height * out_width):
            top = pixel // out_width * stride_h - pad_top
            left = pixel % out_width * stride_w - pad_left
            first = max(left, 0)
            run = (min(left + kernel_w, width) - first) * channels
            for row in range(max(top, 0), min(top + kernel_h, height)):
                if run <= 0 or status:
                    break
                a = images + (row * width + first) * channels
                b = filters + ((row - top) * kernel_w + first - left) * channels
                c = outputs + pixel * count
                if gives_x:
                    status = dnnl_sgemm(
                        c"N", c"N", batch, run, count, 1, c, y_step, b, w_step, 1, a, x_step)
                elif gives_w:
                    status = dnnl_sgemm(
                        c"T", c"N", count, run, batch, 1, c, y_step, a, x_step, 1, b, w_step)
                else:
                    status = dnnl_sgemm(
                        c"N", c"T", batch, count, run, 1, a, x_step, b, w_step, 1, c, y_step)
        restore(previous)
    check(status, "multiply matrices")


cdef class Layout:
    cdef void* handle

    def __dealloc__(self):
        if self.handle:
            dnnl_memory_desc_destroy(self.handle)


cdef Layout layout(tuple dims, tuple strides, bint bf16=False):
    """Without strides, oneDNN chooses."""
    cdef int64_t c_dims[12]
    cdef int64_t c_strides[12]
    cdef int status, rank = len(dims), dtype = dnnl_bf16 if bf16 else dnnl_f32
    cdef Layout result = Layout()
    for axis in range(rank):
        c_dims[axis] = dims[axis]
        c_strides[axis] = strides[axis] if strides else 0
    if strides:
        status = dnnl_memory_desc_create_with_strides(
            &result.handle, rank, c_dims, dtype, c_strides)
    else:
        status = dnnl_memory_desc_create_with_tag(
            &result.handle, rank, c_dims, dtype, dnnl_format_tag_any)
    check(status, f"describe a tensor of shape {dims}")
    return result


cdef class Primitive:
    """One operation. `bind` gives each argument its memory, and `run` executes it."""

    cdef void* description
    cdef void* handle
    cdef void* stream
    cdef singa_dnnl_argument arguments[5]
    cdef int argument_count
    cdef size_t scratch_size

    def __dealloc__(self):
        for i in range(self.argument_count):
            dnnl_memory_destroy(self.arguments[i].memory)
        if self.stream:
            dnnl_stream_destroy(self.stream)
        if self.handle:
            dnnl_primitive_destroy(self.handle)
        if self.description:
            dnnl_primitive_desc_destroy(self.description)

    cdef Layout layout_of(self, int role):
        cdef Layout result = Layout()
        cdef const void* found = dnnl_primitive_desc_query_md(
            self.description, dnnl_query_exec_arg_md, role)
        check(dnnl_memory_desc_clone(&result.handle, found), "describe an argument")
        return result

    cdef int compile(self, list roles) except -1:
        cdef Layout needed = self.layout_of(DNNL_ARG_SCRATCHPAD)
        self.scratch_size = dnnl_memory_desc_get_size(needed.handle)
        check(dnnl_primitive_create(&self.handle, self.description), "compile an operation")
        check(dnnl_stream_create(&self.stream, engine, dnnl_stream_in_order), "make a stream")
        for role in roles + [DNNL_ARG_SCRATCHPAD] * (self.scratch_size > 0):
            needed = self.layout_of(role)
            self.arguments[self.argument_count].arg = role
            check(
                dnnl_memory_create(
                    &self.arguments[self.argument_count].memory, needed.handle, engine, NULL),
                "describe an argument",
            )
            self.argument_count += 1
        return 0

    cdef int bind(self, int position, void* memory) except -1:
        return check(dnnl_memory_set_data_handle(self.arguments[position].memory, memory), "bind")

    cdef int run(self) except -1:
        cdef HostBlock scratch
        cdef int status
        if self.scratch_size:
            scratch = HostBlock(self.scratch_size)
            self.bind(self.argument_count - 1, scratch.pointer)
        with nogil:
            status = dnnl_primitive_execute(
                self.handle, self.stream, self.argument_count, self.arguments)
        return check(status, "run an operation")


cdef class Reorder(Primitive):
    cdef size_t size  # Of the layout that oneDNN chose.

    cdef int copy(self, void* source, void* target) except -1:
        self.bind(0, source)
        self.bind(1, target)
        return self.run()


cdef Reorder reorder(Layout ours, Layout theirs, bint outwards):
    """The copy between the two layouts, or None if they are the same."""
    if dnnl_memory_desc_equal(ours.handle, theirs.handle):
        return None
    cdef Layout source = theirs if outwards else ours, target = ours if outwards else theirs
    cdef Reorder result = Reorder()
    check(
        dnnl_reorder_primitive_desc_create(
            &result.description, source.handle, engine, target.handle, engine, attributes),
        "change a layout",
    )
    result.compile([DNNL_ARG_SRC, DNNL_ARG_DST])
    result.size = dnnl_memory_desc_get_size(theirs.handle)
    return result


cdef Primitive describe(int direction, Layout x, Layout w, Layout y, Layout bias, window):
    cdef int64_t[2] stride = window.stride
    cdef int64_t[2] gaps = [window.dilation[0] - 1, window.dilation[1] - 1]
    cdef int64_t[2] before = window.padding[0::2]
    cdef int64_t[2] after = window.padding[1::2]
    cdef Primitive result = Primitive()
    if direction == FORWARD:
        status = dnnl_convolution_forward_primitive_desc_create(
            &result.description, engine, dnnl_forward_training, dnnl_convolution_direct,
            x.handle, w.handle, NULL if bias is None else bias.handle, y.handle,
            stride, gaps, before, after, attributes)
    elif direction == INPUT_GRAD:
        status = dnnl_convolution_backward_data_primitive_desc_create(
            &result.description, engine, dnnl_convolution_direct, x.handle, w.handle, y.handle,
            stride, gaps, before, after, NULL, attributes)
    else:
        status = dnnl_convolution_backward_weights_primitive_desc_create(
            &result.description, engine, dnnl_convolution_direct, x.handle, w.handle, NULL,
            y.handle, stride, gaps, before, after, NULL, attributes)
    check(status, "plan a convolution")
    return result


cdef class Convolution:
    """One pass of one convolution over channels-last tensors.

    oneDNN chooses the layout of the weights, which are copied on the way in or out. The images
    stay as they are: copying them to its blocked layouts costs more than it gains.

    If `bf16`, the images that it reads are bfloat16. Weights and results are always float32.
    """

    cdef Primitive primitive
    cdef Reorder weights
    cdef int direction, threads
    cdef object lock

    def __init__(
        self, int direction, tuple x, tuple w, tuple y, window, bint bias, int threads, bint bf16
    ):
        groups, w_strides = x[1] // w[1], channels_last(w)
        if groups > 1:
            w = (groups, w[0] // groups, *w[1:])
            w_strides = (w[1] * w_strides[0], *w_strides)
        roles = [
            [DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST],
            [DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST],
            [DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST],
        ][direction]
        self.direction = direction
        self.threads = threads
        self.lock = threading.Lock()
        previous = use_threads(threads)
        try:
            self.primitive = describe(
                direction,
                layout(x, channels_last(x), bf16 and direction != INPUT_GRAD),
                layout(w, None, bf16 and direction != WEIGHT_GRAD),
                layout(y, channels_last(y), bf16 and direction != FORWARD),
                layout((y[1],), (1,)) if bias else None,
                window,
            )
            self.primitive.compile(roles + [DNNL_ARG_BIAS] * bias)
            self.weights = reorder(
                layout(w, w_strides), self.primitive.layout_of(roles[1]), direction == WEIGHT_GRAD
            )
        finally:
            restore(previous)

    def __call__(self, Tensor x, Tensor w, Tensor y, Tensor bias=None):
        """Compute the one of x, w and y that this pass gives from the other two."""
        cdef bint gives_x = self.direction == INPUT_GRAD, gives_w = self.direction == WEIGHT_GRAD
        cdef void* inputs = x.write_pointer() if gives_x else x.read_pointer()
        cdef void* weights = w.write_pointer() if gives_w else w.read_pointer()
        cdef void* outputs = y.read_pointer() if gives_x or gives_w else y.write_pointer()
        cdef HostBlock blocked = None if self.weights is None else HostBlock(self.weights.size)
        with self.lock:  # The primitive holds its arguments' addresses while it runs.
            self.primitive.bind(0, inputs)
            self.primitive.bind(1, weights if blocked is None else blocked.pointer)
            self.primitive.bind(2, outputs)
            if bias is not None:
                self.primitive.bind(3, bias.read_pointer())
            previous = use_threads(self.threads)
            try:
                if blocked is not None and not gives_w:
                    self.weights.copy(weights, blocked.pointer)
                self.primitive.run()
                if blocked is not None and gives_w:
                    self.weights.copy(blocked.pointer, weights)
            finally:
                restore(previous)

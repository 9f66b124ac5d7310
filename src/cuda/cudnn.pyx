"""cuDNN 9's graph API: descriptors, plans, and the three passes of a channels-last convolution.

The calls that may reach the driver release the GIL, for the reason that driver.pyx gives.
"""

import os
from array import array
from itertools import chain
from threading import RLock

from libc.stdint cimport int64_t

from singa._core.driver cimport Context
from singa._core.tensor cimport Tensor

from singa._core.storage import recording
from singa._core.tensor import channels_last
from singa.errors import DeviceError, OutOfMemoryError

cdef extern from "singa/cudnn.h" nogil:
    enum:
        CUDNN_DATA_FLOAT, CUDNN_DATA_BFLOAT16
        CUDNN_CROSS_CORRELATION, CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK
        CUDNN_NUMERICAL_NOTE_TENSOR_CORE, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS
        CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION
        CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, CUDNN_TYPE_HANDLE, CUDNN_TYPE_DATA_TYPE
        CUDNN_TYPE_BOOLEAN, CUDNN_TYPE_INT64, CUDNN_TYPE_FLOAT, CUDNN_TYPE_VOID_PTR
        CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_TYPE_HEUR_MODE, CUDNN_TYPE_NUMERICAL_NOTE
        CUDNN_TYPE_BACKEND_DESCRIPTOR, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR
        CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR
        CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR
        CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR
        CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR
        CUDNN_BACKEND_TENSOR_DESCRIPTOR, CUDNN_ATTR_CONVOLUTION_COMP_TYPE
        CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_ATTR_CONVOLUTION_DILATIONS
        CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS
        CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS
        CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH
        CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_ATTR_ENGINECFG_ENGINE
        CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG
        CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, CUDNN_ATTR_OPERATIONGRAPH_HANDLE
        CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT
        CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_ATTR_TENSOR_STRIDES
        CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_ATTR_TENSOR_IS_VIRTUAL
        CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS
        CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_ATTR_ENGINE_GLOBAL_INDEX
        CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_DOUBLE, CUDNN_TYPE_POINTWISE_MODE
        CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, CUDNN_TYPE_RNG_DISTRIBUTION
    const char* singa_load_cudnn(const char*)
    size_t cudnnGetVersion()
    void cudnnGetLastErrorString(char*, size_t)
    const char* cudnnGetErrorString(int)
    int cudnnCreate(void**)
    int cudnnSetStream(void*, void*)
    int cudnnBackendCreateDescriptor(int, void**)
    int cudnnBackendDestroyDescriptor(void*)
    int cudnnBackendSetAttribute(void*, int, int, int64_t, const void*)
    int cudnnBackendGetAttribute(void*, int, int, int64_t, int64_t*, void*)
    int cudnnBackendFinalize(void*)
    int cudnnBackendExecute(void*, void*, void*)

cdef enum:
    GIVES_Y, GIVES_X, GIVES_W

FORWARD, INPUT_GRAD, WEIGHT_GRAD = GIVES_Y, GIVES_X, GIVES_W

# For each pass: its descriptor, then the names of alpha, beta, the geometry, x, w and y.
cdef tuple PASSES = (
    (
        CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
    ),
    (
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
    ),
    (
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
    ),
)

# The `array` type code of each attribute type's elements.
cdef dict ELEMENTS = {
    CUDNN_TYPE_HANDLE: "Q", CUDNN_TYPE_VOID_PTR: "Q", CUDNN_TYPE_BACKEND_DESCRIPTOR: "Q",
    CUDNN_TYPE_BOOLEAN: "B", CUDNN_TYPE_INT64: "q", CUDNN_TYPE_FLOAT: "f",
    CUDNN_TYPE_DATA_TYPE: "i", CUDNN_TYPE_CONVOLUTION_MODE: "i", CUDNN_TYPE_HEUR_MODE: "i",
    CUDNN_TYPE_NUMERICAL_NOTE: "i", CUDNN_TYPE_DOUBLE: "d", CUDNN_TYPE_POINTWISE_MODE: "i",
    CUDNN_TYPE_REDUCTION_OPERATOR_TYPE: "i", CUDNN_TYPE_RNG_DISTRIBUTION: "i",
}

cdef tuple IMPRECISE = (
    CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION
)

cdef enum:
    LARGEST_WORKSPACE = 1 << 30
    # Off by 4e-4 in plain float32, with no numerical note (cuDNN 9.19).
    INEXACT_WEIGHT_GRAD_ENGINE = 17
    PACKS_KEPT = 64
    MOST_TENSORS = 32


cdef int check(int status, str call) except -1:
    cdef char detail[512]
    if status:
        detail[0] = 0
        cudnnGetLastErrorString(detail, sizeof(detail))
        raise DeviceError(
            f"{call} failed: {cudnnGetErrorString(status).decode()}"
            f" {detail.decode(errors='replace')}"
        )
    return 0


def load(path):
    cdef const char* problem = singa_load_cudnn(os.fsencode(path))
    if problem:
        raise DeviceError(f"cuDNN 9 does not load: {problem.decode()}")


cdef class Handle:
    """Lives as long as the process, and follows the context's stream. Call `load` first.

    `scratch` gives the owner of a workspace of so many bytes, for one launch.
    """

    cdef void* handle
    cdef Context context
    cdef object scratch
    cdef object lock  # Two threads may not use one handle at once, even to make plans.
    cdef void* stream
    cdef readonly size_t version  # 91900 for 9.19.0.

    def __init__(self, Context context, scratch):
        cdef int status
        self.context, self.scratch, self.lock = context, scratch, RLock()
        context.activate()
        with nogil:
            self.version = cudnnGetVersion()
            status = cudnnCreate(&self.handle)
        check(status, "cudnnCreate")

    cdef int execute(self, Descriptor plan, Descriptor pack) except -1:
        cdef int status = 0
        self.context.activate()
        with nogil:
            stream = self.context.begin_turn()
            if stream != self.stream:
                status = cudnnSetStream(self.handle, stream)
            if not status:
                self.stream = stream
                status = cudnnBackendExecute(self.handle, plan.handle, pack.handle)
            self.context.end_turn()
        return check(status, "cudnnBackendExecute")


cdef void* address_of(elements) except? NULL:
    return <void*><size_t>elements.buffer_info()[0]


cdef class Descriptor:
    """Filled from (name, type, values) and finalized; with none, left blank for cuDNN to fill."""

    cdef void* handle
    cdef tuple attributes  # Keeps the descriptors that this one refers to.

    def __init__(self, int kind, *attributes):
        self.attributes = attributes
        check(cudnnBackendCreateDescriptor(kind, &self.handle), "cudnnBackendCreateDescriptor")
        for name, element, values in attributes:
            if element == CUDNN_TYPE_BACKEND_DESCRIPTOR:
                values = [<size_t>(<Descriptor?>each).handle for each in values]
            packed = array(ELEMENTS[element], values)
            self.set(name, element, len(packed), address_of(packed))
        if attributes:
            self.finalize()

    cdef int set(self, int name, int element, int64_t count, const void* values) except -1:
        cdef int status = cudnnBackendSetAttribute(self.handle, name, element, count, values)
        return check(status, "cudnnBackendSetAttribute")

    cdef int finalize(self) except -1:
        cdef int status
        with nogil:
            status = cudnnBackendFinalize(self.handle)
        return check(status, "cudnnBackendFinalize")

    def __dealloc__(self):
        if self.handle:
            with nogil:
                cudnnBackendDestroyDescriptor(self.handle)

    cdef list get(self, int name, int element, list blanks):
        cdef int64_t count = 0
        packed = array(ELEMENTS[element], blanks)
        cdef int64_t room = len(packed)
        cdef void* values = address_of(packed)
        cdef int status
        with nogil:
            status = cudnnBackendGetAttribute(self.handle, name, element, room, &count, values)
        check(status, "cudnnBackendGetAttribute")
        return packed.tolist()[:count]

    cdef list children(self, int name, int kind, int limit):
        blanks = [Descriptor(kind) for _ in range(limit)]  # The caller makes what cuDNN returns.
        handles = [<size_t>(<Descriptor>each).handle for each in blanks]
        return blanks[:len(self.get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, handles))]


cdef Descriptor describe_tensor(int uid, tuple dims, int element):
    return Descriptor(
        CUDNN_BACKEND_TENSOR_DESCRIPTOR,
        (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, [16]),
        (CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, [element]),
        (CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, dims),
        (CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, channels_last(dims)),
        (CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, [uid]),
        (CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, [False]),
    )


cdef Descriptor describe_convolution(int direction, tuple shapes, window, int element):
    """cuDNN takes the number of groups from the channels of x and w. It sums in float32."""
    geometry = Descriptor(
        CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, [CUDNN_DATA_FLOAT]),
        (CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, [CUDNN_CROSS_CORRELATION]),
        (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, [2]),
        (CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, window.dilation),
        (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, window.stride),
        (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, window.padding[1::2]),
        (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, window.padding[0::2]),
    )
    kind, alpha, beta, geometry_name, x, w, y = PASSES[direction]
    return Descriptor(
        kind,
        (alpha, CUDNN_TYPE_FLOAT, [1]),
        (beta, CUDNN_TYPE_FLOAT, [0]),
        (geometry_name, CUDNN_TYPE_BACKEND_DESCRIPTOR, [geometry]),
        (x, CUDNN_TYPE_BACKEND_DESCRIPTOR, [describe_tensor(0, shapes[0], element)]),
        (w, CUDNN_TYPE_BACKEND_DESCRIPTOR, [describe_tensor(1, shapes[1], element)]),
        (y, CUDNN_TYPE_BACKEND_DESCRIPTOR, [describe_tensor(2, shapes[2], element)]),
    )


cdef Descriptor describe_graph(Handle cudnn, operations):
    return Descriptor(
        CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
        (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, [<size_t>cudnn.handle]),
        (CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, operations),
    )


cdef Descriptor describe_heuristic(Descriptor graph, int mode):
    return Descriptor(
        CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
        (CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, [mode]),
        (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_TYPE_BACKEND_DESCRIPTOR, [graph]),
    )


cdef Descriptor describe_plan(Handle cudnn, Descriptor config):
    return Descriptor(
        CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
        (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, [<size_t>cudnn.handle]),
        (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, [config]),
    )


cdef Descriptor describe_pack(tuple tensors, size_t workspace):
    """Filled from C arrays, since a step whose addresses vary makes one for each convolution."""
    cdef Descriptor pack = Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
    cdef int64_t[MOST_TENSORS] uids
    cdef size_t[MOST_TENSORS] pointers
    cdef int i, count = len(tensors)
    if count > MOST_TENSORS:
        raise ValueError(f"a graph cannot take {count} tensors")
    for i in range(count):
        uids[i], pointers[i] = i, tensors[i]
    pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, uids)
    pack.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count, pointers)
    pack.set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &workspace)
    pack.finalize()
    return pack


cdef bint acceptable(Descriptor config, banned_notes, banned_engines) except -1:
    cdef Descriptor engine = config.children(
        CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)[0]
    index, = engine.get(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, [0])
    notes = engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, [0] * 16)
    return index not in banned_engines and set(notes).isdisjoint(banned_notes)


def plans(Handle cudnn, Descriptor graph, banned_notes, banned_engines, list refusals):
    """Each acceptable plan that cuDNN can build, with its workspace's size, best first."""
    cdef Descriptor heuristic, plan
    for mode in CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK:
        try:
            heuristic = describe_heuristic(graph, mode)
            configs = heuristic.children(
                CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, 64)
        except DeviceError as error:
            if mode == CUDNN_HEUR_MODE_FALLBACK:  # Only this one promises an answer.
                raise
            refusals.append(str(error))
            continue
        for config in configs:
            try:
                if not acceptable(config, banned_notes, banned_engines):
                    continue
                plan = describe_plan(cudnn, config)
                size, = plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, [0])
            except DeviceError as error:  # The heuristic also lists engines that refuse it.
                refusals.append(str(error))
                continue
            if size <= LARGEST_WORKSPACE:
                yield plan, size


cdef class Plan:
    """For a graph of operations, the first acceptable plan in cuDNN's order that builds and runs.
    Timing the others gains 1% for convolutions, and could choose differently in each run.
    """

    cdef Handle cudnn
    cdef Descriptor graph, plan
    cdef object workspace_size, candidates
    cdef str problem
    cdef dict packs
    cdef tuple banned

    def __init__(
        self, Handle cudnn not None, operations, str problem, banned_notes=(), banned_engines=()
    ):
        self.cudnn, self.problem, self.packs = cudnn, problem, {}
        cudnn.context.activate()
        with cudnn.lock:
            self.graph = describe_graph(cudnn, operations)
        self.banned = (*IMPRECISE, *banned_notes), banned_engines

    def build(self):
        """Raise unless cuDNN has a plan. The first one is kept for `launch`."""
        self.cudnn.context.activate()
        with self.cudnn.lock:
            refusals = []
            found = plans(self.cudnn, self.graph, *self.banned, refusals)
            first = next(found, None)
            if first is None:
                raise DeviceError(": ".join([f"cuDNN has no {self.problem}", *refusals[:1]]))
            self.candidates = chain([first], found)

    cpdef launch(self, tuple tensors):
        """These are the addresses of the tensors whose ids are 0, 1 and so on."""
        step = recording()
        if step is not None:  # A plan may own its kernels, and a cache may drop it.
            step.keep(self)
        with self.cudnn.lock:
            if self.plan is None:
                self.choose_plan(tensors)
            else:
                self.run(self.plan, self.workspace_size, tensors)

    cdef int choose_plan(self, tuple tensors) except -1:
        """A plan that has run once is kept, so a later failure never changes the rounding."""
        failure, candidates, self.candidates = None, self.candidates, None
        self.cudnn.context.activate()
        for plan, workspace_size in candidates or plans(self.cudnn, self.graph, *self.banned, []):
            try:
                self.run(plan, workspace_size, tensors)
            except OutOfMemoryError:  # The choice must not depend on what else is in memory.
                raise
            except DeviceError as error:
                failure = failure or str(error)
            else:
                self.plan, self.workspace_size = plan, workspace_size
                return 0
        raise DeviceError(f"cuDNN has no {self.problem}" + (f": {failure}" if failure else ""))

    cdef int run(self, Descriptor plan, workspace_size, tuple tensors) except -1:
        workspace = self.cudnn.scratch(workspace_size)
        # The pool often gives a step the same addresses, and a pack costs as much as the call.
        addresses = tensors, workspace.ptr
        cdef Descriptor pack = self.packs.get(addresses)
        if pack is None:
            if len(self.packs) >= PACKS_KEPT:
                self.packs.clear()
            pack = self.packs[addresses] = describe_pack(tensors, workspace.ptr)
        return self.cudnn.execute(plan, pack)


cdef class Convolution(Plan):
    """With the precision "bf16" all three tensors are bfloat16, and otherwise float32.

    It is deterministic, which costs nothing on the shapes measured.
    """

    cdef int direction

    def __init__(
        self, Handle cudnn, int direction, tuple x, tuple w, tuple y, window, str precision
    ):
        cdef int element = CUDNN_DATA_BFLOAT16 if precision == "bf16" else CUDNN_DATA_FLOAT
        notes, engines = [CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC], []
        if precision == "fp32":
            notes.append(CUDNN_NUMERICAL_NOTE_TENSOR_CORE)
            if direction == GIVES_W:
                engines.append(INEXACT_WEIGHT_GRAD_ENGINE)
        self.direction = direction
        super().__init__(
            cudnn, [describe_convolution(direction, (x, w, y), window, element)],
            f"{precision} plan to convolve {x} with {w} over {window}", notes, engines,
        )

    def __call__(self, Tensor x, Tensor w, Tensor y):
        """Queue the one of x, w and y that this pass gives from the other two."""
        self.launch((
            <size_t>(x.write_pointer() if self.direction == GIVES_X else x.read_pointer()),
            <size_t>(w.write_pointer() if self.direction == GIVES_W else w.read_pointer()),
            <size_t>(y.write_pointer() if self.direction == GIVES_Y else y.read_pointer()),
        ))

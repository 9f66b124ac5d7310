"""The CUDA driver: contexts, events, copies and kernel launches. Memory is CuPy's."""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from singa._core.tensor cimport Tensor

from singa._core.storage import recording
from singa.errors import DeviceError

cdef extern from "singa/driver.h" nogil:
    enum:
        CUDA_ERROR_NOT_READY, CU_STREAM_NON_BLOCKING, CU_EVENT_DISABLE_TIMING
    const char* singa_load_driver(const char*)
    int cuInit(unsigned)
    int cuGetErrorString(int, const char**)
    int cuDeviceGet(int*, int)
    int cuDevicePrimaryCtxRetain(void**, int)
    int cuCtxSetCurrent(void*)
    int cuStreamCreateWithPriority(void**, unsigned, int)
    int cuStreamSynchronize(void*)
    int cuStreamWaitEvent(void*, void*, unsigned)
    int cuEventCreate(void**, unsigned)
    int cuEventRecord(void*, void*)
    int cuEventQuery(void*)
    int cuEventDestroy_v2(void*)
    int cuMemcpyHtoDAsync_v2(uint64_t, const void*, size_t, void*)
    int cuMemcpyDtoHAsync_v2(void*, uint64_t, size_t, void*)
    int cuLaunchKernel(
        void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
        void**, void**)

cdef enum:
    THREADS = 256
    MOST_ARGUMENTS = 16
    PARAMETER_BYTES = 4096

BLOCK_THREADS = THREADS


cdef int check(int status, str call) except -1:
    cdef const char* text = NULL
    if status:
        cuGetErrorString(status, &text)
        raise DeviceError(f"{call} failed: {text.decode() if text else status}")
    return 0


cdef int announce_wait() except -1:
    step = recording()
    if step is not None:
        step.obstruct("it waits for the GPU, or reads a value back")
    return 0


cdef class Context:
    """A GPU's primary context, which CuPy uses too, and a stream on it."""

    def __init__(self, int device_id, size_t stream):
        cdef int device
        cdef const char* problem = singa_load_driver(b"libcuda.so.1")
        if problem:
            raise DeviceError(f"the CUDA driver does not load: {problem.decode()}")
        check(cuInit(0), "cuInit")
        check(cuDeviceGet(&device, device_id), "cuDeviceGet")
        check(cuDevicePrimaryCtxRetain(&self.handle, device), "cuDevicePrimaryCtxRetain")
        self.stream = stream

    cpdef int activate(self) except -1:
        """Make this the calling thread's GPU, for CuPy as well."""
        return check(cuCtxSetCurrent(self.handle), "cuCtxSetCurrent")

    def beside(self):
        """The same GPU with a new stream, which goes ahead of the default one if both are ready."""
        cdef void* stream
        cdef Context result = Context.__new__(Context)
        self.activate()
        check(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, -1), "cuStreamCreate")
        result.handle, result.stream = self.handle, <size_t>stream
        return result

    def use_stream(self, size_t stream):
        self.stream = stream

    def synchronize(self):
        cdef int status
        announce_wait()
        self.activate()
        with nogil:
            status = cuStreamSynchronize(<void*>self.stream)
        check(status, "cuStreamSynchronize")

    def upload(self, Tensor target, size_t pinned):
        """Queue a copy of the tensor's bytes from pinned memory."""
        cdef uint64_t address = <uint64_t>target.write_pointer()
        self.activate()
        check(
            cuMemcpyHtoDAsync_v2(address, <void*>pinned, target.MemSize(), <void*>self.stream),
            "cuMemcpyHtoDAsync",
        )

    def download(self, unsigned char[::1] target, Tensor source):
        announce_wait()
        cdef uint64_t address = <uint64_t>source.read_pointer()
        cdef void* host = &target[0]
        cdef int status
        self.activate()
        with nogil:
            status = cuMemcpyDtoHAsync_v2(host, address, target.shape[0], <void*>self.stream)
        check(status, "cuMemcpyDtoHAsync")
        self.synchronize()


cdef class Event:
    """The point that a stream has been queued up to."""

    def __init__(self, Context context, size_t stream):
        self.context = context
        context.activate()
        check(cuEventCreate(&self.handle, CU_EVENT_DISABLE_TIMING), "cuEventCreate")
        check(cuEventRecord(self.handle, <void*>stream), "cuEventRecord")

    def __dealloc__(self):
        if self.handle:
            cuEventDestroy_v2(self.handle)

    cpdef int hold(self, size_t stream) except -1:
        """Have what is queued on `stream` from now on wait for this point. The host goes on."""
        self.context.activate()
        return check(cuStreamWaitEvent(<void*>stream, self.handle, 0), "cuStreamWaitEvent")

    def query(self):
        cdef int status = cuEventQuery(self.handle)
        if status != CUDA_ERROR_NOT_READY:
            check(status, "cuEventQuery")
        return status == 0


cdef union Argument:
    void* pointer
    int64_t wide
    int narrow
    float real


cdef class Kernel:
    """A compiled kernel. `kinds` has a letter for each parameter:

    r and w: a tensor to read or to write, None or an address; i: int; l: long long; f: float;
    s: the bytes of a struct, at most one, whose end may be left out.
    """

    cdef Context context
    cdef object owner
    cdef void* function
    cdef bytes kinds
    cdef str name

    def __init__(self, Context context, str name, function, bytes kinds):
        if len(kinds) > MOST_ARGUMENTS or kinds.count(b"s") > 1:
            raise ValueError(f"kernel {name} has parameters that cannot be passed: {kinds}")
        self.context, self.name, self.kinds = context, name, kinds
        self.owner, self.function = function, <void*><size_t>function.ptr

    def __call__(self, int64_t threads, *arguments):
        """Queue at least this many threads, in blocks of BLOCK_THREADS."""
        cdef Argument values[MOST_ARGUMENTS]
        cdef void* addresses[MOST_ARGUMENTS]
        cdef char block_of_bytes[PARAMETER_BYTES]
        cdef const char* kinds = self.kinds
        cdef int i, status
        if len(arguments) != len(self.kinds):
            raise TypeError(f"kernel {self.name} takes {len(self.kinds)} arguments")
        for i, argument in enumerate(arguments):
            addresses[i] = &values[i]
            if kinds[i] == b"i":
                values[i].narrow = argument
            elif kinds[i] == b"l":
                values[i].wide = argument
            elif kinds[i] == b"f":
                values[i].real = argument
            elif kinds[i] == b"s":
                if len(<bytes?>argument) > PARAMETER_BYTES:
                    raise ValueError(f"kernel {self.name} cannot take {len(argument)} bytes")
                addresses[i] = memcpy(block_of_bytes, <const char*>argument, len(argument))
            elif not isinstance(argument, Tensor):
                values[i].pointer = NULL if argument is None else <void*><size_t>argument
            elif kinds[i] == b"r":
                values[i].pointer = (<Tensor>argument).read_pointer()
            else:
                values[i].pointer = (<Tensor>argument).write_pointer()
        if not threads:  # CUDA refuses an empty grid.
            return
        self.context.activate()
        cdef void* stream = <void*>self.context.stream  # Without the GIL, a capture may begin.
        with nogil:
            status = cuLaunchKernel(
                self.function, (threads + THREADS - 1) // THREADS, 1, 1, THREADS, 1, 1, 0,
                stream, addresses, NULL,
            )
        check(status, self.name)

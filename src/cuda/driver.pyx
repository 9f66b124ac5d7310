"""The CUDA driver: contexts, events, copies and kernel launches. Memory is CuPy's.

Any call that queues, waits, creates or frees may block behind a kernel that is stuck in an
exchange. So all of them release the GIL, which the watchdog needs to end that exchange.
"""

from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
)
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from singa._core.tensor cimport Tensor

from singa._core.storage import recording
from singa.errors import DeviceError, OutOfMemoryError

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
    int cuEventSynchronize(void*)
    int cuEventDestroy_v2(void*)
    int cuMemcpyHtoDAsync_v2(uint64_t, const void*, size_t, void*)
    int cuMemcpyDtoHAsync_v2(void*, uint64_t, size_t, void*)
    int cuMemcpyDtoDAsync_v2(uint64_t, uint64_t, size_t, void*)
    int cuLaunchKernel(
        void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
        void**, void**)

cdef extern from "pythread.h" nogil:
    unsigned long PyThread_get_thread_ident()

cdef enum:
    SCRATCH_BYTES = 8 << 20
    THREADS = 256
    MOST_ARGUMENTS = 16
    PARAMETER_BYTES = 4096

BLOCK_THREADS = THREADS


cdef int check(int status, const char* call) except -1 nogil:
    cdef const char* text = NULL
    if status:
        cuGetErrorString(status, &text)
        with gil:
            raise DeviceError(f"{call.decode()} failed: {text.decode() if text else status}")
    return 0


cdef int announce_wait() except -1:
    step = recording()
    if step is not None:
        step.fall_back("it waits for the GPU, or reads a value back")
    return 0


cdef class Context:
    """A GPU's primary context, which CuPy uses too, and a stream on it."""

    def __cinit__(self):
        self.turn = PyThread_allocate_lock()
        if not self.turn:
            raise MemoryError

    def __dealloc__(self):
        if self.turn:
            PyThread_free_lock(self.turn)

    def __init__(self, int device_id, size_t stream):
        cdef int device
        cdef const char* problem = singa_load_driver(b"libcuda.so.1")
        if problem:
            raise DeviceError(f"the CUDA driver does not load: {problem.decode()}")
        with nogil:
            check(cuInit(0), "cuInit")
            check(cuDeviceGet(&device, device_id), "cuDeviceGet")
            check(cuDevicePrimaryCtxRetain(&self.handle, device), "cuDevicePrimaryCtxRetain")
        self.stream = self.home_stream = stream

    cpdef int activate(self) except -1:
        """Make this the calling thread's GPU, for CuPy as well."""
        return check(cuCtxSetCurrent(self.handle), "cuCtxSetCurrent")

    def beside(self):
        """The same GPU with a new stream, which goes ahead of the default one if both are ready."""
        cdef void* stream
        cdef Context result = Context.__new__(Context)
        self.activate()
        with nogil:
            check(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, -1), "cuStreamCreate")
        result.handle = self.handle
        result.stream = result.home_stream = <size_t>stream
        return result

    def use_stream(self, size_t stream):
        """For a capture. The launches of other threads stay on the stream that this began with."""
        with nogil:
            self.begin_turn()
            self.stream, self.redirected_thread = stream, PyThread_get_thread_ident()
            self.end_turn()

    cdef void* begin_turn(self) noexcept nogil:
        """Keep other threads from queueing work, and give the stream for this thread's.

        Threads share the libraries' handles and the scratch memory, and one call of a library may
        launch several kernels. Call this without the GIL.
        """
        PyThread_acquire_lock(self.turn, WAIT_LOCK)
        if PyThread_get_thread_ident() == self.redirected_thread:
            return <void*>self.stream
        return <void*>self.home_stream

    cdef void end_turn(self) noexcept nogil:
        PyThread_release_lock(self.turn)

    def in_turn(self, launch, *arguments):
        """Call another library's `launch` of work that uses the scratch memory, as a graph does."""
        self.activate()
        with nogil:
            self.begin_turn()
        try:
            launch(*arguments)
        finally:
            self.end_turn()

    def synchronize(self):
        announce_wait()
        self.activate()
        cdef void* stream = <void*>self.stream
        with nogil:
            check(cuStreamSynchronize(stream), "cuStreamSynchronize")

    def upload(self, Tensor target, size_t pinned):
        """Queue a copy of the tensor's bytes from pinned memory."""
        self.copy_from_host(<size_t>target.write_pointer(), pinned, target.MemSize())

    def copy_from_host(self, uint64_t target, size_t pinned, size_t nbytes):
        self.activate()
        cdef void* stream = <void*>self.stream
        with nogil:
            check(cuMemcpyHtoDAsync_v2(target, <void*>pinned, nbytes, stream), "cuMemcpyHtoDAsync")

    def copy_on_device(self, uint64_t target, uint64_t source, size_t nbytes):
        self.activate()
        cdef void* stream = <void*>self.stream
        with nogil:
            check(cuMemcpyDtoDAsync_v2(target, source, nbytes, stream), "cuMemcpyDtoDAsync")

    def download(self, unsigned char[::1] target, Tensor source):
        announce_wait()
        cdef uint64_t address = <uint64_t>source.read_pointer()
        cdef void* host = &target[0]
        self.activate()
        cdef void* stream = <void*>self.stream
        with nogil:
            check(cuMemcpyDtoHAsync_v2(host, address, target.shape[0], stream), "cuMemcpyDtoHAsync")
        self.synchronize()


cdef class Allocator:
    """Called with a number of bytes, it gives their owner: `from_pool`'s, or else `when_short`'s.

    The pool hands memory out again at once, so it is for the work of one stream only. Without a
    context, it allocates on whichever GPU is current.
    """

    def __init__(self, Context context, from_pool, when_short):
        self.context, self.from_pool, self.when_short = context, from_pool, when_short

    def __call__(self, size_t nbytes):
        return self.allocate(nbytes)

    cdef object allocate(self, size_t nbytes):
        if self.context is not None:
            self.context.activate()
        try:
            return self.from_pool(nbytes)
        except OutOfMemoryError:  # Room has been made already, and in vain.
            raise
        except MemoryError:
            pass
        return self.when_short(nbytes)

    cpdef object scratch(self, size_t nbytes):
        """Memory for one launch, which the next may overwrite. Small needs share one block."""
        if nbytes > SCRATCH_BYTES:
            return self.allocate(nbytes)
        if self.shared_scratch is None:
            block = self.allocate(SCRATCH_BYTES)
            if self.shared_scratch is None:  # A graph may have the address of another thread's.
                self.shared_scratch = block
        return self.shared_scratch


cdef class Event:
    """The point that a stream has been queued up to."""

    def __init__(self, Context context, size_t stream):
        self.context = context
        context.activate()
        with nogil:
            check(cuEventCreate(&self.handle, CU_EVENT_DISABLE_TIMING), "cuEventCreate")
            check(cuEventRecord(self.handle, <void*>stream), "cuEventRecord")

    def __dealloc__(self):
        if self.handle:
            with nogil:
                cuEventDestroy_v2(self.handle)

    cpdef int hold(self, size_t stream) except -1:
        """Have what is queued on `stream` from now on wait for this point. The host goes on."""
        self.context.activate()
        with nogil:
            check(cuStreamWaitEvent(<void*>stream, self.handle, 0), "cuStreamWaitEvent")
        return 0

    def query(self):
        cdef int status
        with nogil:
            status = cuEventQuery(self.handle)
        if status != CUDA_ERROR_NOT_READY:
            check(status, "cuEventQuery")
        return status == 0

    def synchronize(self):
        with nogil:
            check(cuEventSynchronize(self.handle), "cuEventSynchronize")


cdef union Argument:
    void* pointer
    int64_t wide
    int bf16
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
    cdef bytes name

    def __init__(self, Context context, str name, function, bytes kinds):
        if len(kinds) > MOST_ARGUMENTS or kinds.count(b"s") > 1:
            raise ValueError(f"kernel {name} has parameters that cannot be passed: {kinds}")
        self.context, self.name, self.kinds = context, name.encode(), kinds
        self.owner, self.function = function, <void*><size_t>function.ptr

    def __call__(self, int64_t threads, *arguments):
        """Queue at least this many threads, in blocks of BLOCK_THREADS."""
        cdef Argument values[MOST_ARGUMENTS]
        cdef void* addresses[MOST_ARGUMENTS]
        cdef char block_of_bytes[PARAMETER_BYTES]
        cdef const char* kinds = self.kinds
        cdef int i, status
        if len(arguments) != len(self.kinds):
            raise TypeError(f"kernel {self.name.decode()} takes {len(self.kinds)} arguments")
        for i, argument in enumerate(arguments):
            addresses[i] = &values[i]
            if kinds[i] == b"i":
                values[i].bf16 = argument
            elif kinds[i] == b"l":
                values[i].wide = argument
            elif kinds[i] == b"f":
                values[i].real = argument
            elif kinds[i] == b"s":
                if len(<bytes?>argument) > PARAMETER_BYTES:
                    raise ValueError(f"a kernel cannot take a struct of {len(argument)} bytes")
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
        with nogil:
            status = cuLaunchKernel(
                self.function, (threads + THREADS - 1) // THREADS, 1, 1, THREADS, 1, 1, 0,
                self.context.begin_turn(), addresses, NULL,
            )
            self.context.end_turn()
        check(status, self.name)

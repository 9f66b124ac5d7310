"""The NCCL communicator. It queues its collectives on its context's stream.

No call into NCCL holds the GIL, so the watchdog runs even if one never returns.
"""

import os

from libc.string cimport memcpy

from singa._core.driver cimport Context
from singa._core.tensor cimport Tensor

from singa.errors import DeviceError

cdef extern from "singa/nccl.h" nogil:
    ctypedef struct singa_nccl_id:
        char bytes[128]
    enum:
        ncclSum, ncclInt32, ncclFloat16, ncclFloat32
    const char* singa_load_nccl(const char*)
    const char* ncclGetErrorString(int)
    const char* ncclGetLastError(void*)
    int ncclGetVersion(int*)
    int ncclGetUniqueId(singa_nccl_id*)
    int ncclCommInitRank(void**, int, singa_nccl_id, int)
    int ncclCommGetAsyncError(void*, int*)
    int ncclCommAbort(void*)
    int ncclCommDestroy(void*)
    int ncclAllReduce(const void*, void*, size_t, int, int, void*, void*)
    int ncclBroadcast(const void*, void*, size_t, int, int, void*, void*)
    int ncclReduceScatter(const void*, void*, size_t, int, int, void*, void*)
    int ncclAllGather(const void*, void*, size_t, int, void*, void*)

cdef int[3] DATA_TYPES = [ncclFloat32, ncclFloat16, ncclInt32]  # By a tensor's dtype.


cdef str describe(int status):
    cdef const char* name
    cdef const char* detail
    with nogil:
        name = ncclGetErrorString(status)
        detail = ncclGetLastError(NULL)
    return f"{name.decode()} (status {status}) {detail.decode(errors='replace')}".strip()


cdef int check(int status, str call) except -1:
    if status:
        raise DeviceError(f"{call} failed: {describe(status)}")
    return 0


def load(path):
    """Open the library, which must precede all else here, and return its version."""
    cdef int status, version
    cdef bytes encoded = os.fsencode(path)
    cdef const char* name = encoded
    cdef const char* problem
    with nogil:
        problem = singa_load_nccl(name)
    if problem:
        raise DeviceError(f"NCCL does not load: {problem.decode()}")
    with nogil:
        status = ncclGetVersion(&version)
    check(status, "ncclGetVersion")
    return version


def unique_id():
    """This process must live until all ranks have used the id."""
    cdef singa_nccl_id result
    cdef int status
    with nogil:
        status = ncclGetUniqueId(&result)
    check(status, "ncclGetUniqueId")
    return result.bytes[:sizeof(result)]


cdef class Communicator:
    cdef void* handle
    cdef Context context

    def __init__(self, Context context, bytes unique_id, int rank, int size):
        cdef singa_nccl_id shared
        cdef int status
        if len(unique_id) != sizeof(shared):
            raise ValueError(f"an NCCL id has {sizeof(shared)} bytes, not {len(unique_id)}")
        memcpy(shared.bytes, <const char*>unique_id, sizeof(shared))
        self.context = context
        context.activate()
        with nogil:
            status = ncclCommInitRank(&self.handle, size, shared, rank)
        check(status, "ncclCommInitRank")

    cdef int prepare(self) except -1:
        if not self.handle:
            raise DeviceError("the NCCL communicator has been closed")
        return self.context.activate()

    def all_reduce(self, Tensor buffer):
        """A sum, in place."""
        cdef void* data = buffer.write_pointer()
        cdef int status
        self.prepare()
        with nogil:
            status = ncclAllReduce(
                data, data, buffer.size, DATA_TYPES[buffer.dtype], ncclSum, self.handle,
                <void*>self.context.stream,
            )
        check(status, "ncclAllReduce")

    def all_gather(self, Tensor own, Tensor gathered):
        cdef const void* source = own.read_pointer()
        cdef void* target = gathered.write_pointer()
        cdef int status
        self.prepare()
        with nogil:
            status = ncclAllGather(
                source, target, own.size, DATA_TYPES[own.dtype], self.handle,
                <void*>self.context.stream,
            )
        check(status, "ncclAllGather")

    def reduce_scatter(self, Tensor values, Tensor own):
        cdef const void* source = values.read_pointer()
        cdef void* target = own.write_pointer()
        cdef int status
        self.prepare()
        with nogil:
            status = ncclReduceScatter(
                source, target, own.size, DATA_TYPES[own.dtype], ncclSum, self.handle,
                <void*>self.context.stream,
            )
        check(status, "ncclReduceScatter")

    def broadcast(self, Tensor buffer, int root):
        cdef void* data = buffer.write_pointer()
        cdef int status
        self.prepare()
        with nogil:
            status = ncclBroadcast(
                data, data, buffer.size, DATA_TYPES[buffer.dtype], root, self.handle,
                <void*>self.context.stream,
            )
        check(status, "ncclBroadcast")

    def asynchronous_error(self):
        """What has gone wrong behind the host's back, if anything. It must not overlap `close`."""
        cdef int status, error = 0
        self.prepare()
        with nogil:
            status = ncclCommGetAsyncError(self.handle, &error)
        check(status, "ncclCommGetAsyncError")
        return describe(error) if error else None

    def close(self, bint abort):
        """Aborting ends the work in flight. Otherwise there must be none, and all ranks call it."""
        cdef void* handle = self.handle
        cdef int status
        if handle:
            self.handle = NULL
            self.context.activate()
            with nogil:
                status = ncclCommAbort(handle) if abort else ncclCommDestroy(handle)
            check(status, "ncclCommAbort" if abort else "ncclCommDestroy")

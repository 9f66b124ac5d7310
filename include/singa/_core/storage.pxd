cdef class Storage:
    cdef object __weakref__
    cdef readonly object backend
    cdef readonly object owner
    cdef readonly Py_ssize_t nbytes
    cdef readonly bint written
    cdef readonly long long last_write
    cdef readonly bint exported
    cdef readonly object recipe
    cdef public Storage bf16
    cdef public object signs
    cdef char* pointer
    cdef readonly object pending
    cdef list readers

    cdef int own(self, owner) except -1
    cdef int add_reader(self, Storage reader) except -1
    cpdef int fulfil(self, Storage values) except -1
    cpdef int compute_readers(self) except -1
    cpdef int compute(self) except -1
    cpdef int settle(self) except -1
    cpdef int prepare_write(self) except -1


cpdef long long write_count() noexcept
cdef Storage allocated(backend, Py_ssize_t nbytes)
cdef Storage unallocated(backend, Py_ssize_t nbytes)

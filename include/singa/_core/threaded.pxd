# What the threaded loops share. There is no such module at run time.

cdef extern from "singa/wide.h":
    # As a return type: void, and compiled for each vector width.
    ctypedef void wide "SINGA_WIDE void"

cdef enum:
    CHUNK = 16384  # Elements: less than this is not worth waking a thread for.


cdef inline int team(int threads, Py_ssize_t size) noexcept nogil:
    # All or one: OpenMP runtimes end the threads that a smaller team leaves idle.
    return threads if size > 2 * CHUNK else 1

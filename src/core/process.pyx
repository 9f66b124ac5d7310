"""Sets the exit status from an exit hook, which Python cannot do without skipping its clean-up."""

from cpython.pylifecycle cimport Py_AtExit
from libc.stdlib cimport exit

cdef int status = 0


cdef void leave() noexcept nogil:
    exit(status)


def override_exit_status(int code):
    """Exit with `code` once the interpreter has shut down as usual."""
    global status
    if status == 0 and Py_AtExit(leave) != 0:
        raise RuntimeError("Python has no room for another exit function")
    status = code

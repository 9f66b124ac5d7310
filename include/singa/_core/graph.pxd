cdef class Node:
    cdef object __weakref__
    cdef public object operator
    cdef readonly list edges
    cdef readonly list outputs
    cdef readonly bint learns
    cdef public object not_differentiable
    cdef readonly object cut
    cdef readonly long long serial
    cdef readonly long long written
    cdef int mode
    cdef long long depth


cdef class Origin:
    cdef readonly Node node
    cdef readonly Py_ssize_t index
    cdef public long long written


cdef class Edge:
    cdef object __weakref__
    cdef readonly Origin origin
    cdef readonly object parameter
    cdef readonly tuple dims
    cdef readonly size_t identity
    cdef readonly long long written
    cdef object held
    cdef object weak

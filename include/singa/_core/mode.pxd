cdef enum:
    RECORD = 1
    NO_GRAD = 2
    PAUSED = 4
    MODEL_EVALUATES = 8
    LAYER_EVALUATES = 16
    IN_OPERATOR = 32  # In a program's own `forward` or `backward`, whose arithmetic is plain.
    WILL_BE_DIFFERENTIATED = 64
    PART_EVALUATES = 128
    IN_STEP = 512  # Of a Model.
    BUILDING = 1024  # In a layer's `__init__` or `initialize`.


cdef class Scope:
    cdef int on, off
    cdef dict tokens


cdef int bits() except -1
cdef bint keeps_under(int bits) noexcept
cdef bint trains_under(int bits) noexcept
cpdef bint keeps() except -1

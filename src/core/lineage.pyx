"""Which tensors a value was computed from in ways that no operator recorded.

An export would store such a value as a constant, so it asks whether an input is among them. This
is compiled because each of Tensor's own operations pays for it.
"""

cimport cython

cdef enum:
    MOST_ANCESTORS = 32  # So that a running total does not grow with every step.

cdef long long numbers = 0


@cython.final
cdef class Lineage:
    """The tensors that view one storage share one. It keeps no tensor alive."""

    cdef long long number  # Given when something is first computed from it.
    cdef long long[MOST_ANCESTORS] ancestors
    cdef int count
    cdef bint has_too_many
    cdef bint has_operator  # Among the ancestors is an operator's result, which may be anything.

    cdef void add(self, long long number) noexcept:
        if self.has_too_many or self.has(number):
            return
        if self.count == MOST_ANCESTORS:
            self.has_too_many = True
        else:
            self.ancestors[self.count] = number
            self.count += 1

    cdef bint has(self, long long number) noexcept:
        cdef int i
        for i in range(self.count):
            if self.ancestors[i] == number:
                return True
        return False

    cdef int inherit(self, source) except -1:
        global numbers
        cdef Lineage theirs = of(source)
        cdef int i
        if not theirs.number:
            numbers += 1
            theirs.number = numbers
        self.has_operator |= theirs.has_operator or source.origin is not None
        self.has_too_many |= theirs.has_too_many
        self.add(theirs.number)
        for i in range(theirs.count):
            self.add(theirs.ancestors[i])
        return 0

    def clear(self):
        self.count, self.has_too_many, self.has_operator = 0, False, False

    def may_depend_on(self, inputs):
        cdef Lineage theirs
        for each in inputs:
            theirs = each._lineage
            if theirs is not None and theirs.number:
                if self.has_too_many or self.has(theirs.number):
                    return True
        return self.has_operator


cdef Lineage of(t):
    lineage = t._lineage
    if lineage is None:
        t._lineage = lineage = Lineage.__new__(Lineage)
    return lineage


cdef bint is_data(value) except -1:
    """Whether it is a Tensor that could depend on an input."""
    return getattr(value, "_is_state", None) is False


def derive(result, tuple values):
    """That tensor now depends on the other Tensors among those values."""
    for each in values:
        if each is not result and is_data(each):
            if result._lineage is None and result.data.storage is each.data.storage:
                result._lineage = of(each)
            of(result).inherit(each)


def of_settings(*values):
    """For the Tensors among an operator's settings, which it reads once, on the host."""
    cdef Lineage lineage = None
    for each in values:
        if is_data(each):
            lineage = lineage or Lineage.__new__(Lineage)
            lineage.inherit(each)
    return lineage

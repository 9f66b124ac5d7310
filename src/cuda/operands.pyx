"""How a GPU's kernels hold their inputs and results.

In mixed precision a tensor is float32 to everything outside the backend. A kernel takes its
bfloat16 twin, and returns a tensor that has only a twin until something else reads it.
"""

from singa._core.tensor cimport BFLOAT16, FLOAT32, Tensor, result_for, widened

cdef enum:
    WIDE = 16

WIDE_BYTES = WIDE  # Of a wide load.


cpdef bint is_only_bf16(Tensor x) except -1:
    """Whether reading it in float32 would widen it."""
    x.storage.compute()
    return x.storage.owner is None


cpdef bint is_aligned(Tensor x) except -1:
    """For wide accesses. An allocation is, but a window on one may not be."""
    return <size_t>x.read_pointer() % WIDE == 0


cpdef Tensor operand(Tensor x, bint bf16):
    """Aligned, in the type that a kernel reads; a copy if need be."""
    cdef Tensor held = x.as_bf16() if bf16 else x
    if is_aligned(held):
        return held
    return x.Clone().as_bf16() if bf16 else x.Clone()


def either(Tensor x not None, bint bf16):
    """The two pointers of element.cuh's `Either`. Only a kernel for bfloat16 takes the second."""
    return (None, operand(x, True)) if bf16 and is_only_bf16(x) else (operand(x, False), None)


cpdef Tensor packed(Tensor x, bint bf16):
    """The channels-last `operand`, or None for None."""
    return None if x is None else operand(x.as_channels_last(), bf16)


cpdef Tensor activation(backend, tuple dims, bint bf16):
    """For a kernel to write, and then `published`."""
    return result_for(backend, dims, BFLOAT16 if bf16 else FLOAT32)


cpdef Tensor published(Tensor result):
    """A kernel's new result as the float32 tensor that operations see."""
    return widened(result) if result.dtype == BFLOAT16 else result

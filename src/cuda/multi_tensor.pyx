"""The optimizers' updates on a GPU, many tensors to a launch. The structs are updates.cu's."""

from libc.stdint cimport int64_t

from singa._core.storage cimport Storage
from singa._core.tensor cimport Tensor

from singa._core.driver import BLOCK_THREADS

cdef int64_t THREADS = BLOCK_THREADS

cdef enum:
    MOST_UPDATES = 64
    ELEMENTS_OF_THREAD = 4

cdef struct Update:
    void* value
    void* gradient
    void* first
    void* second
    void* bf16
    int64_t size
    int64_t first_block


def step(kernels, list updates, bytes rule, Tensor norm, Tensor live):
    """`updates` are (value, gradient, first moment, second moment), of one kind of optimizer."""
    cdef Update table[MOST_UPDATES]
    cdef Update* entry
    cdef Tensor value, gradient, first, second
    cdef int64_t blocks, count, span = ELEMENTS_OF_THREAD * THREADS
    for start in range(0, len(updates), MOST_UPDATES):
        blocks = count = 0
        for value, gradient, first, second in updates[start:start + MOST_UPDATES]:
            entry = &table[count]
            point_at_both_precisions(entry, value)
            entry.gradient = gradient.read_pointer()
            entry.first = NULL if first is None else first.write_pointer()
            entry.second = NULL if second is None else second.write_pointer()
            entry.size, entry.first_block = value.size, blocks
            blocks += (value.size + span - 1) // span
            count += 1
        kernel = kernels.sgd if second is None else kernels.adaptive
        kernel(blocks * THREADS, rule + (<char*>table)[:count * sizeof(Update)], count, live, norm)


cdef int point_at_both_precisions(Update* entry, Tensor value) except -1:
    """A bfloat16 copy is kept, since the kernel writes that too."""
    value.storage.settle()
    cdef Storage bf16 = value.storage.bf16
    entry.value, entry.bf16 = value.write_pointer(), NULL
    if bf16 is not None and value.is_whole():
        value.storage.bf16 = bf16
        bf16.prepare_write()
        entry.bf16 = bf16.pointer
    return 0

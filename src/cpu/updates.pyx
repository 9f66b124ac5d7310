# cython: boundscheck=False, wraparound=False, cdivision=True
"""The optimizers' updates of dense float32 tensors."""

from cython.parallel cimport prange

from singa._core.memory cimport HostBlock
from singa._core.tensor cimport Tensor
from singa._core.threaded cimport CHUNK, team, wide


cdef inline Py_ssize_t chunks_of(Py_ssize_t size) noexcept nogil:
    return (size + CHUNK - 1) // CHUNK


cdef struct SgdRule:
    float lr, momentum, gain, weight_decay, grad_scale
    bint nesterov


cdef struct SgdSpan:
    float* value
    const float* gradient
    float* velocity
    Py_ssize_t size


cdef wide sgd_span(SgdRule rule, SgdSpan span) noexcept nogil:
    cdef Py_ssize_t i
    cdef float step, velocity
    for i in range(span.size):
        step = span.gradient[i] * rule.grad_scale + rule.weight_decay * span.value[i]
        if span.velocity:
            velocity = rule.momentum * span.velocity[i] + rule.gain * step
            span.velocity[i] = velocity
            step = step + rule.momentum * velocity if rule.nesterov else velocity
        span.value[i] -= rule.lr * step


def sgd(list updates, settings, int threads):
    """One pass over all (value, gradient, velocity or None), each triple in one layout."""
    cdef SgdRule rule = SgdRule(
        settings.lr, settings.momentum, 1 - settings.dampening, settings.weight_decay,
        settings.grad_scale, settings.nesterov,
    )
    cdef Tensor value, gradient, velocity
    cdef Py_ssize_t at, i, spans = 0, size = 0
    for value, _, _ in updates:
        spans += chunks_of(value.size)
        size += value.size
    cdef HostBlock scratch = HostBlock(spans * sizeof(SgdSpan))
    cdef SgdSpan* table = <SgdSpan*>scratch.pointer
    i = 0
    for value, gradient, velocity in updates:
        for at in range(0, value.size, CHUNK):
            table[i].value = <float*>value.write_pointer() + at
            table[i].gradient = <float*>gradient.read_pointer() + at
            table[i].velocity = NULL if velocity is None else <float*>velocity.write_pointer() + at
            table[i].size = min(<Py_ssize_t>CHUNK, value.size - at)
            i += 1
    for i in prange(spans, nogil=True, num_threads=team(threads, size)):
        sgd_span(rule, table[i])

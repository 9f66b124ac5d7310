# cython: boundscheck=False, wraparound=False, cdivision=True
"""Dropout's masks, from the very numbers that NumPy's PCG64 would give on one thread."""

from cython.parallel cimport prange
from libc.stdint cimport int32_t, uint32_t, uint64_t

from singa._core.tensor cimport Tensor
from singa._core.threaded cimport CHUNK, team, wide

cdef extern from "singa/pcg64.h" nogil:
    ctypedef uint64_t uint128 "singa_uint128"
    ctypedef struct Pcg64 "singa_pcg64":
        uint128 state, increment
    uint128 joined "SINGA_UINT128"(uint64_t, uint64_t)
    Pcg64 singa_pcg64_after(Pcg64, uint64_t)
    uint64_t singa_pcg64_draw(Pcg64*)


cdef wide fill_chunk(Pcg64 generator, float kept, float* mask, Py_ssize_t size) noexcept nogil:
    cdef uint32_t[CHUNK] halves
    cdef uint64_t bits
    cdef Py_ssize_t i
    for i in range(size // 2):
        bits = singa_pcg64_draw(&generator)
        halves[2 * i], halves[2 * i + 1] = <uint32_t>bits, bits >> 32
    cdef float gain = <float>1 / kept
    kept *= 1 << 24  # A uniform float32 is the top 24 bits, as a fraction.
    for i in range(size):
        mask[i] = gain if <float><int32_t>(halves[i] >> 8) < kept else <float>0


def fill(Tensor mask, state, increment, float kept, int threads):
    """1 / kept where a uniform number is below `kept`, and else 0. The mask's size is even."""
    cdef Pcg64 generator = Pcg64(
        joined(state >> 64, state % 2**64), joined(increment >> 64, increment % 2**64))
    cdef float* target = <float*>mask.write_pointer()
    cdef Py_ssize_t at, size = mask.size
    for at in prange(0, size, <int>CHUNK, nogil=True, num_threads=team(threads, size)):
        fill_chunk(
            singa_pcg64_after(generator, at // 2), kept, target + at,
            min(<Py_ssize_t>CHUNK, size - at),
        )

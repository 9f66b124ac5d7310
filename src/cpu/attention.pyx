# cython: boundscheck=False, wraparound=False, cdivision=True
"""Attention and rotary positions in float32, on (batch, heads, length, width) in any layout.

The method is in attention.h. No result depends on the number of threads or on the vector width.
"""

from cython.parallel cimport prange, threadid
from libc.stdint cimport uint32_t
from libc.string cimport memset

from singa._core.matrices cimport Matrix, Products, products_for
from singa._core.memory cimport HostBlock
from singa._core.recipes cimport Columns
from singa._core.tensor cimport Tensor
from singa._core.threaded cimport team, wide

cdef extern from "singa/attention.h" nogil:
    enum:
        QUERIES "SINGA_QUERIES"
        KEYS "SINGA_KEYS"
    ctypedef struct Attending "singa_attending":
        const Products* products
        Py_ssize_t queries, keys, width, value_width, tile
        bint causal, drops
        float scale, gain
        uint32_t key_low, key_high, least_kept
    ctypedef struct Head "singa_head":
        Matrix q, k, v, y, bias, dy, dq
        float* statistics
        uint32_t number
    ctypedef struct Keys "singa_keys":
        pass
    Py_ssize_t singa_key_sums(const Attending*)
    Py_ssize_t singa_attention_scratch(const Attending*)
    void singa_attend(const Attending*, const Head*, Py_ssize_t, float*, const float**)
    void singa_fetch_keys(const Attending*, const Head*, float*, float*, Keys*)
    void singa_attend_grad(const Attending*, const Head*, const Keys*, Py_ssize_t)
    void singa_store_keys(
        const Attending*, float*, Py_ssize_t, Py_ssize_t, Py_ssize_t, Matrix, Matrix)

cdef enum:
    BACKWARD_TASKS = 16  # Fewer key heads than this have their queries divided into parts.
    LEAST_PART = 256  # Queries, for a part's own sums to cost little.


cdef struct Heads:
    Matrix first
    Py_ssize_t example, head


cdef Heads over(void* values, dims, strides):
    """An axis of length 1 broadcasts."""
    cdef Py_ssize_t[4] steps = [stride * (n > 1) for n, stride in zip(dims, strides)]
    return Heads(Matrix(<float*>values, steps[2], steps[3]), steps[0], steps[1])


cdef Heads reading(Tensor x, list held):
    """Heads that were split off a wider matrix are read where they are. `held` keeps that alive."""
    if x is None:
        return over(NULL, (1, 1, 1, 1), (0, 0, 0, 0))
    recipe = x.storage.recipe
    strides = (<Columns>recipe).strides_of(x) if type(recipe) is Columns else None
    if strides is None:
        return over(x.read_pointer(), x.dims, x.strides)
    held.append(recipe)
    return over(
        <float*>(<Columns>recipe).matrix.read_pointer() + (<Columns>recipe).start, x.dims, strides)


cdef Heads writing(Tensor rows, Py_ssize_t start, tuple dims):
    """Heads side by side, from this column of a matrix with a row for each position."""
    row = rows.dims[1]
    return over(<float*>rows.write_pointer() + start, dims, (dims[2] * row, dims[3], row, 1))


cdef inline Matrix one(const Heads* heads, Py_ssize_t example, Py_ssize_t head) noexcept nogil:
    cdef Matrix matrix = heads.first
    if matrix.values:
        matrix.values += example * heads.example + head * heads.head
    return matrix


cdef struct Problem:
    Attending how
    Heads q, k, v, y, bias, dy, dq, dk, dv
    float* statistics
    Py_ssize_t heads, group


cdef Problem describe(Tensor q, Tensor k, Tensor v, Tensor bias, how, int lanes, list held):
    cdef Problem p
    bits = 0 if how.key is None else how.key.bits
    p.how.products = products_for(lanes)
    p.heads, p.how.queries, p.how.width = q.dims[1:]
    p.how.keys, p.how.value_width = v.dims[2:]
    # A causal tile wastes a triangle, which counts only when the keys are few.
    p.how.tile = QUERIES // 2 if how.causal and p.how.keys < 512 else QUERIES
    p.how.causal, p.how.drops, p.how.scale = how.causal, how.key is not None, how.scale
    p.how.gain, p.how.least_kept = how.gain, how.least_kept
    p.how.key_low, p.how.key_high = bits & 0xFFFFFFFF, bits >> 32 & 0xFFFFFFFF
    p.group = q.dims[1] // k.dims[1]
    p.q, p.k, p.v = reading(q, held), reading(k, held), reading(v, held)
    p.bias = reading(bias, held)
    p.dy = p.dq = reading(None, held)
    return p


cdef Head head_of(const Problem* p, Py_ssize_t number) noexcept nogil:
    cdef Py_ssize_t example = number // p.heads, h = number % p.heads
    return Head(
        one(&p.q, example, h), one(&p.k, example, h // p.group), one(&p.v, example, h // p.group),
        one(&p.y, example, h), one(&p.bias, example, h), one(&p.dy, example, h),
        one(&p.dq, example, h), p.statistics + 2 * number * p.how.queries,
        <uint32_t>(number * p.how.queries),
    )


cdef void attend(
    const Problem* p, Py_ssize_t number, Py_ssize_t at, float* scratch, const float** fetched
) noexcept nogil:
    cdef Head head = head_of(p, number)
    singa_attend(&p.how, &head, at, scratch, fetched)


def forward(
    Tensor q, Tensor k, Tensor v, Tensor bias, Tensor y, Tensor statistics, how, int lanes,
    int threads,
):
    """`statistics` gets two numbers for each query."""
    cdef list held = []
    cdef Problem p = describe(q, k, v, bias, how, lanes, held)
    p.y = over(y.write_pointer(), y.dims, y.strides)
    p.statistics = <float*>statistics.write_pointer()
    cdef Py_ssize_t task, size = singa_attention_scratch(&p.how)
    cdef Py_ssize_t tiles = (p.how.queries + p.how.tile - 1) // p.how.tile
    cdef Py_ssize_t heads = q.dims[0] * p.heads
    # A thread takes whole heads if there are enough, and so finds their keys in its cache.
    cdef int _run = tiles if heads >= 8 * threads else 1
    threads = team(threads, q.size * p.how.keys // 16)
    cdef HostBlock scratch = HostBlock(threads * size * sizeof(float))
    cdef HostBlock fetched = HostBlock(threads * sizeof(float*))
    memset(fetched.pointer, 0, threads * sizeof(float*))
    for task in prange(
        heads * tiles, nogil=True, num_threads=threads, schedule="dynamic", chunksize=_run
    ):
        attend(
            &p, task // tiles, (tiles - 1 - task % tiles) * p.how.tile,
            <float*>scratch.pointer + threadid() * size,
            <const float**>fetched.pointer + threadid(),
        )


cdef void attend_grad(
    const Problem* p, Py_ssize_t key_head, Py_ssize_t part, Py_ssize_t parts, float* scratch,
    float* sums,
) noexcept nogil:
    cdef Py_ssize_t tiles = (p.how.queries + p.how.tile - 1) // p.how.tile
    cdef Head head = head_of(p, key_head * p.group)
    cdef Keys keys
    singa_fetch_keys(&p.how, &head, scratch, sums, &keys)
    cdef Py_ssize_t tile
    for tile in range(p.group * tiles):
        # The parts take turns, so that each has early and late causal queries.
        if (tile // tiles + tile % tiles) % parts == part:
            head = head_of(p, key_head * p.group + tile // tiles)
            singa_attend_grad(&p.how, &head, &keys, tile % tiles * p.how.tile)


cdef void store_keys(
    const Problem* p, Py_ssize_t key_head, float* sums, Py_ssize_t parts, Py_ssize_t key,
    Py_ssize_t rows,
) noexcept nogil:
    cdef Py_ssize_t example = key_head * p.group // p.heads, h = key_head % (p.heads // p.group)
    singa_store_keys(&p.how, sums, parts, key, rows, one(&p.dk, example, h), one(&p.dv, example, h))


def backward(
    Tensor dy, Tensor q, Tensor k, Tensor v, Tensor bias, Tensor y, Tensor statistics, places, how,
    int lanes, int threads,
):
    """`places` has a matrix and a first column for each of dq, dk and dv."""
    cdef list held = []
    cdef Problem p = describe(q, k, v, bias, how, lanes, held)
    p.y, p.dy, p.statistics = reading(y, held), reading(dy, held), <float*>statistics.read_pointer()
    p.dq = writing(places[0][0], places[0][1], q.dims)
    p.dk = writing(places[1][0], places[1][1], k.dims)
    p.dv = writing(places[2][0], places[2][1], v.dims)
    cdef Py_ssize_t task, key, key_heads = k.dims[0] * k.dims[1], keys = p.how.keys
    # The shapes alone decide the parts, since the order of the sums follows from them.
    cdef Py_ssize_t parts = max(
        1, min(BACKWARD_TASKS // key_heads, p.group * p.how.queries // LEAST_PART))
    cdef Py_ssize_t size = singa_attention_scratch(&p.how), each = singa_key_sums(&p.how)
    cdef Py_ssize_t tasks = key_heads * parts, blocks = (keys + KEYS - 1) // KEYS
    threads = team(threads, q.size * keys // 16)
    cdef HostBlock scratch = HostBlock(threads * size * sizeof(float))
    cdef HostBlock all_sums = HostBlock((tasks if parts > 1 else threads) * each * sizeof(float))
    cdef float* sums
    for task in prange(tasks, nogil=True, num_threads=threads, schedule="dynamic"):
        sums = <float*>all_sums.pointer + (task if parts > 1 else threadid()) * each
        attend_grad(
            &p, task // parts, task % parts, parts, <float*>scratch.pointer + threadid() * size,
            sums,
        )
        if parts == 1:
            store_keys(&p, task, sums, 1, 0, keys)
    if parts > 1:
        for task in prange(key_heads * blocks, nogil=True, num_threads=threads):
            sums = <float*>all_sums.pointer + task // blocks * parts * each
            key = task % blocks * KEYS
            store_keys(&p, task // blocks, sums, parts, key, min(<Py_ssize_t>KEYS, keys - key))


cdef wide rotate_head(
    const float* x, const float* cos, const float* sin, float sign, float* y, Py_ssize_t n,
    Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        y[i] = x[i] * cos[i] - x[n + i] * (sign * sin[i])
    for i in range(n):
        y[n + i] = x[n + i] * cos[i] + x[i] * (sign * sin[i])
    for i in range(2 * n, width):
        y[i] = x[i]


def rotate(Tensor x, Tensor cos, Tensor sin, bint backwards, Tensor y, int threads):
    """The elements of a head are adjacent in x and y. cos and sin are row-major."""
    cdef list held = []
    cdef Heads source = reading(x, held), target = over(y.write_pointer(), y.dims, y.strides)
    cdef const float* cosines = <float*>cos.read_pointer()
    cdef const float* sines = <float*>sin.read_pointer()
    cdef Py_ssize_t batch, heads, length, width, place, head, at
    cdef Py_ssize_t n = cos.dims[2], places = cos.size // n
    batch, heads, length, width = x.dims
    for place in prange(batch * length, nogil=True, num_threads=team(threads, x.size)):
        at = place % places * n
        for head in range(heads):
            rotate_head(
                one(&source, place // length, head).values + place % length * source.first.row,
                cosines + at, sines + at, -1 if backwards else 1,
                one(&target, place // length, head).values + place % length * target.first.row,
                n, width,
            )

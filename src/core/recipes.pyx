"""The recipes of fusion, and the deferred tensors that stand for them.

A deferred tensor is channels-last float32, and is `backend.follow(recipe)`, computed when needed.
Each `defer_` function gives None where it cannot defer, and the caller then computes at once.
A recipe is in no cycle, since its inputs refer to it weakly, so the garbage collector skips it.
"""

cimport cython

from singa._core.storage cimport Storage, unallocated
from singa._core.tensor cimport FLOAT32, Tensor, channels_last, over

from singa.profiling import timing


@cython.no_gc
cdef class Norm:
    """(x - mean) * scale / sqrt(variance + epsilon), by channel."""

    def __cinit__(
        self, Tensor mean not None, Tensor variance not None, Tensor scale not None, double epsilon
    ):
        self.mean, self.variance, self.scale = mean.handle(), variance.handle(), scale.handle()
        self.epsilon = epsilon


@cython.no_gc
cdef class Affine:
    """The recipe relu(norm(x) + bias + residual). x and the residual are channels-last."""

    def __cinit__(
        self, Tensor x not None, Norm norm, Tensor bias not None, Tensor residual=None,
        bint relu=False,
    ):
        self.dims, self.x, self.norm, self.bias = x.dims, x, norm, bias
        self.residual, self.relu = residual, relu

    def with_relu(self):
        return Affine(self.x, self.norm, self.bias, self.residual, True)


@cython.no_gc
cdef class Flow:
    """The recipe of a gradient: first + second where gate > 0, else 0. All are channels-last."""

    def __cinit__(self, Tensor first not None, Tensor second, Tensor gate):
        self.dims, self.first, self.second, self.gate = first.dims, first, second, gate


@cython.no_gc
cdef class Columns:
    """The recipe of `width` neighbouring columns of a row-major matrix."""

    def __cinit__(self, Tensor matrix not None, Py_ssize_t start, Py_ssize_t width):
        self.dims, self.matrix, self.start = (matrix.dims[0], width), matrix, start

    cpdef tuple strides_of(self, Tensor view):
        """Those by which a view of the deferred tensor steps through the matrix, or None."""
        cdef Py_ssize_t width = self.dims[1], row = self.matrix.dims[1]
        reach = sum([(n - 1) * step for n, step in zip(view.dims, view.strides) if step % width])
        if reach >= width or not view.is_whole():
            return None
        return tuple([step if step % width else step // width * row for step in view.strides])


cpdef Affine biased_rows(Tensor x):
    """x's recipe, if that adds a bias along its last axis, and perhaps a residual."""
    recipe = x.storage.recipe
    if type(recipe) is not Affine or not (x.is_whole() and x.is_row_major()):
        return None
    cdef Affine affine = recipe
    if affine.norm is not None or affine.relu or affine.dims[1:] != x.dims[-1:]:
        return None
    return affine


def defer_columns(Tensor x not None, Py_ssize_t start, Py_ssize_t stop):
    """That part of x's last axis."""
    if not (defers(x) and x.is_row_major() and start < stop):
        return None
    cdef Columns recipe = Columns((<Tensor>x.as_rows()).handle(), start, stop - start)
    return deferred(recipe, (recipe.matrix,)).reshaped(x.dims[:-1] + (stop - start,))


def joined_columns(parts):
    """The matrix itself, if these are its deferred columns, all of them and in order."""
    cdef Tensor part, matrix = None
    cdef Py_ssize_t start = 0
    for part in parts:
        recipe = part.storage.recipe
        if type(recipe) is not Columns or not (part.is_whole() and part.is_row_major()):
            return None
        matrix = matrix or recipe.matrix
        if (
            recipe.matrix.storage is not matrix.storage
            or (recipe.matrix.offset, recipe.matrix.dims) != (matrix.offset, matrix.dims)
            or (recipe.start, recipe.dims[1:]) != (start, part.dims[-1:])
        ):
            return None
        start += recipe.dims[1]
    return matrix.reshaped(part.dims[:-1] + (start,)) if start == matrix.dims[1] else None


def defer_affine(Tensor x not None, Norm norm, Tensor bias not None):
    if not (defers(x) and is_tunable(bias)):
        return None
    if norm is not None:
        if not (is_tunable(norm.mean) and is_tunable(norm.variance) and is_tunable(norm.scale)):
            return None
    return deferred_affine(Affine(x.as_channels_last().handle(), norm, bias.handle()))


def defer_residual(Tensor branch not None, Tensor residual not None):
    """Their sum, if the branch is a recipe that can take it in."""
    if len(branch.dims) > 2 and biased_rows(branch) is not None:
        if residual.dims != branch.dims or not residual.is_row_major():
            return None
        total = defer_residual(branch.as_rows(), residual.as_rows())
        return total and total.reshaped(branch.dims)
    recipe = branch.own_recipe()
    if type(recipe) is not Affine or not alike(branch, residual):
        return None
    cdef Affine affine = recipe
    if affine.residual is not None or affine.relu:
        return None
    return deferred_affine(Affine(affine.x, affine.norm, affine.bias, residual.handle()))


def defer_sum(Tensor first not None, Tensor second not None):
    """The sum of two gradients."""
    if not (defers(first) and alike(first, second)):
        return None
    return deferred_flow(Flow(first.handle(), second.handle(), None))


def defer_gate(Tensor dy not None, Tensor y not None):
    """ReLU's gradient."""
    if not (defers(y) and alike(y, dy)):
        return None
    recipe = dy.own_recipe()
    if type(recipe) is Flow and (<Flow>recipe).gate is None:
        return deferred_flow(Flow((<Flow>recipe).first, (<Flow>recipe).second, y.handle()))
    return deferred_flow(Flow(dy.handle(), None, y.handle()))


cdef bint defers(Tensor x) except -1:
    # A profile of the operations would charge deferred work to the wrong one.
    if timing.active and timing.times_operations():
        return False
    return x.storage.backend.fuses and is_tunable(x)


cdef inline bint is_tunable(Tensor x) noexcept:
    return x.dtype == FLOAT32 and x.size > 0


cdef bint alike(Tensor first, Tensor second) except -1:
    return (
        first.dtype == second.dtype
        and first.storage.backend is second.storage.backend
        and first.dims == second.dims
        and first.is_channels_last()
        and second.is_channels_last()
    )


cdef Tensor deferred_affine(Affine recipe):
    cdef Norm norm = recipe.norm
    if norm is None:
        return deferred(recipe, (recipe.x, recipe.bias, recipe.residual))
    return deferred(
        recipe, (recipe.x, recipe.bias, recipe.residual, norm.mean, norm.variance, norm.scale)
    )


cdef Tensor deferred_flow(Flow recipe):
    return deferred(recipe, (recipe.first, recipe.second, recipe.gate))


cdef Tensor deferred(recipe, tuple inputs):
    """`inputs` are the tensors that it reads, or None. The first is a tensor."""
    cdef tuple dims = recipe.dims
    cdef Tensor first = inputs[0], source, result = over(None, dims, FLOAT32, channels_last(dims))
    cdef Storage storage = unallocated(first.storage.backend, 4 * result.size)
    result.storage = storage
    cdef bint watched = True
    storage.recipe = recipe
    for source in inputs:
        if source is not None:
            source.storage.compute()  # So recipes never form a chain.
            source.storage.add_reader(storage)
            watched = watched and not source.storage.exported
    if not watched:
        storage.compute()
    return result

"""Batch norm and biases on a GPU, alone or fused: the launches of channels.cu."""

cimport cython

from singa._core.operands cimport activation, is_only_bf16, packed, published
from singa._core.recipes cimport Affine, Flow, Norm
from singa._core.tensor cimport BFLOAT16, FLOAT32, Tensor, result_for

from singa._core.driver import BLOCK_THREADS

cdef Py_ssize_t THREADS = BLOCK_THREADS

cdef enum:  # From channels.cu.
    LANES = 8
    ROWS_OF_THREAD = 4
    RESIDENT_BLOCKS = 2
    SHARED_TILES = 1024


cdef inline Py_ssize_t parts(Py_ssize_t whole, Py_ssize_t part) except -1:
    return (whole + part - 1) // part


@cython.final
@cython.no_gc
cdef class Grid:
    """The kernels for a tensor, and their threads: one wave of resident blocks, or fewer where the
    rows run out. Matrices stay in float32, unless one is `rounded` already."""

    cdef object backend, kernels
    cdef bint bf16
    cdef Py_ssize_t width, threads, rows, channels, partial_bytes, mask_bytes

    def __cinit__(self, Tensor x not None, bint rounded=False):
        self.backend = backend = x.storage.backend
        self.channels = x.dims[1]
        self.rows = x.size // self.channels
        self.bf16 = rounded or len(x.dims) == 4 and backend.precision == "bf16" and backend.mixed
        self.width = 8 if self.bf16 else 4
        if self.channels % self.width:
            self.width = 1
        self.kernels = backend.kernels_for[self.bf16, self.width]

        cdef Py_ssize_t tile = LANES * self.width, tiles = parts(self.channels, tile)
        cdef Py_ssize_t chunks = parts(self.rows, THREADS // LANES * ROWS_OF_THREAD)
        cdef Py_ssize_t resident = RESIDENT_BLOCKS * <Py_ssize_t>backend.multiprocessors
        cdef Py_ssize_t most_groups = max(1, resident // tiles) if tiles <= SHARED_TILES else 1
        cdef Py_ssize_t groups = parts(chunks, parts(chunks, most_groups))
        self.threads = tiles * groups * THREADS
        self.partial_bytes = 8 * tiles * groups * tile if groups > 1 else 0
        self.mask_bytes = tiles * self.rows * LANES

    cdef Tensor per_channel(self, Tensor out):
        return result_for(self.backend, (self.channels,), FLOAT32, out)


@cython.final
@cython.no_gc
cdef class Signs:
    """What a fused ReLU leaves on its result for the backward pass."""

    cdef object mask
    cdef tuple dims
    cdef Py_ssize_t width  # The mask's layout depends on both.
    cdef bint has_residual


@cython.final
@cython.no_gc
cdef class Gradient:
    """first + second where the mask is set, as a kernel reads them."""

    cdef Tensor first, second
    cdef Signs signs

    def __cinit__(self, Tensor dy not None, Grid grid not None):
        """The parts of dy's recipe. Without a mask to stand for the gate, dy is computed first."""
        cdef Flow flow
        cdef Signs signs
        recipe = dy.own_recipe()
        if type(recipe) is Flow:
            flow = recipe
            signs = None if flow.gate is None else flow.gate.storage.signs
            if flow.gate is None or (
                signs is not None and signs.dims == dy.dims and signs.width == grid.width
            ):
                self.first, self.signs = packed(flow.first, grid.bf16), signs
                self.second = packed(flow.second, grid.bf16)
                return
        self.first = packed(dy, grid.bf16)

    cdef object mask(self):
        return None if self.signs is None else self.signs.mask.ptr


def moments(Tensor x not None, Tensor running_mean, Tensor running_var, double momentum):
    """Each channel's mean and variance. The running ones, if given, move towards them."""
    cdef Grid grid = Grid(x)
    mean, variance = grid.per_channel(None), grid.per_channel(None)
    partials = grid.backend.scratch(grid.partial_bytes)
    grid.kernels.channel_moments(
        grid.threads, grid.rows, grid.channels, packed(x, grid.bf16), mean, variance,
        running_mean, running_var, 1 - momentum, momentum,
        momentum * grid.rows / max(grid.rows - 1, 1), partials.ptr,
    )
    return mean, variance


def affine(Affine recipe not None):
    cdef bint only_bias = recipe.norm is None and recipe.residual is None
    cdef Grid grid = Grid(recipe.x, only_bias and is_only_bf16(recipe.x))
    cdef Tensor y = activation(grid.backend, recipe.dims, grid.bf16)
    cdef Norm norm = recipe.norm
    cdef Signs signs = None
    if recipe.relu:
        signs = Signs.__new__(Signs)
        signs.mask, signs.dims = grid.backend.allocate(grid.mask_bytes), recipe.dims
        signs.width, signs.has_residual = grid.width, recipe.residual is not None
    mean, variance, scale, epsilon = terms_of(norm)
    grid.kernels.affine(
        grid.threads, grid.rows, grid.channels, packed(recipe.x, grid.bf16),
        mean, variance, scale, epsilon, recipe.bias, packed(recipe.residual, grid.bf16), y,
        None if signs is None else signs.mask.ptr,
    )
    y = published(y)
    y.storage.signs = signs
    return y


def bias_grad(Tensor dy not None, Tensor out):
    """A deferred dy is computed on the way, for the product before it."""
    cdef Grid grid = Grid(dy, dy.storage.owner is None and dy.storage.bf16 is not None)
    dbias = grid.per_channel(out)
    sum_gradients(grid, dy, None, None, None, dbias)
    return dbias


def norm_grad(Tensor dy not None, Tensor x not None, Norm norm not None, out):
    """dx, dscale and dbias. A deferred dy stays so, unless it will be read again."""
    cdef Grid grid = Grid(x)
    dscale, dbias = grid.per_channel(out[0]), grid.per_channel(out[1])
    x = packed(x, grid.bf16)
    cdef Gradient gradient = sum_gradients(grid, dy, x, norm, dscale, dbias)
    cdef Tensor dx = activation(grid.backend, x.dims, grid.bf16)
    grid.kernels.norm_input_grad(
        grid.threads, grid.rows, grid.channels, gradient.first, gradient.mask(), x,
        norm.mean, norm.variance, norm.scale, norm.epsilon, dscale, dbias, dx,
    )
    return published(dx), dscale, dbias


def layer_norm_grads(Tensor dy not None, Tensor x not None, Tensor mean, Tensor inverse_std, out):
    """dscale and dbias. dy is a matrix of either type. It and x are aligned and row-major."""
    cdef Grid grid = Grid(dy, dy.dtype == BFLOAT16)
    dscale, dbias = grid.per_channel(out[0]), grid.per_channel(out[1])
    partials = grid.backend.scratch(grid.partial_bytes)
    grid.kernels.layer_norm_parameter_grads(
        grid.threads, grid.rows, grid.channels, dy, x, mean, inverse_std, dscale, dbias,
        partials.ptr,
    )
    return dscale, dbias


cdef Gradient sum_gradients(Grid grid, Tensor dy, Tensor x, Norm norm, Tensor dscale, Tensor dbias):
    """Sum the parameters' gradients. Returns dy with no second part, to be read again."""
    cdef Gradient gradient = Gradient(dy, grid)
    cdef Tensor stored = None, twin = None
    # Reading two parts again would cost as much as storing their sum and reading that.
    if gradient.second is not None or (
        gradient.signs is not None and (norm is None or gradient.signs.has_residual)
    ):
        stored = activation(grid.backend, dy.dims, grid.bf16)
    if norm is None and not grid.bf16 and needs_twin(dy, stored is not None):
        twin = result_for(grid.backend, dy.dims, BFLOAT16)
    mean, variance, _, epsilon = terms_of(norm)
    partials = grid.backend.scratch(grid.partial_bytes)
    grid.kernels.channel_grads(
        grid.threads, grid.rows, grid.channels, gradient.first, gradient.second, gradient.mask(),
        stored, x, mean, variance, epsilon, dscale, dbias, partials.ptr, twin,
    )
    if stored is not None:
        dy.storage.fulfil(published(stored).storage)
        gradient.first, gradient.second, gradient.signs = stored, None, None
    if twin is not None:
        dy.storage.bf16 = twin.storage
    return gradient


cdef bint needs_twin(Tensor dy, bint is_stored) except -1:
    """Whether a linear layer's products would round this gradient next."""
    return (
        dy.storage.backend.precision == "bf16"
        and len(dy.dims) == 2
        and (is_stored or dy.storage.recipe is None)
        and dy.storage.bf16 is None
        and dy.is_whole()
        and dy.is_row_major()
        and not dy.storage.exported
    )


cdef tuple terms_of(Norm norm):
    if norm is None:
        return None, None, None, 0
    return norm.mean, norm.variance, norm.scale, norm.epsilon

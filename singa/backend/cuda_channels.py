"""Batch norm and biases on a GPU, alone or fused: the launches of channels.cu."""

from typing import Any, NamedTuple

from singa._core.tensor import Tensor as Raw
from singa.backend import grids
from singa.backend.array import tunable
from singa.backend.cuda_elements import CudaElements, packed, published
from singa.backend.kernels import Variant
from singa.backend.settings import Affine, Flow, Norm, OutPair, Shape

_NO_NORM = None, None, None, 0


class Signs(NamedTuple):
    """What a fused ReLU leaves on its result for the backward pass."""

    mask: Any
    dims: Shape
    width: int  # The mask's layout depends on both.
    has_residual: bool


class _Gradient(NamedTuple):
    """first + second where the mask is set, as a kernel reads them."""

    first: Raw
    second: Raw | None = None
    signs: Signs | None = None


class CudaChannels(CudaElements):
    def add_bias(self, x: Raw, bias: Raw) -> Raw:
        if not tunable(x, bias):
            return super().add_bias(x, bias)
        return self.apply(Affine(x, None, bias))

    def channel_sum(self, x: Raw, out: Raw | None = None) -> Raw:
        if not tunable(x):
            return super().channel_sum(x, out)
        return self.through_bias(x, out)

    def channel_moments(self, x: Raw) -> tuple[Raw, Raw]:
        if not tunable(x):
            return super().channel_moments(x)
        return self._moments(x, None, None, 0)

    def tracked_moments(
        self, x: Raw, running_mean: Raw, running_var: Raw, momentum: float
    ) -> tuple[Raw, Raw]:
        if not tunable(x, running_mean, running_var):
            return super().tracked_moments(x, running_mean, running_var, momentum)
        return self._moments(x, running_mean, running_var, momentum)

    def track(self, running: Raw, batch: Raw, keep: float, gain: float) -> None:
        if not tunable(running, batch):
            return super().track(running, batch, keep, gain)
        self.kernels.blend(grids.packs(running), running, batch, running.size, keep, gain)

    def batch_norm(
        self, x: Raw, mean: Raw, variance: Raw, scale: Raw, bias: Raw, epsilon: float
    ) -> Raw:
        if not tunable(x, mean, variance, scale, bias):
            return super().batch_norm(x, mean, variance, scale, bias, epsilon)
        return self.apply(Affine(x, Norm(mean, variance, scale, epsilon), bias))

    def batch_norm_grad(
        self, dy: Raw, x: Raw, mean: Raw, variance: Raw, scale: Raw, epsilon: float,
        out: OutPair = (None, None),
    ) -> tuple[Raw, Raw, Raw]:  # fmt: skip
        if not tunable(dy, x, mean, variance, scale):
            return super().batch_norm_grad(dy, x, mean, variance, scale, epsilon, out)
        return self.through_norm(dy, x, Norm(mean, variance, scale, epsilon), out)

    def apply(self, recipe: Affine) -> Raw:
        x, norm, bias, residual, relu = recipe
        variant, grid = self._grid(x.dims)
        y = self.activation(x.dims, variant.narrow)
        mask = self.allocate(grid.mask_bytes if relu else 0)
        self.kernels_for[variant].affine(
            *grid.launch, packed(x, variant.narrow), *(norm or _NO_NORM), bias,
            residual and packed(residual, variant.narrow), y, mask.ptr if relu else None,
        )  # fmt: skip
        y = published(y)
        if relu:
            y.storage.signs = Signs(mask, y.dims, variant.width, residual is not None)
        return y

    def through_bias(self, dy: Raw, out: Raw | None) -> Raw:
        """The bias's gradient. A deferred dy is computed on the way, for the product before it."""
        dbias = self.result(dy.dims[1:2], out=out)
        self._sum(dy, None, None, None, dbias)
        return dbias

    def through_norm(self, dy: Raw, x: Raw, norm: Norm, out: OutPair) -> tuple[Raw, Raw, Raw]:
        """dx, dscale and dbias. A deferred dy stays so, unless it will be read again."""
        variant, grid = self._grid(x.dims)
        dscale, dbias = self.result(x.dims[1:2], out=out[0]), self.result(x.dims[1:2], out=out[1])
        x = packed(x, variant.narrow)
        gradient, _, signs = self._sum(dy, x, norm, dscale, dbias)
        dx = self.activation(x.dims, variant.narrow)
        self.kernels_for[variant].norm_input_grad(
            *grid.launch, gradient, signs and signs.mask.ptr, x, *norm, dscale, dbias, dx
        )
        return published(dx), dscale, dbias

    def _sum(
        self, dy: Raw, x: Raw | None, norm: Norm | None, dscale: Raw | None, dbias: Raw
    ) -> _Gradient:
        """Sum the parameters' gradients. Returns dy with no second part, to be read again."""
        variant, grid = self._grid(dy.dims)
        first, second, signs = gradient = _parts(dy, variant)
        # Reading two parts again would cost as much as storing their sum and reading that.
        stores = second is not None or (signs is not None and (norm is None or signs.has_residual))
        stored = self.activation(dy.dims, variant.narrow) if stores else None
        mean, variance, _, epsilon = norm or _NO_NORM
        partials = self.allocate(grid.partial_bytes)
        self.kernels_for[variant].channel_grads(
            *grid.launch, first, second, signs and signs.mask.ptr, stored, x, mean, variance,
            epsilon, dscale, dbias, partials.ptr,
        )  # fmt: skip
        if stored is None:
            return gradient
        dy.storage.fulfil(published(stored).storage)
        return _Gradient(stored)

    def _moments(
        self, x: Raw, running_mean: Raw | None, running_var: Raw | None, momentum: float
    ) -> tuple[Raw, Raw]:
        (variant, grid), rows = self._grid(x.dims), x.size // x.dims[1]
        mean, variance = self.result(x.dims[1:2]), self.result(x.dims[1:2])
        partials = self.allocate(grid.partial_bytes)
        self.kernels_for[variant].channel_moments(
            *grid.launch, packed(x, variant.narrow), mean, variance, running_mean, running_var,
            1 - momentum, momentum, momentum * rows / max(rows - 1, 1), partials.ptr,
        )  # fmt: skip
        return mean, variance

    def _grid(self, dims: Shape) -> tuple[Variant, grids.ByChannel]:
        variant = self.variant_for(dims)
        return variant, grids.by_channel(dims, variant.width, self.multiprocessors)


def _parts(dy: Raw, variant: Variant) -> _Gradient:
    """Those of its recipe. Without a mask to stand for the gate, dy is computed first."""
    flow, narrow = dy.recipe, variant.narrow
    if type(flow) is Flow:
        first, second, gate = flow
        signs = None if gate is None else gate.storage.signs
        if gate is None or (signs and (signs.dims, signs.width) == (dy.dims, variant.width)):
            return _Gradient(packed(first, narrow), second and packed(second, narrow), signs)
    return _Gradient(packed(dy, narrow))

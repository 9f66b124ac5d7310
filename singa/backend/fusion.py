"""Fusion for eager programs, the same on every device.

An operation that another usually follows returns a deferred tensor, whose recipe the next one
extends. Forward that is an `Affine`: batch norm or a bias, then a residual, then ReLU. Backward it
is a `Flow`: the sum of two gradients, then ReLU's mask, which batch norm or the bias takes in. The
gate computes a recipe when its tensor is used in any other way, or before an input is overwritten.

A device's activations and layer norm may take in a bias and a residual too, which they find with
`recipes.biased_rows`. Splitting heads is deferred too, as `Columns`, which attention reads there.
"""

from collections.abc import Sequence
from functools import cached_property

from singa._core import recipes
from singa._core.recipes import Affine, Columns, Flow, Norm
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import tunable
from singa._runtime import environment
from singa.backend.array import ArrayBackend
from singa.backend.settings import OutPair, Shape


class Fusion(ArrayBackend):
    """Goes in front of a device's unfused operations. The device overrides the last four methods
    with one kernel each; here they are spelled out, and the kernels are tested against that."""

    @cached_property
    def fuses(self) -> bool:
        return environment.fuse()

    def batch_norm(
        self, x: Raw, mean: Raw, variance: Raw, scale: Raw, bias: Raw, epsilon: float
    ) -> Raw:
        y = recipes.defer_affine(x, Norm(mean, variance, scale, epsilon), bias)
        return y or super().batch_norm(x, mean, variance, scale, bias, epsilon)

    def add_bias(self, x: Raw, bias: Raw) -> Raw:
        return recipes.defer_affine(x, None, bias) or super().add_bias(x, bias)

    def binary(
        self, name: str, left: Raw | float, right: Raw | float, dims: Shape, out: Raw | None
    ) -> Raw:
        if name == "add" and out is None and isinstance(left, Raw) and isinstance(right, Raw):
            total = recipes.defer_residual(left, right) or recipes.defer_residual(right, left)
            if total:
                return total
        return super().binary(name, left, right, dims, out)

    def relu(self, x: Raw) -> Raw:
        affine = x.recipe
        if type(affine) is not Affine:
            return super().relu(x)
        return self.affine(affine.with_relu())  # Nothing more can be fused with it.

    def add_gradients(self, first: Raw, second: Raw) -> Raw:
        return recipes.defer_sum(first, second) or super().add_gradients(first, second)

    def relu_grad(self, dy: Raw, y: Raw) -> Raw:
        return recipes.defer_gate(dy, y) or super().relu_grad(dy, y)

    def batch_norm_grad(
        self, dy: Raw, x: Raw, mean: Raw, variance: Raw, scale: Raw, epsilon: float,
        out: OutPair = (None, None),
    ) -> tuple[Raw, Raw, Raw]:  # fmt: skip
        if type(dy.recipe) is not Flow or not tunable(x, mean, variance, scale):
            return super().batch_norm_grad(dy, x, mean, variance, scale, epsilon, out)
        return self.flow_through_norm(dy, x, Norm(mean, variance, scale, epsilon), out)

    def channel_sum(self, x: Raw, out: Raw | None = None) -> Raw:
        if type(x.recipe) is not Flow:
            return super().channel_sum(x, out)
        return self.flow_sum(x, out)

    def cut(self, x: Raw, region: tuple[slice, ...]) -> Raw:
        """A part of the last axis of a batch of sequences may be heads for attention."""
        if len(x.dims) == len(region) == 3:
            *leading, last = (range(n)[each] for n, each in zip(x.dims, region, strict=True))
            if leading == [range(n) for n in x.dims[:2]] and last.step == 1:
                return recipes.defer_columns(x, last.start, last.stop) or super().cut(x, region)
        return super().cut(x, region)

    def join_gradients(self, parts: Sequence[Raw], axis: int) -> Raw:
        joined = recipes.joined_columns(parts) if axis == len(parts[0].dims) - 1 else None
        return joined or super().join_gradients(parts, axis)

    def follow(self, recipe: Affine | Flow | Columns) -> Raw:
        if isinstance(recipe, Columns):
            columns = slice(recipe.start, recipe.start + recipe.dims[1])
            return super().cut(recipe.matrix, (slice(None), columns))
        return self.affine(recipe) if isinstance(recipe, Affine) else self.flow(recipe)

    # The kernels. Each result is channels-last, in memory of its own.

    def affine(self, recipe: Affine) -> Raw:
        """After ReLU a kernel may leave a mask in the result's `storage.signs`, for backward."""
        x, norm, bias, residual = recipe.x, recipe.norm, recipe.bias, recipe.residual
        if norm is None:
            y = super().add_bias(x, bias)
        else:
            y = super().batch_norm(x, norm.mean, norm.variance, norm.scale, bias, norm.epsilon)
        if residual is not None:
            super().binary("add", y, residual, y.dims, y)
        return super().relu(y) if recipe.relu else y

    def flow(self, recipe: Flow) -> Raw:
        first, second, gate = recipe.first, recipe.second, recipe.gate
        total = first if second is None else super().binary("add", first, second, first.dims, None)
        return total if gate is None else super().relu_grad(total, gate)

    def flow_through_norm(self, dy: Raw, x: Raw, norm: Norm, out: OutPair) -> tuple[Raw, Raw, Raw]:
        """`batch_norm_grad` of a deferred dy. A residual needs dy too: see `Storage.fulfil`."""
        mean, variance, scale = norm.mean, norm.variance, norm.scale
        return super().batch_norm_grad(dy, x, mean, variance, scale, norm.epsilon, out)

    def flow_sum(self, dy: Raw, out: Raw | None) -> Raw:
        """`channel_sum` of a deferred dy, which it fulfils: a product reads it next."""
        return super().channel_sum(dy, out)

"""A GPU's back end: which family's function does each tuned operation."""

from functools import cached_property

from singa._core import channels as fused
from singa._core.recipes import Flow
from singa._core.tensor import Tensor as Raw
from singa.backend.cuda import attention as attending
from singa.backend.cuda import (
    channels,
    convolution,
    elementwise,
    indexing,
    losses,
    norms,
    pooling,
    products,
)
from singa.backend.cuda.memory import CupyBackend
from singa.backend.cuda.updates import CudaUpdates
from singa.backend.fusion import Fusion


class UnfusedCudaBackend(CupyBackend):
    """A family is a module of functions that take the GPU first, so they serve as methods with no
    call in between. Each leaves what it does not tune to `ArrayBackend`'s version."""

    convert = elementwise.convert
    copy = elementwise.copy
    fill = elementwise.fill
    binary = elementwise.binary
    pointwise = elementwise.pointwise
    pointwise_grad = elementwise.pointwise_grad
    relu = elementwise.relu
    relu_grad = elementwise.relu_grad

    embedding_indices = indexing.embedding_indices
    embedding_grad = indexing.embedding_grad
    take = indexing.take
    take_grad = indexing.take_grad
    put = indexing.put

    matmul = products.matmul
    project = products.project
    full_precision_matmul = products.full_precision_matmul

    add_bias = channels.add_bias
    channel_sum = channels.channel_sum
    channel_moments = channels.channel_moments
    tracked_moments = channels.tracked_moments
    track = channels.track
    batch_norm = channels.batch_norm
    batch_norm_grad = channels.batch_norm_grad

    conv2d = convolution.conv2d
    conv2d_input_grad = convolution.conv2d_input_grad
    conv2d_weight_grad = convolution.conv2d_weight_grad

    max_pool = pooling.max_pool
    max_pool_grad = pooling.max_pool_grad
    avg_pool = pooling.avg_pool
    avg_pool_grad = pooling.avg_pool_grad

    layer_norm = norms.layer_norm
    layer_norm_grad = norms.layer_norm_grad

    attention = attending.attention
    attention_grad = attending.attention_grad
    rotate = attending.rotate

    softmax_cross_entropy = losses.softmax_cross_entropy
    weighted_softmax_cross_entropy = losses.weighted_softmax_cross_entropy

    @cached_property
    def updates(self) -> CudaUpdates:
        return CudaUpdates(self)


class CudaBackend(Fusion, UnfusedCudaBackend):
    affine = staticmethod(fused.affine)
    flow_through_norm = staticmethod(fused.norm_grad)
    flow_sum = staticmethod(fused.bias_grad)

    def add_gradients(self, first: Raw, second: Raw) -> Raw:
        """That of sequences is deferred as rows, which is how a bias's gradient takes it in."""
        if len(first.dims) == 3 and first.is_row_major() and second.is_row_major():
            return super().add_gradients(first.as_rows(), second.as_rows()).reshaped(first.dims)
        return super().add_gradients(first, second)

    def flow(self, recipe: Flow) -> Raw:
        first, second, dims = recipe.first, recipe.second, recipe.dims
        if len(dims) != 4 and second is not None and recipe.gate is None:
            return elementwise.binary(self, "add", first, second, dims, None)
        return elementwise.gated_sum(
            self, first, second, recipe.gate, len(dims) == 4 and self.mixed
        )

"""Layer norm and RMS norm on a GPU: the launches of layer_norm.cu."""

from singa._core import channels
from singa._core.operands import either, is_only_bf16, operand, published
from singa._core.recipes import biased_rows
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kBFloat16, kFloat32, tunable
from singa.backend.array import ArrayBackend
from singa.backend.cuda import grids
from singa.backend.cuda.kernels import Variant
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import OutPair


def layer_norm(
    gpu: CupyBackend, x: Raw, scale: Raw, bias: Raw | None, epsilon: float, centred: bool
) -> tuple[Raw, Raw | None, Raw]:
    """In mixed precision the result is rounded, since a product usually reads it next.

    If x is a deferred sum with a bias, and perhaps a residual, this computes it on the way.
    """
    if not tunable(x, scale, bias):
        return ArrayBackend.layer_norm(gpu, x, scale, bias, epsilon, centred)
    rows, width = x.size // x.dims[-1], x.dims[-1]
    variant = Variant.dividing(width, gpu.mixed)
    y = empty(gpu, x.dims, kBFloat16 if variant.bf16 else kFloat32)
    mean, inverse_std = gpu.result((rows,)) if centred else None, gpu.result((rows,))
    total: Raw | None = None
    inputs: tuple[Raw | None, ...]
    if recipe := biased_rows(x):
        total, residual = gpu.result(recipe.dims), recipe.residual and _floats(recipe.residual)
        inputs = *either(recipe.x, variant.bf16), _floats(recipe.bias), residual
    else:
        inputs = _floats(x), None, None, None
    gpu.kernels_for[variant].layer_norm(
        rows * grids.WARP, *inputs, total, _floats(scale), bias and _floats(bias), y, mean,
        inverse_std, rows, width, epsilon,
    )  # fmt: skip
    if total is not None:
        x.storage.fulfil(total.storage)
    return published(y), mean, inverse_std


def layer_norm_grad(
    gpu: CupyBackend, dy: Raw, x: Raw, mean: Raw | None, inverse_std: Raw, scale: Raw,
    out: OutPair = (None, None),
) -> tuple[Raw, Raw, Raw]:  # fmt: skip
    if not tunable(dy, x, scale):
        return ArrayBackend.layer_norm_grad(gpu, dy, x, mean, inverse_std, scale, out)
    rows, width = x.size // x.dims[-1], x.dims[-1]
    dy = dy.as_row_major()
    variant = Variant.dividing(width, is_only_bf16(dy))
    dy, x, dx = operand(dy, variant.bf16), _floats(x), empty(gpu, x.dims, kFloat32)
    gpu.kernels_for[variant].layer_norm_input_grad(
        rows * grids.WARP, dy, x, _floats(scale), mean, inverse_std, dx, rows, width
    )
    return dx, *channels.layer_norm_grads(dy.as_rows(), x, mean, inverse_std, out)


def _floats(x: Raw) -> Raw:
    return operand(x.as_row_major(), False)

"""A GPU's element-wise kernels."""

from singa._core.operands import either, is_aligned, is_only_bf16, operand, published
from singa._core.recipes import biased_rows
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kBFloat16, kFloat16, kFloat32, tunable
from singa.backend.array import ArrayBackend
from singa.backend.base import in_step
from singa.backend.cuda import grids
from singa.backend.cuda.kernels import Variant
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Shape

_SYMBOLS = {"add": ord("+"), "subtract": ord("-"), "multiply": ord("*"), "divide": ord("/")}
_SELF_GATES = {"gelu": 0, "gelu_tanh": 1, "silu": 2}  # As in activations.cu.


def convert(gpu: CupyBackend, target: Raw, source: Raw) -> None:
    wide = is_aligned(target) and is_aligned(source)
    variant = Variant.dividing(target.size if wide else 1, bf16=True)
    kernels, count = gpu.kernels_for[variant], target.size // variant.width
    kernel = kernels.to_float if source.dtype == kBFloat16 else kernels.from_float
    kernel(count, source, target, count)


def copy(gpu: CupyBackend, target: Raw, source: Raw) -> None:
    words = target.dtype == source.dtype != kFloat16
    apart = source.storage is not target.storage
    bf16 = apart and is_only_bf16(source)
    if words and in_step(target, source):
        if bf16:
            return gpu.convert(target, source.as_bf16())
        gpu.kernels.copy_alike(grids.packs(target), source, target, target.size)
    elif words and len(target.dims) <= 4 and apart:
        walk = grids.walk(target.dims, target.strides, source.strides)
        kernel = gpu.kernels.copy_widening if bf16 else gpu.kernels.copy
        kernel(target.size, source.as_bf16() if bf16 else source, target, target.size, walk)
    else:
        ArrayBackend.copy(gpu, target, source)


def fill(gpu: CupyBackend, target: Raw, value: float) -> None:
    if not tunable(target):
        return ArrayBackend.fill(gpu, target, value)
    gpu.kernels.fill(target.size, target, target.size, value)


def binary(
    gpu: CupyBackend, name: str, left: Raw | float, right: Raw | float, dims: Shape, out: Raw | None
) -> Raw:
    a, b = (each if isinstance(each, Raw) else None for each in (left, right))
    first = a or b
    if name in _SYMBOLS and tunable(a, b, out) and first and first.dims == dims:
        out = out or first.empty_like()
        if in_step(out, first) and in_step(out, b or first):
            number = 0 if a and b else right if a else left
            inputs = *_as_held(a), *_as_held(b)
            gpu.kernels.binary(grids.packs(out), _SYMBOLS[name], *inputs, number, out, out.size)
            return out
    return ArrayBackend.binary(gpu, name, left, right, dims, out)


def _as_held(x: Raw | None) -> tuple[Raw | None, Raw | None]:
    """As `either`, for a kernel that takes any alignment."""
    return (None, x.as_bf16()) if x is not None and is_only_bf16(x) else (x, None)


def pointwise(gpu: CupyBackend, name: str, x: Raw, settings: tuple[float, ...] = ()) -> Raw:
    if name not in _SELF_GATES or not tunable(x):
        return ArrayBackend.pointwise(gpu, name, x, settings)
    return _self_gated(gpu, name, x)


def pointwise_grad(
    gpu: CupyBackend, name: str, dy: Raw, at: Raw, settings: tuple[float, ...] = ()
) -> Raw:
    if name not in _SELF_GATES or not tunable(dy, at):
        return ArrayBackend.pointwise_grad(gpu, name, dy, at, settings)
    return _self_gated(gpu, name, at, dy)


def _self_gated(gpu: CupyBackend, name: str, x: Raw, dy: Raw | None = None) -> Raw:
    """In mixed precision the result is rounded, since a product usually reads it next.

    If x is a deferred sum with a bias, both passes add that themselves, and x stays deferred.
    """
    recipe = biased_rows(x)
    source, bias = (recipe.x, recipe.bias) if recipe and recipe.residual is None else (x, None)
    variant = Variant.dividing((bias or x).size, gpu.mixed)
    y = empty(gpu, x.dims, kBFloat16 if variant.bf16 else kFloat32, x.strides)
    kernels, count = gpu.kernels_for[variant], x.size // variant.width
    packs = bias.size // variant.width if bias else 0
    arguments = *either(source, variant.bf16), bias and operand(bias, False), packs, y, count
    if dy is None:
        kernels.self_gate(count, _SELF_GATES[name], *arguments)
    else:
        slopes = either(dy.with_strides(x.strides), variant.bf16)
        kernels.self_gate_grad(count, _SELF_GATES[name], *slopes, *arguments)
    return published(y)


# ReLU rounds nothing, so it works in whichever type its tensors are held in.


def relu(gpu: CupyBackend, x: Raw) -> Raw:
    if not tunable(x):
        return ArrayBackend.relu(gpu, x)
    variant = Variant.dividing(x.size, is_only_bf16(x))
    x = operand(x, variant.bf16)
    y, count = x.empty_like(), x.size // variant.width
    gpu.kernels_for[variant].relu(count, x, y, count)
    return published(y)


def relu_grad(gpu: CupyBackend, dy: Raw, y: Raw) -> Raw:
    if not tunable(dy, y):
        return ArrayBackend.relu_grad(gpu, dy, y)
    dy = dy.with_strides(y.strides)
    return gated_sum(gpu, dy, None, y, is_only_bf16(dy) and is_only_bf16(y))


def gated_sum(
    gpu: CupyBackend, first: Raw, second: Raw | None, gate: Raw | None, bf16: bool
) -> Raw:
    """first + second where gate > 0, and otherwise 0. All have one layout."""
    variant = Variant.dividing(first.size, bf16)
    y = empty(gpu, first.dims, kBFloat16 if bf16 else kFloat32, first.strides)
    inputs = [each and operand(each, bf16) for each in (first, second, gate)]
    count = y.size // variant.width
    gpu.kernels_for[variant].gated_sum(count, *inputs, y, count)
    return published(y)

"""A GPU's element-wise kernels, and the variants that all its kernels are compiled in."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from singa._core.operands import is_aligned, is_only_bf16, operand, published
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kBFloat16, kFloat16, kFloat32, tunable
from singa.backend.cuda import grids
from singa.backend.cuda.kernels import VARIANTS, Kernels, Variant
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Shape
from singa.errors import DeviceError

if TYPE_CHECKING:
    from singa.device import Device

_SYMBOLS = {"add": ord("+"), "subtract": ord("-"), "multiply": ord("*"), "divide": ord("/")}
AMPERE = 80  # The first compute capability with bfloat16 and TF32.


class CudaElements(CupyBackend):
    def __init__(self, device: Device, cupy: Any) -> None:
        super().__init__(device, cupy)
        self.kernels_for = {each: Kernels(self.xp, self.context, each) for each in VARIANTS}
        self.kernels = self.kernels_for[VARIANTS[0]]

    @cached_property
    def capability(self) -> int:
        """90 for compute capability 9.0."""
        return int(self.xp.cuda.Device(self.device.id()).compute_capability)

    @property
    def mixed(self) -> bool:
        """Whether products are computed, and images held, in bfloat16."""
        if self.precision != "bf16":
            return False
        if self.capability < AMPERE:
            raise DeviceError(
                f"the precision bf16 needs a GPU of compute capability 8.0 or more, but"
                f" {self.device} has {self.capability / 10}; use tf32 or fp32"
            )
        return True

    def variant_for(self, dims: Shape) -> Variant:
        """Of the kernels that take a pixel's or a row's channels. Matrices stay in float32."""
        return Variant.dividing(dims[1], len(dims) == 4 and self.mixed)

    def convert(self, target: Raw, source: Raw) -> None:
        wide = is_aligned(target) and is_aligned(source)
        variant = Variant.dividing(target.size if wide else 1, bf16=True)
        kernels, count = self.kernels_for[variant], target.size // variant.width
        kernel = kernels.to_float if source.dtype == kBFloat16 else kernels.from_float
        kernel(count, source, target, count)

    def copy(self, target: Raw, source: Raw) -> None:
        words = target.dtype == source.dtype != kFloat16
        apart = source.storage is not target.storage
        bf16 = apart and is_only_bf16(source)
        if words and _in_step(target, source):
            if bf16:
                return self.convert(target, source.as_bf16())
            self.kernels.copy_alike(grids.packs(target), source, target, target.size)
        elif words and len(target.dims) <= 4 and apart:
            walk = grids.walk(target.dims, target.strides, source.strides)
            kernel = self.kernels.copy_widening if bf16 else self.kernels.copy
            kernel(target.size, source.as_bf16() if bf16 else source, target, target.size, walk)
        else:
            super().copy(target, source)

    def fill(self, target: Raw, value: float) -> None:
        if not tunable(target):
            return super().fill(target, value)
        self.kernels.fill(target.size, target, target.size, value)

    def binary(
        self, name: str, left: Raw | float, right: Raw | float, dims: Shape, out: Raw | None
    ) -> Raw:
        a, b = (each if isinstance(each, Raw) else None for each in (left, right))
        first = a or b
        if name in _SYMBOLS and tunable(a, b, out) and first and first.dims == dims:
            out = out or first.empty_like()
            if _in_step(out, first) and _in_step(out, b or first):
                number = 0 if a and b else right if a else left
                self.kernels.binary(grids.packs(out), _SYMBOLS[name], a, b, number, out, out.size)
                return out
        return super().binary(name, left, right, dims, out)

    # ReLU rounds nothing, so it works in whichever type its tensors are held in.

    def relu(self, x: Raw) -> Raw:
        if not tunable(x):
            return super().relu(x)
        variant = Variant.dividing(x.size, is_only_bf16(x))
        x = operand(x, variant.bf16)
        y, count = x.empty_like(), x.size // variant.width
        self.kernels_for[variant].relu(count, x, y, count)
        return published(y)

    def relu_grad(self, dy: Raw, y: Raw) -> Raw:
        if not tunable(dy, y):
            return super().relu_grad(dy, y)
        dy = dy.with_strides(y.strides)
        return self.gated_sum(dy, None, y, is_only_bf16(dy) and is_only_bf16(y))

    def gated_sum(self, first: Raw, second: Raw | None, gate: Raw | None, bf16: bool) -> Raw:
        """first + second where gate > 0, and otherwise 0. All have one layout."""
        variant = Variant.dividing(first.size, bf16)
        y = empty(self, first.dims, kBFloat16 if bf16 else kFloat32, first.strides)
        inputs = [each and operand(each, bf16) for each in (first, second, gate)]
        count = y.size // variant.width
        self.kernels_for[variant].gated_sum(count, *inputs, y, count)
        return published(y)


def _in_step(target: Raw, source: Raw) -> bool:
    """Whether a thread may write an element of `target` from the same place in `source`."""
    clear = source.storage is not target.storage or source.offset == target.offset
    return clear and source.dims == target.dims and source.has_strides(target.strides)

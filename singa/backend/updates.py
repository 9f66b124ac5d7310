"""The optimizers' updates, written against the array module."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kFloat32, kInt
from singa.backend.base import with_dtype

if TYPE_CHECKING:
    from singa.backend.array import ArrayBackend

NORM_EPSILON = 1e-6
"""Added to the norm that clipping divides by, as in PyTorch. The kernels have it too."""


class Rule(NamedTuple):
    """The numbers of one step of any optimizer. `Updates.step_floats` says what they mean."""

    lr: float
    weight_decay: float = 0
    shrink: float = 1
    first_keep: float = 0
    first_gain: float = 1
    first_unbias: float = 1
    second_keep: float = 1
    second_gain: float = 1
    second_unbias: float = 1
    epsilon: float = 0
    nesterov: float = 0
    grad_scale: float = 1
    clip_norm: float = 0

    def packed(self) -> bytes:
        """As the GPU's kernels take it."""
        return struct.pack("13f0q", *self)


Update = tuple[Raw, Raw, Raw | None, Raw | None]
"""A value, its gradient, and the running first and second moments, all of one shape and layout."""


class Updates:
    """Devices override the last two methods, which get float32 tensors that are not empty."""

    steps_float16 = False
    """Whether `step_floats` takes float16 too, which saves widening and rounding whole tensors."""

    def __init__(self, backend: ArrayBackend) -> None:
        self.backend = backend

    def step(
        self,
        updates: Sequence[Update],
        rule: Rule,
        norm: Raw | None = None,
        live: Raw | None = None,
    ) -> None:
        """Update in place. With the `norm` of all the step's gradients, clip them first.

        In a CUDA graph, `live` holds the packed rule, and changes between replays.
        """
        floats: list[Update] = []
        widened: list[tuple[Raw, Raw]] = []

        def wide(stored: Raw) -> Raw:
            if stored.dtype == kFloat32:
                return stored
            widened.append((stored, stored.AsType(kFloat32)))
            return widened[-1][1]

        for update in updates:
            value, gradient, first, second = update
            if value.dtype != kFloat32 and not (self.steps_float16 and _are_floats(update)):
                update = wide(value), with_dtype(gradient, kFloat32), first and wide(first), second
            if value.size:
                floats.append(update)
        self.step_floats(floats, rule, norm, live)
        for stored, values in widened:
            with np.errstate(over="ignore"):
                self.backend.copy(stored, values)

    def norm(self, tensors: Sequence[Raw]) -> Raw:
        """The Euclidean norm of all their elements, summed in float64. It stays on the device."""
        result = empty(self.backend, (1,), kFloat32)
        self.norm_of_floats([with_dtype(each, kFloat32) for each in tensors if each.size], result)
        return result

    def clipping_scale(self, norm: Raw, grad_scale: float, clip_norm: float) -> Raw:
        """The factor that scales gradients of this norm, and then clips them."""

        def scale(xp: Any, length: Any) -> Any:
            return grad_scale * xp.minimum(clip_norm / (abs(grad_scale) * length + NORM_EPSILON), 1)

        return self.backend.evaluate(scale, norm)

    def step_floats(
        self, updates: list[Update], rule: Rule, norm: Raw | None, live: Raw | None
    ) -> None:
        sqrt, scale = self.backend.xp.sqrt, rule.grad_scale
        if norm is not None:
            scale = self.clipping_scale(norm, scale, rule.clip_norm).read()
        with np.errstate(all="ignore"):
            for value, gradient, first, second in updates:
                step = gradient.read() * scale + rule.weight_decay * value.read()
                if first is not None:
                    mean = first.write()
                    mean[...] = rule.first_keep * mean + rule.first_gain * step
                if second is not None:
                    square = second.write()
                    square[...] = rule.second_keep * square + rule.second_gain * (step * step)
                if first is not None and second is not None:
                    spread = sqrt(square * rule.second_unbias) + rule.epsilon
                    step = mean * rule.first_unbias / spread
                elif second is not None:
                    step = step / sqrt(square + rule.epsilon)
                elif first is not None:
                    step = step + rule.first_keep * mean if rule.nesterov else mean
                value.write()[...] = rule.shrink * value.read() - rule.lr * step

    def norm_of_floats(self, tensors: list[Raw], result: Raw) -> None:
        with np.errstate(all="ignore"):
            squares = sum((each.read().astype(np.float64) ** 2).sum() for each in tensors)
            result.write()[...] = squares**0.5


def _are_floats(update: Update) -> bool:
    return all(each is None or each.dtype != kInt for each in update)

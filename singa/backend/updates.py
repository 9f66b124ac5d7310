"""The optimizers' updates, written against the array module."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from singa._core.tensor import Tensor as Raw

if TYPE_CHECKING:
    from singa.backend.array import ArrayBackend


class SgdSettings(NamedTuple):
    lr: float
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    grad_scale: float


class SgdUpdate(NamedTuple):
    """Three tensors of one shape, type and layout."""

    value: Raw
    gradient: Raw
    velocity: Raw | None


def _floats(x: Raw) -> Any:
    return x.read().astype(np.float32, copy=False)


class Updates:
    def __init__(self, backend: ArrayBackend) -> None:
        self.backend = backend

    def sgd(self, updates: list[SgdUpdate], settings: SgdSettings) -> None:
        lr, momentum, dampening, weight_decay, nesterov, grad_scale = settings
        for value, gradient, velocity in updates:
            step = _floats(gradient) * grad_scale + weight_decay * _floats(value)
            if velocity is not None:
                faster = momentum * _floats(velocity) + (1 - dampening) * step
                velocity.write()[...] = faster
                step = step + momentum * faster if nesterov else faster
            value.write()[...] = _floats(value) - lr * step

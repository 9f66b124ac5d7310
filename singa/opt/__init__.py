"""Optimizers, their schedules, and the wrapper that makes one data-parallel."""

from typing import TYPE_CHECKING, Any

from singa.opt.adaptive import AdaGrad, Adam, AdamW, RMSProp
from singa.opt.base import Optimizer
from singa.opt.schedules import (
    Constant,
    CosineDecay,
    DecayScheduler,
    ExponentialDecay,
    StepDecay,
    WarmUp,
)
from singa.opt.sgd import SGD

if TYPE_CHECKING:
    from singa.opt.distributed import DistOpt
else:

    def __getattr__(name: str) -> Any:
        """`singa.dist` would double the time that importing singa takes."""
        if name == "DistOpt":
            from singa.opt.distributed import DistOpt

            return DistOpt
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "SGD",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Constant",
    "CosineDecay",
    "DecayScheduler",
    "DistOpt",
    "ExponentialDecay",
    "Optimizer",
    "RMSProp",
    "StepDecay",
    "WarmUp",
]

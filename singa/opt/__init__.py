"""Optimizers, their schedules, and the wrapper that makes one data-parallel."""

from singa.opt.adaptive import AdaGrad, Adam, RMSProp
from singa.opt.base import Optimizer
from singa.opt.distributed import DistOpt
from singa.opt.schedules import Constant, DecayScheduler, ExponentialDecay
from singa.opt.sgd import SGD

__all__ = [
    "SGD",
    "AdaGrad",
    "Adam",
    "Constant",
    "DecayScheduler",
    "DistOpt",
    "ExponentialDecay",
    "Optimizer",
    "RMSProp",
]

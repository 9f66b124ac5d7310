"""An independent implementation of Apache SINGA's Python API, for data-parallel training."""

from importlib import import_module
from types import ModuleType

from singa import autograd, device, initializer, layer, model, opt, singa_wrap, tensor
from singa.compat import v1 as _v1
from singa.dist import launcher as _launcher

__all__ = ["autograd", "device", "initializer", "layer", "model", "opt", "singa_wrap", "tensor"]

__version__ = singa_wrap.SINGA_VERSION

_v1.explain_missing_modules()
_launcher.end_job_on_exception()


def __getattr__(name: str) -> ModuleType:
    """`singa.checkpoint` needs `singa.dist`, which is slow to import."""
    if name == "checkpoint":
        return import_module("singa.checkpoint")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

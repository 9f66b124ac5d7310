"""An independent implementation of Apache SINGA's Python API, for data-parallel training."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

try:
    from singa import autograd, device, initializer, layer, model, opt, singa_wrap, state, tensor
    from singa.compat import v1 as _v1
    from singa.dist.launch import launcher as _launcher
except ImportError as error:
    if not (error.name or "").startswith("singa._core"):
        raise
    raise ImportError(
        f"{__path__[0]} is not built for this Python ({error}). Python looks in the working folder"
        " first, so leave the clone to use the singa that pip installed, or run: pip install -e ."
    ) from None

__all__ = [
    "autograd",
    "device",
    "initializer",
    "layer",
    "model",
    "opt",
    "singa_wrap",
    "state",
    "tensor",
]

__version__ = singa_wrap.SINGA_VERSION

_v1.explain_missing_modules()
_launcher.find().end_job_on_exception()

_ON_FIRST_USE = "checkpoint", "datasets", "sonnx", "zoo"

if TYPE_CHECKING:
    from singa import checkpoint as checkpoint
    from singa import datasets as datasets
    from singa import sonnx as sonnx
    from singa import zoo as zoo
else:

    def __getattr__(name: str) -> ModuleType:
        """These are slow to import, or need an extra."""
        if name in _ON_FIRST_USE:
            return import_module(f"singa.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

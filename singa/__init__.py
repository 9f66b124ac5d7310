"""An independent implementation of Apache SINGA's Python API, for data-parallel training."""

from singa import autograd, device, initializer, layer, model, opt, singa_wrap, tensor
from singa.compat import v1 as _v1
from singa.dist import launcher as _launcher

__all__ = ["autograd", "device", "initializer", "layer", "model", "opt", "singa_wrap", "tensor"]

__version__ = singa_wrap.SINGA_VERSION

_v1.explain_missing_modules()
_launcher.end_job_on_exception()

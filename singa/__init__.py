"""An independent implementation of Apache SINGA's Python API, for data-parallel training."""

from singa import autograd, device, layer, opt, singa_wrap, tensor
from singa.dist import launcher as _launcher

__all__ = ["autograd", "device", "layer", "opt", "singa_wrap", "tensor"]

__version__ = singa_wrap.SINGA_VERSION

_launcher.end_job_on_exception()

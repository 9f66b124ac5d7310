"""The part of CuPy that singa uses, over NumPy. Add a name to the lists below when it is needed.

Like CuPy's, these arrays mix neither with NumPy's nor with another GPU's. Each operation is
recorded as `cupy`, and each one that would make the host wait as `host_read`.
"""

import numpy as _np
from simulated import library as _library

from cupy import cuda as cuda
from cupy._compiler import RawModule as RawModule

_UFUNCS = """abs add arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh divide equal exp
    expm1 floor greater greater_equal isfinite isnan less less_equal log logaddexp logical_and
    logical_or logical_xor maximum minimum multiply power rint sign sin sinh sqrt square subtract
    tan tanh trunc"""
_FUNCTIONS = "arange clip concatenate einsum full ones where zeros"
_METHODS = "all any argmin astype copy max mean min sum take var __neg__ __invert__ __abs__"
_VIEWS = "reshape swapaxes transpose view"
_COMPARISONS = "eq ne lt le gt ge"
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_HOST_READS = "__bool__ __float__ __int__ item tolist"


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype, memptr, strides=None):
        memory = memptr.mem
        buffer = memory.as_buffer() if memory.size else None
        self._host = _np.ndarray(shape, dtype, buffer, memptr.ptr - memory.ptr, strides)
        self._gpu = memory.device_id

    shape = property(lambda self: self._host.shape)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __len__(self):
        return len(self._host)

    def __getitem__(self, key):
        _note_masks(key)
        return _wrap(self._host[_unwrap(key)], self._gpu)

    def __setitem__(self, key, value):
        _note_masks(key)
        if isinstance(value, list | tuple):
            raise ValueError("a sequence cannot be used for fill")
        _compute(_np.ndarray.__setitem__)(self, key, value)


def _note_masks(key):
    """The host must learn how many elements a mask selects."""
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(each, ndarray) and each.dtype == bool for each in parts):
        _library.sim_record(b"host_read by=mask")


def _wrap(value, gpu):
    if not isinstance(value, _np.ndarray | _np.generic):
        return value
    result = ndarray.__new__(ndarray)
    result._host, result._gpu = _np.asarray(value), gpu
    return result


def _unwrap(value):
    if isinstance(value, _np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    if not isinstance(value, ndarray):
        return value
    if value._gpu != _library.sim_current_gpu():
        raise ValueError(f"the array is on GPU {value._gpu}, which is not the current one")
    return value._host


def _compute(function, record="cupy op"):
    def call(*args, **kwargs):
        if fault := _library.sim_fault():
            raise cuda.runtime.CUDARuntimeError(fault.decode())
        _library.sim_record(f"{record}={function.__name__}".encode())
        with _np.errstate(all="ignore"):
            result = function(*_unwrap(args), **{k: _unwrap(v) for k, v in kwargs.items()})
        return _wrap(result, _library.sim_current_gpu())

    return call


def _view(method):
    return lambda self, *args: _wrap(method(self._host, *args), self._gpu)


def _ufunc(function):
    def call(*args, out=None, dtype=None, casting="same_kind"):  # CuPy's take no others.
        return _compute(function)(*args, out=out, dtype=dtype, casting=casting)

    call.at = _compute(function.at)
    return call


globals().update({_name: _ufunc(getattr(_np, _name)) for _name in _UFUNCS.split()})
globals().update({_name: _compute(getattr(_np, _name)) for _name in _FUNCTIONS.split()})
for _name in (
    *_METHODS.split(),
    *(f"__{each}__" for each in _COMPARISONS.split()),
    *(f"__{side}{each}__" for each in _ARITHMETIC.split() for side in ("", "r", "i")),
):
    if _name != "__imatmul__":
        setattr(ndarray, _name, _compute(getattr(_np.ndarray, _name)))
for _name in _VIEWS.split():
    setattr(ndarray, _name, _view(getattr(_np.ndarray, _name)))
for _name in _HOST_READS.split():
    setattr(ndarray, _name, _compute(getattr(_np.ndarray, _name), "host_read by"))

"""The part of CuPy that singa uses, over NumPy. Add a name to the lists below when it is needed.

What CuPy accepts is not imitated: the suite's operations are noted, and put to the real one.
Like CuPy's, these arrays mix neither with NumPy's nor with another GPU's. Each operation is
recorded as `cupy`, and each one that would make the host wait as `host_read`.
During a capture an operation gives only its result's shape, and runs when the graph is launched.
"""

import ctypes as _ctypes
import types as _types
from operator import attrgetter as _attrgetter

import numpy as _np
from simulated import library as _library

from cupy import cuda as cuda
from cupy._calls import note as _note
from cupy._compiler import RawModule as RawModule

_FUNCTIONS = """abs add arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh divide equal exp
    expm1 floor greater greater_equal isfinite isnan less less_equal log logaddexp logical_and
    logical_or logical_xor maximum minimum multiply power rint sign sin sinh sqrt square subtract
    tan tanh trunc arange clip concatenate einsum empty eye full ones where zeros
    cumsum fmod log1p zeros_like"""
_METHODS = "all any argmin astype copy max mean min sum take var __neg__ __invert__ __abs__"
_VIEWS = "reshape swapaxes transpose view"
_COMPARISONS = "eq ne lt le gt ge"
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_HOST_READS = "__bool__ __float__ __int__ item tolist"
_IN_PLACE = {"__setitem__", "at", *(f"__i{each}__" for each in _ARITHMETIC.split())}


def get_default_memory_pool():
    return cuda.MemoryPool()


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype, memptr, strides=None):
        memory = memptr.mem
        buffer = memory._as_buffer() if memory.size else None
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
        return _view("__getitem__")(self, key)

    def __setitem__(self, key, value):
        _note_masks(key)
        _compute("ndarray.__setitem__")(self, key, value)


def _note_masks(key):
    """The host must learn how many elements a mask selects."""
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(each, ndarray) and each.dtype == bool for each in parts):
        _refuse_in_capture("host_read")
        _library.sim_record(b"host_read by=mask")


def _refuse_in_capture(name):
    if cuda._current_stream().is_capturing():
        if name.startswith("host_read"):
            raise RuntimeError("the current stream is capturing, so D2H transfers are disallowed")
        if "matmul" in name or name == "einsum":
            raise NotImplementedError("calling cuBLAS API during stream capture is unsupported")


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


def _compute(path, record="cupy op"):
    function = _attrgetter(path)(_np)

    def call(*args, **kwargs):
        if fault := _library.sim_fault():
            raise cuda.runtime.CUDARuntimeError(fault.decode())
        _refuse_in_capture(record if record.startswith("host_read") else function.__name__)
        args, kwargs = _unwrap(args), {name: _unwrap(each) for name, each in kwargs.items()}
        with _np.errstate(all="ignore"):
            if cuda._current_stream().is_capturing():
                result = _capture(function, args, kwargs)
            else:
                cuda._current_stream()._captures(None)  # It raises beside another's capture.
                _library.sim_record(f"{record}={function.__name__}".encode())
                result = function(*args, **kwargs)
        result = _wrap(result, _library.sim_current_gpu())
        _note(path, args, kwargs, None if function.__name__ in _IN_PLACE else _unwrap(result))
        return result

    return call


def _capture(function, args, kwargs):
    if function.__name__ in _IN_PLACE or kwargs.get("out") is not None:
        result, target = args[0] if kwargs.get("out") is None else kwargs["out"], None
    else:
        result = target = _np.asarray(function(*args, **kwargs))
        if any(result is each for each in args):  # `astype` had nothing to do.
            return result
        result[...] = _np.nan if result.dtype.kind == "f" else 0
    addresses = []
    args = _frozen(args, addresses)
    kwargs = {name: _frozen(each, addresses) for name, each in kwargs.items()}

    def run():
        if not all(map(_library.sim_on_gpu, addresses)):
            raise cuda.runtime.CUDARuntimeError("simulator: a graph uses memory that was freed")
        with _np.errstate(all="ignore"):
            values = function(*args, **kwargs)
            if target is not None:
                target[...] = values

    cuda._current_stream()._captures(run)
    return result


def _frozen(value, addresses):
    """A graph has the addresses of its arrays, and does not keep their memory alive."""
    if isinstance(value, list | tuple):
        return type(value)(_frozen(each, addresses) for each in value)
    if not isinstance(value, _np.ndarray) or not value.size:
        return value
    address = _ctypes.c_void_p(value.ctypes.data)
    if not _library.sim_on_gpu(address):  # An earlier operation's result, which NumPy owns.
        return value
    addresses.append(address)
    return _np.asarray(_types.SimpleNamespace(__array_interface__=value.__array_interface__))


def _view(name):
    def call(self, *args):
        args = self._host, *_unwrap(args)
        result = _wrap(getattr(_np.ndarray, name)(*args), self._gpu)
        _note(
            f"ndarray.{name}", args, {}, result._host, _np.may_share_memory(result._host, args[0])
        )
        return result

    return call


globals().update({_name: _compute(_name) for _name in _FUNCTIONS.split()})
add.at = _compute("add.at")  # noqa: F821
for _name in (
    *_METHODS.split(),
    *(f"__{each}__" for each in _COMPARISONS.split()),
    *(f"__{side}{each}__" for each in _ARITHMETIC.split() for side in ("", "r", "i")),
):
    setattr(ndarray, _name, _compute(f"ndarray.{_name}"))
for _name in _VIEWS.split():
    setattr(ndarray, _name, _view(_name))
for _name in _HOST_READS.split():
    setattr(ndarray, _name, _compute(f"ndarray.{_name}", "host_read by"))

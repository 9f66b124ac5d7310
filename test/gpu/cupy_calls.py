"""Puts the array operations that the simulator has noted to the real CuPy, over the null driver.

The simulator runs them with NumPy. CuPy must accept each, give a result of the same shape and
type, return a view where NumPy does, and capture it, unless it is known not to.
"""

import contextlib
import os
import pickle
from operator import attrgetter
from types import SimpleNamespace

import numpy as np

HOST_READS = "__bool__", "__float__", "__int__", "item", "tolist"
PRODUCTS = "einsum", "__matmul__"  # CuPy refuses to capture cuBLAS.


def noted(path):
    with open(path, "rb") as file, contextlib.suppress(EOFError):
        while True:
            yield pickle.load(file)


def made(value, cupy):
    if isinstance(value, list | tuple):
        return type(value)(made(each, cupy) for each in value)
    if not isinstance(value, SimpleNamespace):
        return value
    spans = [max(n - 1, 0) * stride for n, stride in zip(value.shape, value.strides, strict=True)]
    memory = cupy.cuda.alloc(sum(map(abs, spans)) + np.dtype(value.dtype).itemsize)
    start = memory + -sum(span for span in spans if span < 0)
    return cupy.ndarray(value.shape, value.dtype, start, value.strides)


def disagreement(cupy, stream, name, args, kwargs, expected, is_view):
    args, kwargs = made(args, cupy), {key: made(each, cupy) for key, each in kwargs.items()}
    captured = not name.endswith(HOST_READS + PRODUCTS)
    if captured:
        stream.begin_capture()
    try:
        try:
            result = attrgetter(name)(cupy)(*args, **kwargs)
        finally:
            if captured:
                stream.end_capture()
    except Exception as error:
        return repr(error)
    if not isinstance(expected, SimpleNamespace):
        return None
    if not isinstance(result, cupy.ndarray):
        return f"it gives {result!r}"
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return f"it gives {result.dtype}{result.shape}"
    if is_view and result.data.mem is not args[0].data.mem:
        return "it gives a copy"
    return None


def disagreements():
    """The operations that were tried, and the calls on which CuPy differs from NumPy."""
    import cupy

    tried, found = set(), []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for call in noted(os.environ["SIMULATOR_CUPY_CALLS"]):
            tried.add(call[0])
            if problem := disagreement(cupy, stream, *call):
                found.append(f"{call}: {problem}")
    return tried, found

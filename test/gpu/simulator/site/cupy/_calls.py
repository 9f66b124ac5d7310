"""Notes each distinct array operation in the file that SIMULATOR_CUPY_CALLS names, if it is set.

../../../cupy_calls.py then puts the same operations to the real CuPy.
"""

import os
import pickle
from types import SimpleNamespace

import numpy as np

_PATH, _seen = os.environ.get("SIMULATOR_CUPY_CALLS"), set()


def note(name, args, kwargs, result, is_view=False):
    """All arrays are NumPy's. `name` is a path from the `cupy` module."""
    if not _PATH:
        return
    kwargs = {key: _described(each) for key, each in kwargs.items()}
    call = pickle.dumps((name, _described(args), kwargs, _described(result), is_view))
    if call not in _seen:
        _seen.add(call)
        with open(_PATH, "ab", buffering=0) as file:  # One write, since ranks share the file.
            file.write(call)


def _described(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_described, value))
    if isinstance(value, np.ndarray):
        return SimpleNamespace(shape=value.shape, strides=value.strides, dtype=value.dtype.name)
    return value

# cython: boundscheck=False, wraparound=False
"""The check before each replay of a graph: thousands of look-ups, while the GPU may be idle."""

from cpython.dict cimport PyDict_GetItemWithError
from cpython.ref cimport PyObject


def first_other(list probes, Py_ssize_t start):
    """The index of the first (source, key, value) from `start` that gives another object, or -1.

    A source is a dict, in which a missing key gives None, or a function of the key.
    """
    cdef PyObject* found
    cdef Py_ssize_t index
    for index in range(start, len(probes)):
        source, key, value = <tuple?>probes[index]
        if type(source) is dict:
            found = PyDict_GetItemWithError(source, key)
            if (found if found else <PyObject*>None) != <PyObject*>value:
                return index
            continue
        try:
            if source(key) is not value:
                return index
        except (LookupError, AttributeError, ValueError):
            return index
    return -1

"""What a device can compute.

`array` has every operation, written once for NumPy and CuPy. `cpu` and `cuda` override the hot
ones. Arguments are checked above this package.
"""

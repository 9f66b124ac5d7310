"""What a device can compute.

`array` has every operation, written once for NumPy and CuPy, over the memory of `base`. `cpu` and
`cuda` override the hot ones. Arguments are checked above this package.
"""

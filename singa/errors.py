"""The exceptions that singa raises.

SINGA checks its arguments with `assert`, and programs catch that, so where it does ours derive
from AssertionError too.
"""


class SingaError(Exception):
    """The base of all of singa's own exceptions."""


class ArgumentError(SingaError, ValueError, AssertionError):
    """A shape, type or value that the operation cannot take."""


class DeviceError(SingaError, RuntimeError, AssertionError):
    """A device is not there, or one of its libraries failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A GPU has no room for a tensor. Nothing is damaged, and smaller ones can still be made."""


class GraphError(SingaError, RuntimeError):
    """A recorded computation cannot be differentiated."""


class DivergenceError(SingaError, FloatingPointError):
    """Gradients or parameters are no longer finite, so going on would be of no use."""


class GradientWarning(RuntimeWarning):
    """A gradient is being lost or is wrong, as it would be in SINGA."""


class DistributedError(SingaError, RuntimeError):
    """The ranks of a job cannot meet, disagree, or lost one of their number."""


class DataError(SingaError, ValueError):
    """A data file is missing, damaged or of another kind."""

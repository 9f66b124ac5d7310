"""The exception for what one side can express and the other cannot."""

from singa.errors import SingaError


class UnsupportedError(SingaError, ValueError, NotImplementedError):
    """A sound model has operators or types that cannot be imported, or exported."""

"""For programs that import `layer.Sequential` from here."""

from singa.layer import Sequential

__all__ = ["Sequential"]

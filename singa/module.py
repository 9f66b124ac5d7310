"""Where programs for SINGA 3.0 find their model's base class."""

from singa.compat.module import Module

__all__ = ["Module"]

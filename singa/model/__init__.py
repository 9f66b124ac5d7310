"""Models: layers that train, and that save and load their states."""

from singa.model.base import Model

__all__ = ["Model"]

"""Models: layers that train, and that save and load their states."""

from singa.model.base import Model
from singa.model.graphs import graph

__all__ = ["Model", "graph"]

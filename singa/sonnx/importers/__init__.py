"""ONNX's operators in terms of ours, with a file for each family."""

from singa.sonnx.importers import dense, elementwise, indexing, resizing, shaping, windows
from singa.sonnx.importers.registry import IMPORTERS

__all__ = ["IMPORTERS", "dense", "elementwise", "indexing", "resizing", "shaping", "windows"]

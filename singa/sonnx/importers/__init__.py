"""ONNX's operators in terms of ours, with a file for each family."""

from singa.sonnx.importers import (  # noqa: F401  # Each adds its importers to the table.
    dense,
    elementwise,
    indexing,
    normalization,
    recurrent,
    resizing,
    shaping,
    windows,
)
from singa.sonnx.importers.registry import IMPORTERS

__all__ = ["IMPORTERS"]

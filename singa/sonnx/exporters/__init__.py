"""Our operators in terms of ONNX's, with a file for each family."""

from singa.sonnx.exporters import (  # noqa: F401  # Each adds its exporters to the table.
    elementwise,
    indexing,
    layers,
    recurrent,
    shaping,
    transformer,
)
from singa.sonnx.exporters.registry import exporter_of, opset_of

__all__ = ["exporter_of", "opset_of"]

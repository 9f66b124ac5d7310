"""A node of an ONNX graph, in plain Python objects."""

from collections.abc import Iterable
from typing import Any

import onnx


class OnnxAttributes(dict[str, Any]):
    """A node's attributes by name. Strings are bytes, as ONNX has them."""

    @staticmethod
    def from_onnx(args: Iterable[onnx.AttributeProto]) -> "OnnxAttributes":
        return OnnxAttributes({each.name: onnx.helper.get_attribute_value(each) for each in args})


class OnnxNode:
    """An omitted input or output has the name ''."""

    def __init__(self, node: onnx.NodeProto) -> None:
        self.name = node.name
        self.op_type = node.op_type
        self.domain = "" if node.domain == "ai.onnx" else node.domain
        self.attrs = OnnxAttributes.from_onnx(node.attribute)
        self.attribute_types = {each.name: int(each.type) for each in node.attribute}
        self.inputs = list(node.input)
        self.outputs = list(node.output)
        self.attr_inputs: dict[str, str] = {}
        """The inputs that are settings, such as a shape, with the name of each one's role."""
        self.weight_inputs: dict[str, str] = {}
        """The inputs that are weights or running statistics, likewise."""

    def __repr__(self) -> str:
        return f"{self.op_type} node {self.name!r}" if self.name else f"{self.op_type} node"

    def getattr(self, key: str, default: Any = None) -> Any:
        return self.attrs.get(key, default)

    def set_attr_inputs(self, key: str, name: str) -> None:
        self.attr_inputs[key] = name

    def del_attr_inputs(self, key: str) -> None:
        del self.attr_inputs[key]

    def set_weight_inputs(self, key: str, name: str) -> None:
        self.weight_inputs[key] = name

    def del_weight_inputs(self, key: str) -> None:
        del self.weight_inputs[key]

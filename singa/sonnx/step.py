"""One node, bound to the importer that runs it."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx

from singa.device import Device, create_cpu_device
from singa.errors import ArgumentError, DataError
from singa.sonnx.errors import UnsupportedError
from singa.sonnx.importers import IMPORTERS
from singa.sonnx.importers.registry import Wanted
from singa.sonnx.node import OnnxAttributes, OnnxNode
from singa.sonnx.operators import PartlyRecorded
from singa.sonnx.values import AnyValue, HostValue, Value, array_of, type_name, value_of
from singa.tensor import Tensor

_LAST_OPSET_OF = {"Upsample": 9}  # It is deprecated after that, but exporters went on writing it.

# Hints, the mode at export, and what matters only to types or modes that are refused.
_WITHOUT_EFFECT = {
    "consumed_inputs", "is_test", "seed", "saturate", "round_mode", "cubic_coeff_a",
    "exclude_outside", "extrapolation_value", "stash_type", "output_sequence",
}  # fmt: skip
_STATISTICS = {"BatchNormalization": (3, 4)}
# The operands that are read on the host, as settings are, and for which output.
_READ_ON_HOST = {"GatherElements": (1, 0), "ScatterElements": (1, 0), "MaxPool": (0, 1)}


class BoundNode:
    """What a node means in an opset. Calling it on Tensors gives a tuple of Tensors."""

    def __init__(self, node: OnnxNode, opset: int) -> None:
        self.node, self.opset = node, opset
        self.name = node.name
        self.statistics = _STATISTICS.get(node.op_type, ())
        """The positions of the inputs that training updates in place."""
        schema = _schema(node, opset)
        _check_form(node, schema)
        importer = IMPORTERS[node.op_type]
        defaults = OnnxAttributes.from_onnx(
            each.default_value for each in schema.attributes.values() if each.default_value.name
        )
        self._attributes = {
            name: value.decode(errors="replace") if isinstance(value, bytes) else value
            for name, value in (defaults | node.attrs).items()
            if name not in _WITHOUT_EFFECT
        }
        self.operands = len(node.inputs[: importer.operands])
        """How many of the inputs are operands. The rest are settings."""
        last = len(schema.inputs) - 1
        self.roles = [schema.inputs[min(i, last)].name for i in range(len(node.inputs))]
        for name, role in list(zip(node.inputs, self.roles, strict=True))[self.operands :]:
            if name:
                node.set_attr_inputs(name, role)
        self._lost: dict[int, str] = {}
        if refused := self._refusals():
            raise UnsupportedError(f"{node.op_type} with {' and '.join(refused)}")

    def _refusals(self) -> list[str]:
        importer, refused = IMPORTERS[self.node.op_type], []
        for name, value in self._attributes.items():
            if isinstance(value, onnx.TensorProto):
                array_of(value)
            if name in importer.choices and value not in importer.choices[name]:
                shown = type_name(value) if name == "to" and isinstance(value, int) else value
                refused.append(f"{name}={shown}")
            elif name not in importer.keywords and name not in importer.choices:
                refused.append(f"the attribute {name}")
        unknown = [role for role in self.node.attr_inputs.values() if role not in importer.keywords]
        return refused + [f"the input {role}" for role in unknown]

    def note_variables(self, variables: Collection[str]) -> None:
        """Those values change with the inputs. What is read of them on the host is not recorded."""
        inputs, outputs = self.node.inputs, range(len(self.node.outputs))
        reads = [(i, output) for i in range(self.operands, len(inputs)) for output in outputs]
        if self.node.op_type in _READ_ON_HOST:
            reads.append(_READ_ON_HOST[self.node.op_type])
        for position, output in reads:
            if inputs[position] in variables and output in outputs:
                role = self.roles[position] if position >= self.operands else "indices"
                self._lost[output] = f"the {role} of the {self.node}"

    def __call__(self, *xs: Tensor | None) -> tuple[Tensor, ...]:
        if len(xs) != len(self.node.inputs):
            raise ArgumentError(f"the {self.node} takes {self.node.inputs}, not {len(xs)} inputs")
        device = next((x.device for x in xs if x), create_cpu_device())
        wanted = [True] * len(self.node.outputs)
        results = self.run([value_of(x) if x else None for x in xs], device, wanted)
        return tuple(each.on(device).tensor for each in results)

    def run(
        self,
        inputs: Sequence[AnyValue | None],
        device: Device,
        wanted: Wanted,
        frozen: bool = False,
    ) -> list[AnyValue]:
        """The outputs, up to the last that is wanted.

        Constants give constants, on the host, so that arithmetic on shapes never waits for a GPU.
        """
        operands = [each for each in inputs[: self.operands] if each is not None]
        is_constant = not (self.statistics or self._lost) and all(
            isinstance(each, HostValue) and each.is_constant for each in operands
        )
        try:
            with np.errstate(all="ignore"):
                results = self._apply(
                    inputs, create_cpu_device() if is_constant else device, wanted, frozen
                )
        except (ValueError, IndexError, ZeroDivisionError, OverflowError) as error:
            shapes = ", ".join(str(each.shape) for each in operands)
            raise ArgumentError(f"the {self.node} cannot take ({shapes}): {error}") from error
        for output, lost in self._lost.items():
            if output < len(results):
                each = results[output]
                value = each if isinstance(each, Value) else HostValue(each).on(device)
                results[output] = value.with_tensor(PartlyRecorded(lost)(value.tensor)[0])
        arrays = (
            each.to_array() if is_constant and isinstance(each, Value) else each for each in results
        )
        return [each if isinstance(each, Value) else HostValue(each) for each in arrays]

    def _apply(
        self, inputs: Sequence[AnyValue | None], device: Device, wanted: Wanted, frozen: bool
    ) -> list[Any]:
        importer = IMPORTERS[self.node.op_type]
        operands = [each and each.on(device) for each in inputs[: self.operands]]
        for position in self.statistics:
            given = operands[position]
            if given and self.node.inputs[position] not in self.node.weight_inputs:
                operands[position] = given.with_tensor(given.tensor.clone())  # Not ours to update.
        settings = {
            role: each.to_array()
            for role, each in list(zip(self.roles, inputs, strict=True))[self.operands :]
            if each is not None
        }
        offered = (
            self._attributes | settings | {"opset": self.opset, "wanted": wanted, "frozen": frozen}
        )
        keywords = {name: value for name, value in offered.items() if name in importer.keywords}
        results = importer.function(*operands, **keywords)
        return results[: len(wanted)] if isinstance(results, list) else [results]


def _schema(node: OnnxNode, opset: int) -> onnx.defs.OpSchema:
    if node.domain or node.op_type not in IMPORTERS:
        raise UnsupportedError(f"{node.domain}.{node.op_type}" if node.domain else node.op_type)
    try:
        return onnx.defs.get_schema(
            node.op_type, min(opset, _LAST_OPSET_OF.get(node.op_type, opset))
        )
    except onnx.defs.SchemaError:
        raise DataError(f"opset {opset} has no {node.op_type} yet") from None


def _check_form(node: OnnxNode, schema: onnx.defs.OpSchema) -> None:
    """The node has the inputs, outputs and attributes that its version of the operator has."""
    problem = f"the {node} is not as opset {schema.since_version} defines it"
    for kind, names, least, most in (
        ("inputs", node.inputs, schema.min_input, schema.max_input),
        ("outputs", node.outputs, schema.min_output, schema.max_output),
    ):
        if not least <= len(names) <= most:
            raise DataError(f"{problem}: it has {len(names)} {kind}")
    for position, name in enumerate(node.inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        # Resize once required inputs that may be empty, and exporters leave them out.
        excused = node.op_type == "Resize" and position > 0
        if not name and not excused and formal.option != schema.FormalParameterOption.Optional:
            raise DataError(f"{problem}: it lacks the input {formal.name}")
    for name, kind_number in node.attribute_types.items():
        if name not in schema.attributes:
            raise DataError(f"{problem}: it has the attribute {name!r}")
        due: Any = schema.attributes[name].type
        if kind_number != int(due):
            raise DataError(f"{problem}: its {name} is not of type {due.name}")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in node.attrs:
            raise DataError(f"{problem}: it lacks the attribute {name}")

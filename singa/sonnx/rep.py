"""An imported model, ready to run."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx.backend.base import BackendRep

from singa._core.tensor import channels_last, from_array
from singa.device import Device
from singa.errors import ArgumentError
from singa.ops import checks
from singa.sonnx.errors import warn_of_ignored
from singa.sonnx.node import OnnxNode
from singa.sonnx.reading import Parameters, Port
from singa.sonnx.step import BoundNode
from singa.sonnx.values import AnyValue, Array, HostValue, Value, storage_type, value_of
from singa.sonnx.weights import Weights
from singa.tensor import Tensor, float32, from_raw_tensor


class SingaRep(BackendRep):
    """`sonnx.prepare` makes one.

    `layers` has a (node, operator) pair for each node but the constants, and `tensor_map` has the
    initializers by name. Clearing a weight's `stores_grad` freezes it.
    """

    is_graph = False
    """Whether `run` returns Tensors even if it is given none."""

    def __init__(
        self,
        params: Parameters,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        layers: Sequence[tuple[OnnxNode, BoundNode]],
        device: Device,
    ) -> None:
        self.inputs, self.outputs, self.layers = list(inputs), list(outputs), list(layers)
        self.dev = device
        self._unread: Parameters | None = params
        self.initialize()

    def initialize(self) -> None:
        """Make the tensors, once. Floats that operators compute with are weights."""
        if self._unread is None:
            return
        (initializers, constants), self._unread = self._unread, None
        filters, statistics, operands = set(), set(), {each.name for each in self.outputs}
        for node, step in self.layers:
            filters |= set(node.inputs[1:2] if node.op_type in ("Conv", "ConvTranspose") else ())
            statistics |= {node.inputs[position] for position in step.statistics}
            operands |= set(node.inputs[: step.operands])
        self._values: dict[str, AnyValue] = {
            key: HostValue(each) for key, each in constants.items()
        }
        weights, tensors = {}, {}
        for name, array in initializers.items():
            if array.dtype.kind == "f" and name in operands:
                strides = channels_last(array.shape) if name in filters and array.ndim else None
                tensor = from_raw_tensor(from_array(array, self.dev, float32, strides))
                tensor.stores_grad = tensor.requires_grad = (
                    array.ndim > 0 and name not in statistics
                )
                self._values[name] = Value(tensor, array.dtype, not array.ndim)
                weights[name] = tensor
            else:
                self._values[name] = HostValue(array)
                tensor = _for_show(array, self.dev)
            tensor.name, tensors[name] = name, tensor
        self.weights = Weights(
            weights, {key for key, each in weights.items() if not each.stores_grad}
        )
        self.tensor_map = tensors
        for node, step in self.layers:
            for name, role in zip(node.inputs, step.roles, strict=True):
                if name in weights:
                    node.set_weight_inputs(name, role)

    def init_tensor_count(self) -> Counter[str]:
        """How often the nodes read each value, so that a run can drop it after the last time."""
        return Counter(name for node, _ in self.layers for name in node.inputs if name)

    def run(  # type: ignore[override]
        self,
        x: Sequence[Any] | Mapping[str, Any] | None = None,
        *,
        inputs: Sequence[Any] | Mapping[str, Any] | None = None,
        last_layers: int | None = None,
        aux_output: Iterable[str] = (),
        all_outputs: bool = False,
    ) -> Any:
        """The list of the outputs for a list of the inputs: Tensors for Tensors, else arrays.

        `last_layers` is how many nodes to run, or if negative how many to leave out, and the last
        one gives the outputs. `aux_output` names values or nodes whose outputs are appended.
        `all_outputs` returns every node's by name instead.
        """
        if x is not None and inputs is not None:
            warn_of_ignored("run", ["inputs"], ", as it was given x too")
        given = self._in_order(inputs if x is None else x)
        as_tensors = self.is_graph or any(isinstance(each, Tensor) for each in given)
        layers = self.layers[: self._node_count(last_layers)]
        if all_outputs:
            names = [name for node, _ in layers for name in node.outputs if name]
        elif last_layers is None:
            names = [each.name for each in self.outputs]
        else:
            names = [name for name in layers[-1][0].outputs if name]
        names += self._auxiliary_names(aux_output, layers)
        values = self._values | self.to_input_tensor(given)
        reads = self.init_tensor_count() + Counter(names)
        for node, step in layers:
            arguments = [values[name] if name else None for name in node.inputs]
            wanted = [reads[name] > 0 for name in node.outputs]
            results = step.run(arguments, self.dev, wanted, self.weights.is_frozen)
            values.update(zip(node.outputs, results, strict=False))
            for name in filter(None, node.inputs):
                reads[name] -= 1
                if not reads[name]:
                    del values[name]
        convert = self._to_tensor if as_tensors else self.to_output_tensor
        found = [convert(values[name], name) for name in names]
        return OrderedDict(zip(names, found, strict=True)) if all_outputs else found

    def to_input_tensor(self, x: Sequence[Any] | Mapping[str, Any]) -> dict[str, AnyValue]:
        """The inputs by name, in their declared types. The model follows Tensors to their GPU."""
        given = self._in_order(x)
        tensors = [each for each in given if isinstance(each, Tensor)]
        devices = [each.device for each in tensors if each.device.id() >= 0 or self.dev.id() < 0]
        self.dev = max(devices, key=lambda each: each.id() >= 0, default=self.dev)
        for each in *tensors, *self.tensor_map.values():
            if each.data.backend is not self.dev.backend:
                each.to_device(self.dev)
        pairs = zip(self.inputs, given, strict=True)
        return {port.name: _input_value(port, each) for port, each in pairs}

    def to_output_tensor(self, y: AnyValue | Tensor, out_name: str) -> Array:
        """An array of the type that the model declares for this output."""
        value = value_of(y) if isinstance(y, Tensor) else y
        declared = next((each.dtype for each in self.outputs if each.name == out_name), None)
        return np.array(value.to_array(), declared, copy=isinstance(value, HostValue) or None)

    def _to_tensor(self, y: AnyValue, name: str) -> Tensor:
        tensor = y.on(self.dev).tensor
        return tensor.clone() if isinstance(y, HostValue) else tensor

    def _in_order(self, given: object) -> list[Any]:
        names = [each.name for each in self.inputs]
        if isinstance(given, Mapping):
            if set(given) == set(names):
                return [given[name] for name in names]
            raise ArgumentError(f"run: the model's inputs are {names}, not {list(given)}")
        if not isinstance(given, list | tuple):
            raise ArgumentError(f"run takes a list of inputs, not {type(given).__name__}")
        if len(given) != len(names):
            raise ArgumentError(f"run: the model's inputs are {names}, but {len(given)} were given")
        return list(given)

    def _node_count(self, last_layers: int | None) -> int:
        total = len(self.layers)
        if last_layers is None:
            return total
        count = checks.integer("run", "last_layers", last_layers)
        count += total * (count < 0)
        if not 0 < count <= total:
            raise ArgumentError(f"run: last_layers asks for {count} of the model's {total} nodes")
        return count

    def _auxiliary_names(
        self, asked: Iterable[str], layers: Sequence[tuple[OnnxNode, BoundNode]]
    ) -> list[str]:
        if not (asked := [asked] if isinstance(asked, str) else list(asked)):
            return []
        meanings = {node.name: list(filter(None, node.outputs)) for node, _ in layers}
        computed = [name for outputs in meanings.values() for name in outputs]
        meanings |= {name: [name] for name in (*computed, *self._values)}
        meanings |= {each.name: [each.name] for each in self.inputs}
        if unknown := [name for name in asked if name not in meanings]:
            raise ArgumentError(f"run: aux_output names {unknown}, which this run does not compute")
        return [name for each in asked for name in meanings[each]]


def _for_show(array: Array, device: Device) -> Tensor:
    """A copy of a setting or of integers, which a run does not read."""
    if array.dtype.kind in "iu":
        array = array.astype(np.float64).clip(-(2**31), 2**31 - 1).astype(np.int32)
    return Tensor(device=device, dtype=storage_type(array.dtype), data=array, requires_grad=False)


def _input_value(port: Port, given: Any) -> AnyValue:
    """Only the rank is checked, since many a model declares the batch that it was traced with."""
    value: AnyValue
    if isinstance(given, Tensor):
        is_scalar = port.rank == 0 and given.size() == 1
        value = value_of(given) if port.dtype is None else Value.of(given, port.dtype, is_scalar)
    else:
        array = checks.numbers("run", f"input {port.name!r}", given)
        array = array.reshape(()) if port.rank == 0 and array.size == 1 else array
        with np.errstate(all="ignore"):
            typed = np.asarray(array, port.dtype)
        if typed.dtype.kind in "iu" and array.dtype != typed.dtype and (typed != array).any():
            raise ArgumentError(
                f"run: the input {port.name!r} has values that are not {port.dtype}"
            )
        value = HostValue(typed, is_constant=False)
    if port.rank not in (None, len(value.shape)):
        raise ArgumentError(
            f"run: the input {port.name!r} must have {port.rank} axes, not shape {value.shape}"
        )
    return value

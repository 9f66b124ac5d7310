"""Importing, behind onnx's interface for back ends."""

import os
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import onnx
from onnx.backend.base import Backend

from singa import device as devices
from singa.errors import ArgumentError, DataError
from singa.sonnx import files, reading
from singa.sonnx.errors import UnsupportedError, warn_of_ignored
from singa.sonnx.importers import IMPORTERS
from singa.sonnx.node import OnnxNode
from singa.sonnx.rep import SingaRep
from singa.sonnx.step import BoundNode
from singa.sonnx.values import OPSET, HostValue
from singa.tensor import Tensor

_BEYOND_SINGA = {
    "CastLike", "ConvTranspose", "CumSum", "Einsum", "Exp", "GRU", "GatherElements", "Gelu",
    "GreaterOrEqual", "HardSwish", "InstanceNormalization", "IsNaN", "LSTM", "LayerNormalization",
    "LessOrEqual", "LogSoftmax", "Mod", "RNN", "Range", "ReduceL2", "ReduceMax", "Resize", "Round",
    "Trilu",
}  # fmt: skip
# They tell SINGA and onnx's back ends what we read from the model.
_NEEDLESS_KEYWORDS = {"init_inputs", "keep_initializers_as_inputs", "outputs_info"}


class SingaBackend(Backend):
    _opset_version = _known_opset_version = OPSET
    _rename_operators: ClassVar = {
        name: importer.function for name, importer in IMPORTERS.items() if name not in _BEYOND_SINGA
    }
    """SINGA's tests choose among onnx's by these keys, so they are just SINGA's operators."""

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto | files.Path,
        device: str | devices.Device = "CPU",
        **kwargs: Any,
    ) -> SingaRep:
        """Check a model, or load one from a path, and make its tensors on the device.

        The device is a Device, 'CPU', or any other text for a GPU, such as 'CUDA' or 'CUDA:1'.
        Other keywords have no effect, and all but SINGA's own give a warning.
        """
        warn_of_ignored("sonnx.prepare", kwargs.keys() - _NEEDLESS_KEYWORDS)
        if isinstance(model, str | os.PathLike):
            model = files.load(model)
        if not isinstance(model, onnx.ModelProto):
            raise ArgumentError(f"expected an ONNX model or its path, not {type(model).__name__}")
        return SingaRep(*reading.read(model), _device(device))

    @classmethod
    def run_node(  # type: ignore[override]
        cls,
        node: onnx.NodeProto | OnnxNode | None = None,
        inputs: Sequence[Any] | Mapping[str, Any] = (),
        device: str | devices.Device | int = "CPU",
        opset_version: int = OPSET,
        **kwargs: Any,
    ) -> "OrderedDict[str, Tensor]":
        """One node's outputs by name. The inputs are Tensors or arrays, by name or in order.

        Classic programs give the opset where current ones give the device.
        """
        warn_of_ignored("sonnx.run_node", kwargs.keys() - _NEEDLESS_KEYWORDS - {"onnx_node"})
        if isinstance(device, int):
            opset_version = device
            device = "CPU"
        node = _as_node(kwargs.get("onnx_node", node))
        names = [name for name in node.inputs if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise ArgumentError(f"the {node} takes {names}, not {len(inputs)} inputs")
            inputs = dict(zip(names, inputs, strict=True))
        if node.op_type == "Constant":
            constant = HostValue(reading.constant_of(node)).on(_device(device))
            return OrderedDict({node.outputs[0]: constant.tensor})
        ports = [reading.Port(name) for name in dict.fromkeys(names)]
        outputs = [reading.Port(name) for name in node.outputs if name]
        layer = node, cls._onnx_node_to_singa_op(node, opset_version)
        rep = SingaRep(reading.Parameters({}, {}), ports, outputs, [layer], _device(device))
        rep.is_graph = True
        results: OrderedDict[str, Tensor] = rep.run(
            {name: each for name, each in inputs.items() if name in names}, all_outputs=True
        )
        return results

    @classmethod
    def _onnx_node_to_singa_op(
        cls, node: onnx.NodeProto | OnnxNode, opset_version: int = OPSET
    ) -> BoundNode:
        """The operator for a node, which takes a Tensor for each input."""
        try:
            return BoundNode(_as_node(node), opset_version)
        except UnsupportedError as error:
            raise UnsupportedError(f"singa lacks {error}") from None

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        warn_of_ignored("is_compatible", kwargs.keys() - _NEEDLESS_KEYWORDS)
        try:
            reading.read(model)
        except (DataError, UnsupportedError):
            return False
        return cls.supports_device(device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        gpu = _gpu_number(device)
        return gpu is None or gpu < devices.get_num_gpus()


def _as_node(node: object) -> OnnxNode:
    if isinstance(node, onnx.NodeProto):
        return OnnxNode(node)
    if not isinstance(node, OnnxNode):
        raise ArgumentError(f"expected a NodeProto or an OnnxNode, not {type(node).__name__}")
    return node


def _gpu_number(name: str) -> int | None:
    if re.fullmatch(r"cpu(:\d+)?", name, re.IGNORECASE):
        return None
    number = re.search(r":(\d+)$", name)
    return int(number[1]) if number else 0


def _device(device: str | devices.Device) -> devices.Device:
    if isinstance(device, devices.Device):
        return device
    if not isinstance(device, str):
        raise ArgumentError(f"the device is 'CPU', 'CUDA' or one from singa.device, not {device!r}")
    gpu = _gpu_number(device)
    return devices.create_cpu_device() if gpu is None else devices.create_cuda_gpu_on(gpu)

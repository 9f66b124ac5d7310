"""ONNX: export what a program computed, and run or retrain a model from elsewhere."""

from collections import OrderedDict, namedtuple

try:
    import onnx  # noqa: F401  # By itself, so that an error has this name and no submodule's.
    from onnx.backend.base import Backend, BackendRep
except ModuleNotFoundError as error:
    if error.name != "onnx":
        raise
    raise ModuleNotFoundError(
        "singa.sonnx needs the onnx package, which singa's `onnx` extra installs:"
        " run pip install '.[onnx]' in singa's source folder, or pip install onnx",
        name="onnx",
    ) from None

from singa.device import Device, create_cpu_device
from singa.sonnx.backend import SingaBackend
from singa.sonnx.dynamic import export
from singa.sonnx.errors import UnsupportedError
from singa.sonnx.files import load, save
from singa.sonnx.frontend import SingaFrontend
from singa.sonnx.model import SONNXModel
from singa.sonnx.node import OnnxAttributes, OnnxNode
from singa.sonnx.rep import SingaRep
from singa.sonnx.values import NP_TYPE_TO_SINGA_SUPPORT_TYPE, onnx_type_to_singa_type

cpu_dev = create_cpu_device()
gpu_dev: Device | None = None  # SINGA's programs may read it. Nothing here does.

get_op = SingaBackend._onnx_node_to_singa_op
prepare = SingaBackend.prepare
run_node = SingaBackend.run_node
to_onnx = SingaFrontend.singa_to_onnx_model

__all__ = [
    "NP_TYPE_TO_SINGA_SUPPORT_TYPE", "Backend", "BackendRep", "OnnxAttributes", "OnnxNode",
    "OrderedDict", "SONNXModel", "SingaBackend", "SingaFrontend", "SingaRep", "UnsupportedError",
    "cpu_dev", "export", "get_op", "gpu_dev", "load", "namedtuple", "onnx_type_to_singa_type",
    "prepare", "run_node", "save", "to_onnx",
]  # fmt: skip

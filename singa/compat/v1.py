"""SINGA 1.x's API is not offered. Asking for a part of it says so, and what took its place."""

import sys
from collections.abc import Mapping

_MODULES = {
    "singa.net": "singa.model.Model",
    "singa.loss": "the losses of singa.autograd, such as softmax_cross_entropy",
    "singa.metric": "NumPy on tensor.to_numpy(output)",
    "singa.converter": "singa.sonnx, after converting the Caffe model to ONNX",
    "singa.command": "the scripts in examples/",
    "singa.proto.caffe_pb2": "singa.sonnx, after converting the Caffe model to ONNX",
    "singa.proto.io_pb2": "singa.data or singa.datasets",
    "singa.proto.model_pb2": "the arguments of the classes in singa.layer and singa.opt",
}


def _message(name: str, successor: str) -> str:
    return (
        f"{name} belongs to the SINGA 1.x API, which this package does not offer; use {successor}"
    )


class _Finder:
    """Last in line, so it hears only of the modules that do not exist."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in _MODULES:
            # `from singa import net` would replace a ModuleNotFoundError's message.
            raise ImportError(_message(name, _MODULES[name]), name=name)


def explain_missing_modules() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.append(_Finder)


def missing_attribute(module: str, name: str, successors: Mapping[str, str]) -> AttributeError:
    """For a module's `__getattr__`. `successors` says what to use for each of its 1.x names."""
    if name in successors:
        return AttributeError(_message(f"{module}.{name}", successors[name]))
    return AttributeError(f"module {module!r} has no attribute {name!r}")

"""Reading and writing a model's file, and the files of weights beside it."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from typing import IO, Any

import onnx
from onnx import external_data_helper, serialization

from singa._io.atomic import replacing, taking_turns
from singa.errors import ArgumentError, DataError
from singa.sonnx.errors import warn_of_ignored

Path = str | os.PathLike[str]


def load(
    f: IO[bytes] | Path, format: str | None = None, load_external_data: bool = True
) -> onnx.ModelProto:
    """As `onnx.load`, but a file that is not a whole model raises a DataError that names it."""
    if not isinstance(f, str | os.PathLike) and not hasattr(f, "read"):
        raise ArgumentError(f"sonnx.load: expected a path or a file, not {type(f).__name__}")
    path: Any = os.fspath(f) if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    problem = f"cannot load {path or 'the ONNX model'}"
    try:
        model = onnx.load(f, format, load_external_data=False)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Each of onnx's parsers has exceptions of its own.
        raise DataError(f"{problem}: it is cut short, or not an ONNX model ({error})") from None
    if not model.HasField("graph"):
        raise DataError(f"{problem}: it holds no graph, so it is not an ONNX model")
    if load_external_data and isinstance(path, str):
        try:
            _load_external_data(model, os.path.dirname(os.path.abspath(path)))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise DataError(f"{problem}: {error}") from None
    return model


def save(
    proto: onnx.ModelProto | bytes, f: IO[bytes] | Path, format: str | None = None, **options: Any
) -> None:
    """As `onnx.save`, but a write that fails leaves an earlier file as it was.

    onnx appends external data in place, so processes that save to one folder take turns.
    """
    if not isinstance(proto, onnx.ModelProto | bytes):
        raise ArgumentError(
            "sonnx.save takes an ONNX model and then its path, but was given"
            f" {type(proto).__name__} first; sonnx.to_onnx makes a model of a network's outputs"
        )
    if not options.get("save_as_external_data"):
        unused = options.keys() - {"save_as_external_data"}
        warn_of_ignored("sonnx.save", unused, " without save_as_external_data=True")
    if not isinstance(f, str | os.PathLike) or _is_special(f):
        onnx.save(proto, f, format, **options)
        return
    implied = serialization.registry.get_format_from_file_extension(os.path.splitext(f)[1])
    with taking_turns(os.path.dirname(os.path.abspath(f))) if options else nullcontext():
        if options and os.path.islink(f):  # The data belongs beside the link, not its target.
            onnx.save(proto, f, format, **options)
            return
        with replacing(f) as file:
            onnx.save(proto, file, format or implied, **options)


def _is_special(path: Path) -> bool:
    """A pipe or a device is written to, not replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def _load_external_data(model: onnx.ModelProto, folder: str) -> None:
    inside = os.path.join(os.path.realpath(folder), "")
    for tensor in _stored_tensors(model.graph):
        if external_data_helper.uses_external_data(tensor):
            location = {each.key: each.value for each in tensor.external_data}.get("location", "")
            target = os.path.realpath(os.path.join(folder, location))
            if not target.startswith(inside):
                raise DataError(
                    f"the data of {tensor.name!r} is said to be in {location!r}, which is outside"
                    " the model's folder"
                )
            if not os.path.isfile(target):
                raise DataError(
                    f"the data of {tensor.name!r} is in {location!r}, which is missing; copy that"
                    " file with the model"
                )
    external_data_helper.load_external_data_for_model(model, folder)


def _stored_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (each for node in graph.node for each in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for inner in attribute.g, *attribute.graphs:
            yield from _stored_tensors(inner)

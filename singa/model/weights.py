"""A model's weights under PyTorch's names and in its layouts, as arrays and as safetensors."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from singa.backend.settings import Shape
from singa.errors import ArgumentError, DataError
from singa.layer import BatchNorm2d, Conv2d, Embedding, Linear
from singa.layer.discovery import holdings
from singa.model import safetensors_file
from singa.tensor import Tensor, to_numpy

Path = str | os.PathLike[str]

_RENAMED = {"W": "weight", "scale": "weight", "b": "bias"}
_NAMES_SHOWN = 10


class _Place(NamedTuple):
    tensor: Tensor
    transposed: bool

    @property
    def shape(self) -> Shape:
        return self.tensor.shape[::-1] if self.transposed else self.tensor.shape

    def turned(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(array.T if self.transposed else array)


def _places(model: object) -> dict[str, _Place]:
    places: dict[str, _Place] = {}
    for name, tensor, owner in holdings(model).states:
        attribute = name.rpartition(".")[2]
        known = isinstance(owner, BatchNorm2d | Conv2d | Embedding | Linear)
        if known and attribute in _RENAMED and getattr(owner, attribute, None) is tensor:
            name = name.removesuffix(attribute) + _RENAMED[attribute]
        if name in places:
            raise ArgumentError(f"two of the model's weights would both be named {name}")
        places[name] = _Place(tensor, isinstance(owner, Linear) and tensor is vars(owner).get("W"))
    if not places:
        kind = type(model).__name__
        raise ArgumentError(f"the {kind} holds no weights; if its layers are lazy, run it first")
    return places


def get_weights(model: object) -> dict[str, NDArray[Any]]:
    """Copies of the parameters and running statistics, as PyTorch's `state_dict` has them."""
    return {name: place.turned(to_numpy(place.tensor)) for name, place in _places(model).items()}


def set_weights(model: object, weights: Mapping[str, Any], *, strict: bool = True) -> None:
    """Copy the arrays in, or on an error none of them.

    Without `strict`, names that only one side has are passed over.
    """
    if not isinstance(weights, Mapping):
        raise ArgumentError(f"expected a dict of arrays by name, not {type(weights).__name__}")
    places = _places(model)
    if isinstance(weights, safetensors_file.Arrays):
        shapes, source = weights.shapes, f"the weights in {weights.path}"
    else:
        shapes, source = {name: np.shape(each) for name, each in weights.items()}, "the weights"
    if problems := _misfits(places, shapes, strict):
        raise DataError(f"{source} do not fit the {type(model).__name__}: {'; '.join(problems)}")
    arrays = {name: np.asarray(weights[name]) for name in places if name in shapes}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise DataError(f"{source} hold {array.dtype} in {name}, where numbers are due")
    for name, array in arrays.items():
        places[name].tensor.copy_from(places[name].turned(array))


def _misfits(places: Mapping[str, _Place], shapes: Mapping[str, Shape], strict: bool) -> list[str]:
    kinds = {
        "misshapen": [
            f"{name} is {shapes[name]} and not {place.shape}"
            for name, place in places.items()
            if name in shapes and (tuple(shapes[name]) or (1,)) != place.shape
        ]
    }
    if strict or not places.keys() & shapes.keys():
        kinds["missing"] = [name for name in places if name not in shapes]
        others = (str(name) for name in shapes if name not in places)
        # PyTorch's batch norm counts its batches, and ours has no use for that.
        kinds["unexpected"] = [name for name in others if not name.endswith("num_batches_tracked")]
    return [
        f"{len(names)} {kind} ({', '.join(names[:_NAMES_SHOWN])}"
        f"{', ...' * (len(names) > _NAMES_SHOWN)})"
        for kind, names in kinds.items()
        if names
    ]


def save_weights(model: object, path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Replace the file with `get_weights(model)` as safetensors, or on an error leave it."""
    safetensors_file.write(path, get_weights(model), metadata or {})


def load_weights(model: object, path: Path, *, strict: bool = True) -> dict[str, str]:
    """`set_weights` from a safetensors file. Returns the file's metadata."""
    with safetensors_file.opened(path) as arrays:
        set_weights(model, arrays, strict=strict)
        return arrays.metadata

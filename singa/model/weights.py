"""A model's weights under PyTorch's names and in its layouts, as arrays and as safetensors."""

import itertools
import os
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from singa import layer
from singa.backend.settings import Shape
from singa.errors import ArgumentError, DataError
from singa.layer.discovery import Held, holdings
from singa.layer.states import misfit_warning
from singa.model import safetensors_file
from singa.tensor import Tensor, to_numpy

Path = str | os.PathLike[str]

_RENAMED = {"W": "weight", "scale": "weight", "b": "bias"}
_AS_IN_PYTORCH = (
    layer.BatchNorm2d,
    layer.Conv2d,
    layer.ConvTranspose2d,
    layer.Embedding,
    layer.GroupNorm,
    layer.LayerNorm,
    layer.Linear,
    layer.RMSNorm,
)
# What PyTorch's DistributedDataParallel and torch.compile, and our Classifier, put before a name.
_WRAPPER = re.compile(r"(module|_orig_mod|network)\.")
_MOST_WRAPPERS = 4
_NAMES_SHOWN = 10


class Place(NamedTuple):
    tensor: Tensor
    transposed: bool
    optional: bool
    is_buffer: bool

    @property
    def shape(self) -> Shape:
        return self.tensor.shape[::-1] if self.transposed else self.tensor.shape

    def fits(self, shape: Shape) -> bool:
        return (tuple(shape) or (1,)) == self.shape

    def turned(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(array.T if self.transposed else array)


class Places:
    """Where the names in a file lead."""

    def __init__(self, model: object) -> None:
        found = holdings(model)
        self._optional, self._buffers = found.optional(), {held.tensor for held in found.buffers}
        self.first: dict[str, Place] = {}
        """Each tensor under its first name, which is the one that is written."""
        for name, place in map(self._named, found.states + found.buffers):
            if self.first.setdefault(name, place) is not place and not place.optional:
                raise ArgumentError(f"two of the model's weights would both be named {name}")
        if not found.states:
            kind = type(model).__name__
            raise ArgumentError(
                f"the {kind} holds no weights; if its layers are lazy, run it first"
            )
        tensors = {place.tensor for place in self.first.values()}
        self._any: dict[str, Place] = {}
        self._shortcuts: dict[str, str] = {}
        for link in found.links:
            if not isinstance(link.value, Tensor):
                self._shortcuts[link.path] = link.first_path
            elif link.value in tensors:
                self._any.setdefault(*self._named(Held(link.path, link.value, link.owner)))

    def _named(self, held: Held) -> tuple[str, Place]:
        name, tensor, owner = held
        attribute = name.rpartition(".")[2]
        known = isinstance(owner, _AS_IN_PYTORCH)
        if known and attribute in _RENAMED and getattr(owner, attribute, None) is tensor:
            name = name.removesuffix(attribute) + _RENAMED[attribute]
        transposed = isinstance(owner, layer.Linear) and tensor is vars(owner).get("W")
        return name, Place(tensor, transposed, tensor in self._optional, tensor in self._buffers)

    def find(self, name: object) -> Place | None:
        """By any of its names: a tensor may be tied, and a layer shared."""
        if not isinstance(name, str) or name in self.first:
            return self.first.get(str(name))
        *steps, last = name.split(".")
        path = ""
        for step in steps:
            path = f"{path}.{step}" if path else step
            path = self._shortcuts.get(path, path)
        return self._any.get(f"{path}.{last}" if path else last)

    def match(self, names: Collection[str]) -> dict[str, Place]:
        """The names that have a place, in the model's order. Either side may be wrapped."""
        ours, theirs = wrappers(self.first), wrappers(names)
        for added, removed in itertools.product(ours, theirs):
            inner = {added + name[len(removed) :]: name for name in names if isinstance(name, str)}
            ordered = [*(name for name in self.first if name in inner), *inner]
            if found := {inner[name]: place for name in ordered if (place := self.find(name))}:
                return found
        return {}


def wrappers(names: Collection[str]) -> list[str]:
    """The prefixes that wrappers have given to all the names, from none to the longest."""
    prefixes, first = [""], str(next(iter(names), ""))
    while found := _WRAPPER.match(first, len(prefixes[-1])):
        prefix = first[: found.end()]
        if len(prefixes) > _MOST_WRAPPERS or not all(str(n).startswith(prefix) for n in names):
            break
        prefixes.append(prefix)
    return prefixes


def shapes_of(weights: Mapping[str, Any]) -> Mapping[str, Shape]:
    """Without reading the arrays of a file."""
    if isinstance(weights, safetensors_file.Arrays):
        return weights.shapes
    return {name: np.shape(each) for name, each in weights.items()}


def get_weights(model: object) -> dict[str, NDArray[Any]]:
    """Copies of the parameters, statistics and buffers, as PyTorch's `state_dict` has them."""
    places = Places(model).first
    return {name: place.turned(to_numpy(place.tensor)) for name, place in places.items()}


def set_weights(model: object, weights: Mapping[str, Any], *, strict: bool = True) -> None:
    """Copy the arrays in, or on an error none of them.

    Without `strict`, names that only one side has are passed over.
    """
    if not isinstance(weights, Mapping):
        raise ArgumentError(f"expected a dict of arrays by name, not {type(weights).__name__}")
    places = Places(model)
    shapes, source = shapes_of(weights), "the weights"
    if isinstance(weights, safetensors_file.Arrays):
        source = f"the weights in {weights.path}"
    given = places.match(shapes)
    filled = {place.tensor for place in given.values()}
    missing = {name: place for name, place in places.first.items() if place.tensor not in filled}
    unfit = f"{source} do not fit the {type(model).__name__}"
    if problems := misfits(given, missing, shapes, strict):
        raise DataError(f"{unfit}: {'; '.join(problems)}")
    chosen: dict[Tensor, tuple[str, NDArray[Any]]] = {}
    for name, place in given.items():
        array = np.asarray(weights[name])
        if array.dtype.kind not in "biuf":
            raise DataError(f"{source} hold {array.dtype} in {name}, where numbers are due")
        if not place.fits(array.shape):
            warnings.warn(
                misfit_warning(name, place.tensor, array.shape), RuntimeWarning, stacklevel=2
            )
            continue
        array = place.turned(array)
        first, same = chosen.setdefault(place.tensor, (name, array))
        if strict and first != name and not np.array_equal(array, same, equal_nan=True):
            raise DataError(f"{unfit}: {first} and {name} differ, but are one tensor in the model")
    if strict and (kept := [name for name, place in missing.items() if not place.is_buffer]):
        message = f"{source} lack {', '.join(kept[:_NAMES_SHOWN])}, which keep their values"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    for tensor, (_, array) in chosen.items():
        tensor.copy_from(array)


def misfits(
    given: Mapping[str, Place],
    missing: Mapping[str, Place],
    shapes: Mapping[str, Shape],
    strict: bool,
) -> list[str]:
    kinds = {
        "misshapen": [
            f"{name} is {shapes[name]} and not {place.shape}"
            for name, place in given.items()
            if not (place.fits(shapes[name]) or place.is_buffer)
        ]
    }
    if strict or not given:
        kinds["missing"] = [name for name, place in missing.items() if not place.optional]
        others = (str(name) for name in shapes if name not in given)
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

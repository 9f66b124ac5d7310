"""What the networks that `from_pretrained` gives have in common."""

import copy
import json
import os
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from singa import layer
from singa._io.atomic import replacing
from singa.errors import ArgumentError
from singa.layer.arguments import at_least
from singa.layer.discovery import holdings
from singa.model import safetensors_file
from singa.model.weights import Place, Places
from singa.tensor import Tensor, to_numpy
from singa.zoo.config import Config
from singa.zoo.sources import CONFIG, WEIGHTS, Location

NO_HEAD, LANGUAGE_MODEL = "none", "language_model"
CLASSIFIER, TOKEN_CLASSIFIER = "classifier", "token_classifier"
CLASSIFIERS = CLASSIFIER, TOKEN_CLASSIFIER

# They describe the file that was read, and not the one that is written.
_NOT_SAVED = "_name_or_path", "torch_dtype", "transformers_version", "num_labels", "_num_labels"
# Attributes of layers that have no say in what a trained network computes.
_FREE_SETTINGS = "name", "dropout", "ratio", "momentum"


class Pretrained(layer.Layer):
    """A network in a format of the `transformers` package.

    A call returns the logits of its `head`, or its hidden states if it has none. `head_kind` says
    which head that is, `labels` names a classifier's outputs, and `config` is what it was built by.

    A family's `__init__` builds the trunk, and its other methods say what the files call things.
    """

    architectures: ClassVar[dict[str, str]]
    """For each kind of head, the end of the name that a config gives to such a model."""
    class_prefixes: ClassVar[dict[str, str]]
    """For each `model_type` of the family, the start of that name."""
    trunk_prefix: ClassVar[str]
    """In a file that has a head, what comes before the names of the trunk."""

    head: layer.Layer | None = None
    head_kind = NO_HEAD
    labels: tuple[str, ...] = ()
    width: int

    def __init__(self, config: Config) -> None:
        self._fields = copy.deepcopy(dict(config.fields))
        self._deviation = config.positive("initializer_range", 0.02)
        self._built: dict[str, object] = {}

    @property
    def config(self) -> Mapping[str, Any]:
        """It is read-only, since the layers would not follow a change."""
        return MappingProxyType(copy.deepcopy(self._fields))

    def hidden_states(self, *inputs: Any, **others: Any) -> Tensor:
        """The trunk's result, whatever the head."""
        raise NotImplementedError

    def generate(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        stop: Collection[int] = (),
        seed: int | np.random.Generator | None = None,
    ) -> list[int]:
        """Only GPT-2 and the Llama family can."""
        raise ArgumentError(f"a {type(self).__name__} does not generate text")

    def replace_head(self, classes: int | Sequence[str], head: str = CLASSIFIER) -> None:
        """Give it a classifier with random weights, for a number of classes or for their names."""
        if head not in CLASSIFIERS or head not in self.architectures:
            kinds = [each for each in CLASSIFIERS if each in self.architectures]
            raise ArgumentError(
                f"{type(self).__name__}: a new head is one of {kinds}, not {head!r}"
            )
        self.build_head(head, as_labels(classes))
        self._fields.pop("problem_type", None)

    def save_pretrained(self, folder: Location) -> None:
        """Write `config.json` and `model.safetensors`, in float32, for `transformers` or for us."""
        now = self._design()
        added = [path for path in now if path not in self._built and ":" not in path]
        if changed := added + [path for path, each in self._built.items() if now.get(path) != each]:
            raise ArgumentError(
                f"save_pretrained: the config does not describe {min(changed)}, since layers"
                " were changed. Use replace_head for a new head, or else zoo.save_weights"
            )
        text = json.dumps(self._saved_config(), indent=2, sort_keys=True) + "\n"
        arrays = self._saved_arrays()
        folder = os.path.expanduser(folder)
        os.makedirs(folder, exist_ok=True)
        with replacing(os.path.join(folder, CONFIG)) as file:  # It is replaced last, if at all.
            file.write(text.encode("ascii"))
            safetensors_file.write(os.path.join(folder, WEIGHTS), arrays, {})

    def _saved_config(self) -> dict[str, Any]:
        fields = {name: each for name, each in self._fields.items() if name not in _NOT_SAVED}
        name = self.class_prefixes[fields["model_type"]] + self.architectures[self.head_kind]
        fields |= {"architectures": [name], "dtype": "float32"}
        if self.labels:
            fields["id2label"] = dict(enumerate(self.labels))
            fields["label2id"] = {label: index for index, label in enumerate(self.labels)}
        return fields

    def _saved_arrays(self) -> dict[str, Any]:
        trunk, head = self.places()
        prefix = "" if self.head_kind == NO_HEAD else f"{self.trunk_prefix}."
        places = {prefix + name: place for name, place in trunk.items()} | head
        return {
            name: place.turned(to_numpy(place.tensor)).astype(np.float32, copy=False)
            for name, place in places.items()
        }

    def _design(self) -> dict[str, object]:
        """By their paths: the tensors' shapes, the layers' classes, and each `layer:setting`."""
        design: dict[str, object] = {name: each.shape for name, each in Places(self).first.items()}
        for path, part, *_ in holdings(self).links:
            if isinstance(part, layer.Layer):
                kind = type(part)
                design[path] = layer.BatchNorm2d if kind is layer.SyncBatchNorm2d else kind
                for name, value in vars(part).items():
                    is_setting = name[0] != "_" and name not in _FREE_SETTINGS
                    if is_setting and isinstance(value, int | float | str | tuple | None):
                        design[f"{path}:{name}"] = value
        return design

    # For the loader and the families.

    @classmethod
    def changed(cls, config: Config, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of a file's config, with those that the caller replaces."""
        return {**config.fields, **changes}

    def build_head(self, kind: str, labels: tuple[str, ...], pooler: bool = False) -> None:
        """With `pooler`, a family that has one keeps it even if no head needs it."""
        self.head_kind, self.labels = kind, labels
        self.head = self._new_head(pooler)
        now = self._design()
        trunk = {path: each for path, each in (self._built or now).items() if not _is_top(path)}
        self._built = trunk | {path: each for path, each in now.items() if _is_top(path)}

    def _new_head(self, pooler: bool) -> layer.Layer | None:
        raise NotImplementedError

    def _paths(self) -> dict[str, str]:
        """For each of our layers and own tensors, its path in a file, less the `trunk_prefix`."""
        raise NotImplementedError

    def places(self) -> tuple[dict[str, Place], dict[str, Place]]:
        """The tensors of the trunk and those of the head, by their names in a file."""
        paths = self._paths()
        trunk: dict[str, Place] = {}
        head: dict[str, Place] = {}
        for name, place in Places(self).first.items():
            path, _, last = name.rpartition(".")
            theirs = paths.get(name) or f"{paths[path]}.{last}"
            (head if name.startswith("head.") else trunk)[theirs] = place._replace(optional=False)
        return trunk, head

    def ties(self) -> dict[str, str]:
        """Second names under which a file may hold a tensor, each with the first."""
        return {}

    def _draw(self, weights: Tensor, scale: float = 1.0) -> None:
        weights.gaussian(0, self._deviation * scale)

    def _linear(self, inputs: int, outputs: int, bias: bool = True) -> layer.Linear:
        linear = layer.Linear(inputs, outputs, bias)
        self._draw(linear.W)
        return linear

    def draw_trunk(self) -> None:
        """Random weights, to train from the start."""
        for name, place in Places(self).first.items():
            if len(place.shape) > 1 and not name.startswith("head."):
                self._draw(place.tensor, self._scale_of(name))

    def _scale_of(self, name: str) -> float:
        return 1.0


def _is_top(path: str) -> bool:
    return path.replace(":", ".").partition(".")[0] in ("head", "pooler")


def as_labels(classes: int | Sequence[str]) -> tuple[str, ...]:
    if not isinstance(classes, list | tuple):
        return tuple(f"LABEL_{i}" for i in range(at_least(1, "the number of classes", classes)))
    if not classes or not all(isinstance(each, str) for each in classes):
        raise ArgumentError(f"labels must be one or more strings, not {classes!r:.80}")
    return tuple(map(str, classes))

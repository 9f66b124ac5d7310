"""Building a network from a Hugging Face config, and filling it from the weights beside that."""

import json
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from singa.errors import ArgumentError, DataError
from singa.model.safetensors_file import Arrays
from singa.model.weights import Place, misfits
from singa.zoo.bert import Bert
from singa.zoo.config import Config
from singa.zoo.gpt2 import GPT2
from singa.zoo.llama import Llama
from singa.zoo.network import (
    CLASSIFIER,
    CLASSIFIERS,
    LANGUAGE_MODEL,
    NO_HEAD,
    Pretrained,
    as_labels,
)
from singa.zoo.pretrained_resnet import PretrainedResNet, from_torchvision
from singa.zoo.resnet import RESNETS
from singa.zoo.sources import CONFIG, Files, Location, read_json, renamed, unwrapped
from singa.zoo.vit import ViT

_FAMILIES: dict[str, type[Pretrained]] = {
    model_type: family
    for family in (GPT2, Llama, Bert, ViT, PretrainedResNet)
    for model_type in family.class_prefixes
}

# What files hold and no result of ours depends on: constants that older writers stored, and the
# parts of BERT that only some heads use.
_SPARE = re.compile(
    r"embeddings\.(position|token_type)_ids|h\.\d+\.attn\.(masked_)?bias|.*rotary_emb\.inv_freq"
    r"|pooler\.dense\.(weight|bias)|cls\.seq_relationship\.(weight|bias)"
)
_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def from_pretrained(
    source: Location,
    num_classes: int | None = None,
    *,
    labels: Sequence[str] | None = None,
    head: str | None = None,
    **changes: Any,
) -> Any:
    """The `Pretrained` network in a folder, or under a Hugging Face name with perhaps `@revision`.

    It has the file's head, unless another is asked for: a classifier by `num_classes` or by its
    `labels`, or any kind by `head`, which is "none", "language_model", "classifier" or
    "token_classifier". Other keywords replace fields of the config.
    """
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"from_pretrained takes a folder or a name, not {source!r:.80}")
    if changes.keys() & {"num_labels", "id2label", "label2id"}:
        raise ArgumentError("from_pretrained: for a new head, pass num_classes or labels")
    files, asked = Files(source), _asked_labels(num_classes, labels)
    # The config comes first, so that a model of another family is refused before it is downloaded.
    path = files.path(CONFIG)
    fields: Mapping[str, Any] = read_json(path) if os.path.exists(path) else {}
    if fields and "architecture" not in fields:
        _family(Config(fields, path))
    with files.weights() as file:
        arrays = unwrapped(file)
        if "model_type" not in fields:
            fields, arrays = _described_otherwise(fields, file.metadata, arrays, path)
        family = _family(Config({**fields, **changes}, path))
        elements = sum(map(math.prod, arrays.shapes.values()))
        config = Config(family.changed(Config(fields, path), changes), path, elements)
        own_kind = _head_in(config, family)
        kind = _chosen_head(config, family, head, own_kind, asked)
        own_labels = _labels_in(config) if kind in CLASSIFIERS and own_kind in (kind, None) else ()
        keeps_labels = not asked or (
            len(asked) == len(own_labels) if labels is None else asked == own_labels
        )
        chosen = own_labels if keeps_labels else asked
        arrays = renamed(arrays, lambda name: _usual_name(name, family))
        keeps_head = keeps_labels and own_kind in (kind, None)
        if not keeps_head and "problem_type" not in changes:
            config.fields = {k: v for k, v in config.fields.items() if k != "problem_type"}
        network = _build(config, kind, chosen, "pooler.dense.weight" in arrays)
        _check_changes(changes, fields, config)
        _fill(network, arrays, keeps_head, other_heads=head is not None or bool(asked))
    return network


def from_config(
    config: Mapping[str, Any],
    num_classes: int | None = None,
    *,
    labels: Sequence[str] | None = None,
    head: str | None = None,
) -> Any:
    """A `Pretrained` network with random weights, from the fields of a `config.json`."""
    if not isinstance(config, Mapping):
        raise ArgumentError(f"from_config takes a dict of fields, not {config!r:.80}")
    fields, asked = Config(config, "the config"), _asked_labels(num_classes, labels)
    family = _family(fields)
    own_kind = _head_in(fields, family)
    kind = _chosen_head(fields, family, head, own_kind, asked)
    own_labels = _labels_in(fields) if kind in CLASSIFIERS else ()
    network = _build(fields, kind, asked or own_labels, pooler=True)
    _warn_of_misspellings(config, fields.read)
    network.draw_trunk()
    return network


def save_pretrained(network: Pretrained, folder: Location) -> None:
    """The same as `network.save_pretrained(folder)`."""
    if not isinstance(network, Pretrained):
        raise ArgumentError(
            "save_pretrained takes a network from from_pretrained or from_config, not a"
            f" {type(network).__name__}; zoo.save_weights takes any"
        )
    network.save_pretrained(folder)


def _family(config: Config) -> type[Pretrained]:
    family = _FAMILIES[config.choice("model_type", _FAMILIES)]
    config.only(quantization_config=None, auto_map={}, pruned_heads={}, per_layer_config={})
    config.only(add_cross_attention=False, is_encoder_decoder=False)
    config.only(is_causal=family in (GPT2, Llama))
    return family


def _described_otherwise(
    fields: Mapping[str, Any], metadata: Mapping[str, str], arrays: Arrays, path: str
) -> tuple[Mapping[str, Any], Arrays]:
    """timm's config names a ResNet, and so does the metadata of examples/finetune.py's file."""
    if "architecture" in fields:
        name = Config(fields, path).choice("architecture", RESNETS)
        if fields.get("model_args") or fields.get("global_pool", "avg") != "avg":
            raise DataError(f"{path}: its model_args or global_pool is not implemented")
        return from_torchvision(name, arrays, fields.get("label_names"))
    if metadata.get("architecture") not in RESNETS:
        raise DataError(f"cannot load {path}: there is no such file, or it has no model_type")
    try:
        classes = json.loads(metadata.get("classes", "null"))
    except (RecursionError, ValueError):
        raise DataError(f"cannot load {arrays.path}: its classes are not JSON") from None
    return from_torchvision(metadata["architecture"], arrays, classes)


def _asked_labels(num_classes: int | None, labels: Sequence[str] | None) -> tuple[str, ...]:
    if labels is None:
        return () if num_classes is None else as_labels(num_classes)
    if not isinstance(labels, list | tuple) or num_classes not in (None, len(labels)):
        raise ArgumentError(f"labels must be a list with a name for each class, not {labels!r:.80}")
    return as_labels(labels)


def _head_in(config: Config, family: type[Pretrained]) -> str | None:
    """The kind that the config names, even one that we lack. None if it names none."""
    names = config.get("architectures", [])
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        config.refuse("architectures", "must be a list of names")
    if not names:
        return None
    prefix = family.class_prefixes[config.get("model_type")]
    kinds = {(prefix + ending).lower(): kind for kind, ending in family.architectures.items()}
    kinds["bertforpretraining"] = LANGUAGE_MODEL
    return kinds.get(names[0].lower(), f"the head of {names[0]}")


def _chosen_head(
    config: Config,
    family: type[Pretrained],
    head: str | None,
    own_kind: str | None,
    asked: tuple[str, ...],
) -> str:
    kinds = list(family.architectures)
    if head is None:
        if asked:
            return own_kind if own_kind in CLASSIFIERS else CLASSIFIER
        if (own_kind or NO_HEAD) not in kinds:
            config.refuse(
                "architectures", f"that head is not implemented; pass head= one of {kinds}"
            )
        return own_kind or NO_HEAD
    if head not in kinds:
        raise ArgumentError(
            f"the head of a {config.get('model_type')} is one of {kinds}, not {head!r}"
        )
    if asked and head not in CLASSIFIERS:
        raise ArgumentError(f"the head {head!r} has no classes")
    if head in CLASSIFIERS and not asked and own_kind not in (head, None):
        raise ArgumentError(f"a new {head} needs num_classes or labels")
    return head


def _labels_in(config: Config) -> tuple[str, ...]:
    names = {str(index): name for index, name in config.section("id2label").fields.items()}
    if not names:
        config.expect_elements(count := config.count("num_labels", 2))
        return as_labels(count)
    if names.keys() != set(map(str, range(len(names)))):
        config.refuse("id2label", "must number its labels from 0")
    return tuple(str(names[str(index)]) for index in range(len(names)))


def _build(config: Config, kind: str, labels: tuple[str, ...], pooler: bool) -> Pretrained:
    network = _family(config)(config)
    network.build_head(kind, labels, pooler)
    return network


def _check_changes(changes: Mapping[str, Any], fields: Mapping[str, Any], config: Config) -> None:
    if unknown := changes.keys() - config.read - fields.keys():
        raise ArgumentError(f"from_pretrained: this model's config has no field {min(unknown)!r}")


def _warn_of_misspellings(given: Mapping[str, Any], read: set[str]) -> None:
    """A config may have fields that nothing reads, so only those like an absent one count."""
    absent = read - given.keys()
    for name in sorted(map(str, given.keys() - read - {"_num_labels"})):
        if meant := get_close_matches(name, absent, 1, cutoff=0.85):
            message = f"from_config: the field {name} has no effect; did you mean {meant[0]}?"
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def _usual_name(name: str, family: type[Pretrained]) -> str:
    for old, new in _OLD_ENDINGS.items():
        if name.endswith(old):
            name = name.removesuffix(old) + new
    return name.removeprefix(f"{family.trunk_prefix}.")


def _fill(network: Pretrained, arrays: Arrays, keeps_head: bool, other_heads: bool) -> None:
    """An array at a time, so that a large model is not in memory twice.

    With `other_heads`, whatever the file has outside the trunk may go unused.
    """
    trunk, head = network.places()
    due = trunk | head if keeps_head else dict(trunk)
    if not keeps_head and "pooler.dense.weight" not in arrays:
        due = {name: place for name, place in due.items() if not name.startswith("pooler.")}
    ties = {second: first for second, first in network.ties().items() if first in due}
    given = {name: due[ties.get(name, name)] for name in arrays if ties.get(name, name) in due}
    filled = {place.tensor for place in given.values()}
    missing = {name: place for name, place in due.items() if place.tensor not in filled}
    parts = {name.partition(".")[0] for name in trunk}

    def is_spare(name: str) -> bool:
        is_outside = name.partition(".")[0] not in parts
        return name not in given and bool(_SPARE.fullmatch(name) or (other_heads and is_outside))

    shapes = {name: shape for name, shape in arrays.shapes.items() if not is_spare(name)}
    unfit = f"the weights in {arrays.path} do not fit their config"
    if problems := misfits(given, missing, shapes, strict=True):
        raise DataError(f"{unfit}: {'; '.join(problems)}")
    for second, first in ties.items():
        both = second in arrays and first in arrays
        if both and not np.array_equal(arrays[second], arrays[first], equal_nan=True):
            raise DataError(
                f"{unfit}: {second} and {first} differ, but tie_word_embeddings is true"
            )
    for name, place in given.items():
        _copy(arrays, name, place)
    if network.head_kind == LANGUAGE_MODEL and head and not keeps_head:
        message = f"{arrays.path} has no language model's head, so it is new and untrained"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _copy(arrays: Arrays, name: str, place: Place) -> None:
    if (array := arrays[name]).dtype.kind != "f":
        raise DataError(
            f"cannot load {arrays.path}: its {name} is {array.dtype}, and quantised weights are"
            " not implemented"
        )
    place.tensor.copy_from(place.turned(array))

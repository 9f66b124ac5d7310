"""Where weights come from: arrays, a file, a folder, or a model on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar, cast

from singa._runtime.extras import require
from singa.errors import ArgumentError, DataError
from singa.model import safetensors_file
from singa.model.safetensors_file import Arrays, Selection
from singa.model.weights import wrappers

Location = str | os.PathLike[str]
Source = Location | Mapping[str, Any]
Named = TypeVar("Named", Arrays, Mapping[str, Any])

WEIGHTS, CONFIG = "model.safetensors", "config.json"
_INDEX = f"{WEIGHTS}.index.json"
_LARGEST_JSON = 64 << 20
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)
_FILE_ENDINGS = ".safetensors", ".bin", ".ckpt", ".json", ".npz", ".onnx", ".pt", ".pth", ".zip"


class Files:
    """A model's files: those in a folder, beside a file of weights, or under a name on the Hub.

    What is on the disk comes first, and a mistyped file name is not sent to the Hub.
    """

    def __init__(self, source: Location) -> None:
        path = os.path.expanduser(source)
        self._weights: str | None
        self._folder, self._weights = (path, None) if os.path.isdir(path) else os.path.split(path)
        self._hub_name = None
        if isinstance(source, str) and not os.path.lexists(path):
            if not path.lower().endswith(_FILE_ENDINGS):
                self._hub_name = _HUB_NAME.fullmatch(source)
            if self._hub_name:
                self._weights = None

    def path(self, name: str) -> str:
        """Of that file on the disk, where it may be absent."""
        if self._hub_name is None:
            return os.path.join(self._folder, name)
        hub = require("huggingface_hub", "finetune")
        repository, revision = self._hub_name.groups()
        try:
            return str(hub.hf_hub_download(repository, name, revision=revision))
        except Exception as error:  # Its errors, and those of its HTTP client, share no other base.
            raise DataError(
                f"{repository} is not a file here, and Hugging Face gave no {name} for that name:"
                f" {' '.join(str(error).split())}"
            ) from error

    @contextmanager
    def weights(self) -> Iterator[Arrays]:
        """From one file, or else from the shards that an index lists."""
        with ExitStack() as stack:
            path = self.path(self._weights) if self._weights else self._weights_or_index()
            if path.endswith(".index.json"):
                yield self._shards(path, stack)
            else:
                yield stack.enter_context(safetensors_file.opened(path))

    def _weights_or_index(self) -> str:
        if self._hub_name is None:
            whole, index = self.path(WEIGHTS), self.path(_INDEX)
            return index if os.path.exists(index) and not os.path.exists(whole) else whole
        try:
            return self.path(WEIGHTS)
        except DataError as error:
            absent = require("huggingface_hub.errors", "finetune").EntryNotFoundError
            if isinstance(error.__cause__, absent):
                with suppress(DataError):
                    return self.path(_INDEX)
            raise

    def _shards(self, index: str, stack: ExitStack) -> Arrays:
        shard_of = read_json(index).get("weight_map")
        if not isinstance(shard_of, dict):
            raise DataError(f"cannot load {index}: it has no weight_map")
        shards: dict[str, Arrays] = {}
        for name, shard in shard_of.items():
            if not isinstance(shard, str) or os.path.basename(shard) != shard:
                raise DataError(f"cannot load {index}: {shard!r:.80} is no file beside it")
            if shard not in shards:
                shards[shard] = stack.enter_context(safetensors_file.opened(self.path(shard)))
            if name not in shards[shard]:
                raise DataError(f"cannot load {index}: {shard} lacks {name}")
        return Selection(index, {name: (shards[shard], name) for name, shard in shard_of.items()})


def read_json(path: str) -> dict[str, Any]:
    if not os.path.isfile(path):
        raise DataError(f"cannot load {path}: there is no such file")
    if os.path.getsize(path) > _LARGEST_JSON:
        raise DataError(f"cannot load {path}: it is larger than {_LARGEST_JSON >> 20} MiB")
    try:
        with open(path, "rb") as file:
            content = json.load(file)
    except (OSError, RecursionError, ValueError) as error:
        raise DataError(f"cannot load {path}: {error}") from None
    if not isinstance(content, dict):
        raise DataError(f"cannot load {path}: it is no JSON object")
    return content


@contextmanager
def arrays_of(source: Source) -> Iterator[Mapping[str, Any]]:
    if isinstance(source, Mapping):
        yield source
    elif isinstance(source, str | os.PathLike):
        with Files(source).weights() as arrays:
            yield arrays
    else:
        raise ArgumentError(
            "weights must be a file, a Hugging Face name such as 'timm/resnet18.a1_in1k'"
            f" or a dict of arrays, not {source!r:.80}"
        )


def renamed(arrays: Named, rename: Callable[[str], str]) -> Named:
    """The same arrays, of which none is read."""
    old: dict[str, str] = {}
    for name in arrays:
        if (other := old.setdefault(rename(str(name)), name)) != name:
            raise DataError(f"the weights have both {other} and {name}, which name one tensor")
    if isinstance(arrays, Arrays):
        return Selection(arrays.path, {new: (arrays, name) for new, name in old.items()})
    return cast(Named, {new: arrays[name] for new, name in old.items()})


def unwrapped(arrays: Named) -> Named:
    """Without a prefix such as `module.` on all the names."""
    prefix = wrappers(arrays)[-1]
    return renamed(arrays, lambda name: name.removeprefix(prefix))

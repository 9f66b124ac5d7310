"""Where weights come from: arrays, a file, a folder, or a model on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from singa._runtime.extras import require
from singa.errors import ArgumentError, DataError
from singa.model import safetensors_file

Source = str | os.PathLike[str] | Mapping[str, Any]

_FILE = "model.safetensors"
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)
_FILE_ENDINGS = ".safetensors", ".bin", ".ckpt", ".npz", ".onnx", ".pt", ".pth", ".zip"


@contextmanager
def arrays_of(source: Source) -> Iterator[Mapping[str, Any]]:
    if isinstance(source, Mapping):
        yield source
    elif isinstance(source, str | os.PathLike):
        with safetensors_file.opened(_locate(source)) as arrays:
            yield arrays
    else:
        raise ArgumentError(
            "weights must be a file, a Hugging Face name such as 'timm/resnet18.a1_in1k'"
            f" or a dict of arrays, not {source!r:.80}"
        )


def _locate(source: str | os.PathLike[str]) -> str:
    """What is on the disk comes first, and a mistyped file name is not sent to the Hub."""
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        return os.path.join(path, _FILE)
    if os.path.lexists(path) or not isinstance(source, str) or path.lower().endswith(_FILE_ENDINGS):
        return path
    name = _HUB_NAME.fullmatch(source)
    return _download(name[1], name[2]) if name else path


def _download(repository: str, revision: str | None) -> str:
    hub = require("huggingface_hub", "finetune")
    try:
        return str(hub.hf_hub_download(repository, _FILE, revision=revision))
    except Exception as error:  # Its errors, and those of its HTTP client, share no other base.
        raise DataError(
            f"{repository} is not a file here, and Hugging Face gave no {_FILE} for that name:"
            f" {' '.join(str(error).split())}"
        ) from error

"""CIFAR-10 and CIFAR-100, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."""

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from singa.datasets.download import fetch, make_folder, unpack
from singa.datasets.files import read_file, read_members, reading
from singa.datasets.unpickle import unpickle
from singa.errors import DataError

DOWNLOAD_FOLDER = Path("/tmp")  # Where SINGA's current scripts look. Its classic ones look in ".".
MIRRORS = ("https://www.cs.toronto.edu/~kriz/", "https://dataset.bj.bcebos.com/cifar/")

_IMAGE = 3, 32, 32
_PIXELS = math.prod(_IMAGE)

_Batch = tuple[NDArray[Any], NDArray[Any]]


class Cifar(NamedTuple):
    """Images are (N, 3, 32, 32), from 0 to 255. Labels are (N,)."""

    train_images: NDArray[np.uint8]
    train_labels: NDArray[np.int32]
    test_images: NDArray[np.uint8]
    test_labels: NDArray[np.int32]
    path: Path


class Archive(NamedTuple):
    """The Python version, as its authors publish it."""

    size: int
    md5: str

    def is_in(self, path: Path) -> bool:
        try:
            return hashlib.md5(read_file(path), usedforsecurity=False).hexdigest() == self.md5
        except DataError:
            return False


class Edition(NamedTuple):
    classes: int
    batches: tuple[str, ...]  # The last is for testing. The binary version adds ".bin" to each.
    meta: str
    folders: tuple[str, str]  # Of the Python and the binary version.
    label_key: str
    label_bytes: int  # At the start of a binary record. The last is the class.
    archive: Archive

    @property
    def name(self) -> str:
        return f"cifar-{self.classes}"

    @property
    def files(self) -> list[str]:
        return [batch + ending for ending in ("", ".bin") for batch in self.batches]


CIFAR10 = Edition(
    classes=10,
    batches=(*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"),
    meta="batches.meta",
    folders=("cifar-10-batches-py", "cifar-10-batches-bin"),
    label_key="labels",
    label_bytes=1,
    archive=Archive(170_000_000, "c58f30108f718f92721af3b95e74349a"),
)
CIFAR100 = Edition(
    classes=100,
    batches=("train", "test"),
    meta="meta",
    folders=("cifar-100-python", "cifar-100-binary"),
    label_key="fine_labels",
    label_bytes=2,
    archive=Archive(170_000_000, "eb9058c3a382ffc7106e4002c42a8d85"),
)


def load_cifar10(path: str | os.PathLike[str] | None = None) -> Cifar:
    """From an archive, a folder of batches, or a folder with either. By default "." or /tmp."""
    return _load(CIFAR10, path)


def load_cifar100(path: str | os.PathLike[str] | None = None) -> Cifar:
    """As `load_cifar10`, with the 100 fine labels."""
    return _load(CIFAR100, path)


def download_cifar10(
    folder: str | os.PathLike[str] = DOWNLOAD_FOLDER,
    mirrors: Sequence[str] = MIRRORS,
    report: Callable[[str], None] = print,
) -> None:
    """Fetch the archive unless `folder` has it, and unpack it there for SINGA's own scripts."""
    _download(CIFAR10, folder, mirrors, report)


def download_cifar100(
    folder: str | os.PathLike[str] = DOWNLOAD_FOLDER,
    mirrors: Sequence[str] = MIRRORS,
    report: Callable[[str], None] = print,
) -> None:
    """As `download_cifar10`."""
    _download(CIFAR100, folder, mirrors, report)


def _download(
    edition: Edition,
    folder: str | os.PathLike[str],
    mirrors: Sequence[str],
    report: Callable[[str], None],
) -> None:
    archive = make_folder(folder) / f"{edition.name}-python.tar.gz"
    fetch(archive, edition.archive, mirrors, report)
    files = read_members(archive, [*edition.batches, edition.meta])
    unpack(archive.with_name(edition.folders[0]), files)


def _load(edition: Edition, given: str | os.PathLike[str] | None) -> Cifar:
    path = _find(edition, given)
    if path.is_dir():
        present = filter(os.path.isfile, (path / name for name in edition.files))
        files = {each.name: read_file(each) for each in present}
    else:
        files = read_members(path, edition.files)
    binary = any(name.endswith(".bin") for name in files) and edition.batches[0] not in files
    ending, parse = (".bin", _binary_batch) if binary else ("", _python_batch)
    batches = []
    for name in (batch + ending for batch in edition.batches):
        if name not in files:
            raise DataError(f"cannot read {edition.name.upper()}: {path} has no {name}")
        with reading(path / name):
            batches.append(_checked(*parse(files.pop(name), edition), edition.classes))
    return Cifar(*_joined(batches[:-1]), *_joined(batches[-1:]), path)


def _find(edition: Edition, given: str | os.PathLike[str] | None) -> Path:
    places = [Path.cwd(), DOWNLOAD_FOLDER] if given is None else [Path(given).expanduser()]
    stems = f"{edition.name}-python", f"{edition.name}-binary"
    for place in places:
        if os.path.isfile(place):
            return place
        # Some unpackers make a folder of the archive's name. Folders are quicker, so come first.
        folders = [place / outer / inner for outer in ("", *stems) for inner in edition.folders]
        for folder in folders if given is None else [*folders, place]:
            if any(os.path.isfile(folder / name) for name in edition.files):
                return folder
        archives = (place / (stem + ending) for stem in stems for ending in (".tar.gz", ".tar"))
        if archive := next(filter(os.path.isfile, archives), None):
            return archive
    advice = "run download_cifar10.py" if edition is CIFAR10 else "call download_cifar100"
    raise DataError(
        f"cannot read {edition.name.upper()}: there is no {edition.folders[0]} or"
        f" {stems[0]}.tar.gz in {' or '.join(map(str, places))}; {advice}"
    )


def _binary_batch(data: bytes, edition: Edition) -> _Batch:
    length = edition.label_bytes + _PIXELS
    if len(data) % length:
        raise DataError(f"it is truncated: {len(data)} bytes are not whole records of {length}")
    records = np.frombuffer(data, np.uint8).reshape(-1, length)
    return records[:, edition.label_bytes :], records[:, edition.label_bytes - 1]


def _python_batch(data: bytes, edition: Edition) -> _Batch:
    batch, key = unpickle(data), edition.label_key
    if not isinstance(batch, dict):
        raise DataError(f"it holds a {type(batch).__name__}, not a dict")
    images, labels = (batch.get(each, batch.get(each.encode())) for each in ("data", key))
    if not isinstance(images, np.ndarray):
        raise DataError("it has no array under 'data'")
    if isinstance(labels, list | tuple) and all(isinstance(each, int) for each in labels):
        labels = np.array(labels)
    if not isinstance(labels, np.ndarray):
        raise DataError(f"it has no list of integers under {key!r}")
    return images, labels


def _checked(images: NDArray[Any], labels: NDArray[Any], classes: int) -> _Batch:
    if images.dtype != np.uint8 or images.shape[1:] != (_PIXELS,):
        raise DataError(f"it holds {images.dtype} {images.shape}, not rows of {_PIXELS} bytes")
    if not len(images):
        raise DataError("it holds no images")
    if labels.dtype.kind not in "iu" or labels.shape != (len(images),):
        raise DataError(f"it has {labels.dtype} {labels.shape} labels for {len(images)} images")
    if (outside := (labels < 0) | (labels >= classes)).any():
        row = int(outside.argmax())
        raise DataError(f"label {labels[row]} of image {row} is not from 0 to {classes - 1}")
    return images, labels.astype(np.int32)


def _joined(batches: list[_Batch]) -> _Batch:
    images, labels = (np.concatenate(column) for column in zip(*batches, strict=True))
    return images.reshape(-1, *_IMAGE), labels

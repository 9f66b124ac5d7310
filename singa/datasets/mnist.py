"""MNIST, by Yann LeCun, Corinna Cortes and Christopher J. C. Burges."""

import gzip
import hashlib
import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from singa.datasets.download import fetch, make_folder
from singa.datasets.files import reading, unzipped
from singa.datasets.idx import read_idx
from singa.errors import DataError


class Content(NamedTuple):
    """Of the file once it is unpacked, which is the same however a mirror has packed it."""

    size: int
    sha256: str

    def is_in(self, path: Path) -> bool:
        """It must be gzipped, as SINGA's own scripts expect."""
        try:
            with reading(path), gzip.open(path) as file:
                return self.is_read_from(file)
        except DataError:
            return False

    def is_read_from(self, file: io.BufferedIOBase) -> bool:
        return hashlib.sha256(file.read(self.size + 1)).hexdigest() == self.sha256


SAMPLE_FOLDER = Path(__file__).resolve().parent / "mnist_sample"
DOWNLOAD_FOLDER = Path("/tmp")  # Where SINGA's own scripts look.
MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
FILES = {
    "train-images-idx3-ubyte": Content(
        47040016, "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db"
    ),
    "train-labels-idx1-ubyte": Content(
        60008, "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5"
    ),
    "t10k-images-idx3-ubyte": Content(
        7840016, "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7"
    ),
    "t10k-labels-idx1-ubyte": Content(
        10008, "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2"
    ),
}
CLASSES = 10


class Mnist(NamedTuple):
    """Images are (N, 1, 28, 28), from 0 to 1. Labels are (N,)."""

    train_images: NDArray[np.float32]
    train_labels: NDArray[np.int32]
    test_images: NDArray[np.float32]
    test_labels: NDArray[np.int32]
    folder: Path

    @property
    def is_sample(self) -> bool:
        return self.folder.resolve() == SAMPLE_FOLDER


def load_mnist(folder: str | os.PathLike[str] | None = None) -> Mnist:
    """The four files in `folder`. By default the downloaded ones, or if absent the sample."""
    if folder is None:
        downloaded = any(_find(DOWNLOAD_FOLDER, name) for name in FILES)
        folder = DOWNLOAD_FOLDER if downloaded else SAMPLE_FOLDER
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise DataError(f"cannot read MNIST: {folder} is not a folder")
    paths = []
    for name in FILES:
        if not (path := _find(folder, name)):
            raise DataError(f"cannot read MNIST: {folder} has no {name}.gz; run download_mnist.py")
        paths.append(path)
    return Mnist(*_read_split(*paths[:2]), *_read_split(*paths[2:]), folder)


def _find(folder: Path, name: str) -> Path | None:
    spellings = name, name.replace("-idx", ".idx")
    names = [spelling + ending for spelling in spellings for ending in (".gz", "")]
    # Some unpackers make a folder of each archive's name.
    paths = (Path(folder, inner, each) for inner in ("", *spellings) for each in names)
    return next(filter(os.path.isfile, paths), None)


def _read_split(images_at: Path, labels_at: Path) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    images, labels = read_idx(images_at), read_idx(labels_at)
    if images.dtype != np.uint8 or images.shape[1:] != (28, 28) or not len(images):
        raise DataError(f"{images_at} holds {images.dtype} {images.shape}, not 28x28 byte images")
    if labels.dtype.kind not in "iu" or labels.shape != (len(images),):
        raise DataError(
            f"{labels_at} holds {labels.dtype} {labels.shape},"
            f" not a label for each of the {len(images)} images in {images_at.name}"
        )
    if (outside := (labels < 0) | (labels >= CLASSES)).any():
        row = int(outside.argmax())
        raise DataError(f"{labels_at}: label {labels[row]} of image {row} is not a digit")
    return np.divide(images[:, None], 255, dtype=np.float32), labels.astype(np.int32)


def download_mnist(
    folder: str | os.PathLike[str] = DOWNLOAD_FOLDER,
    mirrors: Sequence[str] = MIRRORS,
    report: Callable[[str], None] = print,
) -> None:
    """Fetch the files that `folder` lacks or has damaged, each from the first mirror that works."""
    folder = make_folder(folder)
    for name, content in FILES.items():
        path = folder / f"{name}.gz"
        if _holds_other_data(path, content):
            raise DataError(f"{path} holds other data than MNIST's; move it or use another folder")
        fetch(path, content, mirrors, report)


def _holds_other_data(path: Path, content: Content) -> bool:
    """Fashion-MNIST, for one, has the same file names."""
    try:
        read_idx(path)
        with unzipped(path) as file:
            return not content.is_read_from(file)
    except DataError:
        return False

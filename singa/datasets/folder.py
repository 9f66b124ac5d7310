"""A folder that has a folder of images for each class."""

import copy
import os
import unicodedata
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa.datasets import images
from singa.datasets.files import reading
from singa.datasets.prefetch import prefetched, usual_workers
from singa.errors import ArgumentError, DataError
from singa.layer.arguments import at_least

_SYSTEM_NAMES = "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini"


class ImageFolder:
    """It acts as a uint8 array (N, 3, size, size), and decodes the images that are asked for.

    `classes` are the names of the folders in `root`, sorted, unless they are given: pass those of
    the training folder, so that another folder numbers them alike. `paths` and `labels` have an
    entry for each image, and `skipped` lists the other files that are not hidden.
    """

    dtype, ndim = np.dtype(np.uint8), 4

    def __init__(
        self, root: str | os.PathLike[str], size: int = 224, classes: Sequence[str] | None = None
    ) -> None:
        self.root, self.size = os.path.expanduser(root), at_least(1, "ImageFolder: size", size)
        images.pillow()
        self.skipped: list[str] = []
        by_class = self._by_class()
        if not any(by_class.values()):
            raise DataError(f"{self.root} has no images in folders, one for each class")
        self.classes = list(by_class) if classes is None else _checked(classes)
        numbers = {name: number for number, name in enumerate(self.classes)}
        for name, paths in by_class.items():
            if paths and name not in numbers:
                raise DataError(f"{self.root} has images of {name!r}, which is not a known class")
            if not paths and classes is None:
                raise DataError(f"{self.root} has no images of the class {name!r}")
        self.paths = [path for paths in by_class.values() for path in paths]
        self.labels = np.array([numbers[c] for c, paths in by_class.items() for _ in paths], "i")

    def _by_class(self) -> dict[str, list[str]]:
        by_class: dict[str, list[str]] = {}
        for path in listing(self.root):
            if os.path.isdir(path):
                paths = by_class.setdefault(_plain(os.path.basename(path)), [])
                paths += self._images_in(path, (os.path.realpath(self.root),))
            elif os.path.exists(path):
                self.skipped.append(path)
            else:
                raise DataError(f"cannot read {path}: it is a broken link")
        return by_class

    def _images_in(self, folder: str, above: tuple[str, ...]) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in above:  # A link that leads in a circle.
            return
        for path in listing(folder):
            if os.path.isdir(path):
                yield from self._images_in(path, (*above, real))
            elif not path.lower().endswith(images.EXTENSIONS):
                self.skipped.append(path)
            elif os.path.isfile(path):
                yield path
            else:  # Opening a pipe would never return.
                raise DataError(f"cannot read {path}: it is a broken link, or not a plain file")

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self), 3, self.size, self.size

    def __getitem__(self, index: int | slice | Sequence[int] | NDArray[Any]) -> NDArray[np.uint8]:
        if isinstance(index, int | np.integer):
            return images.read_square(self.paths[index], self.size)
        if isinstance(index, tuple):
            raise ArgumentError(f"ImageFolder: index only the images, as in [0][1], not {index!r}")
        numbers = np.arange(len(self))[index]
        decoded = np.empty((len(numbers), *self.shape[1:]), np.uint8)
        for row, number in enumerate(numbers):
            decoded[row] = images.read_square(self.paths[number], self.size)
        return decoded

    def problems(self, rank: int = 0, world_size: int = 1) -> list[str]:
        """Decode this rank's share of the images, and give the error of each that is unreadable."""

        def problem(path: str) -> str | None:
            try:
                images.read_square(path, self.size)
            except DataError as error:
                return str(error)
            return None

        rank = at_least(0, "ImageFolder.problems: rank", rank)
        ranks = at_least(rank + 1, "ImageFolder.problems: world_size", world_size)
        return list(filter(None, prefetched(problem, self.paths[rank::ranks], usual_workers())))

    def split(self, share: float, seed: int = 0) -> tuple["ImageFolder", "ImageFolder"]:
        """The rest, and a random `share` of each class. The rest has at least one of each."""
        if not (isinstance(share, Real) and 0 < share < 1):
            raise ArgumentError(f"ImageFolder.split: share must be between 0 and 1, not {share!r}")
        random = np.random.default_rng(at_least(0, "ImageFolder.split: seed", seed))
        taken = np.zeros(len(self), bool)
        for label in np.unique(self.labels):
            members = random.permutation(np.flatnonzero(self.labels == label))
            taken[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
        if not taken.any():
            raise DataError(f"{self.root} has one image of each class, so none can be set aside")
        return self._part(~taken), self._part(taken)

    def _part(self, chosen: NDArray[np.bool_]) -> "ImageFolder":
        part = copy.copy(self)
        part.paths = [self.paths[number] for number in np.flatnonzero(chosen)]
        part.labels = self.labels[chosen]
        return part


def listing(folder: str) -> list[str]:
    """What is not hidden or the system's, in an order that is the same on every host."""
    with reading(folder):
        names = os.listdir(folder)
    shown = (name for name in names if not name.startswith(".") and name not in _SYSTEM_NAMES)
    return [os.path.join(folder, name) for name in sorted(shown, key=lambda n: (_plain(n), n))]


def _plain(name: str) -> str:
    """Some systems store an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def _checked(classes: Sequence[str]) -> list[str]:
    names = [_plain(each) for each in classes if isinstance(each, str)]
    if isinstance(classes, str) or len(set(names)) != len(classes):
        raise ArgumentError(f"ImageFolder: classes must be distinct names, not {classes!r:.200}")
    return names

"""Batches of the images named in a list file, prepared in the background."""

from __future__ import annotations

import itertools
import os
import queue
import random
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from singa._io.deep_images import eight_bit
from singa.errors import ArgumentError, DataError

if TYPE_CHECKING:
    from PIL.Image import Image

Batch = tuple[NDArray[np.float32], NDArray[np.int32] | list[str]]

_POLL_SECONDS = 0.1

# Programs share one ImageTool between their transforms, so only one transform may run at a time.
_transforming = threading.Lock()


def _renew_lock() -> None:
    global _transforming
    _transforming = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


class _Sample(NamedTuple):
    path: str
    label: str
    line: int


class ImageBatchIter:
    """After `start()`, `next` gives (images, labels) for ever, and `end()` stops the worker thread.

    Each line of the list is `path<delimiter>label`. `image_transform(path)` returns a list of PIL
    images, which all get that label. The images come as float32 (batch, 3, height, width), RGB from
    0 to 255. The labels are int32, or strings if any in the list is not a whole number.

    What goes wrong in preparing a batch is raised by the `next` that would have returned it.
    """

    def __init__(
        self,
        img_list_file: str | os.PathLike[str],
        batch_size: int,
        image_transform: Callable[[str], Sequence[Image]],
        shuffle: bool = True,
        delimiter: str = " ",
        image_folder: str | os.PathLike[str] | None = None,
        capacity: int = 10,
    ) -> None:
        for name, count in ("batch_size", batch_size), ("capacity", capacity):
            if not isinstance(count, int | np.integer) or count < 1:
                raise ArgumentError(f"ImageBatchIter: {name} must be at least 1, not {count!r}")
        if not delimiter:
            raise ArgumentError("ImageBatchIter: the delimiter is empty")
        self.img_list_file = img_list_file
        self.batch_size = batch_size
        self.image_transform = image_transform
        self.shuffle = shuffle
        self.delimiter = delimiter
        self.image_folder = image_folder
        self._samples = _read_list(img_list_file, delimiter, os.fspath(image_folder or ""))
        self.num_samples = len(self._samples)
        worded = [each for each in self._samples if _as_int32(each.label) is None]
        self._numbered = not worded
        if 0 < 2 * len(worded) < self.num_samples:
            warnings.warn(
                f"all labels will be strings, since {worded[0].label!r}, the label of"
                f" {self._place(worded[0])}, is not a whole number as most are",
                stacklevel=2,
            )
        self._ready: queue.Queue[Batch | BaseException] = queue.Queue(capacity)
        self._stopping = threading.Event()
        self._shuffler = random.Random(random.getrandbits(64))
        self._worker: threading.Thread | None = None

    def start(self) -> None:
        """Begin a first pass, unless the worker is running."""
        if self._worker is None or not self._worker.is_alive():
            # Both are new, since a forked child may have inherited them locked.
            self._ready, self._stopping = queue.Queue(self._ready.maxsize), threading.Event()
            self._worker = threading.Thread(target=self.run, name="ImageBatchIter", daemon=True)
            self._worker.start()

    def end(self) -> None:
        """Stop, once the image in hand has been transformed."""
        worker, self._worker = self._worker, None
        if worker is not None and worker.is_alive():
            self._stopping.set()
            with suppress(queue.Empty):
                while True:
                    self._ready.get_nowait()  # The worker may be waiting for room.
            worker.join()

    def __iter__(self) -> ImageBatchIter:
        return self

    def __next__(self) -> Batch:
        while (worker := self._worker) is not None and worker.is_alive():
            try:
                result = self._ready.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(result, StopIteration):  # It would end the caller's loop in silence.
                raise RuntimeError("image_transform raised StopIteration") from result
            if isinstance(result, BaseException):
                raise result
            return result
        raise ArgumentError("ImageBatchIter: no worker is running in this process; call start()")

    def run(self) -> None:
        """The worker's loop. A sample's images may straddle two batches."""
        pending: list[tuple[NDArray[Any], _Sample]] = []
        for sample in self._passes():
            try:
                pending += [(pixels, sample) for pixels in self._load(sample)]
                while len(pending) >= self.batch_size and not self._stopping.is_set():
                    taken, pending = pending[: self.batch_size], pending[self.batch_size :]
                    self._ready.put(self._batch(taken))
            except BaseException as error:
                if sys.version_info >= (3, 11):
                    error.add_note(f"while loading {self._place(sample)}")
                self._ready.put(error)
            if self._stopping.is_set():
                return

    def _passes(self) -> Iterator[_Sample]:
        if not self.shuffle:
            yield from itertools.cycle(self._samples)
        while True:
            yield from self._shuffler.sample(self._samples, len(self._samples))

    def _load(self, sample: _Sample) -> list[NDArray[Any]]:
        with _transforming:
            images = self.image_transform(sample.path)
            listed = isinstance(images, Sequence) and len(images) > 0
            if not (listed and all(hasattr(image, "convert") for image in images)):
                raise ArgumentError(
                    f"image_transform must return a list of one or more PIL images, but gave"
                    f" {images!r:.80} for {self._place(sample)}"
                )
            try:
                coloured = [eight_bit(image).convert("RGB") for image in images]
            except DataError as error:
                raise DataError(f"cannot use {self._place(sample)}: {error}") from None
            return [np.asarray(image).transpose(2, 0, 1) for image in coloured]

    def _batch(self, taken: list[tuple[NDArray[Any], _Sample]]) -> Batch:
        first, first_sample = taken[0]
        images = np.empty((len(taken), *first.shape), np.float32)
        for index, (pixels, sample) in enumerate(taken):
            if pixels.shape != first.shape:
                raise DataError(
                    f"{self._place(sample)} is {pixels.shape[1:]} but {first_sample.path} is"
                    f" {first.shape[1:]}; image_transform must crop or resize them to one size"
                )
            images[index] = pixels
        labels = [sample.label for _, sample in taken]
        return images, np.array([*map(_as_int32, labels)], np.int32) if self._numbered else labels

    def _place(self, sample: _Sample) -> str:
        return f"{sample.path} (line {sample.line} of {self.img_list_file})"


def _read_list(path: str | os.PathLike[str], delimiter: str, folder: str) -> list[_Sample]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = [line.strip() for line in file]
    except OSError as error:
        raise DataError(f"cannot read the image list {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise DataError(f"the image list {path} is not UTF-8 text; save it as that") from None
    separator = re.compile(r"\s+" if delimiter == " " else re.escape(delimiter))
    samples = []
    for number, line in enumerate(lines, 1):
        while line.endswith(delimiter):  # Spreadsheets write their empty cells too.
            line = line.removesuffix(delimiter).rstrip()
        if line:
            sample = _split(line, number, separator, folder)
            if sample is None:
                raise DataError(
                    f"line {number} of {path} is not a path and a label with the delimiter"
                    f" {delimiter!r} between them: {line!r:.120}"
                )
            samples.append(sample)
    if not samples:
        raise DataError(f"the image list {path} names no image")
    return samples


def _split(line: str, number: int, separator: re.Pattern[str], folder: str) -> _Sample | None:
    """Both path and label may contain the delimiter: then the path is the one that exists."""
    readings = [
        _Sample(os.path.join(folder, name), label, number)
        for match in separator.finditer(line)
        if (name := _unquoted(line[: match.start()])) and (label := _unquoted(line[match.end() :]))
    ]
    if len(readings) > 1:
        existing = [each for each in readings if os.path.isfile(each.path)]
        numbered = [each for each in readings if _as_int32(each.label) is not None]
        readings = existing or numbered or readings
    return readings[0] if readings else None


def _unquoted(field: str) -> str:
    field = field.strip()
    return field[1:-1] if len(field) > 1 and field[0] == field[-1] == '"' else field


def _as_int32(label: str) -> int | None:
    try:
        number = float(label)
    except ValueError:
        return None
    whole = number.is_integer() and "_" not in label  # Python would read 1_2 as 12.
    return int(number) if whole and -(2**31) <= number < 2**31 else None

"""Batches of images, cropped, flipped, normalised and resized on the device that trains on them."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from singa import tensor
from singa.datasets.folder import ImageFolder
from singa.datasets.prefetch import prefetched, usual_workers
from singa.datasets.resize import Resize
from singa.device import Device, get_default_device
from singa.errors import ArgumentError
from singa.layer.arguments import at_least
from singa.tensor import Tensor

Array = NDArray[Any]


class _Packet(NamedTuple):
    """What travels to the device. Pixel (n, h, w, c) is at `rows[n, h] + columns[n, w, c]`."""

    pixels: Array  # The stored bytes, four to an int32, since no tensor type is narrower.
    rows: Array
    columns: Array
    labels: Array


class Batches:
    """Each iteration is an epoch of (float32 images, int32 labels), as new tensors on `device`.

    `images` are (N, C, H, W): bytes, which count as value / 255, or float32. They become
    (image - mean) / std, with one mean and std or one per channel, `size` pixels on a side.

    With a generator `random` the batches are for training: shuffled, and all of full size. Each
    image is mirrored outwards by `padding`, cropped at an offset below 2 * padding, and with
    `flip` flipped half of the time. Without one, every image comes once, in order.

    `workers` threads decode or gather the next batches meanwhile, and the host never waits for
    the device.
    """

    def __init__(
        self,
        images: Array | ImageFolder,
        labels: Array,
        batch_size: int,
        device: Device | None = None,
        *,
        random: np.random.Generator | None = None,
        padding: int = 4,
        flip: bool = True,
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
        size: int | None = None,
        workers: int | None = None,
    ) -> None:
        self._images = images if isinstance(images, ImageFolder) else np.asarray(images)
        self._labels = np.asarray(labels)
        _check_data(self._images, self._labels)
        self._batch_size = at_least(1, "Batches: batch_size", batch_size)
        self._padding = at_least(0, "Batches: padding", padding)
        if random is not None and not isinstance(random, np.random.Generator):
            raise ArgumentError(f"Batches: random must be a numpy.random.Generator, not {random!r}")
        self._random, self._flip = random, flip
        self._device = device = device or get_default_device()
        channels, height, width = self._images.shape[1:]
        if min(self._batch_size, len(self._labels)) * channels * height * width >= 2**31:
            raise ArgumentError(f"Batches: {batch_size} such images are 2**31 values or more")

        means, stds = _per_channel("mean", mean, channels), _per_channel("std", std, channels)
        if not (stds > 0).all():
            raise ArgumentError(f"Batches: std must be positive, not {std!r}")
        unit = 255 if self._images.dtype == np.uint8 else 1
        # Repeated for a whole row, as NumPy is slow over a last axis of three.
        self._scale = tensor.from_numpy(np.tile(1 / (unit * stds), width), device).data
        self._shift = tensor.from_numpy(np.tile(-means / stds, width), device).data

        workers = self._usual_workers() if workers is None else workers
        self._workers = at_least(0, "Batches: workers", workers)

        self._sides = (height, width) if size is None else (at_least(1, "Batches: size", size),) * 2
        self._down, self._across = (
            None if old == new else Resize(old, new, device)
            for old, new in zip((height, width), self._sides, strict=True)
        )

    def __len__(self) -> int:
        whole, rest = divmod(len(self._labels), self._batch_size)
        return whole + (rest > 0 and self._random is None)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        plan, step = self._plan(self._random), self._batch_size
        yield from self._batches([plan[:, i * step : (i + 1) * step] for i in range(len(self))])

    def _batches(self, parts: list[Array]) -> Generator[tuple[Tensor, Tensor], None, None]:
        with closing(prefetched(self._pack, parts, self._workers)) as packets:
            for packet in packets:
                yield self._unpack(packet), tensor.from_numpy(packet.labels, self._device)

    def _usual_workers(self) -> int:
        if isinstance(self._images, ImageFolder):
            return usual_workers()
        # On the host a thread that only gathers would take a core from training.
        return int(self._device.id() != self._device.host().id())

    def _plan(self, random: np.random.Generator | None) -> Array:
        """Each image's number, top, left and flip: drawn at once, so no thread's timing counts."""
        plan = np.zeros((4, count := len(self._labels)), np.int32)
        plan[0] = np.arange(count) if random is None else random.permutation(count)
        if random is not None and self._padding:
            plan[1:3] = random.integers(-self._padding, self._padding, (2, count))
        if random is not None and self._flip:
            plan[3] = random.integers(2, size=count)
        return plan

    def _pack(self, part: Array) -> _Packet:
        numbers, tops, lefts, flips = part
        channels, height, width = self._images.shape[1:]
        chosen = self._images[numbers].reshape(-1)
        pixels = np.zeros(math.ceil(chosen.nbytes / 4), np.int32)
        pixels.view(chosen.dtype)[: chosen.size] = chosen
        starts = np.arange(len(numbers))[:, None] * (channels * height * width)
        rows = starts + _mirrored(tops, height) * width
        columns = _mirrored(lefts, width)
        columns = np.where(flips[:, None], columns[:, ::-1], columns)
        columns = columns[:, :, None] + np.arange(channels) * (height * width)
        return _Packet(
            pixels, rows.astype(np.int32), columns.astype(np.int32), self._labels[numbers]
        )

    def _unpack(self, packet: _Packet) -> Tensor:
        count, (channels, height, width) = len(packet.labels), self._images.shape[1:]
        pixels, rows, columns = (tensor.from_numpy(each, self._device).data for each in packet[:3])
        places = rows.read().reshape(count, height, 1) + columns.read().reshape(count, 1, -1)
        values = pixels.read().view(self._images.dtype).take(places).astype(np.float32, copy=False)
        values *= self._scale.read()
        values += self._shift.read()
        if self._across:
            values = self._across(values.reshape(count * height, width, channels))
        if self._down:
            values = self._down(values.reshape(count, height, -1))
        images = self._device.backend.result((count, channels, *self._sides))
        images.write().transpose(0, 2, 3, 1)[...] = values.reshape(count, *self._sides, channels)
        return tensor.from_raw_tensor(images)


def _mirrored(offsets: Array, length: int) -> Array:
    """For each offset, `length` positions from it, turned back at the edges."""
    positions = (offsets[:, None] + np.arange(length)) % (2 * length)
    inside: Array = np.minimum(positions, 2 * length - 1 - positions)
    return inside


def _check_data(images: Array | ImageFolder, labels: Array) -> None:
    if images.ndim != 4 or 0 in images.shape[1:] or images.dtype not in (np.uint8, np.float32):
        raise ArgumentError(
            "Batches: images must be uint8 or float32 of shape (N, C, H, W),"
            f" not {images.dtype} {images.shape}"
        )
    if labels.dtype.kind not in "iu" or labels.shape != (len(images),):
        raise ArgumentError(
            f"Batches: labels must be {len(images)} integers, not {labels.dtype} {labels.shape}"
        )


def _per_channel(name: str, given: ArrayLike, channels: int) -> Array:
    values = np.ravel(given)
    if values.dtype.kind not in "iuf" or len(values) not in (1, channels):
        raise ArgumentError(f"Batches: {name} must be one number or {channels}, not {given!r}")
    return np.broadcast_to(values.astype(np.float64), channels)

import threading
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.devices import require_module

from singa import device, tensor
from singa.backend.cpu.backend import NumpyBackend
from singa.datasets import Batches
from singa.errors import ArgumentError


def pictures(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def numbered(images, *args, seed=None, **options):
    """Each image's label is its number."""
    random = None if seed is None else np.random.default_rng(seed)
    return Batches(images, np.arange(len(images)), *args, random=random, **options)


def epoch(batches):
    held = list(batches)  # A later batch must not overwrite an earlier one.
    return [np.concatenate([tensor.to_numpy(batch[part]) for batch in held]) for part in (0, 1)]


@pytest.mark.parametrize("floats", [False, True])
def test_evaluation_gives_every_image_once_normalised(dev, floats):
    images, mean, std = pictures(7, 3, 5, 3), np.array([0.5, 0.4, 0.1]), np.array([0.2, 0.3, 1.0])
    given = np.float32(images / 255) if floats else images
    batches = numbered(given, 3, dev, mean=mean, std=std)
    got, labels = epoch(batches)
    assert (len(batches), labels.tolist()) == (3, list(range(7)))
    assert_allclose(got, (images / 255 - mean[:, None, None]) / std[:, None, None], atol=1e-6)


def test_batches_are_on_the_device_as_the_kernels_want_them(dev):
    images, labels = next(iter(numbered(pictures(4, 3, 6, 6), 2, dev, size=8)))
    assert (images.device, images.dtype, images.shape) == (dev, tensor.float32, (2, 3, 8, 8))
    assert images.data.strides == (192, 1, 24, 3)
    assert (labels.device, labels.dtype, labels.shape) == (dev, tensor.int32, (2,))


def test_training_shuffles_anew_and_drops_the_remainder(dev):
    images = pictures(23, 2, 3, 3)
    batches = numbered(images, 5, dev, seed=0, padding=0, flip=False)
    (got, first), (_, second) = epoch(batches), epoch(batches)
    assert len(batches) == 4 and len(set(first)) == len(first) == 20
    assert first.tolist() not in (sorted(first), second.tolist())
    assert_allclose(got, images[first] / 255, atol=1e-6)


@pytest.mark.parametrize(("padding", "height", "width"), [(4, 12, 10), (1, 5, 4)])
def test_augmentation_is_a_mirrored_crop_and_a_flip(dev, padding, height, width):
    image = np.float32(pictures(3, height, width))
    padded = np.pad(image, ((0, 0), (padding,) * 2, (padding,) * 2), "symmetric")
    possible = {
        padded[:, top : top + height, left : left + width][..., ::step].tobytes(): step
        for top in range(2 * padding)
        for left in range(2 * padding)
        for step in (1, -1)
    }
    got, _ = epoch(numbered(np.stack([image] * 2000), 1000, dev, seed=0, padding=padding))
    assert {each.tobytes() for each in got} == set(possible)
    assert 900 < Counter(possible[each.tobytes()] for each in got)[-1] < 1100


@pytest.mark.parametrize(
    ("height", "width", "size"),
    [(32, 32, 224), (28, 28, 299), (9, 5, 11), (8, 3, 8), (1, 1, 4), (32, 32, 13), (20, 4, 5)],
)
def test_resizing_matches_pillow(dev, height, width, size):
    image = require_module("PIL.Image")
    images = pictures(2, 3, height, width)
    got, _ = epoch(numbered(images, 2, dev, size=size))
    for place in np.ndindex(2, 3):
        channel = image.fromarray(np.float32(images[place] / 255))
        assert_allclose(got[place], channel.resize((size, size), image.BILINEAR), atol=1e-6)


def test_a_seed_gives_the_same_batches_on_every_device(dev):
    images = pictures(12, 3, 8, 8)
    ours, host = (epoch(numbered(images, 4, each, seed=5, size=12)) for each in (dev, None))
    assert_allclose(ours[0], host[0], atol=1e-6)
    assert_array_equal(ours[1], host[1])


def test_the_host_never_waits_for_the_device(dev, monkeypatch):
    for name in "download", "synchronize":
        monkeypatch.setattr(dev.backend, name, lambda *_: pytest.fail("the host waited"))
    assert len(list(numbered(pictures(6, 3, 4, 4), 2, dev, seed=0, size=7))) == 3


def test_a_rank_with_no_images_has_no_batches(dev):
    assert list(numbered(pictures(0, 3, 4, 4), 2, dev)) == []


def test_off_the_host_the_next_batch_is_gathered_unasked(monkeypatch):
    images, gathered, pack = pictures(8, 1, 4, 4), threading.Semaphore(0), Batches._pack
    monkeypatch.setattr(Batches, "_pack", lambda *args: (pack(*args), gathered.release())[0])
    batches = iter(numbered(images, 2, device.Device(0, NumpyBackend)))
    assert tensor.to_numpy(next(batches)[1]).tolist() == [0, 1]
    assert gathered.acquire(timeout=30) and gathered.acquire(timeout=30)
    assert tensor.to_numpy(next(batches)[1]).tolist() == [2, 3]
    batches.close()
    assert not [each for each in threading.enumerate() if "singa-batches" in each.name]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"images": pictures(4, 8, 8)}, r"\(N, C, H, W\), not uint8 \(4, 8, 8\)"),
        ({"images": np.zeros((4, 3, 8, 8))}, "uint8 or float32 .* not float64"),
        ({"labels": np.arange(3)}, r"4 integers, not int64 \(3,\)"),
        ({"labels": np.zeros(4)}, "4 integers, not float64"),
        ({"batch_size": 0}, "batch_size must be an integer of at least 1"),
        ({"batch_size": 2.5}, "batch_size must be an integer"),
        ({"size": 0}, "size must be an integer of at least 1"),
        ({"padding": -1}, "padding must be an integer of at least 0"),
        ({"mean": (0, 0)}, "mean must be one number or 3"),
        ({"std": (1, 0, 1)}, "std must be positive"),
        ({"random": 0}, "random must be a numpy.random.Generator"),
        ({"device": "cuda"}, "not a device"),
        (
            {"images": np.broadcast_to(np.uint8(0), (4, 1, 2**15, 2**15))},
            r"2\*\*31 values or more",
        ),
    ],
)
def test_bad_arguments(change, problem):
    good = {"images": pictures(4, 3, 8, 8), "labels": np.arange(4), "batch_size": 2}
    with pytest.raises(ArgumentError, match=problem):
        Batches(**good | change)

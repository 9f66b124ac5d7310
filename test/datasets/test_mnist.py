import gzip

import numpy as np
import pytest

from singa.datasets import load_mnist
from singa.errors import DataError

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.fixture
def save(digits, idx):
    def write(folder, spell="{}.gz".format):
        for name, array in digits.items():
            path = folder / spell(name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(gzip.compress(idx(array)) if path.suffix == ".gz" else idx(array))
        return folder

    return write


@pytest.mark.parametrize("dotted", [False, True])
@pytest.mark.parametrize("pattern", ["{0}.gz", "{0}", "{0}/{0}"])
def test_every_usual_spelling_is_found(tmp_path, save, digits, pattern, dotted):
    save(tmp_path, lambda name: pattern.format(name.replace("-idx", ".idx") if dotted else name))
    data = load_mnist(str(tmp_path))
    expected = digits[IMAGES][:, None] / np.float32(255)
    np.testing.assert_array_equal(data.train_images, expected, strict=True)
    np.testing.assert_array_equal(data.train_labels, np.int32([3, 9, 0]), strict=True)
    assert data.test_images.shape == (2, 1, 28, 28)
    assert data.test_labels.tolist() == [7, 1]


def test_without_a_download_the_sample_serves():
    data = load_mnist()
    assert data.is_sample
    assert (len(data.train_images), len(data.test_images)) == (5000, 1000)
    assert data.train_labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.test_labels[:5].tolist() == [7, 2, 1, 0, 4]


def test_a_download_comes_before_the_sample(downloads, save):
    save(downloads)
    data = load_mnist()
    assert (data.folder, data.is_sample, len(data.train_labels)) == (downloads, False, 3)


def test_half_a_download_is_an_error_and_not_the_sample(downloads, save):
    (save(downloads) / f"{LABELS}.gz").unlink()
    with pytest.raises(DataError, match=f"has no {LABELS}.gz; run download_mnist.py"):
        load_mnist()


def test_a_given_folder_is_never_replaced(tmp_path, downloads, save):
    save(downloads)
    with pytest.raises(DataError, match=f"has no {IMAGES}.gz"):
        load_mnist(tmp_path)
    with pytest.raises(DataError, match="absent is not a folder"):
        load_mnist(tmp_path / "absent")


@pytest.mark.parametrize(
    ("name", "array", "problem"),
    [
        (IMAGES, np.uint8([3, 9, 0]), "not 28x28 byte images"),
        (IMAGES, np.zeros((3, 28, 28), np.float32), "not 28x28 byte images"),
        (IMAGES, np.zeros((0, 28, 28), np.uint8), "not 28x28 byte images"),
        (LABELS, np.uint8([3, 9]), "not a label for each of the 3 images"),
        (LABELS, np.uint8([3, 10, 0]), "label 10 of image 1 is not a digit"),
        (LABELS, np.int8([3, 9, -1]), "label -1 of image 2 is not a digit"),
    ],
)
def test_a_file_of_the_wrong_kind_is_named(tmp_path, save, digits, name, array, problem):
    digits[name] = array
    with pytest.raises(DataError, match=f"{name}.*{problem}"):
        load_mnist(save(tmp_path))

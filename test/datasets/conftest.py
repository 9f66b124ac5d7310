import gzip
import io
import struct
import tarfile

import numpy as np
import pytest

from singa.datasets import cifar, mnist


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    """Stands in for /tmp. The working folder is empty too."""
    for name in "downloads", "cwd":
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    for module in mnist, cifar:
        monkeypatch.setattr(module, "DOWNLOAD_FOLDER", tmp_path / "downloads")
    return tmp_path / "downloads"


@pytest.fixture
def idx():
    def encode(array):
        code = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}[array.dtype.str[1:]]
        header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
        return header + array.astype(array.dtype.newbyteorder(">")).tobytes()

    return encode


@pytest.fixture
def digits():
    """The arrays of a tiny MNIST, by file name."""
    images = np.random.default_rng(0).integers(256, size=(5, 28, 28), dtype=np.uint8)
    labels = np.array([3, 9, 0, 7, 1], np.uint8)
    return dict(zip(mnist.FILES, (images[:3], labels[:3], images[3:], labels[3:]), strict=True))


@pytest.fixture
def tar():
    def pack(members, compress=True):
        """Each member is a name with its bytes, or a header alone."""
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for member in members:
                if isinstance(member, tarfile.TarInfo):
                    archive.addfile(member)
                else:
                    header = tarfile.TarInfo(member[0])
                    header.size = len(member[1])
                    archive.addfile(header, io.BytesIO(member[1]))
        return gzip.compress(packed.getvalue(), 1) if compress else packed.getvalue()

    return pack

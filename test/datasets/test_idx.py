import gzip
import struct

import numpy as np
import pytest

from singa.datasets import read_idx
from singa.errors import DataError

TWO_BY_THREE = b"\0\0\x08\x02\0\0\0\x02\0\0\0\x03" + bytes([1, 2, 3, 4, 5, 255])


@pytest.fixture
def read(tmp_path):
    def write_and_read(data, name="file"):
        (tmp_path / name).write_bytes(data)
        return read_idx(tmp_path / name)

    return write_and_read


@pytest.mark.parametrize("name", ["file", "file.gz"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_content_and_not_name_says_whether_it_is_gzipped(read, name, pack):
    assert read(pack(TWO_BY_THREE), name).tolist() == [[1, 2, 3], [4, 5, 255]]


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "i4", "f4", "f8"])
def test_every_type_comes_in_native_order(read, idx, dtype):
    array = np.arange(-12, 12).astype(dtype).reshape(2, 3, 4)
    np.testing.assert_array_equal(read(idx(array)), array, strict=True)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_at_any_byte_is_noticed(read, pack):
    whole = pack(TWO_BY_THREE)
    for length in range(len(whole)):
        with pytest.raises(DataError, match=r"cannot read .*file: it is truncated"):
            read(whole[:length])


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"<html>Not Found</html>", "not an IDX file: it begins with b'<htm'"),
        (b"\0\0\x07\x01\0\0\0\0", "not an IDX file"),
        (b"\0\0\x08\x00", "not an IDX file"),
        (b"\0\0\x08\xff" + bytes(1020), "not an IDX file"),
        (TWO_BY_THREE + b"\0", r"more than the shape \(2, 3\)"),
        (gzip.compress(TWO_BY_THREE)[:-8] + bytes(8), "damaged"),
        (struct.pack(">3I", 0x802, 2**20, 2**20), "the limit is 16 GiB"),
        (struct.pack(">4I", 0x803, 0, 2**32 - 1, 2**32 - 1), "the limit is 16 GiB"),
        (struct.pack(">3I", 0x802, 2**17, 2**17), f"needs {2**34} bytes, not 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(read, data, problem):
    with pytest.raises(DataError, match=problem):
        read(data)


def test_a_path_that_is_no_file_is_named(tmp_path):
    with pytest.raises(DataError, match="absent: No such file"):
        read_idx(tmp_path / "absent")
    with pytest.raises(DataError, match="Is a directory"):
        read_idx(tmp_path)

import os
import pickle
import struct
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from singa.datasets import unpickle as module
from singa.datasets.unpickle import unpickle
from singa.errors import DataError

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)

# {"data": np.uint8([[0, 10, 200]]), "labels": [6]} in the opcodes that Python 2 uses.
PYTHON2 = {
    "protocol 0": b"(dp1\nS'data'\np2\ncnumpy.core.multiarray\n_reconstruct\np3\n(cnumpy\nndarray\n"
    b"p4\n(I0\ntS'b'\ntRp5\n(I1\n(L1L\nL3L\ntcnumpy\ndtype\np6\n(S'u1'\nI0\nI1\ntRp7\n"
    b"(I3\nS'|'\nNNNI-1\nI-1\nI0\ntbI00\nS'\\x00\\n\\xc8'\ntbsS'labels'\np8\n(lp9\nI6\nas.",
    "protocol 2": b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03"
    b"cnumpy\nndarray\nq\x04K\x00\x85U\x01b\x87Rq\x05(K\x01K\x01K\x03\x86cnumpy\ndtype\nq\x06"
    b"U\x02u1K\x00K\x01\x87Rq\x07(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    b"\x89T\x03\x00\x00\x00\x00\n\xc8tbU\x06labelsq\x08]q\x09K\x06au.",
}


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_plain_data(protocol):
    shared = [1, 2]
    value = {
        "numbers": [0, 255, 65535, -1, 2**40, 0.5, True, False, None, np.int64(7)],
        b"text": ("", "é", "x" * 300, b"", b"\xff" * 300),
        "tuples": [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)],
        "twice": {"a": shared, "b": shared},
    }
    assert unpickle(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_arrays(protocol):
    grid = np.arange(200, 206).reshape(2, 3)
    arrays = [grid, grid, grid.T, grid[:0], grid > 202, *map(grid.astype, ("u1", ">i2", "f4"))]
    for got, expected in zip(unpickle(pickle.dumps(arrays, protocol)), arrays, strict=True):
        assert_array_equal(got, expected)
        assert got.dtype.name == expected.dtype.name


@pytest.mark.parametrize("data", PYTHON2.values(), ids=PYTHON2)
def test_python_2(data):
    batch = unpickle(data)
    assert_array_equal(batch[b"data"], np.uint8([[0, 10, 200]]), strict=True)
    assert batch[b"labels"] == [6]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_pickle_runs_no_code(tmp_path, protocol):
    with pytest.raises(DataError, match=r"asks for '\w+\.mkdir'"):
        unpickle(pickle.dumps({"data": Call(os.mkdir, str(tmp_path / "trace"))}, protocol))
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (pickle.dumps(np.array([None])), "only numbers"),
        (pickle.dumps(np.zeros(1, "i4,O")), "only numbers"),
        (pickle.dumps(Call(np.ndarray, (1,), "O", b"A" * 8)), "damaged"),
        (pickle.dumps(Call(np.ndarray, (2**40,))), "damaged"),
        (pickle.dumps(Call(bytes, 2**40), 2), "damaged"),
        (pickle.dumps({1, 2}), "opcode EMPTY_SET"),
        (b"(icollections\nOrderedDict\n.", "opcode INST"),
        (b"\x96" + struct.pack("<Q", 2**50) + b".", "damaged"),
        (b"})" + b"\x85" * 200_000 + b"Ns.", "keys are not strings"),
        (PYTHON2["protocol 2"].replace(b"K\x03\x86", b"J\xff\xff\xff\x7f\x86"), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_refused(data, problem):
    with pytest.raises(DataError, match=problem):
        unpickle(data)


def test_a_huge_memo_index_takes_no_memory():
    assert unpickle(b"K\x07r\xff\xff\xff\xff.") == 7


def test_the_number_of_opcodes_is_limited(monkeypatch):
    monkeypatch.setattr(module, "MOST_OPCODES", 100)
    with pytest.raises(DataError, match="limit of 100 pickle opcodes"):
        unpickle(pickle.dumps([None] * 100))


@pytest.mark.parametrize("whole", [*PYTHON2.values(), pickle.dumps([np.eye(2)], 5)], ids=range(3))
def test_damage_raises_nothing_but_data_errors(whole):
    for length in range(len(whole)):
        with pytest.raises(DataError):
            unpickle(whole[:length])
    random = np.random.default_rng(0)
    for place, byte in random.integers((len(whole), 256), size=(3000, 2)):
        with suppress(DataError):  # Some changes leave a valid pickle.
            unpickle(whole[:place] + bytes([byte]) + whole[place + 1 :])

import errno
import os
import random
import struct
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support.arrays import assert_equal, normal

from singa import device, layer, tensor
from singa.errors import ArgumentError, DataError
from singa.snapshot import Snapshot

GOLDEN = Path(__file__).parent / "golden"
RECORDED = (GOLDEN / "params.bin").read_bytes()
NAMES = ["conv.W", "fc.W", "fc.b", "counts"]
RECORD_ENDS = [0x76, 0xCA, 0xFA, len(RECORDED)]

SIX = np.arange(6, dtype="<f4")
SHAPE, FLOATS = b"\x08\x02\x08\x03", b"\x22\x18" + SIX.tobytes()


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "params"


def arrays(prefix):
    return {name: tensor.to_numpy(t) for name, t in Snapshot(prefix, False).read().items()}


def read(prefix, content):
    path = prefix.with_suffix(".bin")
    path.unlink(missing_ok=True)  # Overwriting makes some file systems wait for the disk.
    path.write_bytes(content)
    return arrays(prefix)


def record(value, name=b"w"):
    key = b"sg\0\0" if name is None else b"sg\1\0" + struct.pack("<Q", len(name)) + name
    return key + struct.pack("<Q", len(value)) + value


def save(prefix, **values):
    writer = Snapshot(prefix, True)
    for name, value in values.items():
        writer.write(name, tensor.from_numpy(np.array([value])))
    return writer


def test_reads_what_singa_wrote_onto_the_host(dev):
    device.set_default_device(dev)
    found = Snapshot(str(GOLDEN / "params"), False).read()
    assert list(found) == NAMES
    with np.load(GOLDEN / "params_expected.npz") as expected:
        for name, t in found.items():
            assert t.device is device.create_cpu_device()
            np.testing.assert_array_equal(tensor.to_numpy(t), expected[name], strict=True)


@pytest.mark.parametrize("buffer_size", [0, 10])
def test_writes_singas_bytes_once_dropped(dev, prefix, buffer_size):
    writer = Snapshot(prefix, True, buffer_size)
    with np.load(GOLDEN / "params_expected.npz") as expected:
        for name in NAMES:
            writer.write(name, tensor.from_numpy(expected[name], dev))
    assert not os.listdir(prefix.parent)
    del writer
    written = {path.name: path.read_bytes() for path in prefix.parent.iterdir()}
    assert written == {name: (GOLDEN / name).read_bytes() for name in ("params.bin", "params.desc")}


def test_any_tensor_comes_back_as_it_was_when_written(prefix):
    extremes = [0, 127, 128, 2**14, 2**21 - 1, 2**28, 2**31 - 1, -1, -(2**31)]
    tensors = {
        "half": tensor.from_numpy(np.array([6e-8, 65504, np.inf, np.nan], "e")),
        "extremes": tensor.from_numpy(np.array(extremes)),
        "transposed": tensor.from_numpy(normal(2, 3, 200)).transpose((1, 2, 0)),
        "channels last": layer.Conv2d(3, 4, 2).W,
        "权重": tensor.Tensor((2, 0), dtype=tensor.int32),
        "no axes": tensor.Tensor(),
    }
    expected = {name: (t.shape, tensor.to_numpy(t)) for name, t in tensors.items()}
    with Snapshot(prefix, True) as writer:
        for name, t in tensors.items():
            writer.write(name, t)
            t.set_value(7)
    found = Snapshot(prefix, False).read()
    for name, (shape, values) in expected.items():
        assert found[name].shape == shape
        np.testing.assert_array_equal(tensor.to_numpy(found[name]), values, strict=True)


def test_a_name_cannot_forge_lines_of_the_description(prefix):
    name = "é\tdim: 9\nparameter name: \x1b[2J\u2028"
    save(prefix, **{name: 1.0})
    assert prefix.with_suffix(".desc").read_text("utf-8").splitlines()[1:] == [
        r"parameter name: é\tdim: 9\nparameter name: \x1b[2J\u2028"
        "\tdata type: 0\tdim: 1\tshape: 1"
    ]
    assert list(arrays(prefix)) == [name]


@pytest.mark.parametrize(
    "value",
    [
        pytest.param(SHAPE + FLOATS, id="no type or strides"),
        pytest.param(b"\x0a\x02\x02\x03\x1a\x02\x03\x01" + FLOATS, id="packed shape and strides"),
        pytest.param(SHAPE + b"".join(b"\x25" + each.tobytes() for each in SIX), id="unpacked"),
        pytest.param(SHAPE + b"\x25\0\0\0\0\x22\x14" + SIX[1:].tobytes(), id="in pieces"),
        pytest.param(FLOATS + b"\x10\x02" + SHAPE + b"\x10\0", id="reordered, the last type wins"),
        pytest.param(SHAPE + b"\x18\0" + FLOATS, id="a flag for strides"),
        pytest.param(
            SHAPE + b"\x18\x01\x18\x02\x22\x18" + SIX.reshape(2, 3).T.tobytes(), id="transposed"
        ),
        pytest.param(
            b"\x78\x81\x01\x7a\x02hi\x7d1234\xf9\x0112345678" + SHAPE + FLOATS, id="unknown fields"
        ),
        pytest.param(SHAPE + b"\x10\x04\x2a\x30" + SIX.astype("<f8").tobytes(), id="doubles"),
        pytest.param(SHAPE + b"\x10\x02" + b"\x30\0\x30\1\x30\2\x30\3\x30\4\x30\5", id="ints"),
    ],
)
def test_other_spellings_of_a_tensor(prefix, value):
    assert_equal(read(prefix, record(value))["w"], SIX.reshape(2, 3))


def test_strides_may_give_any_order_of_the_axes(prefix):
    value = b"\x0a\x04\x02\x01\x03\x04\x1a\x04\x01\x63\x08\x02\x22\x60"
    found = read(prefix, record(value + np.arange(24, dtype="<f4").tobytes()))["w"]
    assert_equal(found, np.fromfunction(lambda a, _, b, c: a + 8 * b + 2 * c, (2, 1, 3, 4)))


def test_records_without_names_go_by_position(prefix):
    unnamed = record(SHAPE + FLOATS, None)
    assert list(read(prefix, unnamed + record(SHAPE + FLOATS) + unnamed)) == ["0", "w", "2"]


def test_an_old_or_a_whole_file_name_is_found_and_nothing_is_written(prefix):
    prefix.with_suffix(".model").write_bytes(RECORDED)
    assert list(arrays(prefix)) == list(arrays(prefix.with_suffix(".model"))) == NAMES
    assert os.listdir(prefix.parent) == ["params.model"]
    with pytest.raises(DataError, match=r"no snapshot .*other\.bin or .*other\.model"):
        Snapshot(prefix.with_name("other"), False)


HUGE = struct.pack("<Q", 2**62)


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (b"PK\3\4" + bytes(30), "Model.load_states reads a zip"),
        (b"\x80\4cos\nsystem\n", "as no record of a snapshot does"),
        (b"sg\1\0" + HUGE, f"name declares {2**62} bytes"),
        (b"sg\0\0" + HUGE, f"value declares {2**62} bytes"),
        (record(SHAPE + FLOATS, b"\xff"), "name is not UTF-8"),
        (record(SHAPE + FLOATS, b"fc.b"), "'fc.b'.*the same name"),
        (record(b"\x08\xff\xff\xff\xff\x0f" + FLOATS), r"'w'.*\(4294967295,\) but holds 6"),
        (record(b"\x08\0" + b"\x08\xff\xff\xff\xff\x0f" * 3), "absurd shape"),
        (record(b"\x08\1" * 99), "99 axes"),
        (record(SHAPE + b"\x22\xff\xff\xff\xff\x0f"), "field 4 declares 4294967295 bytes"),
        (record(SHAPE + b"\x22\x03abc"), "field 4 is not of the type"),
        (record(SHAPE + b"\x10\x03" + FLOATS), "data type 3"),
        (record(SHAPE + b"\x18\x09\x18\x01" + FLOATS), r"strides \(9, 1\) do not fit"),
        (record(b"\x08\1\x10\2\x30\x80\x80\x80\x80\x10"), "not an int32"),
        (record(b"\x08\1\x10\2\x32\1\x80"), "does not end"),
        (record(b"\x08\1\x10\4\x29" + struct.pack("<d", 1e300)), "too large for float32"),
        (record(b""), "none of a tensor's fields"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_entry_is_named_before_memory_is_taken(prefix, bad, complaint):
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=rf"params\.bin: entry 4 .*{complaint}"):
            read(prefix, RECORDED + bad)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_every_cut_within_a_record_is_noticed(prefix):
    with pytest.raises(DataError, match=r"params\.bin is empty"):
        read(prefix, b"")
    for length in set(range(1, len(RECORDED))) - set(RECORD_ENDS):
        entry = sum(end < length for end in RECORD_ENDS)
        with pytest.raises(DataError, match=rf"entry {entry} .*(cut short|file ends)"):
            read(prefix, RECORDED[:length])


def test_random_damage_gives_tensors_or_a_data_error(prefix):
    rng, refused = random.Random(0), 0
    for _ in range(1000):
        content = bytearray(RECORDED)
        for _ in range(rng.randint(1, 3)):
            start, length = rng.randrange(len(content)), rng.choice([1, 1, 1, 2, 9])
            content[start : start + length] = rng.choice([rng.randbytes(length), b"\xff" * length])
        try:
            assert sum(each.size for each in read(prefix, content).values()) < len(content)
        except DataError as error:
            assert "params.bin: entry" in str(error)
            refused += 1
    assert 100 < refused < 1000


def test_misuse_is_named_and_the_writer_goes_on(prefix):
    writer, one = save(prefix, w=1.0), tensor.ones((1,))
    for name, value, complaint in [
        ("w", one, "already has 'w'"),
        ("", one, "a name is text"),
        (3, one, "a name is text"),
        ("\ud800", one, "a name is text"),
        ("v", np.ones(1), "expected a Tensor, not ndarray"),
    ]:
        with pytest.raises(ArgumentError, match=complaint):
            writer.write(name, value)
    with pytest.raises(ArgumentError, match="opened for writing"):
        writer.read()
    writer.write(b"v", one)
    assert list(arrays(prefix)) == ["w", "v"]
    with pytest.raises(ArgumentError, match="has been closed"):
        writer.write("u", one)
    with pytest.raises(ArgumentError, match="opened for reading"):
        Snapshot(prefix, False).write("u", one)
    with pytest.raises(FileNotFoundError, match=r"absent/params\.bin"):
        Snapshot(prefix.parent / "absent" / "params", True)


def test_an_older_writer_cannot_overwrite_a_newer_one(prefix):
    older = save(prefix, w=1.0)
    save(prefix, w=2.0)
    del older
    assert arrays(prefix) == {"w": 2}


def test_the_folder_is_the_one_at_the_start(prefix, monkeypatch):
    monkeypatch.chdir(prefix.parent)
    writer = save("params", w=1.0)
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    writer.close()
    assert arrays(prefix) == {"w": 1}


@pytest.mark.parametrize("failing", [(tempfile.SpooledTemporaryFile, "write"), (os, "fsync")])
def test_a_full_disk_leaves_the_old_files(prefix, monkeypatch, failing):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(prefix, old=1.0)
    before = {path: path.read_bytes() for path in prefix.parent.iterdir()}
    writer = save(prefix, new=2.0)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(*failing, full)
        writer.write("more", tensor.ones((1,)))
        writer.close()
    writer.close()
    assert {path: path.read_bytes() for path in prefix.parent.iterdir()} == before


def test_a_block_that_raises_leaves_the_old_files(prefix):
    save(prefix, old=1.0)
    with pytest.raises(KeyError), save(prefix, new=2.0):
        raise KeyError
    assert list(arrays(prefix)) == ["old"]


def test_writers_are_finished_at_exit_by_their_own_process(tmp_path):
    source = """
import multiprocessing, os, sys
from singa import snapshot, tensor
def begin(prefix):
    global writer
    writer = snapshot.Snapshot(prefix, True, 0)
    writer.write("first", tensor.ones((1,)))
begin("parent")
if not os.fork():
    sys.exit()
os.wait()
child = multiprocessing.get_context("fork").Process(target=begin, args=("child",))
child.start()
child.join()
assert not os.path.exists("parent.bin")
writer.write("second", tensor.ones((1,)))
"""
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True, timeout=120)
    assert list(arrays(tmp_path / "parent")) == ["first", "second"]
    assert list(arrays(tmp_path / "child")) == ["first"]


def test_a_mode_of_r_does_not_empty_the_files(tmp_path):
    with Snapshot(tmp_path / "a", True) as writer:
        writer.write("w", tensor.ones((2,)))
    with pytest.raises(ArgumentError, match="False to read, not 'r'"):
        Snapshot(tmp_path / "a", "r")
    assert list(Snapshot(tmp_path / "a", False).read()) == ["w"]

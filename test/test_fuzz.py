"""Mutated files, under caps on memory and time: each reader returns, or raises DataError.

Checksums would stop most mutations at the door, so they are made inside the archives too.
"""

import gzip
import io
import os
import pickle
import random
import resource
import signal
import struct
import sys
import tarfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import jobs

from singa import checkpoint, datasets, layer, model, opt, snapshot, tensor
from singa.errors import DataError

ROUNDS = int(os.environ.get("SINGA_TEST_FUZZ", "300"))
SPARE_BYTES, SECONDS = 1 << 30, 20
AWKWARD = [b"\xff" * 4, b"\xff" * 9, b"\x7f\xff\xff\xff", b"\0" * 4, b"-1", b"9" * 12, b"[" * 3000]


def mutated(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 5])):
        near = chance.choice([64, 256, len(content)])  # Headers are near the start.
        at, length = chance.randrange(min(near, len(content)) + 1), chance.choice([0, 1, 1, 4, 30])
        donor = chance.randrange(len(content) + 1)
        same_length = [chance.randbytes(length), content[donor : donor + length]]
        awkward = chance.choice(AWKWARD)
        piece, length = chance.choice(
            [*((each, length) for each in same_length), (b"", length), (awkward, len(awkward))]
        )
        content[at : at + length] = piece
    return bytes(content)


def mutated_zip(content, chance):
    if chance.random() < 0.2 or not content.startswith(b"PK"):
        return mutated(content, chance)
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(out := io.BytesIO(), "w") as new,
    ):
        victim = chance.choice(old.namelist())
        for name in old.namelist():
            member = old.read(name)
            new.writestr(name, mutated_zip(member, chance) if name == victim else member)
    return out.getvalue()


class Net(model.Model):
    def __init__(self):
        self.dense = layer.Linear(2, 3)


def idx(path, chance):
    content = mutated(struct.pack(">4i", 0x803, 2, 3, 4) + bytes(range(24)), chance)
    zipped = gzip.compress(content)
    path.write_bytes(chance.choice([content, zipped, mutated(zipped, chance)]))
    return lambda: datasets.read_idx(path)


def cifar(path, chance):
    batch = {"data": np.zeros((1, 3072), np.uint8), "labels": [1]}
    ending, whole = chance.choice(
        [(".bin", bytes(3073)), ("", pickle.dumps(batch, chance.choice([2, 4])))]
    )
    names = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]
    inside = chance.random() < 0.7
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name in names:
            content = mutated(whole, chance) if inside and name == names[0] else whole
            info = tarfile.TarInfo(f"cifar-10-batches/{name}{ending}")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    path.write_bytes(
        gzip.compress(out.getvalue() if inside else mutated(out.getvalue(), chance), 1)
    )
    return lambda: datasets.load_cifar10(path)


def snapshots(path, chance):
    content = (Path(__file__).parent / "golden/params.bin").read_bytes()
    path.with_suffix(".bin").write_bytes(mutated(content, chance))
    return lambda: snapshot.Snapshot(str(path), False).read()


def saved_states(path, chance):
    if not (whole := path.with_suffix(".whole")).exists():
        Net().save_states(whole, {"epoch": tensor.ones((1,))})
    path.write_bytes(mutated_zip(whole.read_bytes(), chance))
    return lambda: Net().load_states(path)


def checkpoints(path, chance):
    if not (whole := path.with_suffix(".whole")).exists():
        checkpoint.save(whole, Net(), opt.Adam(), epoch=1)
    path.write_bytes(mutated_zip(whole.read_bytes(), chance))
    return lambda: checkpoint.load(path, Net(), opt.Adam())


def fuzz(make, path):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES,) * 2)
    warnings.simplefilter("ignore")
    refusals = 0
    for seed in range(ROUNDS):
        read = make(path, random.Random(seed))
        signal.alarm(SECONDS)
        try:
            read()
        except DataError:
            refusals += 1
        except Exception:
            print(f"seed {seed}", flush=True)
            raise
    assert refusals > ROUNDS / 4


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
@pytest.mark.parametrize("reader", ["idx", "cifar", "snapshots", "saved_states", "checkpoints"])
def test_fuzz(reader, tmp_path):
    assert jobs.run([sys.executable, __file__, reader, tmp_path / "file"]) == (0, "")


if __name__ == "__main__":
    fuzz(globals()[sys.argv[1]], Path(sys.argv[2]))

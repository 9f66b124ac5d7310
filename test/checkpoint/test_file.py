"""The checkpoint file survives crashes, and loading one takes any damage without harm."""

import json
import os
import random
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal
from support import jobs
from support.resumable import contents, fresh, train

from singa import checkpoint, device, layer, model, opt, tensor
from singa.errors import ArgumentError, DataError

HOST = device.create_cpu_device()


def trained():
    net, adam = fresh(HOST, 0), opt.Adam(0.01)
    train(net, adam, HOST, 2)
    return net, adam


@pytest.fixture
def path(tmp_path):
    checkpoint.save(tmp_path / "c", *trained(), epoch=3)
    return tmp_path / "c"


def rewrite(path, change):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as new:
        for name, content in members.items():
            new.writestr(name, content)


def test_version_1_opens_whole():
    """The file was written by the first release, on two ranks. It is never to be replaced."""
    net, adam = fresh(HOST, 1), opt.DistOpt(opt.Adam())
    extra = checkpoint.load(Path(__file__).with_name("version1.checkpoint"), net, adam)
    assert_equal(contents(net), extra["mean"])
    assert (adam.opt.iter, adam._partial.steps, adam.opt.lr.init_value) == (4, 2, 0.01)
    assert len(adam.opt.m) == len(adam.opt.v) == len(adam._residuals) == 6
    assert [np.random.rand(), random.random(), HOST.random.random()] == extra["draws"]


def test_extra_comes_back_as_it_went(tmp_path):
    extra = {
        "path": {"tensor": ["é\n\0", None, True, 2**70], 3: (float("inf"), 0.1)},
        "model": np.arange(6, dtype=">i8").reshape(2, 3).T,
        "best": np.float32(0.25),
        "empty": np.zeros((0, 2), bool),
    }
    generator = np.random.Generator(np.random.Philox(5))
    checkpoint.save(tmp_path / "c", *trained(), **extra, rng=generator, t=tensor.ones((2,)))
    loaded = checkpoint.load(tmp_path / "c", *trained())
    assert loaded.pop("rng").random() == generator.random()
    assert_array_equal(tensor.to_numpy(loaded.pop("t")), [1, 1])
    assert_equal(loaded, extra)
    assert (type(loaded["best"]), type(loaded["path"][3])) == (np.float32, tuple)


class Lazy(model.Model):
    def __init__(self, width=3):
        self.dense, self.unregistered = layer.Linear(width), [layer.Linear(2)]

    def forward(self, x):
        return self.unregistered[0](self.dense(x))


def compiled(width=3):
    (net := Lazy(width)).compile([tensor.ones((1, 4))])
    return net


def test_a_model_and_its_mismatches(tmp_path):
    checkpoint.save(tmp_path / "c", net := compiled(), opt.SGD())
    checkpoint.load(tmp_path / "c", other := compiled(), None)
    assert_array_equal(contents(other), contents(net))
    larger = compiled()
    larger.head = layer.Linear(2, 2)
    for target, optimizer, complaint in [
        (Lazy(), None, "compile it first"),
        (compiled(5), None, r"its dense.W is \(4, 3\), the model's \(4, 5\)"),
        (larger, None, "it has no head.W"),
        (compiled(), opt.Adam(), "the optimizer SGD, not Adam"),
    ]:
        before = target.get_states() and contents(target).tobytes()
        with pytest.raises(DataError, match=f"cannot load .*c: .*{complaint}"):
            checkpoint.load(tmp_path / "c", target, optimizer)
        assert (target.get_states() and contents(target).tobytes()) == before


def test_what_would_be_lost_is_refused(tmp_path):
    net, adam = trained()
    with pytest.raises(ArgumentError, match="which the model does not hold"):
        checkpoint.save(tmp_path / "c", net.layers[:1], adam)
    with pytest.raises(ArgumentError, match="holds no parameters"):
        checkpoint.save(tmp_path / "c", Lazy(), None)
    assert not os.listdir(tmp_path)


def test_a_replaced_layer_is_no_problem(tmp_path):
    net, adam = trained()
    net.layers[-1] = layer.Linear(12, 4)
    train(net, adam, HOST, 1)
    checkpoint.save(tmp_path / "c", net, adam)
    whole, other, resumed = train(net, adam, HOST, 2), fresh(HOST, 1), opt.Adam()
    checkpoint.load(tmp_path / "c", other, resumed)
    assert_array_equal(train(other, resumed, HOST, 2), whole)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"version": 2', '"version": 3', "format version 3; this release reads 1 to 2"),
        ("singa checkpoint", "other", "not that of a checkpoint"),
        ("[3, 2, 2, 2]", "[3, 2, 2, 2000000000]", "declares the shape"),
        ("[3, 2, 2, 2]", "[2, 3, 2, 2]", "not the one that the manifest describes"),
        ('["pos", ', '["pos", 9', "out of range"),
    ],
)
def test_bad_manifests(path, old, new, complaint):
    def change(members):
        assert old.encode() in members["manifest.json"]
        members["manifest.json"] = members["manifest.json"].replace(old.encode(), new.encode())

    rewrite(path, change)
    with pytest.raises(DataError, match=complaint):
        checkpoint.load(path, *trained())


def test_a_full_disk_keeps_the_last_good_one(path):
    code = """if True:
        import resource, sys, numpy, singa
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        singa.checkpoint.save(sys.argv[1], singa.layer.Linear(300, 300), None)
    """
    status, output = jobs.run([sys.executable, "-c", code, path])
    assert status == 1
    assert "File too large" in output
    assert (checkpoint.load(path, *trained()), os.listdir(path.parent)) == ({"epoch": 3}, ["c"])


def test_a_hundred_kills_while_saving(tmp_path):
    code = """if True:
        import itertools, os, random, signal, sys, time
        from singa import checkpoint, layer
        path, dense, chance, drafts = sys.argv[1], layer.Linear(200, 200), random.Random(0), 0

        def save(count):
            dense.W.set_value(count)
            checkpoint.save(path, dense, None, count=count)

        save(0)
        for attempt in range(100):
            ready, tell = os.pipe()
            if not (child := os.fork()):
                for count in itertools.count(1):
                    save(count)
                    os.write(tell, b".")
            os.read(ready, 1)
            time.sleep(chance.uniform(0, 0.01))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            drafts += len(os.listdir(os.path.dirname(path))) - 1
            assert checkpoint.load(path, dense, None)["count"] == dense.W.l1() > 0
        save(0)
        print(drafts > 0, os.listdir(os.path.dirname(path)))
    """
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code, tmp_path / "c"]
    assert jobs.run(command) == (0, "True ['c']\n")


def mutate(tree, chance):
    """Replace or drop one value somewhere in a JSON tree."""
    places = []
    unvisited = [tree]
    while unvisited:
        holder = unvisited.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                unvisited.append(holder[key])
    (holder, key), (other, other_key) = chance.choice(places), chance.choice(places)
    if chance.random() < 0.2:
        del holder[key]
    else:
        elsewhere = json.loads(json.dumps(other[other_key]))
        holder[key] = chance.choice([None, -1, 10**30, 1.5, "x", [], {}, *[elsewhere] * 4])


@pytest.mark.filterwarnings("ignore:.*/c. :RuntimeWarning")  # Such as for a setting's new name.
def test_a_mangled_manifest_is_loaded_whole_or_not_at_all(path):
    whole, chance, refusals = path.read_bytes(), random.Random(0), 0

    def change(members):
        mutate(manifest := json.loads(members["manifest.json"]), chance)
        members["manifest.json"] = json.dumps(manifest)

    rounds = int(os.environ.get("SINGA_TEST_FUZZ", "300"))
    for _ in range(rounds):
        path.write_bytes(whole)
        rewrite(path, change)
        net, adam = fresh(HOST, 1), opt.DistOpt(opt.Adam())
        before = contents(net)
        try:
            checkpoint.load(path, net, adam)
        except DataError:
            refusals += 1
            assert_array_equal(contents(net), before)
            assert not adam.opt.m
    assert refusals > rounds / 2

"""save_states and load_states lose nothing silently, and take any file without harm."""

import io
import json
import os
import pickle
import random
import re
import tracemalloc
import zipfile

import numpy as np
import pytest
from support.arrays import assert_equal, normal

from singa import autograd, layer, model, opt, tensor
from singa.errors import ArgumentError, DataError


class Net(model.Model):
    def __init__(self, *widths):
        self.widths = widths or (3, 2)
        for index, width in enumerate(self.widths):
            setattr(self, f"l{index}", layer.Linear(width))

    def forward(self, x):
        for index in range(len(self.widths)):
            x = getattr(self, f"l{index}")(x)
        return x

    def train_one_batch(self, x):
        loss = autograd.softmax_cross_entropy(self.forward(x), tensor.zeros((1,)))
        opt.SGD()(loss)
        return loss


def compiled(net, dev=None):
    net.compile([tensor.Tensor((1, 4), dev)])
    return net


def contents(net):
    return {name: tensor.to_numpy(each).tobytes() for name, each in net.get_states().items()}


@pytest.fixture
def path(tmp_path):
    compiled(Net()).save_states(tmp_path / "net.zip", {"epoch": np.int32([7])})
    return tmp_path / "net.zip"


def repack(path, arrays=None, index=None, folder="", save=np.savez):
    with zipfile.ZipFile(path) as old, np.load(io.BytesIO(old.read("tensor_dict.npz"))) as npz:
        arrays = {k: v for k, v in {**npz, **(arrays or {})}.items() if v is not None}
        index = json.loads(old.read("states_attr.json")) | (index or {})
    save(inner := io.BytesIO(), **arrays)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        new.writestr(f"{folder}tensor_dict.npz", inner.getvalue())
        new.writestr(f"{folder}states_attr.json", json.dumps(index, indent=1).encode("utf-8-sig"))


def assert_refused(path, complaint, net=None):
    net = net or compiled(Net())
    before = contents(net)
    with pytest.raises(DataError, match=f"{re.escape(str(path))}.*{complaint}"):
        net.load_states(path)
    assert contents(net) == before


def test_round_trip_with_odd_names(dev, tmp_path):
    net, other = compiled(Net(), dev), compiled(Net(), dev)
    extra = {"file": normal(2, 3), "../é": np.float16([1.5]), "allow_pickle": np.int32([2**30 + 1])}
    net.save_states(tmp_path / "a", {name: tensor.from_numpy(a, dev) for name, a in extra.items()})
    loaded = other.load_states(str(tmp_path / "a"))
    assert (contents(other), os.listdir(tmp_path)) == (contents(net), ["a"])
    for name, array in extra.items():
        assert loaded[name].device.id() == -1
        np.testing.assert_array_equal(tensor.to_numpy(loaded[name]), array, strict=True)


def test_ordinary_variations(path):
    weights = np.asfortranarray(normal(4, 3).astype(">f8"))
    repack(path, {"l0.W": weights}, folder="unpacked/", save=np.savez_compressed)
    net = compiled(Net())
    assert_equal(net.load_states(path)["epoch"], [7])
    assert_equal(net.l0.W, normal(4, 3))


def test_paths_that_upstream_asserts_on(path):
    with pytest.raises(AssertionError, match="already exists"):
        compiled(Net()).save_states(path)
    with pytest.raises(AssertionError, match="does not exist"):
        compiled(Net()).load_states(path.with_name("absent"))


@pytest.mark.parametrize("extra", [{"l0.W": np.ones(1)}, {"a\0b": np.ones(1)}, {"note": "text"}])
def test_bad_auxiliary_states_write_nothing(tmp_path, extra):
    with pytest.raises(ArgumentError):
        compiled(Net()).save_states(tmp_path / "a", extra)
    assert not os.listdir(tmp_path)


def test_a_failed_write_leaves_no_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        compiled(Net()).save_states(tmp_path / "a")
    assert not os.listdir(tmp_path)


def test_before_compile(path):
    assert_refused(path, "no l0.W yet; compile it first", Net())
    with pytest.raises(ArgumentError, match="compile it first"):
        Net().save_states(path.with_name("empty"))


def test_another_model(path):
    assert_refused(path, r"its l1.W is \(3, 2\), the model's \(3, 5\)", compiled(Net(3, 5)))
    deeper, whole = compiled(Net(3, 2, 6)), compiled(Net())
    assert_refused(path, "it has no l2.W; strict=False", deeper)
    deeper.load_states(path, strict=False)
    whole.load_states(path)
    assert contents(whole).items() < contents(deeper).items()
    with pytest.warns(RuntimeWarning, match="no place for l1.W, l1.b"):
        compiled(Net(3)).load_states(path)


def test_a_flat_entry_is_not_a_matrix(path):
    repack(path, {"l0.W": np.ones(12)}, {"l0.W": {"state_type": 0, "shape": [12]}})
    assert_refused(path, r"its l0.W is \(12,\), the model's \(4, 3\)")


def test_a_layer_that_fails_late_leaves_the_model_as_it_was(path):
    class Demanding(layer.Linear):
        def set_params(self, parameters):
            super().set_params(parameters)
            self.b.copy_from(parameters["extra"])

    net = Net()
    net.l1 = Demanding(2)
    assert_refused(path, "part of a layer, but not 'extra'", compiled(net))


OUTSIDE = layer.Linear(2, 2)


def test_parameters_out_of_reach_are_named(tmp_path):
    class Hiding(Net):
        def forward(self, x):
            return OUTSIDE(super().forward(x))

    (net := compiled(Hiding()))(tensor.ones((1, 4)))
    with pytest.warns(RuntimeWarning, match=re.escape("W (2, 2), which get_states() does not")):
        net.save_states(tmp_path / "a")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("loading ran code",)


@pytest.mark.parametrize(
    ("arrays", "index", "complaint"),
    [
        ({"l1.b": None}, {}, "it has no l1.b"),
        ({"l1.b": np.array([Trap()] * 2)}, {}, "l1.b holds object"),
        ({"l1.b": np.zeros(3)}, {}, "l1.b does not hold"),
        ({"epoch": np.int64([2**40])}, {}, "epoch fits no tensor"),
        ({}, {"epoch": {"state_type": 2, "shape": [1]}}, "'epoch' .* is malformed"),
        ({}, {"epoch": {"state_type": 1, "shape": [-1]}}, "'epoch' .* is malformed"),
        ({}, {"epoch": {"state_type": 1, "shape": [10**9] * 2}}, "epoch declares the shape"),
        ({"padding": np.zeros(10**7, "b")}, {}, "tensor_dict.npz declares"),
    ],
)
def test_bad_entries_are_named_before_memory_is_taken(path, arrays, index, complaint):
    repack(path, arrays, index)
    tracemalloc.start()
    try:
        assert_refused(path, complaint)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_foreign_and_truncated_files(path):
    whole = path.read_bytes()
    for content in b"", pickle.dumps(Trap()), whole[:-30], whole[: len(whole) // 2]:
        path.write_bytes(content)
        assert_refused(path, "truncated, damaged or not a zip file")
    with path.open("wb") as file:
        np.savez(file, x=np.ones(1))
    assert_refused(path, "holds no states_attr.json")
    assert_refused(path.parent, "Is a directory")


def test_damage_is_refused_or_harmless(path):
    whole, net, chance = path.read_bytes(), compiled(Net()), random.Random(0)
    net.load_states(path)
    right, refusals = contents(net), 0
    for _ in range(500):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.choice([0, 255, chance.randrange(256)])
        path.write_bytes(damaged)
        try:
            net.load_states(path)
        except DataError:
            refusals += 1
        assert contents(net) == right
    assert refusals > 300

"""A model that cannot be run says why when it is loaded."""

import contextlib
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support.arrays import assert_close, normal
from support.onnx_models import model_of, node

from singa import autograd, sonnx
from singa.errors import ArgumentError, DataError, SingaError

X, W = normal(2, 3), normal(3, 4)
GOLDEN = (Path(__file__).parents[1] / "golden/resnet.onnx").read_bytes()


def product():
    return model_of([node("MatMul", ["x", "w"], ["y"])], {"x": X}, w=W)


@pytest.mark.parametrize(("name", "start"), [("a.onnx", b"\x08"), ("a.textproto", b"ir_version")])
def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch, name, start):
    def fill_the_disk(proto, file, format):
        file.write(b"half")
        raise OSError("no space")

    sonnx.save(product(), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    monkeypatch.setattr(onnx, "save", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        sonnx.save(product(), tmp_path / name)
    assert sonnx.load(tmp_path / name) == product()


def test_only_a_model_is_saved(tmp_path):
    for arguments in (
        (tmp_path / "a.onnx", product()),
        (sonnx.SONNXModel(product()), tmp_path / "a"),
    ):
        with pytest.raises(ArgumentError, match="model and then its path"):
            sonnx.save(*arguments)
    assert not list(tmp_path.iterdir())


def test_all_that_is_unsupported_is_named_at_once():
    nodes = [
        node("LRN", ["x"], ["a"], size=1),
        node("Relu", ["a"], ["b"], domain="com.example"),
        node("Cast", ["b"], ["c"], to=TensorProto.BFLOAT16),
        node("LRN", ["c"], ["d"], size=1),
        node("Resize", ["d", "", "scales"], ["y"], mode="cubic"),
    ]
    model = model_of(nodes, {"x": X}, opset=13, scales=np.float32([1, 2]), z=np.complex64(1))
    due = (
        r"Cast with to=BFLOAT16, LRN \(2 times\), Resize with mode=cubic, com.example.Relu,"
        " the type COMPLEX64"
    )
    for make in sonnx.prepare, sonnx.SONNXModel:
        with pytest.raises(sonnx.UnsupportedError, match=due):
            make(model)
    assert not sonnx.SingaBackend.is_compatible(model)
    assert sonnx.SingaBackend.is_compatible(product())


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Relu", ["z"], ["y"])], "reads 'z', which nothing before it defines"),
        ([node("Relu", ["y"], ["a"]), node("Relu", ["a"], ["y"])], "reads 'y'"),
        ([node("Relu", ["x"], ["y"])] * 2, "defines 'y' twice"),
        ([node("Relu", ["x"], ["a"])], "nothing defines its output 'y'"),
        ([node("Relu", ["x"], [])], "has no output"),
        ([node("Add", ["x"], ["y"])], "it has 1 inputs"),
        ([node("Add", ["x", ""], ["y"])], "lacks the input B"),
        ([node("Squeeze", ["x", "x"], ["y"])], "not as opset 11 defines it"),
        ([node("Relu", ["x"], ["y"], alpha=1.0)], "has the attribute 'alpha'"),
        ([node("Concat", ["x"], ["y"])], "lacks the attribute axis"),
        ([node("Concat", ["x"], ["y"], axis="one")], "axis is not of type INT"),
        ([node("Constant", [], ["y"])], "does not hold one value"),
    ],
)
def test_a_malformed_graph(nodes, message):
    with pytest.raises(DataError, match=message):
        sonnx.prepare(model_of(nodes, {"x": X}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: model.ClearField("opset_import"), "which opset"),
        (lambda model: model.ClearField("graph"), "no graph"),
        (lambda model: model.graph.initializer[0].dims.append(2**40), "'w' does not fill"),
        (lambda model: model.graph.initializer[0].dims.append(-1), "'w' does not fill"),
        (lambda model: model.graph.initializer.append(model.graph.initializer[0]), "'w' twice"),
    ],
)
def test_a_damaged_model(damage, message):
    damage(model := product())
    with pytest.raises(DataError, match=message):
        sonnx.prepare(model)


@pytest.mark.parametrize(
    "settings", [{"strides": [0, 1]}, {"pads": [-1] * 4}, {"dilations": [1]}, {"group": 0}]
)
def test_impossible_geometry_never_reaches_a_kernel(settings):
    x = normal(1, 1, 3, 3)
    model = model_of([node("Conv", ["x", "x"], ["y"], "first", **settings)], {"x": x})
    with pytest.raises(ArgumentError, match=r"Conv node 'first'.* not suit"):
        sonnx.prepare(model).run([x])


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", GOLDEN[:2000]])
def test_a_file_that_is_no_model(tmp_path, content):
    (path := tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(DataError, match=r"net\.onnx: .*not an ONNX model"):
        sonnx.load(path)


def test_a_name_that_is_not_text():
    content = model_of([node("Relu", ["x"], ["y"], "mine")], {"x": X}).SerializeToString()
    with pytest.raises(DataError, match="node 0 is not UTF-8"):
        sonnx.prepare(onnx.load_from_string(content.replace(b"mine", b"min\xff")))


def test_mangled_files_raise_only_our_errors(tmp_path):
    autograd.training, draw, path = False, random.Random(0), tmp_path / "net.onnx"
    for _ in range(60):
        content = bytearray(GOLDEN)
        content[draw.randrange(len(content))] = draw.choice([0, 1, 2, 7, draw.randrange(256)])
        path.write_bytes(content)
        with contextlib.suppress(SingaError), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the model is written in opset")
            sonnx.prepare(path).run([normal(1, 2, 8, 8)])


@pytest.fixture
def in_two_files(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = folder / "net.onnx"
    sonnx.save(
        product(), str(path), save_as_external_data=True, location="net.data", size_threshold=0
    )
    return path


def test_external_data(in_two_files):
    with open(in_two_files, "rb") as file:
        for model in in_two_files, sonnx.load(str(in_two_files)), sonnx.load(file):
            assert_close(sonnx.prepare(model).run([X])[0], X @ W)
    with pytest.raises(DataError, match="'w' is in another file, which has not been read"):
        sonnx.prepare(sonnx.load(in_two_files, load_external_data=False))


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(in_two_files, tmp_path, way):
    data, outside = in_two_files.with_name("net.data"), tmp_path / "model.data"
    data.rename(outside)
    data.symlink_to(outside)
    model = onnx.load(in_two_files, load_external_data=False)
    (entry,) = (each for each in model.graph.initializer[0].external_data if each.key == "location")
    entry.value = {"relative": "../model.data", "absolute": str(outside), "link": "net.data"}[way]
    in_two_files.write_bytes(model.SerializeToString())
    with pytest.raises(DataError, match=r"net\.onnx: .*'w'.* outside the model's folder"):
        sonnx.load(in_two_files)


def test_external_data_that_is_short_or_missing(in_two_files):
    (data := in_two_files.with_name("net.data")).write_bytes(b"1234")
    with pytest.raises(DataError, match="'w'"):
        sonnx.prepare(in_two_files)
    data.unlink()
    with pytest.raises(DataError, match=r"'net\.data', which is missing"):
        sonnx.load(in_two_files)


def test_without_onnx_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "singa.sonnx")
    monkeypatch.delattr("singa.sonnx")
    with pytest.raises(ImportError, match=r"`onnx` extra.*\[onnx\]"):
        exec("from singa import sonnx", {})

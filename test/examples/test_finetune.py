"""finetune.py, from CIFAR's files to the saved weights."""

import csv
import importlib
import json
import re
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import jobs
from support.devices import require_module

from singa import autograd, datasets, tensor, zoo
from singa.errors import DataError

Image = require_module("PIL.Image")
onnxruntime = require_module("onnxruntime")
require_module("matplotlib")
safetensors = require_module("safetensors.numpy")

FINETUNE = Path(__file__).parents[2] / "examples" / "finetune.py"
WEIGHTS = "model.safetensors"
COLOURS = {"blå": (40, 40, 200), "grön": (40, 200, 40), "röd": (200, 40, 40)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for part, count in ("train", 16), ("val", 3), ("test", 5):
        for name, colour in COLOURS.items():
            (root / part / name).mkdir(parents=True)
            for number in range(count):
                pixels = np.uint8(colour + random.integers(-40, 40, (9 + number, 12, 3)))
                Image.fromarray(pixels).save(root / part / name / f"{number}.png")
    for name in "Validation set", "@eaDir", ".cache":
        (root / name).mkdir()
    zoo.save_weights(zoo.resnet18(5), root / "start.safetensors")
    return root


def command(folder, out, *more):
    flags = "--device cpu --image-size 8 --batch-size 4 --freeze layer4 --lr 0.04 --epochs 2"
    weights = "--weights", folder / "start.safetensors"
    return [sys.executable, FINETUNE, folder, "--out", out, *flags.split(), *weights, *more]


def metrics(out):
    with open(out / "metrics.csv") as file:
        return [row | {"seconds": None} for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def finished(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    status, output = jobs.run([*jobs.mpiexec(2), *command(folder, out, "--onnx", out / "net.onnx")])
    assert status == 0, output
    return out, output


@pytest.fixture(scope="module")
def network(finished):
    return zoo.resnet18(weights=finished[0])


def logits_and_labels(network, folder):
    images = datasets.ImageFolder(folder, 8)
    ((x, y),) = datasets.Loader(images, 99, mean=zoo.IMAGENET_MEAN, std=zoo.IMAGENET_STD)
    autograd.training = False
    return [tensor.to_numpy(each) for each in (x, network(x), y)]


def changed(before, after):
    before, after = (safetensors.load_file(each) for each in (before, after))
    return {name for name in before if not np.array_equal(before[name], after[name])}


def test_two_ranks_learn_and_report_what_the_saved_network_scores(folder, finished, network):
    out, output = finished
    assert "ranks: 2, transport: shared memory, data: 3 classes, 48 train, 9 val, 15 test" in output
    rows = metrics(out)
    assert [row["epoch"] for row in rows] == ["1", "2"]
    test = re.search(r"test_loss (\S+), test_accuracy (\S+)", output).groups()
    for part, reported in ("val", (rows[-1]["val_loss"], rows[-1]["val_accuracy"])), ("test", test):
        _, logits, labels = logits_and_labels(network, folder / part)
        losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(len(labels)), labels]
        accuracy = (logits.argmax(1) == labels).mean()
        assert_allclose(np.float64(reported), [losses.mean(), accuracy], rtol=1e-3)
        assert accuracy > 0.8
    with Image.open(out / "curves.png") as plot:
        assert len(plot.convert("RGB").getcolors(2**24)) > 10


def test_a_folder_that_is_not_used_is_named(folder, finished):
    assert f"Folders left out: 1, such as {str(folder / 'Validation set')!a}" in finished[1]


def test_only_what_is_not_frozen_changes(folder, finished):
    assert changed(folder / "start.safetensors", finished[0] / WEIGHTS) == {"fc.weight", "fc.bias"}


def test_onnxruntime_gives_the_same_logits(folder, finished, network):
    session = onnxruntime.InferenceSession(finished[0] / "net.onnx")
    images, logits, _ = logits_and_labels(network, folder / "test")
    assert_allclose(session.run(["logits"], {"images": images})[0], logits, atol=1e-4)
    metadata = zoo.load_weights(network, finished[0] / WEIGHTS)
    assert metadata == session.get_modelmeta().custom_metadata_map | {"format": "pt"}
    assert json.loads(metadata["classes"]) == list(COLOURS)


def without_plot(words, prelude="pass"):
    """Importing matplotlib would take longer than the training."""
    program = (
        f"import os, runpy, sys; sys.path.append({str(FINETUNE.parent)!r}); {prelude};"
        " import finetune_results; finetune_results._plot = lambda *_: None;"
        " del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    return [words[0], "-c", program, *words[1:]]


def test_a_stopped_run_ends_as_an_unbroken_one(folder, finished, tmp_path):
    signalled = (  # One rank gets SIGTERM in the fourth step, and all save after the fifth.
        "import signal; from singa import opt; step = opt.Optimizer.step;"
        " opt.Optimizer.step = lambda self: (step(self), self.iter == 4"
        " and os.environ.get('PMI_RANK', '1') == '1' and signal.raise_signal(signal.SIGTERM))"
    )
    words = command(folder, tmp_path)
    status, output = jobs.run([*jobs.mpiexec(2), *without_plot(words, signalled)])
    assert (status, "Saved" in output) == (0, True), output
    status, output = jobs.run([*jobs.mpiexec(2), *without_plot(words)])
    assert (status, "epochs 0, images 40" in output) == (0, True), output
    assert metrics(tmp_path) == metrics(finished[0])
    assert not changed(finished[0] / WEIGHTS, tmp_path / WEIGHTS)


def test_one_process_goes_on_for_longer_with_more_layers(folder, finished, tmp_path):
    shutil.copy(finished[0] / "checkpoint", tmp_path)
    more = "--epochs 3 --freeze layer3 --batch-size 24 --schedule constant --lr 0.002"
    status, output = jobs.run(without_plot(command(folder, tmp_path, *more.split())))
    assert status == 0, output
    *earlier, last = metrics(tmp_path)
    assert (earlier, last["epoch"], last["lr"]) == (metrics(finished[0]), "3", "0.002")
    trained = {name.split(".")[0] for name in changed(finished[0] / WEIGHTS, tmp_path / WEIGHTS)}
    assert trained == {"layer4", "fc"}


def test_every_unreadable_image_is_named_before_training(folder, tmp_path):
    photos = shutil.copytree(folder / "val", tmp_path / "photos")
    for name in "röd/0.png", "blå/2.png":
        (photos / name).write_text("no image")
    status, output = jobs.run(command(photos, tmp_path / "out"))
    named = re.findall(r"^error: cannot read .*photos/(.*): it is not", output, re.MULTILINE)
    assert (status, sorted(named)) == (1, ["blå/2.png", "röd/0.png"]), output
    assert "3 classes, 6 train, 3 val images" in output


def test_the_cifar_folder_has_the_images_once_each(run, cifar, tmp_path):
    made = tmp_path / "made"
    done = run("../make_cifar10_folder.py --train 2 --val 40 --data", cifar, made)
    assert done.returncode == 0, done.stderr
    source, classes = datasets.load_cifar10(cifar), sorted(p.name for p in made.glob("train/*"))
    parts = [datasets.ImageFolder(made / part, 32, classes) for part in ("train", "val")]
    numbers = [int(Path(path).stem) for part in parts for path in part.paths]
    assert sorted(numbers) == list(range(40))
    assert_array_equal(np.concatenate([part[:] for part in parts]), source.train_images[numbers])
    assert_array_equal(np.concatenate([p.labels for p in parts]), source.train_labels[numbers])


@pytest.fixture
def find_data(example, monkeypatch):
    monkeypatch.syspath_prepend(FINETUNE.parent)
    find = importlib.import_module("finetune").find_data
    return lambda root: find(Namespace(folder=root, image_size=8, val_share=0.1))


@pytest.mark.parametrize("names", ["Train Valid Test", "TRAIN VAL TEST", "Training val testing"])
def test_the_parts_are_not_taken_for_classes(find_data, folder, tmp_path, names):
    for name, part in zip(names.split(), ("train", "val", "test"), strict=True):
        (tmp_path / name).symlink_to(folder / part)
    data, unused = find_data(tmp_path)
    assert (data.train.classes, [*map(len, data)], unused) == (list(COLOURS), [48, 9, 15], [])


def test_the_folder_above_the_classes_is_refused(find_data, folder, tmp_path):
    (tmp_path / "photos").symlink_to(folder / "val")
    with pytest.raises(DataError, match="only the class 'photos'"):
        find_data(tmp_path)

import random
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.devices import require_module

from singa import image_tool
from singa.data import ImageBatchIter
from singa.errors import ArgumentError, DataError

Image = require_module("PIL.Image")

NAMES = ["a.png", "b.png", "my cat 2.png", "é,d.png"]
LIST = "a.png 0\nb.png 1\nmy cat 2.png 2\né,d.png -3\n"


def load(path):
    return image_tool.ImageTool().load(path).get()


@pytest.fixture
def start(tmp_path):
    """Starts an iterator over a list of 3 x 2 images, whose red is their place in NAMES."""
    for red, name in enumerate(NAMES):
        Image.new("RGB", (3, 2), (red, 100, 255)).save(tmp_path / name)
    started = []

    def start(text=LIST, batch_size=4, transform=load, shuffle=False, **settings):
        path = tmp_path / "list.txt"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        batches = ImageBatchIter(
            path, batch_size, transform, shuffle, image_folder=tmp_path, **settings
        )
        batches.start()
        started.append(batches)
        return batches

    yield start
    for batches in started:
        batches.end()


def summary(batch):
    images, labels = batch
    return images[:, 0, 0, 0].tolist(), list(labels)


def test_batches_cycle_through_the_list(start):
    batches = start(batch_size=3)
    images, labels = next(batches)
    assert (images.shape, images.dtype, labels.dtype) == ((3, 3, 2, 3), np.float32, np.int32)
    assert images[2, :, 1, 2].tolist() == [2, 100, 255]
    assert summary(next(iter(batches))) == ([3, 0, 1], [-3, 0, 1])
    assert batches.num_samples == 4


def test_each_pass_has_a_new_order_that_a_seed_repeats(start):
    runs = []
    for _ in range(2):
        random.seed(0)
        batches = start(shuffle=True)
        runs.append([tuple(summary(next(batches))[0]) for _ in range(6)])
    assert runs[0] == runs[1]
    assert len(set(runs[0])) > 1
    assert {tuple(sorted(order)) for order in runs[0]} == {(0, 1, 2, 3)}


def test_a_samples_variants_share_its_label_across_batches(start):
    batches = start(transform=lambda path: [load(path)[0].convert(m) for m in ("L", "RGBA", "P")])
    assert [summary(next(batches))[1] for _ in range(2)] == [[0, 0, 0, 1], [1, 1, 2, 2]]


@pytest.mark.parametrize(
    ("text", "delimiter"),
    [
        ("\ufeff" + LIST, " "),
        (LIST.replace("\n", "\r\n"), " "),
        (LIST.replace("\n", "\r"), " "),
        ("\n" + LIST.replace("\n", " \n\t\n").strip(), " "),
        (LIST.replace("png ", "png\t"), " "),
        (LIST.replace("png ", "png   "), " "),
        (LIST.replace("png ", "png, ") + ",\n", ","),
        (LIST.replace("png ", "png;").replace("\n", "e+00;;\n"), ";"),
        (LIST.replace("png ", "png::").replace("\n", ".0\n"), "::"),
        ('"a.png","0"\nb.png,1\n"my cat 2.png",2\n"é,d.png",-3', ","),
    ],
)
def test_lists_as_people_save_them(start, text, delimiter):
    batches = start(text, delimiter=delimiter)
    assert (batches.num_samples, *summary(next(batches))) == (4, [0, 1, 2, 3], [0, 1, 2, -3])


def test_one_stray_label_among_numbers_is_pointed_out(start):
    with pytest.warns(UserWarning, match=r"strings, since 'n/a', .*b\.png \(line 2 of"):
        batches = start(LIST.replace("b.png 1", "b.png n/a"))
    assert next(batches)[1] == ["0", "n/a", "2", "-3"]


def test_if_any_label_is_not_a_number_all_are_strings(start):
    batches = start("a.png 07\nmy cat 2.png a black cat\nb.png 1 2 3 4\n", batch_size=3)
    assert summary(next(batches)) == ([0, 2, 1], ["07", "a black cat", "1 2 3 4"])


@pytest.mark.parametrize(
    ("text", "settings", "complaint"),
    [
        ("a.png 0\n\nb.png,1\n", {}, r"line 3 of .*list\.txt .*delimiter ' '.*'b\.png,1'"),
        (" \n", {}, "names no image"),
        (LIST.encode("utf-16"), {}, r"list\.txt is not UTF-8"),
        (LIST, {"batch_size": 0}, "batch_size must be at least 1"),
        (LIST, {"capacity": 0}, "capacity must be at least 1"),
    ],
)
def test_a_bad_list_or_setting_is_named_at_once(start, text, settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        start(text, **settings)


def test_an_error_reaches_the_caller_and_the_next_batch_follows(start):
    batches = start("a.png 0\nlost dog.png 5\nb.png 1\n", batch_size=2)
    with pytest.raises(FileNotFoundError, match=r"lost dog\.png"):
        next(batches)
    assert summary(next(batches)) == ([0, 1], [0, 1])


@pytest.mark.parametrize(
    ("transform", "error", "complaint"),
    [
        (lambda path: [], ArgumentError, r"one or more PIL images, but gave \[\] .*line 1"),
        (lambda path: load(path)[0], ArgumentError, "must return a list"),
        (lambda path: [Image.new("L", (len(Path(path).name), 1))], DataError, "line 3.*one size"),
        (lambda path: next(iter(())), RuntimeError, "StopIteration"),
        (lambda path: sys.exit(3), SystemExit, "3"),
    ],
)
def test_a_bad_transform_is_named(start, transform, error, complaint):
    with pytest.raises(error, match=complaint):
        next(start(transform=transform))


def test_end_stops_a_worker_that_waits_for_room_and_start_begins_again(start):
    threads, loads = threading.active_count(), threading.Semaphore(0)
    batches = start(batch_size=1, capacity=1, transform=lambda path: loads.release() or load(path))
    assert loads.acquire(timeout=60) and loads.acquire(timeout=60)
    batches.end()
    assert threading.active_count() == threads
    with pytest.raises(ArgumentError, match=r"call start\(\)"):
        next(batches)
    batches.start()
    assert [summary(next(batches))[1] for _ in range(2)] == [[0], [1]]


def test_two_iterators_may_share_a_tool(start):
    tool = image_tool.ImageTool()

    def transform(path):
        tool.load(path)
        threading.Event().wait(0.001)  # Lets the other worker in, if anything does.
        return tool.get()

    first, second = (start(f"{name} 0", transform=transform) for name in NAMES[:2])
    assert (summary(next(first))[0], summary(next(second))[0]) == ([0] * 4, [1] * 4)


def test_neither_a_forked_child_nor_an_exit_without_end_hangs(tmp_path):
    (tmp_path / "list").write_text("a 1")
    source = """
import os
from PIL import Image
from singa.data import ImageBatchIter
batches = ImageBatchIter("list", 1, lambda _: [Image.new("L", (1, 1))], capacity=1)
batches.start()
next(batches)
if not os.fork():
    try:
        next(batches)
    except ValueError:
        batches.start()
        print(next(batches)[1], next(batches)[1], flush=True)
    os._exit(0)
os.wait()
"""
    command = sys.executable, "-c", source
    assert subprocess.check_output(command, cwd=tmp_path, timeout=120) == b"[1] [1]\n"


def test_a_transform_s_16_bit_images_are_scaled_and_others_not_clipped(start):
    def giving(array):
        return start(transform=lambda _: [Image.fromarray(array)])

    assert summary(next(giving(np.uint16([[100 * 257]]))))[0] == [100] * 4
    assert summary(next(giving(np.float32([[100]]))))[0] == [100] * 4
    with pytest.raises(DataError, match=r"a\.png \(line 1 .*from 300 to 300, not 0 to 255"):
        next(giving(np.int32([[300]])))

import gzip
import pickle
import tarfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from singa.datasets import files, load_cifar10, load_cifar100
from singa.errors import DataError

IMAGES = np.random.default_rng(0).integers(256, size=(12, 3, 32, 32), dtype=np.uint8)
ROWS = IMAGES.reshape(12, 3072)
LABELS = {10: np.arange(12) * 7 % 10, 100: np.arange(12) * 9}
BATCHES = {
    10: {f"data_batch_{n + 1}": slice(2 * n, 2 * n + 2) for n in range(5)}
    | {"test_batch": slice(10, 12)},
    100: {"train": slice(0, 10), "test": slice(10, 12)},
}
LOAD = {10: load_cifar10, 100: load_cifar100}
PYTHON, BINARY = "cifar-10-batches-py", "cifar-10-batches-bin"


def members(classes=10, form="str keys"):
    """The files of an archive, by path."""
    made = {}
    for name, rows in BATCHES[classes].items():
        labels, coarse = LABELS[classes][rows], LABELS[classes][rows] // 5
        if form == "binary":
            columns = [labels, ROWS[rows]] if classes == 10 else [coarse, labels, ROWS[rows]]
            folder = BINARY if classes == 10 else "cifar-100-binary"
            made[f"{folder}/{name}.bin"] = np.column_stack(columns).astype(np.uint8).tobytes()
            continue
        batch = {"data": ROWS[rows], "coarse_labels": coarse.tolist(), "filenames": [b"a", b"b"]}
        batch["labels" if classes == 10 else "fine_labels"] = labels.tolist()
        if form == "bytes keys":
            batch = {key.encode(): value for key, value in batch.items()}
        made[f"{PYTHON if classes == 10 else 'cifar-100-python'}/{name}"] = pickle.dumps(batch)
    return made


def save(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def assert_is_the_data(data, classes=10):
    assert_array_equal(data.train_images, IMAGES[:10], strict=True)
    assert_array_equal(data.test_images, IMAGES[10:], strict=True)
    assert_array_equal(data.train_labels, np.int32(LABELS[classes][:10]), strict=True)
    assert_array_equal(data.test_labels, np.int32(LABELS[classes][10:]), strict=True)


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("form", ["str keys", "bytes keys", "binary"])
class TestEveryFormat:
    def test_unpacked(self, tmp_path, classes, form):
        contents = members(classes, form)
        inner = (save(tmp_path, contents) / next(iter(contents))).parent
        for path in tmp_path, inner, str(inner):
            assert_is_the_data(data := LOAD[classes](path), classes)
            assert data.path == inner

    @pytest.mark.parametrize("ending", [".tar.gz", ".tar"])
    def test_archive_is_read_and_not_extracted(self, tmp_path, tar, classes, form, ending):
        name = f"cifar-{classes}-{'binary' if form == 'binary' else 'python'}{ending}"
        save(tmp_path, {name: tar(members(classes, form).items(), ending == ".tar.gz")})
        before = sorted(tmp_path.rglob("*"))
        for path in tmp_path, tmp_path / name:
            assert_is_the_data(LOAD[classes](path), classes)
        assert sorted(tmp_path.rglob("*")) == before


def test_the_default_is_the_working_folder_and_then_the_downloads(tmp_path, downloads):
    with pytest.raises(DataError, match=r"cwd or .*downloads; run download_cifar10.py"):
        load_cifar10()
    save(downloads, members())
    assert load_cifar10().path == downloads / PYTHON
    save(tmp_path / "cwd", members())
    assert load_cifar10().path.samefile(tmp_path / "cwd" / PYTHON)
    with pytest.raises(DataError, match=f"there is no {PYTHON} or .* in .*absent"):
        load_cifar10(tmp_path / "absent")


def test_a_folder_named_after_the_archive_is_searched(tmp_path):
    save(tmp_path / "cifar-10-python", members())
    assert_is_the_data(load_cifar10(tmp_path))


@pytest.mark.parametrize("labels", [np.array([0, 7]), (0, 7), list(np.uint8([0, 7]))])
def test_labels_may_be_any_sequence_of_integers(tmp_path, labels):
    batch = pickle.dumps({"data": ROWS[:2], "labels": labels})
    assert_is_the_data(load_cifar10(save(tmp_path, members() | {f"{PYTHON}/data_batch_1": batch})))


@pytest.mark.parametrize(("form", "name"), [("str keys", ""), ("binary", ".bin")])
def test_a_missing_batch_is_named(tmp_path, form, name):
    contents = dict(list(members(10, form).items())[1:])
    with pytest.raises(DataError, match=f"has no data_batch_1{name}$"):
        load_cifar10(save(tmp_path, contents))


@pytest.mark.parametrize(
    ("batch", "problem"),
    [
        ([ROWS], "holds a list, not a dict"),
        ({"labels": [0, 1]}, "no array under 'data'"),
        ({"data": ROWS[:2], "fine_labels": [0, 1]}, "no list of integers under 'labels'"),
        ({"data": ROWS[:2], "labels": [[0], [1]]}, "no list of integers"),
        ({"data": ROWS[:2] / 255, "labels": [0, 1]}, "float64 .* not rows of 3072 bytes"),
        ({"data": ROWS[:2, 1:], "labels": [0, 1]}, "not rows of 3072 bytes"),
        ({"data": ROWS[:0], "labels": []}, "no images"),
        ({"data": ROWS[:2], "labels": [0]}, r"\(1,\) labels for 2 images"),
        ({"data": ROWS[:2], "labels": [0, 2**70]}, "labels for 2 images"),
        ({"data": ROWS[:2], "labels": [0, 10]}, "label 10 of image 1 is not from 0 to 9"),
        ({"data": ROWS[:2], "labels": [-1, 0]}, "label -1 of image 0"),
        ({"data": print}, "asks for 'builtins.print'"),
    ],
)
def test_a_wrong_python_batch_is_named(tmp_path, batch, problem):
    save(tmp_path, members() | {f"{PYTHON}/data_batch_3": pickle.dumps(batch)})
    with pytest.raises(DataError, match=f"cannot read .*data_batch_3: .*{problem}"):
        load_cifar10(tmp_path)


@pytest.mark.parametrize(
    ("data", "problem"),
    [(bytes(3074), "truncated"), (b"", "no images"), (b"\x0a" * 3073, "label 10 of image 0")],
    ids=["truncated", "empty", "label"],
)
def test_a_wrong_binary_batch_is_named(tmp_path, data, problem):
    save(tmp_path, members(10, "binary") | {f"{BINARY}/test_batch.bin": data})
    with pytest.raises(DataError, match=f"test_batch.bin: .*{problem}"):
        load_cifar10(tmp_path)


class TestArchives:
    @pytest.fixture
    def load(self, tmp_path):
        return lambda data: load_cifar10(save(tmp_path, {"archive": data}) / "archive")

    def test_the_other_edition_is_not_mistaken(self, load, tar):
        with pytest.raises(DataError, match=r"CIFAR-10: .*archive has no data_batch_1"):
            load(tar(members(100).items()))

    def test_paths_that_lead_outside_write_nothing(self, tmp_path, load, tar):
        strays = [("../stray", b"x"), (str(tmp_path / "stray"), b"x"), ("._data_batch_1", b"x")]
        assert_is_the_data(load(tar([*strays, *members().items()])))
        assert not list(tmp_path.rglob("*stray"))

    @pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
    def test_links_are_not_followed(self, load, tar, kind):
        link = tarfile.TarInfo("test_batch")
        link.type, link.linkname = kind, f"{PYTHON}/data_batch_1"
        with pytest.raises(DataError, match="test_batch is not a plain file"):
            load(tar([*list(members().items())[:-1], link]))

    def test_two_batches_of_one_name_are_ambiguous(self, load, tar):
        with pytest.raises(DataError, match="holds test_batch twice"):
            load(tar([*members().items(), ("old/test_batch", b"")]))

    def test_damage(self, load, tar):
        plain = tar(members().items(), compress=False)
        zipped = gzip.compress(plain)
        for data, problem in [
            (zipped[:-100], "it is truncated"),
            (zipped[:-8] + bytes(8), "it is damaged"),
            (plain[:3000], "not a whole tar archive"),
            (b"<html>Not Found</html>", "not a whole tar archive"),
            (b"", "not a whole tar archive"),
        ]:
            with pytest.raises(DataError, match=f"cannot read .*archive: .*{problem}"):
                load(data)

    @pytest.mark.parametrize("size", [2**40, 2**80, -512])
    @pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
    def test_a_false_size_takes_no_memory(self, load, kind, size):
        header = tarfile.TarInfo("data_batch_1")
        header.type, header.size = kind, size
        with pytest.raises(DataError, match="cannot read"):
            load(header.tobuf(tarfile.GNU_FORMAT) + bytes(1024))

    def test_the_members_are_limited(self, load, tar):
        with pytest.raises(DataError, match="limit of 1000 members"):
            load(tar((str(number), b"") for number in range(1001)))

    def test_the_unpacked_size_is_limited(self, load, tar, monkeypatch):
        monkeypatch.setattr(files, "LARGEST_BYTES", 1 << 20)
        with pytest.raises(DataError, match="limit of 1 MiB"):
            load(tar([("padding", bytes(2 << 20))]))


def test_a_huge_batch_is_refused_unread(tmp_path):
    with open(save(tmp_path, members()) / PYTHON / "test_batch", "wb") as file:
        file.truncate(files.LARGEST_BYTES + 1)
    with pytest.raises(DataError, match=r"test_batch: .*limit of 512 MiB"):
        load_cifar10(tmp_path)

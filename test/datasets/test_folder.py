import os
import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.devices import require_module

from singa import tensor
from singa.datasets import ImageFolder, Loader
from singa.errors import ArgumentError, DataError

Image = require_module("PIL.Image")

# Four flat quarters, so that a lossy format keeps them and any turn or flip shows.
RGB = np.uint8([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [120, 120, 120]]])
RGB = RGB.repeat(16, 0).repeat(16, 1)
GREY = RGB[..., 0] // 2 + RGB[..., 1] // 4
CENTRES = np.ix_([8, 24], [8, 24])


@pytest.fixture
def root(tmp_path):
    return tmp_path / "données"


def put(root, name, image=None, **options):
    (path := root / name).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(RGB)).save(path, **options)
    return path


def read_back(root, size=32):
    return ImageFolder(root, size)[0].transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.png", "RGB"), ("a.JPG", "RGB"), ("a.Bmp", "RGB"), ("a.webp", "RGB"), ("a.ppm", "RGB"),
        ("a.png", "RGBA"), ("a.jpeg", "CMYK"), ("a.tiff", "CMYK"), ("a.gif", "P"), ("a.png", "P"),
    ],
)  # fmt: skip
def test_colour_modes(root, name, mode):
    put(root, f"c/{name}", Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE))
    assert_allclose(read_back(root)[CENTRES], RGB[CENTRES].astype(int), atol=4)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", GREY),
        ("a.png", np.dstack([GREY, np.full_like(GREY, 255)])),
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.pgm", GREY.astype(np.uint16) * 257),
        ("a.tif", np.float32(GREY / 255)),
    ],
    ids=["8 bits", "alpha", "16 bits", "big-endian", "pgm", "float"],
)
def test_grey_modes(root, name, values):
    put(root, f"c/{name}", Image.fromarray(values))
    assert_array_equal(read_back(root), np.dstack([GREY] * 3))


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_what_is_transparent_is_white(root, name):
    opaque = GREY[..., None] != GREY[0, 0]
    put(root, f"c/{name}", Image.fromarray(np.dstack([RGB, np.uint8(opaque) * 255])))
    assert_array_equal(read_back(root), np.where(opaque, RGB, 255))


# How a camera stores an upright scene under each of EXIF's orientations.
STORED = {
    1: RGB, 2: RGB[:, ::-1], 3: RGB[::-1, ::-1], 4: RGB[::-1], 5: RGB.swapaxes(0, 1),
    6: np.rot90(RGB), 7: RGB[::-1, ::-1].swapaxes(0, 1), 8: np.rot90(RGB, -1), 0: RGB,
}  # fmt: skip


@pytest.mark.parametrize("ending", ["jpg", "png", "tiff", "webp"])
def test_exif_orientation(root, ending):
    for orientation, stored in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        wide = np.pad(stored, ((0, 0), (16, 16), (0, 0)))
        put(root, f"c/a.{ending}", Image.fromarray(wide), exif=exif)
        found = read_back(root)[CENTRES]
        assert_allclose(found, RGB[CENTRES].astype(int), atol=6, err_msg=str(orientation))


@pytest.mark.parametrize(("ending", "zoom"), [("png", 1), ("png", 3), ("jpg", 10)])
def test_any_size_gives_its_central_square(root, ending, zoom):
    tall = np.pad(RGB, ((9, 9), (0, 0), (0, 0))).repeat(zoom, 0).repeat(zoom, 1)
    put(root, f"c/a.{ending}", Image.fromarray(tall))
    inner = np.ix_([3, 12, 19, 28], [3, 12, 19, 28])
    assert_allclose(read_back(root)[inner], RGB[inner].astype(int), atol=6)


def test_an_untidy_folder(root, tmp_path):
    apart = unicodedata.normalize("NFD", "é")
    for name in "猫/b.PNG", "猫/deeper/a.png", f"{apart}/a.png", "z/.hidden.png", ".git/a.png":
        put(root, name)
    put(root, "z/really a png.jpg", format="PNG")
    put(root, "__MACOSX/z/a.png")
    for name in "z/._a.jpg", "z/Thumbs.db", "z/notes.txt", ".DS_Store", "README":
        (root / name).write_text("no image")
    (root / "linked").symlink_to(put(tmp_path, "elsewhere/a.png").parent)
    (root / "z/link.png").symlink_to(tmp_path / "elsewhere/a.png")
    (root / "z/up").symlink_to(root)
    (root / "z/self").symlink_to(".")
    folder = ImageFolder(root, 32)
    assert folder.classes == ["linked", "z", "é", "猫"]
    assert folder.labels.tolist() == [0, 1, 1, 2, 3, 3]
    assert folder.skipped == [str(root / "README"), str(root / "z/notes.txt")]
    assert_array_equal(folder[:], [RGB.transpose(2, 0, 1)] * 6)


def test_another_folder_takes_the_same_numbers(root):
    put(root, "dog/a.png")
    (root / "cat").mkdir()
    assert ImageFolder(root, classes=["ant", "cat", "dog"]).labels.tolist() == [2]
    with pytest.raises(DataError, match="'dog', which is not a known class"):
        ImageFolder(root, classes=["cat"])
    with pytest.raises(DataError, match="no images of the class 'cat'"):
        ImageFolder(root)
    with pytest.raises(DataError, match="no images in folders"):
        ImageFolder(root / "dog")
    with pytest.raises(DataError, match="nowhere: No such file"):
        ImageFolder(root / "nowhere")
    with pytest.raises(ArgumentError, match="distinct names"):
        ImageFolder(root, classes=["dog", "dog"])


def test_a_split_takes_its_share_of_each_class(root):
    for name, count in {"a": 10, "b": 2, "c": 1}.items():
        for number in range(count):
            put(root, f"{name}/{number}.bmp")
    folder = ImageFolder(root)
    rest, taken = folder.split(0.2)
    assert (taken.labels.tolist(), np.bincount(rest.labels).tolist()) == ([0, 0, 1], [8, 1, 1])
    assert sorted(rest.paths + taken.paths) == folder.paths
    assert folder.split(0.2)[1].paths == taken.paths != folder.split(0.2, seed=1)[1].paths


def test_a_folder_gives_the_batches_of_its_arrays(root, dev):
    images = np.random.default_rng(0).integers(256, size=(9, 3, 5, 5), dtype=np.uint8)
    for number, image in enumerate(images):
        put(root, f"{number // 3}/{number}.png", Image.fromarray(image.transpose(1, 2, 0)))
    sources = ImageFolder(root, 5), (images, np.arange(9) // 3)
    ours, theirs = (Loader(each, 2, dev, train=True, workers=3) for each in sources)
    for batch, same in zip(ours, theirs, strict=True):
        for part in 0, 1:
            assert_array_equal(tensor.to_numpy(batch[part]), tensor.to_numpy(same[part]))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b""), "not an image"),
        (lambda path: path.write_bytes(b"%!PS-Adobe-3.0 EPSF-3.0\n"), "not an image"),
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "truncated"),
        (lambda path: path.write_bytes(b"P5 99999 99999 255 "), "exceeds limit"),
        (lambda path: Image.new("F", (2, 2), 7).save(path, "TIFF"), "7.0 to 7.0, not 0 to 1"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_an_unreadable_image_is_named(root, spoil, cause):
    put(root, "c/a.jpg")
    bad = put(root, "c/bäd.jpg")
    folder = ImageFolder(root, 8)
    spoil(bad)
    with pytest.raises(DataError, match=f"cannot read .*c/bäd.jpg: .*{cause}") as error:
        list(Loader(folder, 1))
    assert [folder.problems(rank, 2) for rank in (0, 1)] == [[], [str(error.value)]]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("c/bad.png", os.mkfifo),
        ("c/bad.png", lambda path: path.symlink_to("gone")),
        ("bad", lambda path: path.symlink_to("gone")),
    ],
)
def test_what_cannot_be_opened_is_named_at_once(root, name, make):
    put(root, "c/a.png")
    make(root / name)
    with pytest.raises(DataError, match=f"{name}: it is a broken link"):
        ImageFolder(root)


def test_an_index_means_what_it_does_for_an_array(root):
    for number in range(3):
        put(root, f"c/{number}.png", Image.new("L", (2, 2), number))
    folder = ImageFolder(root, 2)
    for index in [True, False, True], np.array([False, True, True]), [2, -3], []:
        assert_array_equal(folder[index], folder[:][index], strict=True)
    with pytest.raises(ArgumentError, match="index only the images"):
        folder[0, 1]


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "CMYK"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_an_uncompressed_tiff_that_is_not_square_is_turned(root, mode, orientation, turns):
    wide, exif = np.pad(GREY, ((0, 0), (8, 8))), Image.Exif()
    exif[0x0112] = orientation
    put(root, "c/a.tif", Image.fromarray(wide).convert(mode), exif=exif)
    assert_array_equal(read_back(root)[..., 0], np.rot90(GREY, turns))


def test_transparent_16_bit_grey_is_white(root):
    put(root, "c/a.png", Image.fromarray(np.uint16([[0, 257], [514, 0]])), transparency=0)
    assert_array_equal(read_back(root, 2)[..., 0], [[255, 1], [2, 255]])

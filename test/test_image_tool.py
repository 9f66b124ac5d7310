import random
import sys

import numpy as np
import pytest
from support.devices import require_module

from singa import image_tool
from singa.errors import ArgumentError, DataError

Image = require_module("PIL.Image")


def picture(width=12, height=8):
    """Red is a pixel's column, and green its row."""
    rows, columns = np.indices((height, width))
    return Image.fromarray(np.dstack([columns, rows, np.full_like(rows, 250)]).astype(np.uint8))


def tool(*images):
    return image_tool.ImageTool().set(images or [picture()])


def corners(images):
    return [image.getpixel((0, 0))[:2] for image in images]


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)


def test_loading_replaces_the_list_and_converts(tmp_path):
    picture().convert("RGBA").save(tmp_path / "a.png")
    images = tool().load(tmp_path / "a.png").append(picture(1, 1))
    assert images.num_augmentation() == 2
    assert images.get()[0] == picture()
    assert images.load(tmp_path / "a.png", grayscale=True).get()[0].mode == "L"


def test_transforms_chain_or_leave_the_tool_alone():
    images = tool()
    assert images.crop5((4, 2), num_case=5).flip(num_case=2) is images
    assert len(images.flip_down(num_case=2, inplace=False)) == 20
    assert images.num_augmentation() == 10


def test_the_fixed_crops():
    five = [(0, 0), (0, 6), (8, 0), (8, 6), (4, 3)]
    assert corners(tool().crop5((4, 2), 5).get()) == five
    assert corners(tool().crop3((8, 8), 3).get()) == [(0, 0), (2, 0), (4, 0)]
    assert corners(tool(picture(8, 12)).crop3((8, 8), 3).get()) == [(0, 0), (0, 2), (0, 4)]
    eight = tool().crop8((4, 2), 8).get()
    assert [image.size for image in eight] == [(4, 2)] * 8
    assert corners(eight[:5]) == five
    assert eight[5] == picture().crop((0, 0, 8, 8)).resize((4, 2), Image.Resampling.BILINEAR)


def test_cases_are_drawn_afresh_for_each_image_without_replacement():
    found = corners(tool(*[picture()] * 100).crop5((4, 2), 2).get())
    pairs = set(zip(found[::2], found[1::2], strict=True))
    assert len(pairs) == 10
    assert all(first != second for first, second in pairs)


def test_random_crops_reach_every_place():
    found = corners(tool(*[picture()] * 100).random_crop((10, 7)).get())
    assert set(found) == {(left, top) for left in range(3) for top in range(2)}


def test_random_regions_keep_to_their_area_and_proportions():
    images = tool(*[picture(100, 100)] * 100).random_crop_resize((100, 100)).get()
    widths, heights = np.array([np.ptp(image, (0, 1))[:2] + 1.0 for image in images]).T
    assert 750 < (widths * heights).min() < 2000 < 8000 < (widths * heights).max()
    assert 0.7 < (widths / heights).min() < 0.85 < 1.2 < (widths / heights).max() < 1.4
    assert tool(picture(200, 1)).random_crop_resize((3, 2)).get()[0].size == (3, 2)


@pytest.mark.parametrize(
    ("name", "arguments", "sizes"),
    [
        ("resize_by_list", ([4, 16], 2), {(6, 4), (24, 16)}),
        ("scale_by_list", ([4],), {(6, 4)}),
        ("resize_by_range", ((4, 6),), {(6, 4), (7, 5)}),
        ("scale_by_range", ((2, 3),), {(3, 2)}),
        ("resize_by_hw_list", ([(3, 5)],), {(5, 3)}),
        ("resize_by_hw_range", ([(3, 4), (5, 7)],), {(5, 3), (6, 3)}),
    ],
)
def test_resizing(name, arguments, sizes):
    images = getattr(tool(*[picture()] * 20), name)(*arguments, inplace=False)
    assert {image.size for image in images} == sizes


def test_rotation_is_in_degrees():
    assert corners(tool(picture(8, 8)).rotate_by_list([90, 180], 2).get()) == [(7, 0), (7, 7)]
    assert corners(tool(picture(8, 8)).rotate_by_range((90, 91)).get()) == [(7, 0)]


@pytest.mark.parametrize(("name", "corner"), [("flip", (11, 0)), ("flip_down", (0, 7))])
def test_flips(name, corner):
    assert corners(getattr(tool(), name)(2).get()) == [(0, 0), corner]
    assert 80 < corners(getattr(tool(*[picture()] * 200), name)().get()).count(corner) < 120


def test_a_colour_cast_shifts_half_the_channels_and_saturates():
    images = tool(*[Image.new("RGB", (1, 1), (100, 2, 254))] * 300).color_cast(5).get()
    red, green, blue = np.array([image.getpixel((0, 0)) for image in images]).T
    assert set(red) == set(range(95, 106))
    assert 0.45 < np.mean(red == 100) < 0.65
    assert (set(green), set(blue)) == (set(range(8)), set(range(249, 256)))


def test_enhancing_grey_changes_its_brightness_half_the_time():
    images = tool(*[Image.new("RGB", (4, 4), (100, 100, 100))] * 200).enhance(0.2).get()
    levels = np.array([image.getpixel((1, 1))[0] for image in images])
    assert 79 <= levels.min() < 85 < 115 < levels.max() <= 120
    assert 0.4 < np.mean(levels == 100) < 0.6


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: tool().random_crop((8, 12)), r"cannot crop \(8, 12\) from an image of \(12, 8\)"),
        (lambda: tool().crop5((2, 2), 6), "num_case must be from 1 to 5, not 6"),
        (lambda: tool().resize_by_range((4, 4)), r"low below high, not \(4, 4\)"),
        (lambda: tool().resize_by_list([0]), "cannot resize"),
        (lambda: image_tool.crop(picture(), (2, 2), "top"), "'top' is not one of left_top"),
    ],
)
def test_bad_arguments_are_named(call, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        call()


def test_without_pillow_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match="pip install pillow"):
        image_tool.load_img("a.png")


GREY = np.uint8([[0, 30, 100], [200, 254, 255]])
DEEP = GREY.astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("a.png", DEEP),
        ("a.pgm", DEEP),
        ("a.tif", DEEP),
        ("a.tif", DEEP.astype(">u2")),
        ("a.tif", GREY.astype(np.int32)),
        ("a.tif", GREY.astype(np.float32)),
    ],
)
def test_more_than_8_bits_are_not_clipped(tmp_path, name, stored):
    Image.fromarray(stored).save(path := tmp_path / name)
    np.testing.assert_array_equal(image_tool.load_img(path, grayscale=True), GREY)
    np.testing.assert_array_equal(image_tool.load_img(path), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("stored", "tags"),
    [(np.int32([[256]]), {}), (np.float32([[-3]]), {}), (np.float32([[np.nan]]), {}),
     (np.uint8([[253]]), {339: 2})],
    ids=["large", "negative", "nan", "signed bytes"],
)  # fmt: skip
def test_values_that_would_be_clipped_or_wrap_around_are_refused(tmp_path, stored, tags):
    Image.fromarray(stored).save(tmp_path / "a.tif", tiffinfo=tags)
    with pytest.raises(DataError, match=r"a\.tif: its values go from (256|-3|nan)"):
        image_tool.load_img(tmp_path / "a.tif")


def test_floats_that_turn_black_give_a_warning(tmp_path):
    Image.fromarray(np.float32(GREY / 255)).save(tmp_path / "a.tif")
    with pytest.warns(RuntimeWarning, match="turns black"):
        image_tool.load_img(tmp_path / "a.tif")


@pytest.mark.parametrize("change", [("color_cast", 20), ("enhance", 0.3)])
def test_colours_change_alike_however_they_are_stored(change):
    def changed(image):
        random.seed(1)
        function = getattr(image_tool, change[0])
        return np.array([function(image, change[1]) for _ in range(4)])

    np.testing.assert_array_equal(changed(Image.fromarray(DEEP)), changed(Image.fromarray(GREY)))
    palette = picture().quantize(16)
    np.testing.assert_array_equal(changed(palette), changed(palette.convert("RGB")))


@pytest.mark.parametrize("order", "<>")
def test_16_bit_images_are_resized_and_turned_as_others_are(order):
    def moved(array):
        images = tool(Image.fromarray(array.repeat(4, 0).repeat(4, 1)))
        return np.asarray(images.resize_by_list([5]).rotate_by_list([20]).flip(2).get()[1])

    deep = (GREY.astype(np.uint16) * 256).astype(f"{order}u2")
    np.testing.assert_allclose(moved(deep) / 256, moved(GREY), atol=1)

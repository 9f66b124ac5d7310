"""Image augmentation on Pillow, which is optional. Chance comes from Python's `random`.

A patch is (width, height), and a range leaves out its upper end.
"""

from __future__ import annotations

import math
import os
import random
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from singa._io.deep_images import eight_bit
from singa.errors import ArgumentError, DataError

if TYPE_CHECKING:
    from PIL.Image import Image

_T = TypeVar("_T")
_Pair = Sequence[int]

# How much of the spare width and height lies before the patch.
_CORNERS_AND_CENTRE = {
    "left_top": (0, 0),
    "left_bottom": (0, 1),
    "right_top": (1, 0),
    "right_bottom": (1, 1),
    "center": (0.5, 0.5),
}
_ALONG_WIDTH = {"left": 0, "center": 0.5, "right": 1}
_ALONG_HEIGHT = {"top": 0, "middle": 0.5, "bottom": 1}


def _pillow(module: str = "Image") -> Any:
    try:
        return import_module(f"PIL.{module}")
    except ImportError as error:
        raise ImportError("singa.image_tool needs Pillow: pip install pillow") from error


def load_img(path: str | os.PathLike[str], grayscale: bool = False) -> Image:
    """With 8 bits to a value. 16 bits are scaled, and 32 bits must hold values from 0 to 255."""
    with _pillow().open(path) as file:
        try:
            image: Image = eight_bit(file).convert("L" if grayscale else "RGB")
        except DataError as error:
            raise DataError(f"cannot read {path}: {error}") from None
    return image


def crop(img: Image, patch: _Pair, position: str) -> Image:
    """At left_top, left_bottom, right_top, right_bottom or center."""
    across, down = _look_up("crop", position, _CORNERS_AND_CENTRE)
    spare_width, spare_height = _spare(img, patch)
    return _cut(img, int(spare_width * across), int(spare_height * down), patch)


def crop_and_resize(img: Image, patch: _Pair, position: str) -> Image:
    """The largest square at left, center, right, top, middle or bottom, resized to the patch."""
    along = _look_up("crop_and_resize", position, _ALONG_WIDTH | _ALONG_HEIGHT)
    side = min(img.size)
    left, top = (int((length - side) * along) for length in img.size)
    return _resized(_cut(img, left, top, (side, side)), patch)


def resize(img: Image, small_size: int) -> Image:
    """Keep the proportions, and give the shorter side this length."""
    return _resized(img, [length * small_size // min(img.size) for length in img.size])


scale = resize


def resize_by_hw(img: Image, size: _Pair) -> Image:
    """`size` is (height, width)."""
    return _resized(img, size[::-1])


def color_cast(img: Image, offset: int) -> Image:
    """Add to each channel, with probability 1/2, an integer within ±offset."""
    img, table = _with_levels(img), []
    for band in img.getbands():
        shift = random.randint(-offset, offset) if band != "A" and _heads() else 0
        table += [min(max(value + shift, 0), 255) for value in range(256)]
    return img.point(table)


def enhance(img: Image, scale: float) -> Image:
    """Scale colour, contrast, brightness and sharpness by 1 ± scale, each with probability 1/2."""
    img = _with_levels(img)
    for quality in "Color", "Contrast", "Brightness", "Sharpness":
        if _heads():
            enhancer = getattr(_pillow("ImageEnhance"), quality)
            img = enhancer(img).enhance(random.uniform(1 - scale, 1 + scale))
    return img


def flip(img: Image) -> Image:
    return img.transpose(_pillow().Transpose.FLIP_LEFT_RIGHT)


def flip_down(img: Image) -> Image:
    return img.transpose(_pillow().Transpose.FLIP_TOP_BOTTOM)


def get_list_sample(l: Sequence[_T], sample_size: int) -> list[_T]:  # noqa: E741
    """Drawn without replacement, and kept in their order."""
    if not 1 <= sample_size <= len(l):
        raise ArgumentError(f"num_case must be from 1 to {len(l)}, not {sample_size!r}")
    return [l[index] for index in sorted(random.sample(range(len(l)), sample_size))]


class ImageTool:
    """A list of images. Each transform maps them all, to `num_case` different variants of each.

    It returns this tool, so that calls chain, or with `inplace=False` only the new list.
    """

    def __init__(self) -> None:
        self.imgs: list[Image] = []

    def load(self, path: str | os.PathLike[str], grayscale: bool = False) -> ImageTool:
        return self.set([load_img(path, grayscale)])

    def set(self, imgs: Iterable[Image]) -> ImageTool:
        self.imgs = list(imgs)
        return self

    def append(self, img: Image) -> ImageTool:
        self.imgs.append(img)
        return self

    def get(self) -> list[Image]:
        return self.imgs

    def num_augmentation(self) -> int:
        return len(self.imgs)

    def resize_by_range(self, rng: _Pair, inplace: bool = True) -> Any:
        return self.resize_by_list(_span(rng), 1, inplace)

    def resize_by_list(
        self, size_list: Sequence[int], num_case: int = 1, inplace: bool = True
    ) -> Any:
        return self._choose(resize, size_list, num_case, inplace)

    scale_by_range, scale_by_list = resize_by_range, resize_by_list

    def resize_by_hw_range(self, rng: Sequence[_Pair], inplace: bool = True) -> Any:
        """`rng` is the range of the height and that of the width."""
        spans = [_span(each) for each in rng]
        return self._map(lambda img: [resize_by_hw(img, [*map(random.choice, spans)])], inplace)

    def resize_by_hw_list(
        self, size_list: Sequence[_Pair], num_case: int = 1, inplace: bool = True
    ) -> Any:
        return self._choose(resize_by_hw, size_list, num_case, inplace)

    def rotate_by_range(self, rng: _Pair, inplace: bool = True) -> Any:
        return self.rotate_by_list(_span(rng), 1, inplace)

    def rotate_by_list(
        self, angle_list: Sequence[float], num_case: int = 1, inplace: bool = True
    ) -> Any:
        """In degrees, anticlockwise."""
        return self._choose(lambda img, angle: img.rotate(angle), angle_list, num_case, inplace)

    def crop5(self, patch: _Pair, num_case: int = 1, inplace: bool = True) -> Any:
        """From the four corners and the centre."""
        return self._crop([(crop, each) for each in _CORNERS_AND_CENTRE], patch, num_case, inplace)

    def crop3(self, patch: _Pair, num_case: int = 1, inplace: bool = True) -> Any:
        """From the three squares along the longer side, resized."""
        squares = [(crop_and_resize, each) for each in _ALONG_WIDTH]
        return self._crop(squares, patch, num_case, inplace)

    def crop8(self, patch: _Pair, num_case: int = 1, inplace: bool = True) -> Any:
        """From those of `crop5` and `crop3`."""
        ways = [(crop, each) for each in _CORNERS_AND_CENTRE]
        ways += [(crop_and_resize, each) for each in _ALONG_WIDTH]
        return self._crop(ways, patch, num_case, inplace)

    def random_crop(self, patch: _Pair, inplace: bool = True) -> Any:
        return self._map(lambda img: [_cut_anywhere(img, patch)], inplace)

    def random_crop_resize(self, patch: _Pair, inplace: bool = True) -> Any:
        """From 8 to 100% of the area, with proportions from 3/4 to 4/3, resized."""
        return self._map(lambda img: [_random_region(img, patch)], inplace)

    def flip(self, num_case: int = 1, inplace: bool = True) -> Any:
        """With probability 1/2, or with `num_case=2` both ways."""
        return self._either(flip, num_case, inplace)

    def flip_down(self, num_case: int = 1, inplace: bool = True) -> Any:
        return self._either(flip_down, num_case, inplace)

    def color_cast(self, offset: int = 20, inplace: bool = True) -> Any:
        return self._map(lambda img: [color_cast(img, offset)], inplace)

    def enhance(self, scale: float = 0.2, inplace: bool = True) -> Any:
        return self._map(lambda img: [enhance(img, scale)], inplace)

    def _map(self, variants: Callable[[Image], list[Image]], inplace: bool) -> Any:
        results = [variant for img in self.imgs for variant in variants(img)]
        return self.set(results) if inplace else results

    def _choose(
        self, make: Callable[[Image, _T], Image], cases: Sequence[_T], count: int, inplace: bool
    ) -> Any:
        return self._map(
            lambda img: [make(img, case) for case in get_list_sample(cases, count)], inplace
        )

    def _crop(
        self,
        ways: Sequence[tuple[Callable[[Image, _Pair, str], Image], str]],
        patch: _Pair,
        count: int,
        inplace: bool,
    ) -> Any:
        return self._choose(lambda img, way: way[0](img, patch, way[1]), ways, count, inplace)

    def _either(self, change: Callable[[Image], Image], count: int, inplace: bool) -> Any:
        return self._choose(
            lambda img, changed: change(img) if changed else img, (False, True), count, inplace
        )


def _with_levels(img: Image) -> Image:
    """An image whose values are levels from 0 to 255, and not, say, places in a palette."""
    if img.mode in ("P", "PA"):
        return img.convert("RGBA" if img.mode == "PA" or "transparency" in img.info else "RGB")
    try:
        levels: Image = img.convert("L") if img.mode == "1" else eight_bit(img)
    except DataError as error:
        raise DataError(f"cannot change the colours of an image: {error}") from None
    return levels


def _heads() -> bool:
    return random.random() < 0.5


def _span(rng: _Pair) -> range:
    if len(rng) != 2 or rng[0] >= rng[1]:
        raise ArgumentError(f"a range is (low, high) with low below high, not {rng}")
    return range(*rng)


def _look_up(what: str, position: str, positions: dict[str, _T]) -> _T:
    if position not in positions:
        raise ArgumentError(f"{what}: {position!r} is not one of {', '.join(positions)}")
    return positions[position]


def _spare(img: Image, patch: _Pair) -> tuple[int, int]:
    if not (0 < patch[0] <= img.width and 0 < patch[1] <= img.height):
        raise ArgumentError(f"cannot crop {tuple(patch)} from an image of {img.size}")
    return img.width - patch[0], img.height - patch[1]


def _cut(img: Image, left: int, top: int, patch: _Pair) -> Image:
    return img.crop((left, top, left + patch[0], top + patch[1]))


def _cut_anywhere(img: Image, patch: _Pair) -> Image:
    left, top = (random.randint(0, spare) for spare in _spare(img, patch))
    return _cut(img, left, top, patch)


def _resized(img: Image, size: _Pair) -> Image:
    width, height = map(int, size)
    if min(width, height) < 1:
        raise ArgumentError(f"cannot resize an image to width {width} and height {height}")
    return img.resize((width, height), _pillow().Resampling.BILINEAR)


def _random_region(img: Image, patch: _Pair) -> Image:
    for _ in range(10):
        area = random.uniform(0.08, 1) * img.width * img.height
        aspect = random.uniform(3 / 4, 4 / 3)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= img.width and 0 < height <= img.height:
            return _resized(_cut_anywhere(img, (width, height)), patch)
    return crop_and_resize(img, patch, "center")

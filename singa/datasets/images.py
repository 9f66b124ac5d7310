"""Decoding an image file, of whatever mode and orientation, to a square of RGB bytes."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._io.deep_images import eight_bit
from singa._runtime.extras import require
from singa.errors import DataError

# Pillow reads the last three with plug-ins. Without, they are named rather than silently left out.
EXTENSIONS = (
    ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm",
    ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp", ".heic", ".heif", ".jxl",
)  # fmt: skip

# The content picks among these. Others of Pillow's formats, such as EPS, run programs.
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "HEIF", "JXL"

_ORIENTATION = 0x0112
_TO_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def pillow() -> Any:
    module = require("PIL.Image", "finetune")
    module.init()
    return module


def read_square(path: str, size: int) -> NDArray[np.uint8]:
    """The largest square about the centre, upright and resized: (3, size, size)."""
    library = pillow()
    formats = [each for each in _FORMATS if each in library.OPEN]
    try:
        # Given a path, Pillow maps an uncompressed TIFF, and scrambles one that lies on its side.
        with open(path, "rb") as stream, library.open(stream, formats=formats) as file:
            file.draft(None, (2 * size, 2 * size))  # A large JPEG decodes faster when scaled.
            file.load()
            image, turn = _as_rgb(file), _turn_of(file)
            (width, height), side = image.size, min(image.size)
            box = (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
            image = image.resize((size, size), library.Resampling.BILINEAR, box)
    except library.UnidentifiedImageError:
        raise DataError(f"cannot read {path}: it is not an image of a known format") from None
    except Exception as error:  # Pillow's decoders raise all kinds for a damaged file.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise DataError(f"cannot read {path}: {cause}") from None
    upright = image.transpose(library.Transpose[turn]) if turn else image
    return np.asarray(upright).transpose(2, 0, 1)


def _turn_of(image: Any) -> str | None:
    """After `load`, which itself turns a TIFF and drops its tag."""
    with suppress(Exception):  # Damaged metadata does not spoil the pixels.
        return _TO_UPRIGHT.get(image.getexif().get(_ORIENTATION))
    return None


def _as_rgb(image: Any) -> Any:
    library = pillow()
    image = eight_bit(image, integer_white=65535, float_white=1)
    if image.mode in ("RGBA", "RGBa", "LA", "PA") or "transparency" in image.info:
        backdrop = library.new("RGBA", image.size, "white")
        image = library.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")

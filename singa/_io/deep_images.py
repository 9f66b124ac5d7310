"""Pillow's images of more than 8 bits, which its own `convert` clips at 255."""

import warnings
from typing import Any

import numpy as np

from singa._runtime.extras import require
from singa.errors import DataError

_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _SIGNED = 258, 339, (2,)  # In a TIFF.


def eight_bit(image: Any, integer_white: int = 255, float_white: int = 255) -> Any:
    """The image with a byte to a value. The arguments give white for 32-bit images."""
    tags = getattr(image, "tag_v2", {})
    if image.mode == "L" and tags.get(_SAMPLE_FORMAT) == _SIGNED:  # Pillow drops the sign.
        values, white = np.asarray(image).view(np.int8), 255
    elif image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        values, white = np.asarray(image), 2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1
    elif image.mode in ("I", "F"):
        values, white = np.asarray(image), integer_white if image.mode == "I" else float_white
    else:
        return image
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= white:
        raise DataError(f"its values go from {low} to {high}, not 0 to {white}")
    if image.mode == "F" and 0 < high <= 1 < white:
        warnings.warn(
            f"a float image with values from 0 to 1 turns black, as white is {white}; multiply it"
            f" by {white}, or read it with datasets.ImageFolder",
            RuntimeWarning,
            stacklevel=3,
        )
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    pixels = np.rint(values * (255 / white)).astype(np.uint8)
    return require("PIL.Image", "finetune").fromarray(pixels)

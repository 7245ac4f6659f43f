"""Rendering of a line of text, in Pillow's own font or in the one that EVO_FONT names."""

import functools
import math
import os

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from evo._util.tensors import Array
from evo.errors import ConfigError, warn


def line_height(size: int) -> int:
    """Return the height in pixels of what `render` gives."""
    return round(1.3 * size)


@functools.lru_cache(maxsize=8192)
def line_width(text: str, size: int) -> int:
    """Return the width in pixels of what `render` gives."""
    return math.ceil(_font(size).getlength(text)) + 2 * _margin(size)


@functools.lru_cache(maxsize=1024)
def render(text: str, size: int) -> Array:
    """Return how much ink covers each pixel of a line of text, from 0 to 255."""
    if not (text.isascii() or os.environ.get("EVO_FONT")):
        warn(
            "The built-in font draws most characters beyond ASCII as boxes. Set EVO_FONT to the "
            "name or path of a font file that has them, such as DejaVuSans.ttf."
        )
    image = Image.new("L", (line_width(text, size), line_height(size)))
    ImageDraw.Draw(image).text((_margin(size), size), text, 255, _font(size), anchor="ls")
    return np.asarray(image)


def _margin(size: int) -> int:
    return size // 5


@functools.lru_cache(maxsize=64)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    name = os.environ.get("EVO_FONT")
    try:
        return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
    except OSError as error:
        raise ConfigError(f"EVO_FONT={name} names no font that can be read: {error}.") from None

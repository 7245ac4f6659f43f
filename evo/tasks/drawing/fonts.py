"""Rendering of a line of text, in Pillow's own font or in installed ones that have its letters."""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import platformdirs
from PIL import Image, ImageDraw, ImageFont

from evo._util.tensors import Array
from evo.errors import warn

FontFile = Path | None  # None is Pillow's own font, which has little beyond ASCII

_NOT_A_CHARACTER = "\U0010ffff"  # which every font draws as its sign for a missing one
_PROBE_SIZE = 16


def line_height(size: int) -> int:
    """Return the height in pixels of what `render` gives."""
    return round(1.3 * size)


@functools.lru_cache(maxsize=8192)
def line_width(text: str, size: int) -> int:
    """Return the width in pixels of what `render` gives."""
    length = sum(font.getlength(run) for font, run in _runs(text, size))
    return math.ceil(length) + 2 * _margin(size)


@functools.lru_cache(maxsize=1024)
def render(text: str, size: int) -> Array:
    """Return how much ink covers each pixel of a line of text, from 0 to 255."""
    image = Image.new("L", (line_width(text, size), line_height(size)))
    pen = ImageDraw.Draw(image)
    x = float(_margin(size))
    for font, run in _runs(text, size):
        pen.text((x, size), run, fill=255, font=font, anchor="ls")
        x += font.getlength(run)
    return np.asarray(image)


def _margin(size: int) -> int:
    return size // 5


def _runs(text: str, size: int) -> Iterator[tuple[ImageFont.FreeTypeFont, str]]:
    """Split text into as few runs as its fonts allow, since a split breaks joined scripts."""
    for file in dict.fromkeys(map(_font_for, text)):
        if all(_has_character(file, character) for character in text):
            yield _load(file, size), text
            return
    for file, characters in itertools.groupby(text, _font_for):
        yield _load(file, size), "".join(characters)


@functools.cache
def _font_for(character: str) -> FontFile:
    """Return the first font that has a character, and warn if none has."""
    if _has_character(None, character):
        return None
    for file in _installed_fonts():
        if _has_character(file, character):
            return file
    warn(
        "No installed font has all the characters of a label, so some are drawn as boxes. "
        "Install one, such as Noto Sans (on Debian, fonts-noto-core and fonts-noto-cjk)."
    )
    return None


@functools.lru_cache(maxsize=16384)
def _has_character(file: FontFile, character: str) -> bool:
    if file is None and character.isascii():
        return True
    try:
        font = _load(file, _PROBE_SIZE)
        return bytes(font.getmask(character)) != bytes(font.getmask(_NOT_A_CHARACTER))
    except OSError:  # an unreadable file, or a font of fixed sizes
        return False


@functools.lru_cache(maxsize=64)
def _load(file: FontFile, size: int) -> ImageFont.FreeTypeFont:
    font = ImageFont.load_default(size) if file is None else ImageFont.truetype(file, size)
    assert isinstance(font, ImageFont.FreeTypeFont)
    return font


@functools.cache
def _installed_fonts() -> list[Path]:
    """List the font files of Linux, macOS and Windows, with plain sans-serif ones first."""
    folders = [
        platformdirs.user_data_path("fonts", appauthor=False),
        *map(Path, ["/usr/share/fonts", "/usr/local/share/fonts", "C:/Windows/Fonts"]),
        *map(Path, ["/System/Library/Fonts", "/Library/Fonts"]),
        *(Path.home() / name for name in (".fonts", "Library/Fonts")),
    ]
    files = (file for folder in folders for file in folder.rglob("*.[oOtT][tT][cCfF]"))
    return sorted(files, key=_preference)


def _preference(file: Path) -> tuple[bool, bool, int, Path]:
    name = file.stem.lower()
    is_styled = any(style in name for style in ("bold", "italic", "oblique", "light", "thin"))
    return is_styled, "sans" not in name, len(name), file

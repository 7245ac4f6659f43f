"""The colours that things are drawn in."""

import colorsys
from collections.abc import Sequence

import numpy as np

from evo.errors import ConfigError

# A number, such as a class or a track's id, which picks from a palette. Or red, green and blue.
Color = int | Sequence[int]
Bgr = tuple[int, ...]


def to_rgb(color: Color) -> tuple[int, ...]:
    """Return a colour's red, green and blue, from 0 to 255."""
    if isinstance(color, int | np.integer):
        hue = int(color) * 0.618 % 1  # the golden ratio keeps neighbouring classes apart
        return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.7, 1)[::-1])
    channels = np.asarray(color)
    is_three_integers = channels.shape == (3,) and channels.dtype.kind in "iu"
    if not is_three_integers or channels.min() < 0 or channels.max() > 255:
        raise ConfigError(
            "A color is a whole number, which picks from the palette, or (red, green, blue) in "
            f"whole numbers from 0 to 255; got {color!r}."
        )
    return tuple(channels.tolist())


def to_bgr(color: Color) -> Bgr:
    """Return a colour in the order of the canvas's pixels."""
    return to_rgb(color)[::-1]


def contrasting(background: Bgr) -> Bgr:
    """Return black or white, whichever is easier to read on a background."""
    blue, green, red = ((channel / 255) ** 2.2 for channel in background)
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    return (0, 0, 0) if luminance > 0.18 else (255, 255, 255)  # where the contrasts are equal

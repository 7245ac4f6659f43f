"""Preprocess: the recipe that turns a picture into a model's input."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from evo._util import checks, limits
from evo._util.options import as_given, option
from evo.errors import ConfigError

CROP_FITS = ("center-crop", "stretch-crop")
FREE_SIZE_FITS = ("short-side", "nearest-side")  # the input's size follows the picture's
FITS = ("stretch", "letterbox", *CROP_FITS, *FREE_SIZE_FITS)
COLORS = ("rgb", "bgr", "gray", "yuv444")
LAYOUTS = ("NCHW", "NHWC")
ANCHORS = ("center", "top-left")
ROUNDINGS = ("nearest", "down")
INTERPOLATIONS = (
    *("nearest", "linear", "cubic", "area"),
    *("nearest-exact", "linear-antialias", "cubic-antialias"),
)

PerChannel = float | Sequence[float]


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """How to fit a picture to the model; each value becomes `(pixel * scale - mean) / std`.

    A field left as None comes from the model's or decoder's own recipe, or else from its default.

    width, height: the input's size; by default the model's.
    fit: stretch (default), letterbox, center-crop or stretch-crop; or short-side or nearest-side,
        with which the input's size follows the picture's shape.
    color: rgb (default; gray for a model with one channel), bgr, gray or yuv444.
    layout: NCHW or NHWC; by default whichever fits the model.
    scale, mean, std: one number, or one a channel in the order of `color`. By default 1/255
        (1 for a model that takes integers), 0 and 1.
    interpolation: OpenCV's nearest, linear (default), cubic or area; or Pillow's, which
        torchvision and timm use: nearest-exact, linear-antialias or cubic-antialias.
    anchor, pad: where letterbox puts the picture, center (default) or top-left, and the pixel
        value around it (default 0).
    crop_fraction: the share of the side that a crop keeps (default 1).
    short_side, long_side, multiple_of: for short-side, the length of the input's short side; the
        limit of its long side (default four times that); and what both are rounded to (default 1).
        nearest-side brings whichever side changes less to `short_side`.
    rounding: of a crop's offset and to `multiple_of`: nearest (default) or down.
    """

    width: int | None = option(None, "PIXELS", "The input's width, if the model leaves it free.")
    height: int | None = option(None, "PIXELS", "The input's height, if the model leaves it free.")
    fit: str | None = option(
        None,
        "NAME",
        "How the picture is fitted to the input: stretch (the default), letterbox, center-crop, "
        "stretch-crop, short-side or nearest-side.",
    )
    color: str | None = option(
        None, "NAME", "The channels that the model takes: rgb (the default), bgr, gray or yuv444."
    )
    layout: str | None = option(None, "NAME", "NCHW or NHWC. Default: read from the input's shape.")
    scale: PerChannel | None = option(
        None, "N[,N,N]", "Multiply pixel values by this, such as 1 or 1/255 (the default)."
    )
    mean: PerChannel | None = option(None, "N[,N,N]", "Subtract this after scaling. Default: 0.")
    std: PerChannel | None = option(
        None, "N[,N,N]", "Divide by this after subtracting the mean. Default: 1."
    )
    interpolation: str | None = option(
        None,
        "NAME",
        "How to resize: nearest, linear (the default), cubic, area, nearest-exact, "
        "linear-antialias or cubic-antialias.",
    )
    anchor: str | None = option(
        None, "NAME", "For letterbox: where the picture goes, center (the default) or top-left."
    )
    pad: PerChannel | None = option(None, "N[,N,N]", "For letterbox: the border's pixel value.")
    crop_fraction: float | None = option(None, "0..1", "For a crop: the share of the side to keep.")
    short_side: int | None = option(
        None, "PIXELS", "For short-side: resize the short side to this."
    )
    long_side: int | None = option(
        None, "PIXELS", "For short-side: the most that the long side may be."
    )
    multiple_of: int | None = option(
        None, "N", "For short-side: round both sides to a multiple of this."
    )
    rounding: str | None = option(
        None, "NAME", "For a crop's offset and --multiple-of: nearest (the default) or down."
    )

    def __post_init__(self) -> None:
        for name, value in given_fields(self).items():
            object.__setattr__(self, name, _CHECKS[name](name, value))

    def __or__(self, other: "Preprocess | None") -> "Preprocess":
        """Return this recipe, overridden by the fields that `other` sets."""
        return dataclasses.replace(self, **given_fields(other)) if other else self


def given_fields(recipe: Preprocess) -> dict[str, Any]:
    """Return the fields of a recipe that are not None, by name."""
    return {name: value for name, value in vars(recipe).items() if value is not None}


def to_gray(recipe: Preprocess) -> Preprocess:
    """Return a colour recipe for one channel. Three equal values of a field become one."""
    uniform: dict[str, Any] = {
        name: value[0]
        for name, value in given_fields(recipe).items()
        if isinstance(value, tuple) and len(set(value)) == 1
    }
    return dataclasses.replace(recipe, color="gray", **uniform)


def _check_per_channel(
    check: Callable[[str, object], float], name: str, value: object
) -> PerChannel:
    """Check a field that is one number, or one number for each channel."""
    if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
        return check(name, value)
    values = tuple(check(name, number) for number in value)
    if len(values) not in (1, 3):
        raise ConfigError(f"{as_given(name)} takes one number or three, not {len(values)}")
    return values


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "width": partial(checks.whole_number, least=1, most=limits.SIDE),
    "height": partial(checks.whole_number, least=1, most=limits.SIDE),
    "fit": partial(checks.choice, options=FITS),
    "color": partial(checks.choice, options=COLORS),
    "layout": partial(checks.choice, options=LAYOUTS),
    "scale": partial(_check_per_channel, checks.positive),
    "mean": partial(_check_per_channel, checks.number),
    "std": partial(_check_per_channel, checks.positive),
    "interpolation": partial(checks.choice, options=INTERPOLATIONS),
    "anchor": partial(checks.choice, options=ANCHORS),
    "pad": partial(_check_per_channel, partial(checks.number, least=0, most=255)),
    "crop_fraction": partial(checks.number, least=0.1, most=1),
    "short_side": partial(checks.whole_number, least=1, most=limits.SIDE),
    "long_side": partial(checks.whole_number, least=1, most=limits.SIDE),
    "multiple_of": partial(checks.whole_number, least=1, most=limits.SIDE),
    "rounding": partial(checks.choice, options=ROUNDINGS),
}

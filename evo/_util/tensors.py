"""What a model takes and gives, and the check that a frame's tensors fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evo._util import limits
from evo._util.text import listing, unknown
from evo.errors import FrameError

Array = NDArray[Any]
Tensors = dict[str, Array]


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A free dimension is its name or None; so is a shape of unknown rank."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{'' if self.shape is None else _shape(self.shape)}"

    @property
    def static(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None or self.shape == shape:
            return True
        return len(shape) == len(self.shape) and all(
            size == wanted or not isinstance(wanted, int)
            for size, wanted in zip(shape, self.shape, strict=True)
        )


class ImageInput(NamedTuple):
    """How a recipe makes a model's input from resized pixels: each times a gain, plus an offset."""

    shape: tuple[int, ...]  # of the input
    pixel_shape: tuple[int, int, int]  # height, width and channels
    is_planar: bool
    gain: tuple[float, ...]  # for each channel
    offset: tuple[float, ...]


class PixelFeed(Tensors):
    """A feed whose one entry is still 8-bit pixels, for a backend that converts them itself."""


def check_feed(specs: Sequence[TensorSpec], x: Array | Mapping[str, Any]) -> Tensors:
    """Name `x`'s tensors, and refuse any that the model does not take as they are."""
    if isinstance(x, np.ndarray):
        if len(specs) != 1:
            names = listing((repr(spec.name) for spec in specs), "and")
            raise FrameError(f"The model's inputs are {names}; pass a dict of arrays by name.")
        _check_tensor(specs[0], x, bare=True)
        return {specs[0].name: x}

    feed = dict(x)
    for spec in specs:
        if len(feed) != len(specs) or spec.name not in feed:
            raise FrameError(_wrong_names(specs, feed))
        _check_tensor(spec, feed[spec.name], bare=False)
    return feed


def noise(spec: TensorSpec, shape: Sequence[int], seed: int = 0) -> Array:
    """From 0 to 1, and so 0 for integers, which is a valid index."""
    return np.asarray(np.random.default_rng(seed).random(shape), spec.dtype)


def refusal(feed: Tensors, error: Exception) -> FrameError:
    """For tensors that fit the model's inputs, and yet fail inside it."""
    shapes = ", ".join(f"{name} {np.shape(array)}" for name, array in feed.items())
    return FrameError(f"The model cannot run on {shapes}: {error}")


def oversized(what: str, size: int) -> str:
    return f"{what} takes {size:,} bytes; the limit for a tensor is {limits.TENSOR_BYTES:,}."


def _wrong_names(specs: Sequence[TensorSpec], feed: Tensors) -> str:
    names = [spec.name for spec in specs]
    if strays := [name for name in feed if name not in names]:
        return f"The frame has an {unknown('input', strays[0], names)}"
    missing = (spec for spec in specs if spec.name not in feed)
    return f"The frame lacks the model's input {listing(missing, 'and')}."


def _check_tensor(spec: TensorSpec, array: object, bare: bool) -> None:
    if not isinstance(array, np.ndarray):
        raise FrameError(
            f"Input {spec.name!r} must be a numpy array, not {type(array).__name__}; "
            f"use np.asarray(x, '{spec.dtype}')."
        )
    if array.nbytes > limits.TENSOR_BYTES:
        raise FrameError(oversized(f"Input {spec.name!r}", array.nbytes))
    if array.dtype == spec.dtype and spec.fits(array.shape):
        return
    if bare and array.dtype == np.uint8 and (array.ndim in (2, 3) or spec.dtype.kind == "f"):
        raise FrameError(
            f"A uint8 array of shape {array.shape} does not fit the model's input {spec}. If it "
            "is a picture, give its pixel order: Engine(..., pixel_format='bgr') for OpenCV's "
            "arrays, or evo.Frame(array, 'rgb')."
        )
    if array.dtype != spec.dtype:
        raise FrameError(
            f"Input {spec.name!r} must have type {spec.dtype}, not {array.dtype}; "
            f"use x.astype('{spec.dtype}')."
        )
    hint = "; add the batch axis with x[None]" if spec.fits((1, *array.shape)) else ""
    raise FrameError(
        f"Input {spec.name!r} must have shape {_shape(spec.shape or ())}, not {array.shape}{hint}."
    )


def _shape(sizes: Sequence[int | str | None]) -> str:
    return f"({', '.join('?' if size is None else str(size) for size in sizes)})"

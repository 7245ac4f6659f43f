"""Descriptions of a model's inputs and outputs, and the check that a frame's tensors fit them."""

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
    """The name, shape and type of a model's input or output.

    A dynamic dimension is its name, or None. `shape` is None if the rank is unknown.
    """

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{'' if self.shape is None else _format_shape(self.shape)}"

    @property
    def static(self) -> bool:
        """Whether every dimension has a fixed size."""
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Return whether a tensor of this shape has the right rank and fixed dimensions."""
        if self.shape is None or self.shape == shape:
            return True
        return len(shape) == len(self.shape) and all(
            size == wanted or not isinstance(wanted, int)
            for size, wanted in zip(shape, self.shape, strict=True)
        )


class OutputFacts(NamedTuple):
    """What the graph shows about one output's values."""

    activation: str | None = None  # "softmax", "log-softmax" or "sigmoid", if it ends in one
    scale: float | None = None  # if the output is quantised, (stored - zero_point) * scale is real
    zero_point: int = 0
    is_opaque: bool = False  # the graph's end does not show whether these are probabilities

    def real_values(self, output: Array) -> Array:
        """Return the numbers that a quantised output stands for, or any other output as it is."""
        if self.scale is None:
            return output
        return (output.astype(np.float32) - self.zero_point) * self.scale


class ImageInput(NamedTuple):
    """How resized pixels become a model's input: each is multiplied by a gain, plus an offset."""

    shape: tuple[int, ...]  # the input tensor's shape
    pixel_shape: tuple[int, int, int]  # height, width and channels
    is_planar: bool
    gain: tuple[float, ...]  # for each channel
    offset: tuple[float, ...]
    name: str = ""  # the input's, which matters only if the model has others
    other_shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()  # of those others, by name


class PixelFeed(Tensors):
    """A feed whose first entry is still 8-bit pixels, for a backend that converts them itself."""


def check_feed(specs: Sequence[TensorSpec], x: Array | Mapping[str, Any]) -> Tensors:
    """Return `x`'s tensors by input name, or raise FrameError if the model does not take them."""
    if isinstance(x, np.ndarray):
        if len(specs) != 1:
            names = listing((repr(spec.name) for spec in specs), "and")
            raise FrameError(f"The model's inputs are {names}; pass a dict of arrays by name.")
        _check_tensor(specs[0], x, is_unnamed=True)
        return {specs[0].name: x}

    feed = dict(x)
    for spec in specs:
        if len(feed) != len(specs) or spec.name not in feed:
            raise FrameError(_wrong_names_message(specs, feed))
        _check_tensor(spec, feed[spec.name], is_unnamed=False)
    return feed


def random_tensor(spec: TensorSpec, shape: Sequence[int], seed: int = 0) -> Array:
    """Return a random tensor of values from 0 to 1. Integers are all 0, which is a valid index."""
    return np.asarray(np.random.default_rng(seed).random(shape), spec.dtype)


def oversized(what: str, size: int) -> str:
    """Return the message for a tensor that is larger than the limit."""
    return f"{what} takes {size:,} bytes; the limit for a tensor is {limits.TENSOR_BYTES:,}."


def _wrong_names_message(specs: Sequence[TensorSpec], feed: Tensors) -> str:
    """Return a message that names an unexpected input, or else the missing ones."""
    names = [spec.name for spec in specs]
    if unexpected := [name for name in feed if name not in names]:
        return f"The frame has an {unknown('input', unexpected[0], names)}"
    missing = (spec for spec in specs if spec.name not in feed)
    return f"The frame lacks the model's input {listing(missing, 'and')}."


def _check_tensor(spec: TensorSpec, array: object, is_unnamed: bool) -> None:
    """Raise FrameError, with the likely fix, if an array does not fit one input."""
    if not isinstance(array, np.ndarray):
        raise FrameError(
            f"Input {spec.name!r} must be a numpy array, not {type(array).__name__}; "
            f"use np.asarray(x, '{spec.dtype}')."
        )
    if array.nbytes > limits.TENSOR_BYTES:
        raise FrameError(oversized(f"Input {spec.name!r}", array.nbytes))
    if array.dtype == spec.dtype and spec.fits(array.shape):
        return
    if is_unnamed and array.dtype == np.uint8 and (array.ndim in (2, 3) or spec.dtype.kind == "f"):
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
    expected = _format_shape(spec.shape or ())
    raise FrameError(f"Input {spec.name!r} must have shape {expected}, not {array.shape}{hint}.")


def _format_shape(sizes: Sequence[int | str | None]) -> str:
    return f"({', '.join('?' if size is None else str(size) for size in sizes)})"

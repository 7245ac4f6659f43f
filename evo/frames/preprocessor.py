"""A recipe bound to one model input."""

from collections.abc import Sequence

import cv2
import numpy as np

from evo import limits
from evo.errors import ConfigError, warn
from evo.frames import color, geometry, resize
from evo.frames.color import Encoding
from evo.frames.frame import Frame
from evo.frames.geometry import Placement, Size
from evo.frames.recipe import PerChannel, Preprocess
from evo.tensors import Array, TensorSpec, oversized
from evo.text import listing

_SWAPPED = {"rgb", "bgr"}
_DTYPES = ("float32", "float16", "float64", "uint8", "int8", "int32")


class Preprocessor:
    """Turns Frames into the model's input tensor. It keeps no state, so threads may share it."""

    def __init__(self, recipe: Preprocess, inputs: Sequence[TensorSpec]) -> None:
        if len(inputs) != 1 or inputs[0].dtype.name not in _DTYPES:
            raise ConfigError(
                f"Images need a model with one input, of {listing(_DTYPES)}; this one takes "
                f"{listing(inputs, 'and')}. Leave preprocess= out and pass a dict of tensors."
            )
        self.input = spec = inputs[0]
        self._layout = recipe.layout or _layout_of(spec)
        sizes = dict(zip(reversed(self._layout), reversed(_dimensions(spec)), strict=False))
        if isinstance(sizes.get("N"), int) and sizes["N"] != 1:
            raise ConfigError(f"The input {spec} takes a batch, not one image; pass tensors.")
        self._batched = "N" in sizes

        self._encoding = Encoding(recipe.color or ("gray" if sizes["C"] == 1 else "rgb"))
        self._channels = 1 if self._encoding.color == "gray" else 3
        if isinstance(sizes["C"], int) and sizes["C"] != self._channels:
            raise ConfigError(
                f"color={self._encoding.color!r} with layout={self._layout!r} does not fit the "
                f"model's input {spec}."
            )
        self.size: Size = (
            _side("width", recipe.width, sizes["W"], spec),
            _side("height", recipe.height, sizes["H"], spec),
        )
        needed = self.size[0] * self.size[1] * self._channels * spec.dtype.itemsize
        if needed > limits.TENSOR_BYTES:
            raise ConfigError(oversized(f"An input of {self.size[0]}x{self.size[1]}", needed))
        self._fit = recipe.fit or "stretch"
        self._anchor = recipe.anchor or "center"
        self._crop_fraction = recipe.crop_fraction or 1.0
        self._interpolation = recipe.interpolation or "linear"
        self._table = self._value_table(recipe)
        self._padding = self._padding_values(recipe.pad)
        self.slow = self._interpolation in resize.SLOW

    def __call__(self, frame: Frame) -> tuple[Array, Placement]:
        """A new tensor, and where the frame lies in it."""
        if self._fit == "center-crop" and (
            box := geometry.middle((frame.width, frame.height), self.size)
        ):
            tensor, at = self(part := frame.crop(box))
            x, y = round(box[0] * at.width / part.width), round(box[1] * at.height / part.height)
            return tensor, Placement(at.x - x, at.y - y, at.width + 2 * x, at.height + 2 * y)

        at = self._place((frame.width, frame.height))
        # A linear filter reads every pixel of a picture up to twice its size, and skips the rest.
        # So only up to there can YUV be resized in floats, and rounded once, at little cost.
        dense = frame.width <= 2 * at.width and frame.height <= 2 * at.height
        # Planes can change places for nothing.
        swap = self._layout == "NCHW" and {frame.pixel_format, self._encoding.color} == _SWAPPED
        pixels = frame._resampled(
            lambda plane: resize.resize(plane, at, self.size, self._interpolation),
            Encoding(frame.pixel_format) if swap else self._encoding,
            round_once=dense and self._interpolation == "linear",
        )
        tensor = self._normalise(pixels, max(at.x, 0), max(at.y, 0), swap)
        return tensor[None] if self._batched else tensor, at

    def size_of(self, tensor: Array) -> Size:
        """The width and height of any tensor for this input, whose size may be dynamic."""
        height, width = tensor.shape[-2:] if self._layout == "NCHW" else tensor.shape[-3:-1]
        return width, height

    def _place(self, source: Size) -> Placement:
        if self._fit == "letterbox":
            return geometry.letterbox(source, self.size, self._anchor)
        if self._fit == "center-crop":
            return geometry.center_crop(source, self.size, self._crop_fraction)
        return Placement(0, 0, *self.size)

    def _normalise(self, pixels: Array, x: int, y: int, swap: bool) -> Array:
        """Look each pixel up straight into its place in the tensor."""
        width, height = self.size
        rows, columns = slice(y, y + pixels.shape[0]), slice(x, x + pixels.shape[1])
        padded = pixels.shape[:2] != (height, width)
        if self._layout == "NHWC" and self._channels == 3:
            tensor = np.empty((height, width, 3), self.input.dtype)
            if padded:
                tensor[:] = self._padding
            cv2.LUT(pixels, self._table.T[None].copy(), dst=tensor[rows, columns])
            return tensor
        tensor = np.empty((self._channels, height, width), self.input.dtype)
        for channel, plane in enumerate(cv2.split(pixels)[:: -1 if swap else 1]):
            if padded:
                tensor[channel].fill(self._padding[channel])
            cv2.LUT(plane, self._table[channel], dst=tensor[channel, rows, columns])
        return tensor if self._layout == "NCHW" else tensor.reshape(height, width, 1)

    def _value_table(self, recipe: Preprocess) -> Array:
        """For each channel, the model's value for each of the 256 pixel values."""
        dtype = self.input.dtype
        scale = self._by_channel("scale", recipe.scale, 1 / 255 if dtype.kind == "f" else 1)
        mean = self._by_channel("mean", recipe.mean, 0)
        std = self._by_channel("std", recipe.std, 1)
        if mean.max() > 1 and np.allclose(scale, 1 / 255):
            warn(
                f"mean={recipe.mean} is above 1, but pixels are scaled to 0-1 first. "
                "If the mean is on the 0-255 scale, set scale=1."
            )
        table = (np.arange(256) * scale[:, None] - mean[:, None]) / std[:, None]
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        whole = dtype.kind == "f" or np.allclose(table, table.round())
        if not (whole and float(limits.min) <= table.min() and table.max() <= float(limits.max)):
            raise ConfigError(
                f"The recipe gives values from {table.min():.4g} to {table.max():.4g}, which the "
                f"input {self.input} cannot hold. For raw pixels, set scale=1, mean=0 and std=1."
            )
        return np.asarray(table if dtype.kind == "f" else table.round(), dtype)

    def _padding_values(self, pad: PerChannel | None) -> Array:
        pixel = self._by_channel("pad", pad, 0).round().astype(np.uint8)
        if self._encoding.color == "yuv444" and np.size(pad or 0) == 1:  # one number is a grey
            pixel = color.convert(pixel[None, None], Encoding("rgb"), self._encoding)[0, 0]
        values: Array = self._table[np.arange(self._channels), pixel]
        return values

    def _by_channel(self, name: str, value: PerChannel | None, default: float) -> Array:
        if np.size(value or 0) > self._channels:
            raise ConfigError(f"{name} has three values, but a gray input has one channel.")
        return np.broadcast_to(default if value is None else value, self._channels)


def _dimensions(spec: TensorSpec) -> tuple[int | str | None, ...]:
    shape = (None,) * 4 if spec.shape is None else spec.shape
    if len(shape) not in (3, 4):
        raise ConfigError(f"The input {spec} is not an image; leave preprocess= out.")
    return shape


def _layout_of(spec: TensorSpec) -> str:
    first, _, last = _dimensions(spec)[-3:]
    if (first in (1, 3)) == (last in (1, 3)):
        raise ConfigError(
            f"The input {spec} does not show which axis has its 1 or 3 channels; "
            "set layout='NCHW' or 'NHWC' in preprocess."
        )
    return "NCHW" if first in (1, 3) else "NHWC"


def _side(name: str, stated: int | None, fixed: int | str | None, spec: TensorSpec) -> int:
    if not isinstance(fixed, int):
        if stated is None:
            raise ConfigError(f"The input {spec} has no fixed size; set {name} in preprocess.")
        return stated
    if stated not in (None, fixed):
        raise ConfigError(f"{name}={stated} does not fit the model's input {spec}.")
    return fixed

"""A recipe bound to one model input."""

from collections.abc import Sequence

import cv2
import numpy as np

from evo._util import limits
from evo._util.tensors import Array, ImageInput, TensorSpec, oversized
from evo._util.text import listing
from evo.errors import ConfigError
from evo.frames import antialias, color, geometry, resize
from evo.frames.color import Encoding
from evo.frames.frame import Frame
from evo.frames.geometry import Placement, Size
from evo.frames.normalise import Normaliser, by_channel
from evo.frames.recipe import PerChannel, Preprocess
from evo.frames.reduced import ReducedFrame

_SWAPPED = {"rgb", "bgr"}
# A reduced JPEG keeps this many pixels, each way, for each one that the recipe resizes it to.
_REDUCTION_MARGIN = 2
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
        self._normaliser = Normaliser(recipe, spec, self._channels, self._layout)
        lengths = {"N": 1, "C": self._channels, "W": self.size[0], "H": self.size[1]}
        self.image_input = ImageInput(
            tuple(lengths[axis] for axis in self._layout if axis in sizes),
            (self.size[1], self.size[0], self._channels),
            self._layout == "NCHW",
            *self._normaliser.factors,
        )
        self._padding = self._padding_pixel(recipe.pad)
        self.slow = self._interpolation in resize.SLOW

    def __call__(self, frame: Frame) -> tuple[Array, Placement]:
        """A new tensor, and where the frame lies in it."""
        pixels, swap, at = self._resized(frame)
        tensor = self._normaliser(pixels, swap)
        return tensor[None] if self._batched else tensor, at

    def pixels(self, frame: Frame) -> tuple[Array, Placement]:
        """Like a call, but stop at new 8-bit pixels of shape (height, width, channels)."""
        pixels, swap, at = self._resized(frame)
        if not pixels.flags.owndata or (at.width, at.height) == (frame.width, frame.height):
            pixels = pixels.copy()  # or they could be the caller's own
        pixels = pixels.reshape(self.image_input.pixel_shape)
        return pixels[..., ::-1] if swap else pixels, at

    def _resized(self, frame: Frame) -> tuple[Array, bool, Placement]:
        """Return pixels of the input's size, whether their channels are reversed, and the place."""
        width, height = frame.width, frame.height
        if self._fit == "center-crop" and (box := geometry.middle((width, height), self.size)):
            pixels, swap, at = self._resized(part := frame.crop(box))
            x, y = round(box[0] * at.width / part.width), round(box[1] * at.height / part.height)
            return pixels, swap, Placement(at.x - x, at.y - y, at.width + 2 * x, at.height + 2 * y)

        at = self._place((width, height))
        # A linear filter reads every pixel of a picture up to twice its size, and skips the rest.
        # So only up to there can YUV be resized in 16 bits, and rounded once, at little cost.
        dense = width <= 2 * at.width and height <= 2 * at.height
        # Planes can change places for nothing.
        swap = self._layout == "NCHW" and {frame.pixel_format, self._encoding.color} == _SWAPPED
        extents = None
        # Another engine, with a smaller input, may have chosen the factor.
        if isinstance(frame, ReducedFrame) and frame.factor <= self.max_reduction((width, height)):
            extents, frame = frame.extents, frame.reduced
        pixels = frame._resampled(
            lambda plane: resize.resize(plane, at, self.size, self._interpolation, extents),
            Encoding(frame.pixel_format) if swap else self._encoding,
            round_once=dense and self._interpolation == "linear",
        )
        return self._padded(pixels, at, swap), swap, at

    def max_reduction(self, source: Size) -> float:
        """The most by which a decoder may divide a picture's sides, for nearly the same tensor.

        A reduced decode averages pixels, as an antialiasing filter does. The other filters sample a
        few pixels, or cannot place a picture between pixels, so they need the full size.
        """
        is_strip = self._fit == "center-crop" and geometry.middle(source, self.size)
        if self._interpolation not in antialias.FILTERS or is_strip:
            return 1
        at = self._place(source)
        return min(source[0] / at.width, source[1] / at.height) / _REDUCTION_MARGIN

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

    def _padded(self, pixels: Array, at: Placement, swap: bool) -> Array:
        left, top = max(at.x, 0), max(at.y, 0)
        right, bottom = self.size[0] - pixels.shape[1] - left, self.size[1] - pixels.shape[0] - top
        if not (left or top or right or bottom):
            return pixels
        value = self._padding[:: -1 if swap else 1]
        border = cv2.BORDER_CONSTANT | cv2.BORDER_ISOLATED
        return cv2.copyMakeBorder(pixels, top, bottom, left, right, border, value=value)

    def _padding_pixel(self, pad: PerChannel | None) -> list[int]:
        pixel = by_channel("pad", pad, 0, self._channels).round().astype(np.uint8)
        if self._encoding.color == "yuv444" and np.size(pad or 0) == 1:  # one number is a grey
            pixel = color.convert(pixel[None, None], Encoding("rgb"), self._encoding)[0, 0]
        return list(map(int, pixel))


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

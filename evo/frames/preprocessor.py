"""Applying a recipe to frames, to make a model's inputs."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from evo._util import limits
from evo._util.options import advice, as_given, to_give
from evo._util.tensors import Array, ImageInput, PixelFeed, Tensors, TensorSpec, oversized
from evo.errors import ConfigError
from evo.frames import antialias, color, geometry, model_inputs, resize
from evo.frames.color import Encoding
from evo.frames.frame import Frame, resize_and_convert
from evo.frames.geometry import Placement, Size
from evo.frames.normalise import Normaliser, per_channel_array
from evo.frames.recipe import FREE_SIZE_FITS, PerChannel, Preprocess
from evo.frames.reduced import ReducedFrame

_RGB_AND_BGR = {"rgb", "bgr"}
# A JPEG is decoded at no less than this multiple of the size that the recipe resizes it to.
_REDUCTION_MARGIN = 2
_DEFAULT_MAX_ASPECT = 4  # of a short-side input, which bounds its memory and time
_DTYPES = ("float32", "float16", "float64", "uint8", "int8", "int32")


class Preprocessor:
    """Turns Frames into the model's input tensor. It keeps no state, so threads may share it."""

    def __init__(self, recipe: Preprocess, inputs: Sequence[TensorSpec]) -> None:
        spec = model_inputs.find_image_input(inputs)
        if spec is None or spec.dtype.name not in _DTYPES:
            raise model_inputs.no_image_input(inputs, _DTYPES)
        self.input = spec
        self._companions = [other for other in inputs if other is not spec]
        self._layout = recipe.layout or _infer_layout(spec)
        sizes = dict(zip(reversed(self._layout), reversed(_image_dimensions(spec)), strict=False))
        self.batch = model_inputs.fixed_batch(inputs)
        self._batched = "N" in sizes

        self._encoding = Encoding(recipe.color or ("gray" if sizes["C"] == 1 else "rgb"))
        self._channels = 1 if self._encoding.color == "gray" else 3
        if isinstance(sizes["C"], int) and sizes["C"] != self._channels:
            raise ConfigError(
                f"{to_give('color', self._encoding.color)} with {to_give('layout', self._layout)} "
                f"does not fit the model's input {spec}."
            )
        self._fit = recipe.fit or "stretch"
        self._rounding: geometry.Rounding = math.floor if recipe.rounding == "down" else round
        self._sides: tuple[int, int, int] | None = None
        self.size: Size  # if it follows the picture, that for a 4:3 picture
        if self._fit in FREE_SIZE_FITS:
            self._sides = _short_side_rule(recipe, (sizes["W"], sizes["H"]), spec)
            self.size, largest = self._size_for((640, 480)), self._sides[:2]
        else:
            self.size = largest = (
                _input_side("width", recipe.width, sizes["W"], spec),
                _input_side("height", recipe.height, sizes["H"], spec),
            )
        needed = self.batch * largest[0] * largest[1] * self._channels * spec.dtype.itemsize
        if needed > limits.TENSOR_BYTES:
            raise ConfigError(oversized(f"An input of {largest[0]}x{largest[1]}", needed))
        self._anchor = recipe.anchor or "center"
        self._crop_fraction = recipe.crop_fraction or 1.0
        self._interpolation = recipe.interpolation or "linear"
        self._normaliser = Normaliser(recipe, spec, self._channels, self._layout)
        lengths = {"N": self.batch, "C": self._channels, "W": self.size[0], "H": self.size[1]}
        image_input = ImageInput(
            tuple(lengths[axis] for axis in self._layout if axis in sizes),
            (self.size[1], self.size[0], self._channels),
            self._layout == "NCHW",
            *self._normaliser.gain_and_offset,
            spec.name,
            tuple(
                (other.name, model_inputs.companion_shape(other, self.size, self.batch))
                for other in self._companions
            ),
        )
        self.image_input = None if self._sides else image_input  # backends compile for one size
        self._padding = self._padding_pixel(recipe.pad)
        self.slow = self._interpolation in resize.SLOW

    def __call__(self, frame: Frame) -> tuple[Array, Placement]:
        """Return a new input tensor, and where the frame lies in it."""
        pixels, swap, placement = self._resize(frame)
        tensor = self._normaliser(pixels, swap)
        if self.batch > 1:  # copies, since blank rows would distort a calibration's ranges
            return tensor[None].repeat(self.batch, axis=0), placement
        return tensor[None] if self._batched else tensor, placement

    def feed(self, frame: Frame, as_pixels: bool = False) -> tuple[Tensors, Placement]:
        """Return all of the model's inputs, and where the frame lies in the image input."""
        image, placement = self.pixels(frame) if as_pixels else self(frame)
        feed = {self.input.name: image}
        for spec in self._companions:
            size = self._size_for((frame.width, frame.height))
            feed[spec.name] = model_inputs.companion_tensor(spec, size, self.batch)
        return PixelFeed(feed) if as_pixels else feed, placement

    def pixels(self, frame: Frame) -> tuple[Array, Placement]:
        """Return new 8-bit pixels of (height, width, channels), not normalised, and their place."""
        pixels, swap, placement = self._resize(frame)
        if not pixels.flags.owndata or (placement.width, placement.height) == (
            frame.width,
            frame.height,
        ):
            pixels = pixels.copy()  # or they could be the caller's own
        pixels = pixels.reshape(*pixels.shape[:2], self._channels)
        return pixels[..., ::-1] if swap else pixels, placement

    def _resize(self, frame: Frame) -> tuple[Array, bool, Placement]:
        """Return input-sized pixels, whether their channels are reversed, and the placement."""
        width, height = frame.width, frame.height
        strip_box = self._strip_box((width, height))
        if strip_box:
            return self._resize_strip(frame, strip_box)

        placement = self._place((width, height))
        size = (placement.width, placement.height) if self._sides else self.size
        # A linear filter reads every pixel of a picture up to twice its size, and skips the rest.
        # So only up to there can YUV be resized in 16 bits, and rounded once, cheaply.
        reads_every_pixel = width <= 2 * placement.width and height <= 2 * placement.height
        # For NCHW, RGB and BGR differ only in the order of the planes, which is free to change.
        swap = self._layout == "NCHW" and {frame.pixel_format, self._encoding.color} == _RGB_AND_BGR
        extents = None
        # Another engine, with a smaller input, may have chosen the factor.
        if isinstance(frame, ReducedFrame) and frame.factor <= self.max_reduction((width, height)):
            extents, frame = frame.extents, frame.reduced
        pixels = resize_and_convert(
            frame,
            lambda plane: resize.resize(plane, placement, size, self._interpolation, extents),
            Encoding(frame.pixel_format) if swap else self._encoding,
            round_once=reads_every_pixel and self._interpolation == "linear",
        )
        return self._pad(pixels, placement, size, swap), swap, placement

    def _strip_box(self, source: Size) -> tuple[int, int, int, int] | None:
        """Return the box to cut from a very long strip before a centre crop, if it is one."""
        return geometry.long_strip_crop(source, self.size) if self._fit == "center-crop" else None

    def _resize_strip(self, frame: Frame, box: Sequence[int]) -> tuple[Array, bool, Placement]:
        """Resize only the middle of a long strip, but return the placement of all of it."""
        middle = frame.crop(box)
        pixels, swap, inner = self._resize(middle)
        margin_x = round(box[0] * inner.width / middle.width)
        margin_y = round(box[1] * inner.height / middle.height)
        width, height = inner.width + 2 * margin_x, inner.height + 2 * margin_y
        return pixels, swap, Placement(inner.x - margin_x, inner.y - margin_y, width, height)

    def max_reduction(self, source: Size) -> float:
        """Return the largest factor by which a decoder may shrink a picture of this size.

        A reduced decode averages pixels, as an antialiasing filter does. The other filters sample a
        few pixels, or cannot place a picture between pixels, so they need the full size.
        """
        if self._interpolation not in antialias.FILTERS or self._strip_box(source):
            return 1
        placement = self._place(source)
        return min(source[0] / placement.width, source[1] / placement.height) / _REDUCTION_MARGIN

    def size_of(self, tensor: Array) -> Size:
        """Return the width and height of a tensor for this input, whose size may be dynamic."""
        height, width = tensor.shape[-2:] if self._layout == "NCHW" else tensor.shape[-3:-1]
        return width, height

    def _place(self, source: Size) -> Placement:
        """Return where the recipe's `fit` puts a picture of this size."""
        if self._fit == "letterbox":
            return geometry.letterbox(source, self.size, self._anchor)
        if self._fit == "center-crop":
            return geometry.center_crop(source, self.size, self._crop_fraction, self._rounding)
        if self._fit == "stretch-crop":
            return geometry.stretch_crop(self.size, self._crop_fraction, self._rounding)
        return Placement(0, 0, *self._size_for(source))

    def _size_for(self, source: Size) -> Size:
        """Return the input's size for a picture of this size."""
        if self._sides is None:
            return self.size
        if self._fit == "nearest-side":
            return geometry.nearest_side_size(source, *self._sides, self._rounding)
        return geometry.short_side_size(source, *self._sides, self._rounding)

    def _pad(self, pixels: Array, placement: Placement, size: Size, swap: bool) -> Array:
        """Add the letterbox border around resized pixels, if they do not fill the input."""
        left, top = max(placement.x, 0), max(placement.y, 0)
        right, bottom = size[0] - pixels.shape[1] - left, size[1] - pixels.shape[0] - top
        if not (left or top or right or bottom):
            return pixels
        value = self._padding[:: -1 if swap else 1]
        border = cv2.BORDER_CONSTANT | cv2.BORDER_ISOLATED
        return cv2.copyMakeBorder(pixels, top, bottom, left, right, border, value=value)

    def _padding_pixel(self, pad: PerChannel | None) -> list[int]:
        """Return the border's colour in the input's encoding."""
        pixel = per_channel_array("pad", pad, 0, self._channels).round().astype(np.uint8)
        if self._encoding.color == "yuv444" and np.size(pad or 0) == 1:  # one number is a grey
            pixel = color.convert(pixel[None, None], Encoding("rgb"), self._encoding)[0, 0]
        return list(map(int, pixel))


def takes_gray(inputs: Sequence[TensorSpec], layout: str | None) -> bool:
    """Return whether the model's image input has one channel."""
    spec = model_inputs.find_image_input(inputs)
    if spec is None:
        return False
    return _image_dimensions(spec)[-3 if (layout or _infer_layout(spec)) == "NCHW" else -1] == 1


def _short_side_rule(
    recipe: Preprocess, declared: Sequence[int | str | None], spec: TensorSpec
) -> tuple[int, int, int]:
    """Check a short-side recipe, and return its short side, long side and multiple."""
    if any(isinstance(side, int) for side in declared):
        raise ConfigError(
            f"{to_give('fit', recipe.fit)} needs an input of free width and height, not {spec}. "
            f"Use {to_give('fit', 'stretch')}, or letterbox or center-crop."
        )
    if recipe.short_side is None:
        raise ConfigError(
            f"{to_give('fit', recipe.fit)} needs {as_given('short_side')}, as in "
            f"{to_give('short_side', 800)}."
        )
    long_side = recipe.long_side or min(_DEFAULT_MAX_ASPECT * recipe.short_side, limits.SIDE)
    multiple_of = recipe.multiple_of or 1
    if not multiple_of <= recipe.short_side <= long_side:
        raise ConfigError(
            f"{to_give('short_side', recipe.short_side)} must lie between "
            f"{to_give('multiple_of', multiple_of)} and {to_give('long_side', long_side)}."
        )
    return recipe.short_side, long_side, multiple_of


def _image_dimensions(spec: TensorSpec) -> tuple[int | str | None, ...]:
    """Return an input's dimensions, or raise ConfigError if it cannot be an image."""
    shape = (None,) * 4 if spec.shape is None else spec.shape
    if len(shape) not in (3, 4):
        raise ConfigError(f"The input {spec} is not an image; {model_inputs.pass_tensors()}.")
    return shape


def _infer_layout(spec: TensorSpec) -> str:
    """Return NCHW or NHWC, according to which axis has 1 or 3 channels, or is named for them."""
    first, _, last = (
        size in (1, 3) or "channel" in str(size).lower() for size in _image_dimensions(spec)[-3:]
    )
    if first == last:
        raise ConfigError(
            f"The input {spec} does not show which axis has its 1 or 3 channels; "
            f"set {to_give('layout', 'NCHW')} or NHWC{_in_preprocess()}."
        )
    return "NCHW" if first else "NHWC"


def _input_side(name: str, requested: int | None, fixed: int | str | None, spec: TensorSpec) -> int:
    """Return the input's width or height: the model's if fixed, or else the recipe's."""
    if not isinstance(fixed, int):
        if requested is None:
            raise ConfigError(
                f"The input {spec} has no fixed size; set {advice(name, to_give(name))}"
                f"{_in_preprocess()}, or {to_give('fit', 'short-side')} with "
                f"{to_give('short_side', 800)}."
            )
        return requested
    if requested not in (None, fixed):
        raise ConfigError(f"{to_give(name, requested)} does not fit the model's input {spec}.")
    return fixed


def _in_preprocess() -> str:
    """Say where a recipe's field is given, unless it is a flag."""
    return advice(" in preprocess", "", " in preprocess")

"""What happens to a frame before and after its device. Nothing here knows of queues or threads."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from PIL import Image, ImageFile

from evo._util.tensors import Array, PixelFeed, Tensors, check_feed
from evo.errors import FrameError
from evo.frames import images
from evo.frames.encoded import EncodedImage
from evo.frames.frame import Frame
from evo.frames.geometry import Placement
from evo.frames.reduced import ReducedFrame
from evo.models.resolve import ResolvedModel
from evo.tasks.context import Context
from evo.tasks.task import as_task

Input: TypeAlias = (
    Array | Mapping[str, Array] | Frame | Image.Image | bytes | str | os.PathLike[str]
)


@dataclass(slots=True)
class Prepared:
    """A model's input tensors, and the picture that they were made from, if any."""

    feed: Tensors
    frame: Frame | None = None
    placement: Placement | None = None
    is_callers_own: bool = False  # the caller passed these tensors, so every row is theirs
    skips_postprocess: bool = False  # the caller wants only the model's outputs


class Processors:
    """One engine's preprocessing and postprocessing."""

    def __init__(self, resolved: ResolvedModel) -> None:
        model, postprocess = resolved.model, resolved.postprocess
        self._inputs = model.inputs
        input_names = {spec.name for spec in model.inputs}
        self.echoed_inputs = [spec.name for spec in model.outputs if spec.name in input_names]
        self._reads_pixels = postprocess is not None and as_task(postprocess).reads_pixels
        is_ours = postprocess is None or type(postprocess).__module__.startswith("evo.")
        self.calls_user_code = self._reads_pixels or not is_ours  # which may block, or call Evo
        self.postprocess = postprocess
        self.preprocessor = resolved.preprocessor
        self._why_no_recipe = resolved.why_no_recipe
        self._batch = self.preprocessor.batch if self.preprocessor else 1
        self._max_reduction = self.preprocessor.max_reduction if self.preprocessor else None
        self.pixel_format = resolved.pixel_format
        self.feeds_pixels = False  # whether the backend normalises, and so is given a PixelFeed

    def prepare(self, x: Input | EncodedImage) -> Prepared:
        """Turn any input into tensors, which may still be the caller's own arrays."""
        if self.is_tensors(x):
            return Prepared(check_feed(self._inputs, x), is_callers_own=True)
        frame = self._frame(x)
        if self.preprocessor is None:
            raise FrameError(self._why_no_recipe)
        feed, placement = self.preprocessor.feed(frame, self.feeds_pixels)
        return Prepared(feed, frame if self.postprocess is not None else None, placement)

    def read_image(self, path: str | os.PathLike[str]) -> Frame:
        """Decode an image file, at reduced size if it is a JPEG and the recipe allows that."""
        return images.read_image(path, self._max_reduction)

    def decoded_bytes(self, image: EncodedImage) -> int:
        """Return about how much memory an image will take once `prepare` has decoded it."""
        return image.decoded_bytes(self._max_reduction)

    def detach(self, x: Input) -> Input | Prepared:
        """Do the least after which the caller may overwrite `x`. `prepare` does the rest."""
        if self.is_tensors(x):
            prepared = self.prepare(x)
            prepared.feed = {name: array.copy() for name, array in prepared.feed.items()}
            return prepared
        encoded = isinstance(x, str | os.PathLike | bytes | bytearray | memoryview)
        if encoded or self._reads_pixels or (self.preprocessor and self.preprocessor.slow):
            return self._copy(x)
        return self.prepare(x)  # shrinking a picture costs less than copying it

    def snapshot(self, x: Input) -> Input | Prepared:
        """Copy an input on an event loop's thread, where it must not be resized or decoded."""
        if isinstance(x, ImageFile.ImageFile) and x.tile:  # not decoded yet, so nothing to copy
            return x
        return self.detach(x) if self.is_tensors(x) else self._copy(x)

    def _copy(self, x: Input) -> Input:
        if isinstance(x, str | os.PathLike):
            return x
        if isinstance(x, bytes | bytearray | memoryview):
            return bytes(x)
        return self._frame(x).copy()

    def drop_filler(self, outputs: Tensors, prepared: Prepared) -> Tensors:
        """Return only the picture's row of each output, if a fixed batch was filled with copies."""
        if self._batch == 1 or prepared.is_callers_own:
            return outputs
        return {
            name: output[:1].copy()
            if getattr(output, "shape", ())[:1] == (self._batch,)
            else output
            for name, output in outputs.items()
        }

    def value(self, outputs: Tensors, prepared: Prepared) -> Any:
        """Return what the postprocess makes of a frame's outputs, as `drop_filler` left them."""
        if self.postprocess is None or prepared.skips_postprocess:
            return None
        size = self.preprocessor.size if self.preprocessor else None
        if self.preprocessor and not isinstance(prepared.feed, PixelFeed):
            size = self.preprocessor.size_of(prepared.feed[self.preprocessor.input.name])
        return self.postprocess(outputs, Context(prepared.frame, size, prepared.placement))

    def is_tensors(self, x: object) -> TypeGuard[Array | Mapping[str, Array]]:
        """Whether an input is the model's own tensors, and not a picture."""
        if isinstance(x, np.ndarray):
            return self.pixel_format is None
        return isinstance(x, Mapping)

    def _frame(self, x: object) -> Frame:
        if isinstance(x, Frame):
            return x
        if isinstance(x, np.ndarray | tuple) and self.pixel_format:
            return Frame(x, self.pixel_format)
        if encoded := as_encoded_image(x):
            return encoded.decode(self._max_reduction)
        if isinstance(x, Image.Image):
            return images.from_pil(x)
        hint = " cv2.imread and VideoCapture.read give None on failure." if x is None else ""
        raise FrameError(
            "An input is a numpy array, a dict of them, a Frame, a PIL image, encoded bytes or a "
            f"path, not {type(x).__name__}.{hint}"
        )


def as_encoded_image(x: object) -> EncodedImage | None:
    """Read an input that is a file or an encoded image. Any other input gives None."""
    if isinstance(x, str | os.PathLike):
        return EncodedImage.read(x)
    if isinstance(x, bytes | bytearray | memoryview):
        return EncodedImage(bytes(x))
    return x if isinstance(x, EncodedImage) else None


def size_in_bytes(x: object) -> int:
    """Return the size of the tensors and pixels in an input, or 0 if it has not been decoded."""
    if isinstance(x, np.ndarray):
        return x.nbytes
    if isinstance(x, dict):
        return sum([getattr(array, "nbytes", 0) for array in x.values()])
    if isinstance(x, Prepared):
        return size_in_bytes(x.feed) + (size_in_bytes(x.frame) if x.frame else 0)
    if isinstance(x, ReducedFrame):
        return size_in_bytes(x.reduced)
    if isinstance(x, Frame):
        return sum([plane.nbytes for plane in x.planes])
    if isinstance(x, tuple):
        return sum(map(size_in_bytes, x))
    return x.width * x.height * 4 if isinstance(x, Image.Image) else 0

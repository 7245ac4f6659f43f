"""What happens to a frame before and after its device. Nothing here knows of queues or threads."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from PIL import Image, ImageFile

from evo._util import checks
from evo._util.tensors import Array, PixelFeed, Tensors, check_feed
from evo.errors import ConfigError, FrameError, warn
from evo.frames import images
from evo.frames.frame import Frame
from evo.frames.geometry import Placement
from evo.frames.planes import PIXEL_FORMATS
from evo.frames.preprocessor import Preprocessor
from evo.frames.recipe import Preprocess
from evo.frames.reduced import ReducedFrame
from evo.models.model import Model
from evo.tasks.context import Context
from evo.tasks.task import ModelInfo, Postprocess, Task

Input: TypeAlias = (
    Array | Mapping[str, Array] | Frame | Image.Image | bytes | str | os.PathLike[str]
)

_NEEDS_FIT = {"anchor": "letterbox", "pad": "letterbox", "crop_fraction": "center-crop"}
_NO_RECIPE = (
    "This model needs preprocess= before it takes images: a guessed recipe would give wrong "
    "answers silently. Pass evo.Preprocess(...) with the scale, mean and colour order that the "
    "model was trained with; evo.Preprocess() alone is RGB from 0 to 1."
)


@dataclass(slots=True)
class Prepared:
    """A model's input tensors, and the picture that they were made from, if any."""

    feed: Tensors
    frame: Frame | None = None
    placement: Placement | None = None


class Processors:
    """One engine's preprocessing and postprocessing."""

    def __init__(
        self,
        model: Model,
        recipe: Preprocess | None,
        preprocess: Preprocess | None,
        postprocess: Postprocess | None,
        pixel_format: str | None,
    ) -> None:
        """Check the user's arguments, and combine them with the model's own `recipe`, if any."""
        if not isinstance(preprocess, Preprocess | None):
            raise ConfigError(f"preprocess must be an evo.Preprocess, not {preprocess!r:.60}")
        if isinstance(postprocess, type) or not (postprocess is None or callable(postprocess)):
            raise ConfigError(
                "postprocess must be a function of (outputs, context), or an instance such as "
                f"evo.Classify(), not {postprocess!r:.60}"
            )
        self._inputs = model.inputs
        input_names = {spec.name for spec in model.inputs}
        self.echoed_inputs = [spec.name for spec in model.outputs if spec.name in input_names]
        self._reads_pixels = postprocess is not None
        if isinstance(postprocess, Task):
            postprocess = postprocess.bind(ModelInfo(model.outputs, model.inputs, model.metadata))
            recipe = postprocess.recipe | recipe if postprocess.recipe else recipe
            self._reads_pixels = postprocess.reads_pixels
        is_ours = postprocess is None or type(postprocess).__module__.startswith("evo.")
        self.calls_user_code = self._reads_pixels or not is_ours  # which may block, or call Evo
        self.postprocess = postprocess
        recipe = recipe | preprocess if recipe else preprocess
        for name, fit in _NEEDS_FIT.items():
            if recipe and getattr(preprocess, name, None) is not None and recipe.fit != fit:
                warn(f"{name} has no effect without fit={fit!r}.")
        self.recipe = recipe
        self.preprocessor = Preprocessor(recipe, model.inputs) if recipe else None
        self._max_reduction = self.preprocessor.max_reduction if self.preprocessor else None
        self.pixel_format = pixel_format
        self.feeds_pixels = False  # whether the backend normalises, and so is given a PixelFeed
        if pixel_format is not None:
            checks.choice("pixel_format", pixel_format, PIXEL_FORMATS)
            if recipe is None:
                raise ConfigError(_NO_RECIPE)

    def prepare(self, x: Input) -> Prepared:
        """Turn any input into tensors, which may still be the caller's own arrays."""
        if self.is_tensors(x):
            return Prepared(check_feed(self._inputs, x))
        frame = self._frame(x)
        if self.preprocessor is None:
            raise FrameError(_NO_RECIPE)
        name = self.preprocessor.input.name
        feed: Tensors
        if self.feeds_pixels:
            pixels, placement = self.preprocessor.pixels(frame)
            feed = PixelFeed({name: pixels})
        else:
            tensor, placement = self.preprocessor(frame)
            feed = {name: tensor}
        return Prepared(feed, frame if self.postprocess is not None else None, placement)

    def read_image(self, path: str | os.PathLike[str]) -> Frame:
        """Decode an image file, at reduced size if it is a JPEG and the recipe allows that."""
        return images.read_image(path, self._max_reduction)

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

    def value(self, outputs: Tensors, prepared: Prepared) -> Any:
        """Return what the postprocess makes of a frame's outputs."""
        if self.postprocess is None:
            return None
        size = self.preprocessor.size if self.preprocessor else None
        if self.preprocessor and not isinstance(prepared.feed, PixelFeed):
            size = self.preprocessor.size_of(*prepared.feed.values())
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
        if isinstance(x, str | os.PathLike):
            return self.read_image(x)
        if isinstance(x, bytes | bytearray | memoryview):
            return images.decode_image(bytes(x), max_reduction=self._max_reduction)
        if isinstance(x, Image.Image):
            return images.from_pil(x)
        hint = " cv2.imread and VideoCapture.read give None on failure." if x is None else ""
        raise FrameError(
            "An input is a numpy array, a dict of them, a Frame, a PIL image, encoded bytes or a "
            f"path, not {type(x).__name__}.{hint}"
        )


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

"""What happens to a frame before and after its device. Nothing here knows of queues or threads."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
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
from evo.models.model import Model
from evo.tasks.context import Context
from evo.tasks.task import Postprocess, Task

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
    feed: Tensors
    frame: Frame | None
    placement: Placement | None
    seconds: float


class Processors:
    def __init__(
        self,
        model: Model,
        recipe: Preprocess | None,
        preprocess: Preprocess | None,
        postprocess: Postprocess | None,
        pixel_format: str | None,
    ) -> None:
        """`recipe` is the model's own, if it has one."""
        if not isinstance(preprocess, Preprocess | None):
            raise ConfigError(f"preprocess must be an evo.Preprocess, not {preprocess!r:.60}")
        if isinstance(postprocess, type) or not (postprocess is None or callable(postprocess)):
            raise ConfigError(
                "postprocess must be a function of (outputs, context), or an instance such as "
                f"evo.Classify(), not {postprocess!r:.60}"
            )
        self._inputs = model.inputs
        self.echoed = {spec.name for spec in model.inputs} & {spec.name for spec in model.outputs}
        self.runs_users_code = postprocess is not None  # which may read the frame's pixels
        if isinstance(postprocess, Task):
            postprocess = postprocess.bind(model.outputs, model.metadata)
            recipe = postprocess.recipe | recipe if postprocess.recipe else recipe
            self.runs_users_code = postprocess.reads_pixels
        self.postprocess = postprocess
        recipe = recipe | preprocess if recipe else preprocess
        for name, fit in _NEEDS_FIT.items():
            if recipe and getattr(preprocess, name, None) is not None and recipe.fit != fit:
                warn(f"{name} has no effect without fit={fit!r}.")
        self.recipe = recipe
        self.preprocessor = Preprocessor(recipe, model.inputs) if recipe else None
        self._max_reduction = self.preprocessor.max_reduction if self.preprocessor else None
        self.pixel_format = pixel_format
        self._feeds_pixels = False
        if pixel_format is not None:
            checks.choice("pixel_format", pixel_format, PIXEL_FORMATS)
            if recipe is None:
                raise ConfigError(_NO_RECIPE)

    def feeding_pixels(self) -> "Processors":
        """Return a copy that leaves normalising to the backend, and gives it a PixelFeed."""
        twin = copy.copy(self)
        twin._feeds_pixels = True
        return twin

    def prepare(self, x: Input) -> Prepared:
        """Turn any input into tensors, which may still be the caller's own arrays."""
        started = perf_counter()
        if self._is_tensors(x):
            feed = check_feed(self._inputs, x)
            return Prepared(feed, None, None, perf_counter() - started)
        frame = self._frame(x)
        if self.preprocessor is None:
            raise FrameError(_NO_RECIPE)
        name = self.preprocessor.input.name
        if self._feeds_pixels:
            pixels, placement = self.preprocessor.pixels(frame)
            feed = PixelFeed({name: pixels})
        else:
            tensor, placement = self.preprocessor(frame)
            feed = {name: tensor}
        return Prepared(feed, frame, placement, perf_counter() - started)

    def read_image(self, path: str | os.PathLike[str]) -> Frame:
        """Decode an image file, at reduced size if it is a JPEG and the recipe allows that."""
        return images.read_image(path, self._max_reduction)

    def detach(self, x: Input) -> Input | Prepared:
        """Do the least after which the caller may overwrite `x`. `prepare` does the rest."""
        if self._is_tensors(x):
            prepared = self.prepare(x)
            prepared.feed = {name: each.copy() for name, each in prepared.feed.items()}
            return prepared
        encoded = isinstance(x, str | os.PathLike | bytes | bytearray | memoryview)
        if encoded or self.runs_users_code or (self.preprocessor and self.preprocessor.slow):
            return self._copy(x)
        return self.prepare(x)  # shrinking a picture costs less than copying it

    def lend(self, x: Input) -> Input | Prepared:
        """Like `detach`, for an input that nobody will overwrite."""
        return self.prepare(x) if self._is_tensors(x) else x

    def snapshot(self, x: Input) -> Input | Prepared | FrameError:
        """Like `detach`, for an event loop: it may copy, but it never resizes or decodes."""
        if isinstance(x, ImageFile.ImageFile) and x.tile:  # not decoded yet, so nothing to copy
            return x
        try:
            return self.detach(x) if self._is_tensors(x) else self._copy(x)
        except FrameError as error:
            return error

    def _copy(self, x: Input) -> Input:
        if isinstance(x, str | os.PathLike):
            return x
        if isinstance(x, bytes | bytearray | memoryview):
            return bytes(x)
        return self._frame(x).copy()

    def value(self, outputs: Tensors, prepared: Prepared) -> Any:
        if self.postprocess is None:
            return None
        size = self.preprocessor.size if self.preprocessor else None
        if self.preprocessor and not isinstance(prepared.feed, PixelFeed):
            size = self.preprocessor.size_of(*prepared.feed.values())
        return self.postprocess(outputs, Context(prepared.frame, size, prepared.placement))

    def _is_tensors(self, x: object) -> TypeGuard[Array | Mapping[str, Array]]:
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

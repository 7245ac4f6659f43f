"""Per-pixel outputs: semantic classes, a matte or depth, at the size of the frame."""

import copy
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import cv2
import numpy as np

from evo._util import checks
from evo._util.options import task_argument
from evo._util.tensors import Array, OutputFacts, Tensors, TensorSpec
from evo.errors import ConfigError, FrameError
from evo.frames.geometry import Size
from evo.frames.model_inputs import find_image_input
from evo.tasks import drawing, map_values
from evo.tasks.context import Context
from evo.tasks.decoders.fitting import suggest_task
from evo.tasks.labels import Labels, check_label_count, embedded_labels, fit_labels, read_labels
from evo.tasks.map_resize import MapResizer
from evo.tasks.map_values import CLASSES, DEPTH, MATTE, UNSEEN_CLASS
from evo.tasks.outputs import check_output_name, choose_output, specs_of
from evo.tasks.task import Matches, ModelInfo, Task, records_arguments, use_own_task

if TYPE_CHECKING:
    import pyarrow as pa

_PREFERRED = ("logits", "out", "predicted_depth", "depth", "alpha", "matte", "output")
_BOX_TASKS = ("detect", "segment", "pose", "obb")  # in Ultralytics' metadata
_MAX_STRETCH = 2  # between a map's proportions and the input's
_MAX_MATTE = 1.05  # an 8-bit model may round a little above 1
_MAX_CLASS_ID = 65_534  # what a PNG can store


class _Reading(NamedTuple):
    """How one model's output is read. It is decided once, and never from the values."""

    name: str
    facts: OutputFacts
    one_channel_kind: str
    channels_last: bool  # in the model's input, which decides if the output's shape cannot


class PixelMap(Task):
    """Returns an array of the frame's height and width: class numbers, a matte or depth.

    Several channels are class scores, and give int32 class numbers. One channel gives float32: a
    matte from 0 to 1 if the graph ends in a sigmoid, and otherwise the model's own values.
    `output` names the model's output, if Evo cannot tell which it is. `labels` names the classes.
    `kind` says what one channel holds: classes, matte or depth.
    """

    reads_pixels = False
    agreement_measure = "pixel agreement"

    @records_arguments
    def __init__(
        self, output: str | None = None, *, labels: Labels | None = None, kind: str | None = None
    ) -> None:
        self.kind = None if kind is None else checks.choice("kind", kind, (CLASSES, MATTE, DEPTH))
        self.output = check_output_name(output)
        self.labels = read_labels(labels)
        self._reading: _Reading | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(output={self.output!r})"

    def __call__(self, outputs: Tensors, context: Context | None = None) -> Array:
        reading = self._reading or self._decide_reading(ModelInfo(specs_of(outputs)))
        output = reading.facts.real_values(outputs[reading.name])
        planes = _to_planes(output, reading, context.input_size if context else None)
        if self.kind is None and context and not _covers(planes.shape[1:], context.input_size):
            raise FrameError(_no_map_message(f"{reading.name!r}, of shape {output.shape},"))
        resizer = MapResizer((planes.shape[2], planes.shape[1]), context)
        planes = resizer.crop(planes)
        if not np.isfinite(planes).all():
            raise FrameError(f"The output {reading.name!r} holds NaN or infinity.")
        if len(planes) > 1:
            check_label_count(self.labels, len(planes), FrameError)
            return resizer.pad(_best_classes(planes, resizer), UNSEEN_CLASS)
        if reading.one_channel_kind == CLASSES and planes.dtype.kind == "f":  # one class's scores
            threshold = 0.5 if reading.facts.activation else 0
            inside = resizer.resize(planes[0]) > threshold
            return resizer.pad(inside.astype(np.int32), UNSEEN_CLASS)
        if reading.one_channel_kind == CLASSES:
            if planes.min() < UNSEEN_CLASS or int(planes.max()) > _MAX_CLASS_ID:
                raise FrameError(
                    f"The output {reading.name!r} holds integers from {planes.min()} to "
                    f"{planes.max()}, but class numbers run from 0 to {_MAX_CLASS_ID:,}."
                )
            classes = resizer.resize(planes[0], cv2.INTER_NEAREST).astype(np.int32)
            return resizer.pad(classes, UNSEEN_CLASS)
        values = resizer.resize(planes[0])
        if reading.one_channel_kind == DEPTH:
            return resizer.pad(values, math.nan)
        if reading.name == "logits" and reading.facts.activation is None:
            values = (1 + np.tanh(values / 2)) / 2  # a sigmoid that cannot overflow
        elif self.kind is None and reading.facts.activation and planes.max() > _MAX_MATTE:
            how = task_argument("kind", "depth")
            raise FrameError(
                f"The output {reading.name!r} ends in a sigmoid, as a matte does, but reaches "
                f"{planes.max():.3g}. To have its values as they are, use {how}."
            )
        return resizer.pad(values.clip(0, 1), 0)

    def bind(self, model: ModelInfo) -> Self:
        """Return a copy that knows which output to read and how, with the model's labels."""
        bound = copy.copy(self)
        PixelMap._read_model(bound, model)
        return bound

    def _read_model(self, model: ModelInfo) -> None:
        try:
            self._reading = self._decide_reading(model)
        except ConfigError as error:
            raise ConfigError(f"{error}{suggest_task(model)}") from None
        spec = next(spec for spec in model.outputs if spec.name == self._reading.name)
        shape, input_size = spec.shape or (), _fixed_input_size(model.inputs)
        if self.kind is None:
            _check_is_map(spec, self._reading, model)
        class_count = _declared_class_count(shape, self._reading, input_size)
        self.labels = fit_labels(self.labels, class_count) or embedded_labels(model.metadata)
        if class_count and self.labels:
            # Without the input's size, a frame may yet show that the other end holds the classes.
            may_fit = input_size is None and len(self.labels) in (shape[-3], shape[-1])
            if not may_fit:
                check_label_count(self.labels, class_count, ConfigError)

    def _decide_reading(self, model: ModelInfo) -> _Reading:
        preferences = [lambda spec, name=name: spec.name == name for name in _PREFERRED]
        needs = "PixelMap needs an output with a height and a width"
        spec = choose_output(model.outputs, self.output, needs, _holds_map, preferences)
        facts = model.output_facts.get(spec.name, OutputFacts())
        kind = self.kind or _one_channel_kind(spec, facts)
        return _Reading(spec.name, facts, kind, _is_nhwc(model.inputs))

    def _kind_of(self, value: Any) -> str | None:
        """Return the kind of a map, or None for anything else that a subclass returns."""
        if not (isinstance(value, np.ndarray) and value.ndim == 2):
            return None
        if value.dtype.kind != "f":
            return CLASSES if value.dtype.kind in "iu" else None
        if self._reading:
            return self._reading.one_channel_kind
        return MATTE if value.min() >= 0 and value.max() <= 1 else DEPTH  # no graph to ask

    def to_json(self, value: Any) -> Any:
        kind = self._kind_of(value)
        return map_values.to_record(kind, value, self.labels) if kind else super().to_json(value)

    def arrow_type(self) -> "pa.DataType | None":
        import pyarrow as pa

        share = pa.struct({"class_id": pa.int64(), "label": pa.string(), "share": pa.float64()})
        sizes = dict.fromkeys(("width", "height"), pa.int64())
        summary = dict.fromkeys(("min", "max", "mean"), pa.float64())
        return pa.struct(
            {
                "kind": pa.string(),
                **sizes,
                "classes": pa.list_(share),
                **summary,
                "png": pa.string(),
            }
        )

    def describe(self, data: Any) -> str:
        is_map = isinstance(data, dict) and {"kind", "png"} <= data.keys()
        return map_values.describe(data) if is_map else super().describe(data)

    def draw(self, canvas: drawing.Canvas, value: Any) -> None:
        kind = self._kind_of(value)
        if kind and value.shape == (canvas.height, canvas.width):
            map_values.draw(canvas, kind, value, self.labels)
        else:
            super().draw(canvas, value)

    def match(self, value: Any, reference: Any) -> Matches | None:
        kind = self._kind_of(reference)
        if not (kind and self._kind_of(value) and value.shape == reference.shape):
            return None
        return map_values.match(kind, value, reference)


def _holds_map(spec: TensorSpec) -> bool:
    """Return whether an output's declared shape allows a map of more than one pixel a side."""
    if spec.shape is None:
        return True
    return len(spec.shape) in (2, 3, 4) and (
        sum(size != 1 for size in spec.shape[len(spec.shape) > 2 :]) >= 2
    )


def _check_is_map(spec: TensorSpec, reading: _Reading, model: ModelInfo) -> None:
    """Raise ConfigError if a model shows that an output is a table, which would pass for depth."""
    shape, input_size = spec.shape or (), _fixed_input_size(model.inputs)
    sizes = [size for size in (1, *shape)[-3:] if isinstance(size, int) and size]
    is_map = True
    if len(sizes) == 3:
        is_last = _is_channels_last(sizes, reading, input_size)
        is_map = _covers(sizes[:2] if is_last else sizes[1:], input_size)
    instead = ""
    if len(shape) < 4:
        stated = model.metadata.get("task")
        if stated in _BOX_TASKS and spec.name == "output0":
            instead = f" The model's task is {stated!r}. Try {use_own_task()}."
        elif not (is_map and input_size and shape[-2:] == input_size[::-1]):
            instead = suggest_task(model)
    if instead or not is_map or (spec.name == "last_hidden_state" and len(shape) == 3):
        raise ConfigError(_no_map_message(spec, instead))


def _covers(map_shape: Sequence[int], input_size: Size | None) -> bool:
    """Return whether a map's height and width have roughly the input's proportions."""
    if input_size is None:
        return True
    height, width = map_shape
    across, down = width / input_size[0], height / input_size[1]
    # One cell is allowed for, because a very thin map is rounded up.
    return (width - 1) / input_size[0] <= _MAX_STRETCH * down and (height - 1) / input_size[
        1
    ] <= _MAX_STRETCH * across


def _no_map_message(output: object, instead: str = "") -> str:
    how = task_argument("kind", "depth")
    instead = instead or f" If it is one, say of what kind, as in {how}."
    return f"The output {output} is a table, and not a map of the picture.{instead}"


def _declared_class_count(
    shape: Sequence[int | str | None], reading: _Reading, input_size: Size | None
) -> int | None:
    """Return the number of class scores for each pixel, if the output's shape declares it."""
    match shape[-3:]:
        case int(first), int(middle), int(last) if first and middle and last:
            count = last if _is_channels_last((first, middle, last), reading, input_size) else first
        case (int(count), str() | None, str() | None) | (str() | None, str() | None, int(count)):
            pass  # the height and width follow the input's
        case _:
            return None
    return count if count > 1 else None


def _fixed_input_size(inputs: Sequence[TensorSpec]) -> Size | None:
    """Return the width and height of the model's image input, if the graph fixes them."""
    image = find_image_input(inputs)
    if not (image and image.shape and len(image.shape) >= 3):
        return None
    height, width = image.shape[-3:-1] if _is_nhwc(inputs) else image.shape[-2:]
    return (width, height) if isinstance(width, int) and isinstance(height, int) else None


def _is_nhwc(inputs: Sequence[TensorSpec]) -> bool:
    image = find_image_input(inputs)
    return bool(image and image.shape and image.shape[-1] in (1, 3))


def _one_channel_kind(spec: TensorSpec, facts: OutputFacts) -> str:
    """Return what an output holds, should it have only one channel."""
    name = spec.name.lower()
    if spec.dtype.kind != "f" and facts.scale is None:
        return CLASSES
    if "depth" in name or "disp" in name:
        return DEPTH
    is_matte = facts.activation in ("sigmoid", "softmax") or name in ("logits", "alpha", "matte")
    return MATTE if is_matte else DEPTH


def _to_planes(output: Array, reading: _Reading, input_size: Size | None) -> Array:
    """Return a view of one picture's output as channels, height and width."""
    planes = output[0] if output.ndim == 4 and len(output) == 1 else output
    planes = planes[None] if planes.ndim == 2 else planes
    if planes.ndim != 3 or not planes.size:
        raise FrameError(f"PixelMap takes one picture's map; {reading.name!r} is {output.shape}.")
    channels_last = _is_channels_last(planes.shape, reading, input_size)
    return planes.transpose(2, 0, 1) if channels_last else planes


def _is_channels_last(shape: Sequence[int], reading: _Reading, input_size: Size | None) -> bool:
    """Return whether the three dimensions of one picture's map are height, width and channels."""
    first, middle, last = shape
    if (first == 1) != (last == 1):
        return last == 1
    if input_size:  # the height and width are the pair that has the input's proportions
        aspect = input_size[0] / input_size[1]
        if_last, if_first = (
            abs(math.log(ratio / aspect)) for ratio in (middle / first, last / middle)
        )
        if abs(if_last - if_first) > 0.1:
            return if_last < if_first
    elif (first == middle) != (middle == last):
        return first == middle
    return reading.channels_last


def _best_classes(scores: Array, resizer: MapResizer) -> Array:
    """Resize class scores and return each pixel's best class, holding two planes at a time.

    Only the classes that win somewhere at the model's own size are resized.
    """
    first, *others = np.flatnonzero(np.bincount(scores.argmax(axis=0).ravel())).tolist()
    best = resizer.resize(scores[first])
    classes = np.full(best.shape, first, np.int32)
    for class_id in others:
        resized = resizer.resize(scores[class_id])
        np.copyto(classes, class_id, where=resized > best)
        np.maximum(best, resized, out=best)
    return classes

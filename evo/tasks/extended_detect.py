"""What Segment, Pose and DetectOriented share: Ultralytics' boxes, with extra values after each."""

import abc
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from evo._util.tensors import Array, Tensors, TensorSpec
from evo._util.text import listing
from evo.errors import ConfigError, FrameError
from evo.tasks.context import Box, Context
from evo.tasks.decoders import Candidates
from evo.tasks.detect import Detect, Detection, match_boxes
from evo.tasks.labels import Labels
from evo.tasks.outputs import specs_of
from evo.tasks.task import Matches, ModelInfo, is_list_of, records_arguments, use_own_task

if TYPE_CHECKING:
    import pyarrow as pa

Shape = Sequence[int | str | None]

END_TO_END_COLUMNS = 6  # x1, y1, x2, y2, score and class
_MIN_SIMILARITY = 0.5  # at which two masks, or two poses, count as the same
_LOST_OBJECT_ERROR = 0.1


@dataclasses.dataclass(frozen=True, eq=False)
class ExtendedDetection:
    """The fields that every record with a box has. The box is x1, y1, x2, y2 in frame pixels."""

    box: Box
    score: float
    class_id: int
    label: str

    def to_detection(self) -> Detection:
        """Return the box, score and class alone."""
        return Detection(self.box, self.score, self.class_id, self.label)


class ExtendedDetect(Detect):
    """Finds boxes as `Detect("yolov8")` does, and makes records of them and their extra values.

    The model's table has shape (1, 4 + classes + extras, boxes), or (1, boxes, 6 + extras) if the
    model suppresses overlaps itself.
    """

    _task_name: ClassVar[str]  # in Ultralytics' metadata
    _record_type: ClassVar[type[ExtendedDetection]]
    _expected_outputs: ClassVar[str]  # in words, for error messages
    _output_ranks: ClassVar[tuple[int, ...]]  # of the outputs that it reads, in Ultralytics' order
    reads_pixels = False

    @records_arguments
    def __init__(
        self,
        score: float | None = None,
        iou: float | None = None,
        classes: Iterable[str | int] | None = None,
        labels: Labels | None = None,
    ) -> None:
        super().__init__("yolov8", score, iou, classes, labels)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(score={self.score}, iou={self.iou})"

    def __call__(self, outputs: Tensors, context: Context) -> list[Any]:
        specs = specs_of(outputs)
        if not self._is_bound:  # called from a user's own postprocess
            return ExtendedDetect.__call__(self.bind(ModelInfo(specs)), outputs, context)
        tensors = [outputs[spec.name] for spec in self._choose_outputs(specs)]
        shapes = [tensor.shape for tensor in tensors]
        count = self._count_extras(shapes)
        if not count or not _has_room(shapes[0], count) or len(tensors[0]) != 1:
            raise FrameError(self._wrong_outputs_message(shapes) + self._advice(shapes))
        table = tensors[0]
        if table.shape[2] == END_TO_END_COLUMNS + count:
            boxes, extras = table[:, :, :-count], table[0, :, -count:]
        else:
            boxes, extras = table[:, :-count], table[0, -count:].T
        found, extras = self._candidates(boxes, extras, context)
        selected = self._select(found, context)
        if not selected:
            return []
        extras = extras[[row for row, _ in selected]]
        if not np.isfinite(extras).all():
            raise FrameError(f"The model's {self._task_name} values hold NaN or infinity.")
        detections = [detection for _, detection in selected]
        return self._make_records(detections, extras, tensors, context)

    def _candidates(
        self, boxes: Array, extras: Array, context: Context
    ) -> tuple[Candidates, Array]:
        """Return the boxes that pass the score threshold, and the extra values of each."""
        found = self._decode({"boxes": boxes}, context)
        return found, extras[:0] if found.indices is None else extras[found.indices]

    def bind(self, model: ModelInfo) -> Self:
        """Check that the model fits, and return a copy with its labels and recipe."""
        self._check_stated_task(model.metadata)
        outputs = self._choose_outputs(model.outputs)
        shape = None
        if all(spec.shape is not None for spec in outputs):
            shapes = [spec.shape or () for spec in outputs]
            count = self._count_extras(shapes)
            if count == 0 or (count and not _has_room(shapes[0], count)):
                raise ConfigError(self._wrong_outputs_message(model.outputs) + self._advice(shapes))
            shape = _remove_extras(shapes[0], count, model.metadata) if count else None
        # Detect sees the model as it would be without the extra values.
        boxes = dataclasses.replace(outputs[0], shape=shape)
        metadata = {**model.metadata, "task": "detect"}
        return super().bind(dataclasses.replace(model, outputs=[boxes], metadata=metadata))

    def arrow_type(self) -> "pa.DataType | None":
        import pyarrow as pa

        detections = super().arrow_type()
        assert detections is not None
        return pa.list_(pa.struct([*detections.value_type, *self._extra_arrow_fields().items()]))

    def match(self, value: Any, reference: Any) -> Matches | None:
        """Count the objects whose class, box and extra values both models agree on."""
        if not (is_list_of(value, self._record_type) and is_list_of(reference, self._record_type)):
            return None  # a subclass returns something else
        detections = [record.to_detection() for record in value + reference]
        records = dict(zip(map(id, detections), value + reference, strict=True))
        pairs = match_boxes(detections[: len(value)], detections[len(value) :])
        matched, error = 0, _LOST_OBJECT_ERROR * (len(reference) - len(pairs))
        for found, wanted in pairs:
            similarity = self._similarity(records[id(found)], records[id(wanted)])
            matched += similarity >= _MIN_SIMILARITY
            change = abs(found.score - wanted.score) + _LOST_OBJECT_ERROR * (1 - similarity)
            error += min(change, _LOST_OBJECT_ERROR)
        return Matches(matched, len(value), len(reference), error)

    def _choose_outputs(self, outputs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Return the outputs to read in order of rank, or all of them if Evo cannot tell which."""
        chosen = []
        for index, rank in enumerate(self._output_ranks):
            fitting = [spec for spec in outputs if len(spec.shape or ()) == rank]
            if len(fitting) > 1:
                fitting = [spec for spec in fitting if spec.name == f"output{index}"]
            if len(fitting) != 1:
                return sorted(outputs, key=lambda spec: len(spec.shape or ()))
            chosen += fitting
        return chosen

    def _check_stated_task(self, metadata: Mapping[str, str]) -> None:
        """Raise ConfigError if the model's metadata names another task."""
        stated = metadata.get("task", self._task_name)
        if stated != self._task_name:
            raise ConfigError(
                f"This model's task is {stated!r}, and {type(self).__name__} reads "
                f"{self._task_name!r} models. Use {use_own_task()}."
            )

    def _wrong_outputs_message(self, outputs: Iterable[object]) -> str:
        return (
            f"{type(self).__name__} expects an Ultralytics export with {self._expected_outputs}; "
            f"this model gives {listing(outputs, 'and')}."
        )

    def _advice(self, shapes: Sequence[Shape]) -> str:
        """Return what to add to that message, if the shapes show why they do not fit."""
        return ""

    @abc.abstractmethod
    def _count_extras(self, shapes: Sequence[Shape]) -> int | None:
        """Return the number of values after each box, from the outputs' shapes in order of rank.

        It is None if the shapes do not say, and 0 if they do not fit.
        """

    @abc.abstractmethod
    def _make_records(
        self, detections: list[Detection], extras: Array, tensors: list[Array], context: Context
    ) -> list[Any]:
        """Return a record for each detection and its row of `extras`."""

    @abc.abstractmethod
    def _extra_arrow_fields(self) -> dict[str, "pa.DataType"]:
        """Return the Arrow fields that a record has beyond a Detection's."""

    @abc.abstractmethod
    def _similarity(self, found: Any, wanted: Any) -> float:
        """Return how alike two records' masks, keypoints or corners are, from 0 to 1."""


def _has_room(shape: Shape, count: int) -> bool:
    """Return whether a table of this shape can hold boxes, a class and `count` extra values."""
    _, rows, columns = shape
    return columns == END_TO_END_COLUMNS + count or not isinstance(rows, int) or rows > 4 + count


def _remove_extras(
    shape: Shape, count: int, metadata: Mapping[str, str]
) -> tuple[int | str | None, ...]:
    """Return the shape that a table has without its `count` extra values."""
    batch, rows, columns = shape
    is_end_to_end = columns == END_TO_END_COLUMNS + count
    if not isinstance(columns, int):
        is_end_to_end = metadata.get("end2end") == "True" or "'nms': True" in metadata.get(
            "args", ""
        )
    if is_end_to_end:
        return batch, rows, END_TO_END_COLUMNS
    return batch, rows - count if isinstance(rows, int) else rows, columns

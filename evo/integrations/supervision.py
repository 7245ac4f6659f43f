"""Conversion of a task's records to the Detections of Roboflow's supervision library."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from evo._util.requirements import pip_command
from evo._util.tensors import Array
from evo.engine.result import Result
from evo.errors import ConfigError
from evo.tasks.drawing.records import get_field

if TYPE_CHECKING:
    import supervision as sv


def to_supervision(value: Any) -> "sv.Detections":
    """Return records that have boxes, or a Result that holds them, as `sv.Detections`.

    `score`, `class_id`, `mask` and `id` become `confidence`, `class_id`, `mask` and `tracker_id`.
    `label`, `keypoints` and `corners` become `class_name`, `keypoints` and `xyxyxyxy` in `data`.
    """
    try:
        import supervision as sv
    except ModuleNotFoundError as error:
        command = pip_command("install", "supervision>=0.34")  # older ones bring another OpenCV
        raise ConfigError(f"to_supervision needs supervision ({error}): run `{command}`.") from None
    records = value.value if isinstance(value, Result) else value
    if not isinstance(records, list | tuple):
        raise ConfigError(
            f"to_supervision takes a list of records with boxes, not {type(records).__name__}."
        )
    boxes = _column(records, "box", np.float32)
    if boxes is None or boxes.size != 4 * len(records):
        raise ConfigError(
            "to_supervision takes records that each have a `box` of x1, y1, x2, y2, as those of "
            "Detect, Segment and Pose do."
        )
    data: dict[str, Any] = {
        "class_name": _column(records, "label", str),
        "keypoints": _column(records, "keypoints", np.float32) if records else None,
        "xyxyxyxy": _column(records, "corners", np.float32) if records else None,
    }
    return sv.Detections(
        xyxy=boxes.reshape(-1, 4),
        mask=_column(records, "mask", bool) if records else None,
        confidence=_column(records, "score", np.float32),
        class_id=_column(records, "class_id", int),
        tracker_id=_column(records, "id", int),
        data={name: column for name, column in data.items() if column is not None},
    )


def _column(records: list[Any] | tuple[Any, ...], name: str, dtype: DTypeLike) -> Array | None:
    """Stack one field of every record, or return None if some record lacks it."""
    fields = [_field_or_detections(record, name) for record in records]
    if any(field is None for field in fields):
        return None
    try:
        return np.array(fields, dtype)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The records' `{name}` fields make no array: {error}") from None


def _field_or_detections(record: Any, name: str) -> Any:
    """Return a record's field or else, as for a track's mask, that of its `detection`."""
    field = get_field(record, name)
    return get_field(get_field(record, "detection"), name) if field is None else field

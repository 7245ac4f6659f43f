"""Instance segmentation: boxes, each with a mask that is computed when it is first read."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from evo._util.tensors import Array
from evo.errors import FrameError
from evo.tasks import drawing
from evo.tasks.context import Context
from evo.tasks.detect import Detection
from evo.tasks.extended_detect import ExtendedDetect, ExtendedDetection, Shape
from evo.tasks.lazy_mask import LazyMask, MaskGrid, mask_iou

if TYPE_CHECKING:
    import pyarrow as pa

_USUAL_PROTOTYPE_COUNT = 32


@dataclasses.dataclass(frozen=True, eq=False)
class MaskedDetection(ExtendedDetection):
    """One object and its mask. Two are equal if their fields and their masks' pixels are."""

    lazy_mask: LazyMask = dataclasses.field(repr=False)

    @functools.cached_property
    def mask(self) -> Array:
        """A boolean array of the frame's height and width, made when it is first read."""
        return self.lazy_mask.compute_array()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MaskedDetection):
            return NotImplemented
        if self.to_detection() != other.to_detection():
            return False
        return self.lazy_mask.encode() == other.lazy_mask.encode()

    def __hash__(self) -> int:
        return hash(self.to_detection())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "mask"}

    def _asdict(self) -> dict[str, Any]:
        """Return the fields as a named tuple would, with the mask in COCO's run-length form."""
        return self.to_detection()._asdict() | {"mask": self.lazy_mask.encode()}

    def draw(self, canvas: drawing.Canvas) -> None:
        """Tint the mask, and outline the box with its label and score."""
        canvas.draw_mask(self.lazy_mask.compute_crop(), self.lazy_mask.bounds[:2], self.class_id)
        self.to_detection().draw(canvas)


class Segment(ExtendedDetect):
    """Returns the objects that an Ultralytics segmentation model finds, best first.

    Each record has `box`, `score`, `class_id`, `label` and `mask`. The mask is a boolean array of
    the frame's size, made when it is first read. The arguments are those of Detect.
    """

    _task_name = "segment"
    _record_type = MaskedDetection
    _output_ranks = (3, 4)
    agreement_measure = "matched masks"
    _expected_outputs = (
        "two outputs: boxes of shape (1, 4 + classes + n, boxes) or (1, boxes, 6 + n), and "
        "prototypes of shape (1, n, height, width)"
    )

    def _count_extras(self, shapes: Sequence[Shape]) -> int | None:
        if [len(shape) for shape in shapes] != [3, 4] or _is_channels_last(shapes[1]):
            return 0
        prototype_count = shapes[1][1]
        return prototype_count if isinstance(prototype_count, int) else None

    def _advice(self, shapes: Sequence[Shape]) -> str:
        if not any(map(_is_channels_last, shapes)):
            return ""
        return (
            " Its prototypes have their channels last, as in a model that came through TensorFlow. "
            "Export the original straight to ONNX: `yolo export model=FILE format=onnx`."
        )

    def _make_records(
        self, detections: list[Detection], extras: Array, tensors: list[Array], context: Context
    ) -> list[MaskedDetection]:
        prototypes = tensors[1][0]
        # NaN would read as an empty mask. A convolution spreads it widely, so a sample shows it.
        if not np.isfinite(prototypes[:, ::16, ::16]).all():
            raise FrameError("The model's mask prototypes hold NaN or infinity.")
        grid = _place_frame(prototypes, context)
        return [
            MaskedDetection(*detection, LazyMask(weights, prototypes, grid, detection.box))
            for detection, weights in zip(detections, extras, strict=True)
        ]

    def _extra_arrow_fields(self) -> dict[str, "pa.DataType"]:
        import pyarrow as pa

        return {"mask": pa.struct({"size": pa.list_(pa.int64()), "counts": pa.string()})}

    def _similarity(self, found: MaskedDetection, wanted: MaskedDetection) -> float:
        return mask_iou(found.lazy_mask, wanted.lazy_mask)


def _is_channels_last(shape: Shape) -> bool:
    """Return whether a shape is that of prototypes laid out as (1, height, width, n)."""
    return (
        len(shape) == 4
        and shape[3] == _USUAL_PROTOTYPE_COUNT
        and _USUAL_PROTOTYPE_COUNT not in shape[1:3]
    )


def _place_frame(prototypes: Array, context: Context) -> MaskGrid:
    """Return where the frame lies on the prototypes, which cover the model's whole input."""
    assert context.input_size
    frame = context.frame
    frame_size = (frame.width, frame.height) if frame else context.input_size
    cell_width = context.input_size[0] / prototypes.shape[2]
    cell_height = context.input_size[1] / prototypes.shape[1]
    first_cell = context.map_points([0, 0, cell_width, cell_height])
    left, top, right, bottom = first_cell.tolist()
    scale_x, scale_y = 1 / (right - left), 1 / (bottom - top)
    offset = (0.5 - left) * scale_x - 0.5, (0.5 - top) * scale_y - 0.5
    return MaskGrid(frame_size, (scale_x, scale_y), offset)

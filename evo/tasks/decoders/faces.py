"""The face detectors Ultra-Light-Fast (ultraface) and YuNet."""

from collections.abc import Sequence

import numpy as np

from evo._util.tensors import Array
from evo.frames.geometry import Size
from evo.frames.recipe import Preprocess
from evo.tasks.decoders import base
from evo.tasks.decoders.base import (
    NO_CANDIDATES,
    Candidates,
    Decoder,
    Layout,
    Signature,
    WrongOutputsError,
)

_YUNET_STRIDES = 8, 16, 32
_YUNET_OUTPUTS = tuple(
    f"{kind}_{stride}" for kind in ("cls", "obj", "bbox") for stride in _YUNET_STRIDES
)


def _find_ultraface(model: Signature) -> Layout | None:
    tables = model.of_rank(3)
    scores = [name for name, shape in tables.items() if shape[2] == 2 and "logits" not in name]
    boxes = [name for name, shape in tables.items() if shape[2] == 4]
    if len(scores) != 1 or len(boxes) != 1:
        return None
    return Layout((scores[0], boxes[0]), _decode_ultraface, 2, ("background", "face"))


def _decode_ultraface(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode face scores, and corners that are fractions of the input's size."""
    scores, boxes = outputs[0][0], outputs[1][0]
    kept, faces = base.above(scores[:, 1], threshold)
    base.check_not_logits(base.sample_rows(scores))
    base.check_corners(boxes)
    if not len(kept):
        return NO_CANDIDATES
    boxes = boxes.take(kept, axis=0)
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise WrongOutputsError("the boxes are raw offsets; export it with its postprocessing")
    if boxes[:, :2].max() > 2:
        raise WrongOutputsError("its boxes are not fractions of the input's size")
    return Candidates(boxes * (size * 2), faces, np.ones(len(kept), int))


def _find_yunet(model: Signature) -> Layout | None:
    if not model.of_rank(3).keys() >= set(_YUNET_OUTPUTS):
        return None
    size = Preprocess(width=640, height=640)
    return Layout(_YUNET_OUTPUTS, _decode_yunet, 1, ("face",), dynamic_size=size)


def _decode_yunet(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode the class scores, objectness and grid offsets of three strides."""
    classes, objectness, offsets = (
        np.concatenate(outputs[start : start + 3], axis=1)[0] for start in (0, 3, 6)
    )
    cells = base.grid(size, _YUNET_STRIDES)
    if len(offsets) != len(cells):
        raise WrongOutputsError(
            f"{len(offsets):,} rows are not its grids for {size[0]}x{size[1]}, "
            "whose sides must be multiples of 32"
        )
    base.check_not_logits(objectness)
    # The score is the geometric mean of the two.
    kept, squares = base.above(classes[:, 0] * objectness[:, 0], threshold**2)
    boxes = base.grid_corners(offsets[kept], cells[kept])
    return Candidates(boxes, np.sqrt(squares), np.zeros(len(kept), int))


ULTRAFACE_RECIPE = Preprocess(fit="stretch", color="rgb", scale=1, mean=127, std=128)

ULTRAFACE = Decoder(
    _find_ultraface,
    "scores of shape (1, boxes, 2) and boxes of shape (1, boxes, 4)",
    ULTRAFACE_RECIPE,
    score=0.7,
    iou=0.3,
    per_class_nms=False,
)
YUNET = Decoder(
    _find_yunet,
    "the outputs cls_N, obj_N and bbox_N for strides N of 8, 16 and 32",
    Preprocess(fit="letterbox", anchor="top-left", pad=0, color="bgr", scale=1),
    score=0.6,
    iou=0.3,
    per_class_nms=False,
)

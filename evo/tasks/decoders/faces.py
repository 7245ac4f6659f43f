"""The face detectors Ultra-Light-Fast (ultraface), YuNet and SCRFD."""

import functools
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
_YUNET_LANDMARKS = tuple(f"kps_{stride}" for stride in _YUNET_STRIDES)
_SCRFD_STRIDES = 8, 16, 32, 64, 128
_SCRFD_ANCHORS = {3: 2, 5: 1}  # in each cell, by the number of strides that the model has
_LANDMARKS = 5
_USUAL_SIZE = Preprocess(width=640, height=640)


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
    landmarks = _YUNET_LANDMARKS if model.of_rank(3).keys() >= set(_YUNET_LANDMARKS) else ()
    return Layout(_YUNET_OUTPUTS + landmarks, _decode_yunet, 1, ("face",), dynamic_size=_USUAL_SIZE)


def _decode_yunet(outputs: Sequence[Array], size: Size, threshold: float) -> Candidates:
    """Decode the class scores, objectness and grid offsets of three strides."""
    classes, objectness, offsets = (
        np.concatenate(outputs[start : start + 3], axis=1)[0] for start in (0, 3, 6)
    )
    cells = base.grid(size, _YUNET_STRIDES)
    _check_rows(len(offsets), len(cells), size, _YUNET_STRIDES)
    base.check_not_logits(objectness)
    # The score is the geometric mean of the two.
    kept, squares = base.above(classes[:, 0] * objectness[:, 0], threshold**2)
    boxes = base.grid_corners(offsets[kept], cells[kept])
    landmarks = _landmarks(outputs[9:], kept, cells[kept])
    return Candidates(boxes, np.sqrt(squares), np.zeros(len(kept), int), landmarks=landmarks)


def _find_scrfd(model: Signature) -> Layout | None:
    """Recognise the outputs by their columns, as exports name and order them in many ways."""
    tables = model.of_rank(2) | model.of_rank(3)  # InsightFace's own have no batch axis
    scores, boxes, landmarks = (
        [name for name, shape in tables.items() if shape[-1] == columns]
        for columns in (1, 4, 2 * _LANDMARKS)
    )
    levels = len(scores)
    if levels not in _SCRFD_ANCHORS or len(boxes) != levels or len(landmarks) not in (0, levels):
        return None
    names = scores + boxes + landmarks
    if all(isinstance(tables[name][-2], int) for name in names):  # the finest grid comes first
        names.sort(key=lambda name: (tables[name][-1], -int(tables[name][-2] or 0)))
    decode = functools.partial(_decode_scrfd, levels=levels)
    return Layout(tuple(names), decode, 1, ("face",), dynamic_size=_USUAL_SIZE)


def _decode_scrfd(
    outputs: Sequence[Array], size: Size, threshold: float, levels: int
) -> Candidates:
    """Decode scores, and each side's distance from its grid cell, in strides."""
    strides, anchors = _SCRFD_STRIDES[:levels], _SCRFD_ANCHORS[levels]
    all_scores, cells = _stack(outputs[:levels])[:, 0], base.grid(size, strides)
    _check_rows(len(all_scores), anchors * len(cells), size, strides)
    base.check_not_logits(base.sample_rows(all_scores))
    kept, scores = base.above(all_scores, threshold)
    if not len(kept):
        return NO_CANDIDATES
    cells = cells[kept // anchors]
    distances = _stack(outputs[levels : 2 * levels])[kept]
    boxes = (cells[:, [0, 1, 0, 1]] + distances * (-1, -1, 1, 1)) * cells[:, 2:]
    landmarks = _landmarks(outputs[2 * levels :], kept, cells)
    return Candidates(boxes, scores, np.zeros(len(kept), int), landmarks=landmarks)


def _stack(outputs: Sequence[Array]) -> Array:
    """Return the rows of one frame's outputs for several strides, as one table."""
    return np.concatenate([output.reshape(-1, output.shape[-1]) for output in outputs])


def _check_rows(rows: int, expected: int, size: Size, strides: Sequence[int]) -> None:
    if rows != expected:
        raise WrongOutputsError(
            f"{rows:,} rows are not its grids for {size[0]}x{size[1]}, "
            f"whose sides must be multiples of {strides[-1]}"
        )


def _landmarks(outputs: Sequence[Array], kept: Array, cells: Array) -> Array | None:
    """Decode the kept rows' landmarks, which are offsets from their `cells`, in strides."""
    if not (outputs and len(kept)):
        return None
    offsets = _stack(outputs)[kept].reshape(-1, _LANDMARKS, 2)
    points: Array = (offsets + cells[:, None, :2]) * cells[:, None, 2:]
    return points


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
    has_landmarks=True,
)
SCRFD = Decoder(
    _find_scrfd,
    "scores of shape (boxes, 1) and distances of shape (boxes, 4) for each of 3 or 5 strides",
    Preprocess(
        fit="letterbox", anchor="top-left", pad=0, color="rgb", scale=1, mean=127.5, std=128
    ),
    score=0.5,
    iou=0.4,
    per_class_nms=False,
    has_landmarks=True,
)

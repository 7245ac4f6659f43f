"""Scores boxes, masks, poses and oriented boxes with pycocotools."""

import contextlib
import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from evo._util.requirements import extra_advice
from evo.analysis.accuracy.classes import Classes
from evo.analysis.accuracy.report import Metrics, Scores
from evo.analysis.accuracy.truth import TrueObject
from evo.errors import ConfigError
from evo.frames.geometry import Size

MIN_SCORE = 0.001  # AP is the area under the whole curve of precision against recall
_MAX_OBJECTS, _MAX_POSES = 100, 20  # of one class in one image, as COCO counts them
_COCO_KEYPOINTS = 17
_AREA_OF_BOX = 0.53  # the share that a person's mask takes, by which Ultralytics scales poses
_SIZES = {"AP_small": 1, "AP_medium": 2, "AP_large": 3}  # among pycocotools' ranges of area
_IOU_50, _IOU_75 = 0, 5  # among its thresholds

Row = dict[str, Any]  # an annotation, as pycocotools takes it


class ImageRows(NamedTuple):
    """One image's size, its labels in pixels, and what a model found in it."""

    size: Size
    truth: list[TrueObject]
    found: list[Row]


def require_pycocotools() -> None:
    try:
        import pycocotools  # noqa: F401
    except ImportError:
        raise ConfigError(f"Scoring objects needs pycocotools; {extra_advice('eval')}.") from None


def most_objects(labels: Iterator[Sequence[TrueObject]]) -> int:
    """Return how many objects of a class count in an image: 100, unless the labels have more."""
    counts = (Counter(each.class_id for each in objects).values() for objects in labels)
    return max(_MAX_OBJECTS, *(max(each, default=0) for each in counts))


def in_pixels(labelled: TrueObject, size: Size) -> TrueObject:
    """Return an object that was given in fractions of its image."""

    def scaled(values: Sequence[float], *factors: float) -> list[float]:
        return list((np.reshape(values, (-1, len(factors))) * factors).ravel().tolist())

    return replace(
        labelled,
        box=scaled(labelled.box, *size),
        mask=labelled.mask and [scaled(polygon, *size) for polygon in labelled.mask],
        keypoints=scaled(labelled.keypoints, *size, 1),
    )


def found_rows(records: Sequence[Any], classes: Classes, most: int, with_masks: bool) -> list[Row]:
    """Return the best records of each class that is scored, in a form that takes little memory."""
    rows, counts = [], Counter[int]()
    for record in sorted(records, key=lambda record: -record.score):
        class_id = classes.of_model.get(record.class_id)
        if class_id is None or counts[class_id] == most:
            continue
        counts[class_id] += 1
        x1, y1, x2, y2 = map(float, record.box)
        row: Row = {"category_id": class_id, "score": float(record.score)}
        row |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
        if hasattr(record, "lazy_mask"):
            row["mask"] = record.lazy_mask.encode() if with_masks else None
        if hasattr(record, "corners"):
            row["oriented"] = [np.ravel(record.corners).tolist()]
        if hasattr(record, "keypoints"):
            row["keypoints"] = np.ravel(record.keypoints).tolist()
        rows.append(row)
    return rows


def score_objects(images: Sequence[ImageRows], classes: Classes, most: int) -> Scores:
    """Return the AP of boxes, and of whatever else both the model and the labels have."""
    truth = [each for image in images for each in image.truth]
    example = next((row for image in images for row in image.found), {})
    scores = Scores({}, {name: {} for name in classes.names.values()}, [])
    kinds = {"": "bbox"}
    for shape, plural in ("mask", "masks"), ("oriented", "oriented boxes"):
        if shape in example and any(each.mask for each in truth):
            kinds[shape] = "segm"
        elif shape in example:
            scores.notes.append(f"The labels have no {plural}, so only upright boxes are scored.")
    if count := len(example.get("keypoints", ())):
        if {len(each.keypoints) for each in truth} - {0} == {count}:
            kinds["pose"] = "keypoints"
        else:
            scores.notes.append(
                f"The labels have no {count // 3} keypoints, so poses are not scored."
            )
    for shape, kind in kinds.items():
        limit = _MAX_POSES if kind == "keypoints" and most == _MAX_OBJECTS else most
        curves = _precision(images, list(classes.names), shape, kind, limit, count // 3)
        prefix = shape and f"{shape}_"
        scores.metrics.update(_summarise(curves[..., 0], prefix))
        if not shape:
            sizes = {name: _mean(curves[..., at]) for name, at in _SIZES.items()}
            scores.metrics.update({name: ap for name, ap in sizes.items() if ap is not None})
        for at, name in enumerate(classes.names.values()):
            scores.classes[name] |= _summarise(curves[:, :, at, 0], prefix)
    return scores


def _precision(
    images: Sequence[ImageRows],
    class_ids: list[int],
    shape: str,
    kind: str,
    most: int,
    keypoint_count: int,
) -> Any:
    """Return precision by IoU, recall, class and range of area. It is -1 with nothing to find."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def data_set(rows: Iterator[Row]) -> Any:
        coco = COCO()
        coco.dataset = {
            "images": [
                {"id": id, "width": image.size[0], "height": image.size[1]}
                for id, image in enumerate(images)
            ],
            "categories": [{"id": id} for id in class_ids],
            "annotations": [row | {"id": id} for id, row in enumerate(rows, 1)],  # 0 is "no match"
        }
        coco.createIndex()
        return coco

    truth = (
        _true_row(each, kind, keypoint_count) | {"image_id": id}
        for id, image in enumerate(images)
        for each in image.truth
    )
    found = (
        row | {"image_id": id, "segmentation": row.get(shape)}
        for id, image in enumerate(images)
        for row in image.found
    )
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its progress
        evaluation = COCOeval(data_set(truth), data_set(found), kind)
        evaluation.params.maxDets = [most]
        if kind == "keypoints" and keypoint_count != _COCO_KEYPOINTS:  # as Ultralytics does
            evaluation.params.kpt_oks_sigmas = np.full(keypoint_count, 1 / keypoint_count)
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][..., 0]


def _true_row(labelled: TrueObject, kind: str, keypoint_count: int) -> Row:
    """Return a labelled object. If it lacks the shape that is scored, it is ignored."""
    x, y, width, height = labelled.box
    keypoints = list(labelled.keypoints) or [0] * 3 * keypoint_count
    share = _AREA_OF_BOX if kind == "keypoints" else 1
    return {
        "category_id": labelled.class_id,
        "bbox": [x, y, width, height],
        "area": labelled.area or share * width * height,
        "iscrowd": int(labelled.is_crowd or (kind == "segm" and not labelled.mask)),
        "segmentation": labelled.mask
        or [[x, y, x + width, y, x + width, y + height, x, y + height]],
        "keypoints": keypoints,
        "num_keypoints": sum(visibility > 0 for visibility in keypoints[2::3]),
    }


def _summarise(curves: Any, prefix: str) -> Metrics:
    means: Mapping[str, float | None] = {
        "AP": _mean(curves),
        "AP50": _mean(curves[_IOU_50]),
        "AP75": _mean(curves[_IOU_75]),
    }
    return {prefix + name: mean for name, mean in means.items() if mean is not None}


def _mean(precision: Any) -> float | None:
    known = precision[precision >= 0]
    return float(known.mean()) if known.size else None

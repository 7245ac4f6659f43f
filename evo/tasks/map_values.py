"""Storing, drawing and comparing a map of classes, a matte or a depth map."""

import base64
from typing import Any

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.tasks import drawing
from evo.tasks.labels import label_of
from evo.tasks.task import Matches

CLASSES, MATTE, DEPTH = "classes", "matte", "depth"
UNSEEN_CLASS = -1

_STORED_DEPTH_SIDE = 512  # depth compresses poorly, and models give it at about this size
_DEPTH_TOLERANCE = 0.05  # of the reference's range
_LEGEND_LINES = 8
_UINT16_MAX = 65_535


def to_record(kind: str, values: Array, labels: tuple[str, ...] | None) -> dict[str, Any]:
    """Return a map's summary, with its pixels as a PNG in base64."""
    record: dict[str, Any] = {"kind": kind, "width": values.shape[1], "height": values.shape[0]}
    if kind == CLASSES:
        record["classes"] = _class_shares(values, labels)
        # Casting turns the -1 of unseen pixels into the type's largest value.
        pixels: Array = values.astype(np.uint8 if values.max() < 255 else np.uint16)
    else:
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
        record |= {"min": low, "max": high, "mean": float(np.nanmean(values))}
        pixels = np.rint(values * 255).astype(np.uint8) if kind == MATTE else _depth_pixels(values)
    _, png = cv2.imencode(".png", pixels, [cv2.IMWRITE_PNG_COMPRESSION, 3])
    return record | {"png": base64.b64encode(png.tobytes()).decode()}


def describe(record: dict[str, Any]) -> str:
    """Return one line of text for what `to_record` gave."""
    if record["kind"] == CLASSES:
        return ", ".join(map(_class_caption, record["classes"][:5])) or "nothing"
    if record["kind"] == MATTE:
        return f"matte, {record['mean']:.0%} foreground"
    return f"depth from {record['min']:.3g} to {record['max']:.3g}"


def draw(canvas: drawing.Canvas, kind: str, values: Array, labels: tuple[str, ...] | None) -> None:
    """Tint each class and name it, replace a matte's background, or show depth as a heat map."""
    if kind == CLASSES:
        palette = np.array([drawing.to_rgb(index) for index in range(values.max() + 1)], np.uint8)
        canvas.draw_overlay(palette[values], (values != UNSEEN_CLASS) * 0.5)
        for row in _class_shares(values, labels)[:_LEGEND_LINES]:
            canvas.draw_text(_class_caption(row), row["class_id"])
    elif kind == MATTE:
        canvas.draw_overlay(np.full((*values.shape, 3), (0, 177, 64), np.uint8), 0.8 * (1 - values))
    else:
        levels = np.nan_to_num(_stretch(values) * 255).astype(np.uint8)
        heat = cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO)[..., ::-1]
        canvas.draw_overlay(heat, np.isfinite(values) * 0.85)


def match(kind: str, values: Array, reference: Array) -> Matches:
    """Count the pixels on which two maps of one size agree."""
    if kind == DEPTH:
        counted = np.isfinite(values) | np.isfinite(reference)
        spread = float(np.nanmax(reference) - np.nanmin(reference)) or 1.0
        difference = abs(values - reference) / spread
        agrees, error = difference <= _DEPTH_TOLERANCE, np.nanmean(difference)
    elif kind == MATTE:
        # Shared background is left out, or a model that found nothing would mostly agree.
        counted = (values > 0.5) | (reference > 0.5)
        agrees, error = (values > 0.5) == (reference > 0.5), abs(values - reference).mean()
    else:
        counted = (values > 0) | (reference > 0)
        agrees = values == reference
        error = 1 - agrees.mean()
    total = int(counted.sum())
    return Matches(int((agrees & counted).sum()), total, total, float(error))


def _class_shares(values: Array, labels: tuple[str, ...] | None) -> list[dict[str, Any]]:
    """Return each class in a map with its share of the pixels, largest first."""
    counts = np.bincount(values[values != UNSEEN_CLASS])
    present = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
    return [
        {
            "class_id": index,
            "label": label_of(index, labels),
            "share": counts[index].item() / values.size,
        }
        for index in present
    ]


def _class_caption(row: dict[str, Any]) -> str:
    label = f"class {row['label']}:" if row["label"].isdigit() else row["label"]
    return drawing.caption(label, row["share"])


def _stretch(values: Array) -> Array:
    """Scale values so that they run from 0 to 1."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    return (values - low) / (high - low or 1.0)


def _depth_pixels(values: Array) -> Array:
    """Return a small 16-bit picture in which 1 is the least value, and 0 is unseen."""
    shrink = min(1, _STORED_DEPTH_SIDE / max(values.shape))
    height, width = (max(1, round(side * shrink)) for side in values.shape)
    small = cv2.resize(_stretch(values), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    pixels: Array = np.nan_to_num(np.rint(1 + small * (_UINT16_MAX - 1))).astype(np.uint16)
    return pixels

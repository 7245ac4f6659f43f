"""Reads the task and the recipe from the metadata of an Ultralytics export."""

import json
import re
from collections.abc import Mapping
from typing import Any

from evo.errors import ConfigError, ModelError
from evo.frames.recipe import Preprocess
from evo.models.description import Description
from evo.tasks.decoders.yolo import ULTRALYTICS_RECIPE
from evo.tasks.labels import embedded_labels

_SOURCE = "Ultralytics' metadata"
_STRETCH = Preprocess(fit="stretch", interpolation="linear", scale=1 / 255, mean=0, std=1)


def describe(metadata: Mapping[str, str]) -> Description | None:
    """Return what the metadata says, or None if it is not from Ultralytics.

    The labels are left out, because each task reads them from the metadata itself.
    """
    if "task" not in metadata or not metadata.keys() & {"names", "imgsz"}:
        return None
    task = metadata["task"]
    origin = f"{metadata.get('description', '')} {metadata.get('head', '')}"
    # What follows "trained on" is the data set's path, which may hold any word.
    origin = re.sub(r"trained on \S+", "", origin)
    size = _size(metadata)
    if task == "detect" and re.search(r"rt-?detr", origin, re.IGNORECASE):
        return Description(_SOURCE, {"task": task, "decoder": "detr"}, _STRETCH | size)
    if task == "detect":
        return Description(_SOURCE, {"task": task, "decoder": "yolov8"})
    if task in ("segment", "pose", "obb"):
        return Description(_SOURCE, {"task": "oriented" if task == "obb" else task})
    if task == "classify":
        fit = "stretch" if size and size.width != size.height else "center-crop"
        recipe = _STRETCH | Preprocess(fit=fit, interpolation="linear-antialias")
        return Description(_SOURCE, {"task": task}, recipe | size)
    if task == "depth":
        return Description(_SOURCE, {"task": "pixel-map", "kind": "depth"}, _STRETCH | size)
    if task == "semantic":
        table: dict[str, Any] = {"task": "pixel-map", "kind": "classes"}
        if len(labels := embedded_labels(metadata) or ()) == 1:  # its map is 1 inside, 0 outside
            table["labels"] = ["background", *labels]
        return Description(_SOURCE, table, ULTRALYTICS_RECIPE | size)
    return Description(_SOURCE, None, task_problem=f"Evo has no task for {task!r:.40} models")


def _size(metadata: Mapping[str, str]) -> Preprocess | None:
    """Return the input size that the model was exported for."""
    if "imgsz" not in metadata:
        return None
    try:
        height, width = json.loads(metadata["imgsz"])
        return Preprocess(width=width, height=height)
    except (TypeError, ValueError, RecursionError, ConfigError):
        raise ModelError(
            f"The model's imgsz entry is {metadata['imgsz']!r:.40}, not [height, width]; "
            "export it again."
        ) from None

"""The cost of postprocessing: `python -m benchmarks.tasks`. Needs EVO_TEST_DATA.

Each pair runs the same decoded photos through two engines of one model: one with the task, and one
with the task's preprocessing alone. The share is from the first engine's own timings.
"""

import functools
import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import evo
from benchmarks.pairs import main, pairs, report, seconds
from evo.tasks.decoders import DECODERS

PHOTOS = 5
PAIRS = 15


def measure(name, model, task, read=lambda value: None):
    """Print a frame's time, and what the task and `read`, which uses its value, add to it."""
    data = Path(os.environ["EVO_TEST_DATA"])
    paths = sorted((data / "scenes").iterdir())[:PHOTOS]
    frames = [evo.Frame(np.asarray(Image.open(path).convert("RGB")), "rgb") for path in paths]
    model = data / "models" / f"{model}.onnx"
    postprocessing = []  # the seconds of each pass over the photos

    def with_task():
        spent = 0.0
        for frame in frames:
            result = engine.infer(frame)
            spent += result.timing.postprocess + seconds(functools.partial(read, result.value))
        postprocessing.append(spent)

    def without_task():
        for frame in frames:
            bare.infer(frame)

    with (
        evo.Engine(model, postprocess=task) as engine,
        evo.Engine(model, preprocess=DECODERS["yolov8"].recipe) as bare,
    ):
        times = list(pairs(with_task, without_task, PAIRS))
    totals = [total for total, _ in times]
    shares = (spent / total for spent, total in zip(postprocessing[-PAIRS:], totals, strict=True))
    report(f"{name}: a frame", (total / PHOTOS * 1e3 for total in totals), " ms")
    report("  with the task / without", (ours / other for ours, other in times), "x", 3)
    report("  postprocessing's share", (share * 100 for share in shares), "%", 1)


def detection():
    measure("yolov8n at 320, boxes", "yolov8n_320", evo.Detect("yolov8"))


def segmentation():
    def read_masks(value):
        return [found.mask for found in value]

    task = evo.Segment()
    measure("yolov8n-seg at 320, masks unread", "yolov8n-seg_320", task)
    measure("yolov8n-seg at 320, masks read", "yolov8n-seg_320", task, read_masks)
    measure("yolov8n-seg at 320, masks as JSON", "yolov8n-seg_320", task, task.to_json)


def pose():
    measure("yolo11n-pose at 640", "yolo11n-pose", evo.Pose())


if __name__ == "__main__":
    if "EVO_TEST_DATA" not in os.environ:
        print("Tasks: skipped, since EVO_TEST_DATA is not set")
        sys.exit()
    main(detection, segmentation, pose)

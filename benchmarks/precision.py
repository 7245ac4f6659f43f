"""I8's accuracy: `python -m benchmarks.precision`. Needs EVO_TEST_DATA.

Each model is converted twice, on alternate halves of the photos, and each conversion is scored on
the other half. So every photo counts once, and never for a model that has seen it.
"""

import csv
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import evo
from benchmarks.pairs import print_machine
from evo.precision.agreement import Agreement


def predict(model, devices, task, paths):
    with evo.Engine(model, devices, "throughput", postprocess=task) as engine:
        return [result.value for result in engine.map(paths)]


def cross_validate(model, task, paths, out):
    """Return each photo's I8 answer, from a model calibrated on the other half."""
    found = [None] * len(paths)
    for half in 0, 1:
        started = time.perf_counter()
        report = evo.convert(model, "I8", out, paths[half::2], postprocess=task)
        print(
            f"  converted in {time.perf_counter() - started:.0f} s, with "
            f"{len(report.float_layers)} of {report.layers} layers in float"
        )
        found[1 - half :: 2] = predict(out, "I8:CPU", task, paths[1 - half :: 2])
    return found


def classifier(name, data, out):
    with (data / "photos.csv").open() as file:
        rows = list(csv.DictReader(file))
    paths, task = [data / "photos" / row["file"] for row in rows], evo.Classify(top=1)
    found, expected = cross_validate(name, task, paths, out), predict(name, "FP32:CPU", task, paths)
    labels = [int(row["label"]) for row in rows]
    ours, theirs = (
        np.array([best.class_id for [best] in answers]) for answers in (found, expected)
    )
    print(
        f"  top-1 of {len(rows)}: {sum(ours == labels)} in I8, {sum(theirs == labels)} in FP32; "
        f"{sum(ours == theirs)} answers are the same"
    )


def detector(name, data, out):
    model, task = data / "models" / f"{name}.onnx", evo.Detect("yolox")
    paths, boxes = sorted((data / "scenes").iterdir()), Agreement(task)
    expected = predict(model, "FP32:CPU", task, paths)
    for pair in zip(cross_validate(model, task, paths, out), expected, strict=True):
        boxes.add(*pair)
    print(f"  keeps {boxes.matched} of FP32's {boxes.expected} detections")


if __name__ == "__main__":
    if "EVO_TEST_DATA" not in os.environ:
        print("I8: skipped, since EVO_TEST_DATA is not set")
        sys.exit()
    print_machine()
    warnings.filterwarnings("ignore", "I8 is slower")
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or ("resnet18", "resnet50", "yolox_nano"):
            print(name)
            measure = classifier if name.startswith("resnet") else detector
            measure(name, Path(os.environ["EVO_TEST_DATA"]), Path(scratch, "i8.onnx"))

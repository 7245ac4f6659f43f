"""Real detectors against what their makers' own software finds."""

import json

import cv2
import numpy as np
import pytest

import evo
from tests.marks import slow


def count_matches(found, expected, pixels):
    """Count the expected objects that have a box of their class with each side this close."""
    unused, count = list(found), 0
    for wanted in expected:
        for detection in unused:
            distance = np.abs(np.subtract(detection.box, wanted["box"])).max()
            if detection.class_id == wanted["class_id"] and distance <= pixels:
                unused.remove(detection)
                count += 1
                break
    return count


@pytest.mark.parametrize(
    ("name", "decoder", "backend", "share"),
    [
        ("yolov8n_320", "yolov8", "onnxruntime", 0.95),
        slow("yolov8n_320", "yolov8", "native", 0.95),
        ("yolo11n_320", "yolo11", "onnxruntime", 0.95),
        slow("yolo11n_320", "yolo11", "native", 0.95),
        # 8-bit arithmetic differs between CPUs and backends, and the boxes move with it.
        ("yolo26n_int8", "yolo26", "onnxruntime", 0.6),
        slow("yolo26n_int8", "yolo26", "native", 0.6),
    ],
)
def test_ultralytics_objects_are_found(data, name, decoder, backend, share):
    reference = json.loads((data / f"models/{name}.json").read_text())
    matched = found = 0
    model, run_as = data / f"models/{name}.onnx", "I8:CPU" if "int8" in name else "FP32:CPU"
    with evo.Engine(model, run_as, postprocess=evo.Detect(decoder), backend=backend) as engine:
        for scene, objects in reference.items():
            detections = engine.infer(data / "scenes" / scene).value
            matched += count_matches(detections, objects, 1.5)
            found += len(detections)
    expected = sum(map(len, reference.values()))
    print(f"{name}: {matched} of {expected} matched, {found} found")
    assert matched >= share * max(expected, found)


@pytest.mark.parametrize("photo", ["1.jpg", "27.jpg"])
@pytest.mark.usefixtures("no_compiling")
def test_yunet_finds_opencvs_faces(data, photo):
    model, pixels = data / "models/yunet.onnx", cv2.imread(str(data / "faces" / photo))
    pixels = np.ascontiguousarray(pixels[: len(pixels) // 32 * 32, :704])
    height, width = pixels.shape[:2]
    _, faces = cv2.FaceDetectorYN.create(str(model), "", (width, height), 0.6, 0.3).detect(pixels)
    expected = [{"box": (x, y, x + w, y + h), "class_id": 0} for x, y, w, h in faces[:, :4]]
    for face in expected:
        face["box"] = np.clip(face["box"], 0, (width, height) * 2)
    recipe = evo.Preprocess(width=width, height=height)
    with evo.Engine(model, preprocess=recipe, postprocess=evo.Detect("yunet")) as engine:
        found = engine.infer(evo.Frame(pixels, "bgr")).value
    print(f"{photo}: {count_matches(found, expected, 0.01)} of {len(expected)}, {len(found)} found")
    assert count_matches(found, expected, 0.01) == len(expected) == len(found) > 30
    assert [face.score for face in found] == pytest.approx(faces[:, -1], abs=1e-4)


@pytest.mark.usefixtures("no_compiling")
def test_yunet_needs_no_settings(data):
    with evo.Engine(data / "models/yunet.onnx", postprocess=evo.Detect("yunet")) as engine:
        found = engine.infer(data / "faces/1.jpg").value
    assert len(found) > 40
    assert {face.label for face in found} == {"face"}

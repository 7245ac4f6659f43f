"""Real detectors against what their makers' own software finds."""

import json

import cv2
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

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
        # 8-bit arithmetic differs between CPUs, and the boxes move with it.
        slow("yolo26n_int8", "yolo26", "onnxruntime", 0.6),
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


def float_copy(source, path):
    """Save a dynamically quantised model with the same weights, and no rounding of activations."""
    model = onnx.load(source)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    nodes = []
    for node in model.graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            nodes.append(helper.make_node("Constant", [], [node.output[1]], value_float=1.0))
            node = helper.make_node("Identity", node.input, node.output[:1])
        elif node.op_type == "ConvInteger":
            x, integers, _, zero = node.input
            real = weights[integers].astype("f") - weights[zero].reshape(-1, 1, 1, 1)
            model.graph.initializer.append(numpy_helper.from_array(real, f"{node.name}/real"))
            node.op_type, node.input[:] = "Conv", [x, f"{node.name}/real"]
        nodes.append(node)
    graph = model.graph
    graph.CopyFrom(helper.make_graph(nodes, "copy", graph.input, graph.output, graph.initializer))
    onnx.save(model, path)
    return path


@pytest.mark.slow
def test_a_dynamically_quantised_detector_finds_what_its_float_copy_does(data, tmp_path):
    model = data / "models/yolo26n_int8.onnx"
    scenes = json.loads(model.with_suffix(".json").read_text())

    def detect(path, run_as, backend):
        with evo.Engine(path, run_as, postprocess=evo.Detect("yolo26"), backend=backend) as engine:
            assert (engine.plan.devices[0].compiled_share > 0.99) == (backend == "native")
            return [engine.infer(data / "scenes" / scene).value for scene in scenes]

    truth = detect(float_copy(model, tmp_path / "float.onnx"), "FP32:CPU", "onnxruntime")
    truth = [[detection._asdict() for detection in scene] for scene in truth]
    shares = {}
    for backend in "native", "onnxruntime":
        found = detect(model, "I8:CPU", backend)
        matched = sum(count_matches(*pair, 1.5) for pair in zip(found, truth, strict=True))
        counts = sum(map(len, truth)), sum(map(len, found))
        print(f"{backend}: {matched} of {counts[0]} matched, {counts[1]} found")
        shares[backend] = matched / max(counts)
    assert shares["native"] >= max(0.95, shares["onnxruntime"])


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
    landmarks = [face.keypoints[:, :2].ravel() for face in found]
    np.testing.assert_allclose(landmarks, faces[:, 4:14], atol=0.01)


def test_scrfd_finds_insightfaces_faces(data):
    task = evo.Detect("scrfd")
    with evo.Engine(
        data / "models/scrfd_2.5g.onnx", postprocess=task, backend="onnxruntime"
    ) as engine:
        found = engine.infer(data / "faces/1.jpg").value
    # From insightface 2.1, which maps back by the rounded height, and so is 0.2% further out.
    landmarks = [(245.7, 110.6), (257.2, 111.3), (251.3, 117.2), (245.9, 122.0), (255.5, 122.5)]
    assert (len(found), found[0].score) == (52, pytest.approx(0.9067, abs=1e-3))
    np.testing.assert_allclose(found[0].box, (238.1, 99.8, 263.6, 130.6), rtol=0.003)
    np.testing.assert_allclose(found[0].keypoints[:, :2], landmarks, rtol=0.003)


@pytest.mark.usefixtures("no_compiling")
def test_yunet_needs_no_settings(data):
    with evo.Engine(data / "models/yunet.onnx", postprocess=evo.Detect("yunet")) as engine:
        found = engine.infer(data / "faces/1.jpg").value
    assert len(found) > 40
    assert {face.label for face in found} == {"face"}

"""Every backend, in every format, is held to a plain FP32 InferenceSession's outputs."""

import numpy as np
import onnxruntime as ort
import pytest

import evo
from evo.zoo import find_model
from tests import nets

# The most that an output may differ: the norm of its error over the norm of the reference.
TOLERANCE = {"FP32": 1e-4, "FP16": 2e-2, "I8": 5e-2}
BACKENDS = ["FP32:CPU", "FP16:CPU", "FP32:GPU", "FP16:GPU", "FP16:MYRIAD"]
# Each model's input is noise with this shape and scale.
MODELS = {
    "convnet": ((1, 3, 32, 32), 1),
    "resnet18": ((1, 3, 224, 224), 1),
    "mnist": ((1, 1, 28, 28), 10),
    "rfb320": ((1, 3, 240, 320), 0.5),
    "yolox_nano": ((1, 3, 416, 416), 50),
    "yunet": ((2, 3, 96, 128), 50),
}


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory, built_in):
    if request.param == "convnet":
        path = nets.convnet(tmp_path_factory.mktemp("net") / "net.onnx")
    elif request.param == "resnet18":
        path = find_model(built_in("resnet18"))[0].path
    else:
        path = request.getfixturevalue("data") / "models" / f"{request.param}.onnx"
    shape, scale = MODELS[request.param]
    x = abs(nets.noise(*shape, scale=scale))
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    values = session.run(None, {session.get_inputs()[0].name: x})
    return path, x, dict(zip([each.name for each in session.get_outputs()], values, strict=True))


@pytest.mark.parametrize("devices", BACKENDS)
def test_outputs_match_the_reference(case, devices):
    path, x, reference = case
    for run_mode in "latency", "throughput":
        with evo.Engine(path, devices, run_mode) as engine:
            result = engine.infer(x)
        assert result.simulated == (not devices.endswith("CPU"))
        assert list(result.outputs) == list(reference)
        for name, expected in reference.items():
            found = result.outputs[name]
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
            assert error <= TOLERANCE[engine.plan.format], name


@pytest.mark.filterwarnings("ignore::evo.EvoWarning")
@pytest.mark.parametrize("devices", ["I8:CPU", "I8:GPU", "I8:EVE"])
def test_i8_outputs_match_the_reference(tmp_path, devices):
    path, [x, *calibration] = nets.convnet(tmp_path / "net.onnx"), nets.feeds(21, 1, 3, 32, 32)
    [expected] = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})
    with evo.Engine(path, devices, calibration=calibration) as engine:
        found = engine.infer(x).outputs["y"]
    assert 0 < np.linalg.norm(found - expected) / np.linalg.norm(expected) <= TOLERANCE["I8"]

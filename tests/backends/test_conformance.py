"""Every backend, in every format, is held to a plain FP32 InferenceSession's outputs."""

import numpy as np
import onnxruntime as ort
import pytest

import evo
from evo.backends.registry import CPU_BACKENDS, is_installed
from evo.backends.remote import session
from evo.models.lookup import find_model
from tests import nets
from tests.marks import slow
from tests.serving.servers import serving

# The most that an output may differ: the norm of its error over the norm of the reference.
TOLERANCE = {"FP32": 1e-4, "FP16": 2e-2, "BF16": 5e-2, "I8": 5e-2}
# A descriptor, and the CPU's backend or the fixture that gives a GPU.
BACKENDS = [
    *((devices, None) for devices in ("FP32:GPU", "FP16:GPU", "FP16:MYRIAD")),
    *((devices, backend) for devices in ("FP32:CPU", "FP16:CPU") for backend in CPU_BACKENDS),
    ("BF16:CPU", "native"),
    *(slow("FP32:GPU", "real_gpu"), slow("FP16:GPU", "real_gpu")),
]
I8_BACKENDS = [
    *(("I8:CPU", backend) for backend in CPU_BACKENDS),
    *(("I8:GPU", None), ("I8:EVE", None), slow("I8:GPU", "real_gpu")),
]
# Each model's input is noise with this shape and scale.
MODELS = {
    "convnet": ((1, 3, 32, 32), 1),
    "resnet18": ((1, 3, 224, 224), 1),
    "mnist": ((1, 1, 28, 28), 10),
    "rfb320": ((1, 3, 240, 320), 0.5),
    "yolox_nano": ((1, 3, 416, 416), 50),
    "yunet": ((2, 3, 96, 128), 50),
}


@pytest.fixture(
    scope="module", params=[name if name in ("convnet", "yunet") else slow(name) for name in MODELS]
)
def case(request, tmp_path_factory, built_in):
    if request.param == "convnet":
        path = nets.convnet(tmp_path_factory.mktemp("net") / "net.onnx")
    elif request.param == "resnet18":
        path = find_model(built_in("resnet18")).path
    else:
        path = request.getfixturevalue("data") / "models" / f"{request.param}.onnx"
    shape, scale = MODELS[request.param]
    x = abs(nets.noise(*shape, scale=scale))
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    values = session.run(None, {session.get_inputs()[0].name: x})
    return path, x, dict(zip([each.name for each in session.get_outputs()], values, strict=True))


@pytest.fixture
def backend(request, needs):
    if needs == "real_gpu":
        request.getfixturevalue(needs)
    elif needs and not is_installed(needs):
        pytest.skip(f"{needs} is not installed")
    return needs if needs in CPU_BACKENDS else None


def check_outputs(outputs, reference, format):
    assert list(outputs) == list(reference)
    for name, expected in reference.items():
        found = outputs[name]
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        # The reference's sigmoid is itself only good to 1e-7, however small the value.
        # And far down a sigmoid, BF16's error in the logit is several percent of a tiny score.
        floor = 1e-4 if format == "BF16" else 1e-7
        excess = np.maximum(abs(found - expected) - floor, 0)
        error = np.linalg.norm(excess) / np.linalg.norm(expected)
        assert error <= TOLERANCE[format], name


@pytest.mark.filterwarnings("ignore:.*cannot compute in FP16")
@pytest.mark.parametrize(("devices", "needs"), BACKENDS)
def test_outputs_match_the_reference(case, devices, needs, backend):
    path, x, reference = case
    for run_mode in "latency", "throughput":
        with evo.Engine(path, devices, run_mode, backend=backend, device_timeout=200) as engine:
            if run_mode == "throughput" and engine.plan.devices[0].streams == 1:
                continue  # the same plan again
            if devices.startswith("FP16") and engine.plan.devices[0].precision == "FP32":
                pytest.skip("this GPU has no FP16, so it runs the FP32 graph")
            result = engine.infer(x)
            if backend == "native" and engine.inputs[0].static:
                assert engine.plan.devices[0].compiled_share == 1
        assert result.simulated == (not devices.endswith("CPU") and not needs)
        check_outputs(result.outputs, reference, engine.plan.format)


@pytest.mark.parametrize("encoding", ["binary", "JSON"])
def test_a_remote_matches_the_reference(case, encoding, monkeypatch, caplog):
    path, x, reference = case
    if encoding == "JSON":
        monkeypatch.setattr(session, "BINARY_EXTENSION", "one that the server does not list")
        monkeypatch.setattr("evo.serving.v2.routes._json_length", lambda _, size, __: size)
    with evo.Engine(path, backend="onnxruntime") as served, serving({"m": served}) as server:
        runtime = evo.Runtime(remotes={"EDGE": f"{server.url}/v2/models/m"})
        for run_mode in "latency", "throughput":
            with evo.Engine(path, "FP32:EDGE", run_mode, runtime=runtime) as engine:
                caplog.clear()
                result = engine.infer(x)
                assert ("Frames go as JSON" in caplog.text) == (encoding == "JSON")
            assert (result.device, result.simulated) == ("EDGE", False)
            check_outputs(result.outputs, reference, "FP32")


@pytest.mark.filterwarnings("ignore::evo.EvoWarning")
@pytest.mark.parametrize(("devices", "needs"), I8_BACKENDS)
def test_i8_outputs_match_the_reference(tmp_path, devices, backend):
    path, [x, *calibration] = nets.convnet(tmp_path / "net.onnx"), nets.feeds(21, 1, 3, 32, 32)
    [expected] = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})
    with evo.Engine(path, devices, calibration=calibration, backend=backend) as engine:
        found = engine.infer(x).outputs["y"]
    assert 0 < np.linalg.norm(found - expected) / np.linalg.norm(expected) <= TOLERANCE["I8"]

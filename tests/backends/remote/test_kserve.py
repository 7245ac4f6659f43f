"""Remote devices on the real KServe, whose Python is named by EVO_TEST_KSERVE."""

import os
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import evo
from tests import nets
from tests.fakes import HANG
from tests.nets import floats

PYTHON = os.environ.get("EVO_TEST_KSERVE")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="`make test-slow` installs KServe"),
]
GRAPHS = {
    "half": "g (float16[n,4] x) => (float16[n,4] y) { y = Identity(x) }",
    "pair": "g (float[n] x) => (bool[n] z, float[n] y) { z = IsNaN(x)  y = Add(x, x) }",
    "found": "g (float[n] x) => (int64[1,m] y) { y = NonZero(x) }",
    "lookup": "g (int64[n] x) => (float[n] y) <float[2] t = {5, 6}> { y = Gather(t, x) }",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kserve")
    nets.convnet(folder / "net.onnx")
    for name, text in GRAPHS.items():
        nets.save(folder / f"{name}.onnx", text)
    return folder


@pytest.fixture(scope="module")
def models_url(folder):
    command = [PYTHON, "-I", Path(__file__).with_name("kserve_server.py"), folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = next(line.split()[1] for line in process.stdout if line.startswith("port "))
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"http://127.0.0.1:{port}/v2/health/live", timeout=HANG).close()
            yield f"http://127.0.0.1:{port}/v2/models"
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("net", nets.noise(1, 3, 32, 32)),
        ("half", np.float16([[1, -2, 0.1, 65504]])),
        ("pair", floats(1, np.nan, np.inf)),
        ("found", floats(0, 3, 4)),
        ("found", floats(0, 0)),
    ],
)
def test_outputs_are_those_of_onnxruntime(open_engine, folder, models_url, caplog, name, x):
    path = folder / f"{name}.onnx"
    expected = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})
    with open_engine("FP32:EDGE", f"{models_url}/{name}", path, run_mode="throughput") as engine:
        results = list(engine.map([x] * 8))
        assert engine.stats().devices["EDGE"].errors == 0
    assert len(results) == 8 and "JSON" not in caplog.text
    for result in results:
        for found, wanted in zip(result.outputs.values(), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


def test_the_local_model_may_have_fewer_outputs(open_engine, models_url):
    with open_engine(remote=f"{models_url}/pair") as engine:
        assert engine.infer(floats(4)).outputs == {"y": [8]}


def test_a_bad_frame_is_not_the_servers_fault(open_engine, folder, models_url, caplog):
    with open_engine(remote=f"{models_url}/lookup", model=folder / "lookup.onnx") as engine:
        with pytest.raises(evo.FrameError, match="cannot run"):
            engine.infer(np.array([7]))
        assert engine.infer(np.array([1])).outputs == {"y": [6]}
        assert engine.stats().devices["EDGE"].errors == 0 and "JSON" not in caplog.text


def test_a_wrong_name_or_model_is_an_error(open_engine, models_url):
    with pytest.raises(evo.DeviceError, match=r"404.*Check the model's name"):
        open_engine(remote=f"{models_url}/absent")
    with (
        open_engine(remote=f"{models_url}/found") as engine,
        pytest.raises(evo.DeviceError, match=r"INT64 .* for the output y float32"),
    ):
        engine.infer(floats(1))

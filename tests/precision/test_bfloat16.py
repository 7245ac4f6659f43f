import dataclasses
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import evo
from evo.backends import isolation
from evo.backends.native import build
from evo.compiler import target
from evo.graph.passes import bf16_conversion
from tests import nets
from tests.compiler.harness import reference

X = nets.noise(1, 3, 48, 48)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return nets.detector(tmp_path_factory.mktemp("bfloat16") / "detector.onnx")


@pytest.fixture
def cpu(monkeypatch, tmp_path):
    """Compiles in this process, for a CPU that has BF16 or not, and is faster with it or not."""
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(isolation, "run_isolated", lambda _, f, *given: f(*given, lambda _: None))

    def pretend(has_it, is_faster):
        kinds = (target.BFLOAT16_PAIRS,) * has_it
        host = dataclasses.replace(
            target.host_target(), dot_products=kinds, emulates_dot_products=True
        )
        monkeypatch.setattr(build, "host_target", lambda: host)
        monkeypatch.setattr(build, "is_bfloat16_faster", lambda *_: is_faster)

    return pretend


def error_and_precision(path, original, format="BF16", backend="native"):
    expected = reference(onnx.load(original), {"x": X})["y"]
    with evo.Engine(path, f"{format}:CPU", backend=backend) as engine:
        error = np.linalg.norm(engine.infer(X).outputs["y"] - expected) / np.linalg.norm(expected)
        return error, engine.plan.devices[0].precision


def test_it_is_used_where_it_is_faster_and_never_for_fp32(model, cpu):
    cpu(has_it=True, is_faster=True)
    error, precision = error_and_precision(model, model)
    assert 1e-4 < error < 0.02 and precision.startswith("BF16 for ")
    assert error_and_precision(model, model, "FP32") == (pytest.approx(0, abs=1e-5), "FP32")


@pytest.mark.parametrize(
    ("has_it", "backend", "said"),
    [
        (False, "native", "FP32, as this CPU has no BF16"),
        (True, "native", "FP32, as BF16 is no faster here or fails its check"),
        (True, "onnxruntime", "FP32, as only native has BF16"),
    ],
)
def test_otherwise_the_plan_says_that_fp32_is_used(model, cpu, has_it, backend, said):
    cpu(has_it, is_faster=False)
    assert error_and_precision(model, model, backend=backend) == (pytest.approx(0, abs=1e-5), said)


@pytest.mark.slow
def test_conversion_checks_it_and_writes_plain_onnx(model, tmp_path):
    frames, path = nets.feeds(20, 1, 3, 48, 48), tmp_path / "bf16.onnx"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "BF16 is slower")
        report = evo.convert(model, "BF16", path, frames, keep_float=["f"])
    assert (report.passed, report.layers, report.float_layers) == (True, 3, {"f": "it was named"})
    assert 0.98 < report.agreement < 1 and report.speedup
    kinds = [tensor.data_type for tensor in onnx.load(path).graph.initializer]
    assert kinds.count(onnx.TensorProto.BFLOAT16) == 2
    found, expected = (reference(onnx.load(x), {"x": X})["y"] for x in (path, model))
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_a_kept_layer_is_never_taken_for_a_rounded_one():
    text = "g (float[1,2] x) => (float[1,2] y) { y = MatMul(x, w) }"
    graph = nets.parse(text, w=np.array([[1, 2], [0, -4]], "f"))
    graph.graph.node[0].name = "layer"
    [weights] = map(
        numpy_helper.to_array, bf16_conversion.round_weights(graph, [], ["layer"]).graph.initializer
    )
    assert weights.tolist() == [[1, 2], [0, np.nextafter(np.float32(-4), np.float32(-5))]]


def test_only_the_cpu_takes_it(tmp_path):
    with pytest.raises(evo.FormatError):
        evo.parse_devices("BF16:GPU")
    text = 'name = "X"\nformats = ["BF16"]\nclock_mhz = 1\nmacs_per_cycle.default = 1'
    (tmp_path / "x.toml").write_text(text)
    with pytest.raises(evo.ConfigError, match="BF16 is for the CPU alone"):
        evo.Runtime(profiles=[tmp_path / "x.toml"])

import numpy as np
import onnx
import onnxruntime
import pytest

import evo
from tests import nets
from tests.nets import floats


def output(model, x, devices="FP16:MYRIAD"):
    with evo.Engine(model, devices) as engine:
        return engine.infer(x).outputs["y"]


def test_the_file_is_real_fp16_with_a_float32_interface(tmp_path):
    model, out, x = nets.convnet(tmp_path / "m.onnx"), tmp_path / "h.onnx", nets.noise(1, 3, 32, 32)
    report = evo.convert(model, "FP16", out, nets.feeds(20, 1, 3, 32, 32))
    assert (report.passed, report.float_layers) == (True, {})
    onnx.checker.check_model(out, full_check=True)
    assert {each.data_type for each in onnx.load(out).graph.initializer} == {
        onnx.TensorProto.FLOAT16
    }
    for devices in "FP16:CPU", "FP16:MYRIAD":
        found = output(out, x, devices)
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, output(model, x, "FP32:CPU"), atol=0.02)


def test_overflow_is_caught_and_named_and_the_result_is_finite(tmp_path):
    model, out, x = nets.overflowing(tmp_path / "m.onnx"), tmp_path / "h.onnx", nets.noise(1, 64)
    report = evo.convert(model, "FP16", out, nets.feeds(20, 1, 64))
    assert list(report.float_layers) == ["square", "root"]
    assert report.float_layers["square"].startswith("square reaches 1.")
    np.testing.assert_allclose(output(out, x), abs(x), rtol=3e-3)


def test_without_frames_there_is_a_warning_and_the_overflow_shows_on_a_device(tmp_path):
    with pytest.warns(evo.EvoWarning, match="not checked for overflow"):
        report = evo.convert(nets.overflowing(tmp_path / "m.onnx"), "FP16", tmp_path / "h.onnx")
    with pytest.warns(evo.EvoWarning, match="FP16 overflow"):
        assert np.isinf(output(report.path, nets.noise(1, 64))).any()


@pytest.mark.filterwarnings("ignore:Without sample frames")
@pytest.mark.parametrize(
    ("body", "weight", "x", "expected"),
    [("y = Mul(x, w)", 1e6, 2, 2e6), ("d = Add(x, w)  y = Div(x, d)", 1e-12, 0, 0)],
)
def test_no_weight_is_clamped_or_flushed(tmp_path, body, weight, x, expected):
    text = f"g (float[1] x) => (float[1] y) {{ {body} }}"
    model = nets.save(tmp_path / "m.onnx", text, w=floats(weight))
    report = evo.convert(model, "FP16", tmp_path / "h.onnx")
    assert "its weight w reaches" in str(report)
    assert output(report.path, floats(x)) == expected


@pytest.mark.filterwarnings("ignore:4 frames")
@pytest.mark.parametrize(
    ("name", "shape"),
    [("mnist", (1, 1, 28, 28)), ("rfb320", (1, 3, 240, 320)), ("yunet", (1, 3, 64, 96))],
)
def test_exported_models_convert(data, tmp_path, name, shape):
    report = evo.convert(
        data / f"models/{name}.onnx", "FP16", tmp_path / "h.onnx", nets.feeds(4, *shape)
    )
    assert (report.passed, report.float_layers) == (True, {})
    onnx.checker.check_model(report.path, full_check=True)


def test_a_tensor_that_is_sometimes_infinite_is_still_searched_for_overflow(tmp_path):
    text = "g (float[2] x) => (float[2] y) { e = Exp(x)  l = Log(e)  y = Min(l, cap) }"
    model = nets.save(tmp_path / "m.onnx", text, cap=floats(20))
    report = evo.convert(model, "FP16", tmp_path / "h.onnx", [floats(n, 100) for n in range(20)])
    assert list(report.float_layers) == ["e", "l"]


@pytest.mark.parametrize(
    "text",
    [
        "g (float[1] x) => (int64[1] y) { a = Add(x, x)  y = Cast<to=7>(a) }",
        "g (float[1] x) => (float[1] y) { a = Neg(x)  y = Sqrt(a) }",
    ],
)
def test_wrong_integers_and_all_nan_outputs_do_not_pass(tmp_path, text):
    frames = [floats(10_001 + 2 * n) for n in range(20)]
    with pytest.raises(evo.ModelError, match="misses the tolerance"):
        evo.convert(nets.save(tmp_path / "m.onnx", text), "FP16", tmp_path / "h.onnx", frames)


def test_a_layer_whose_input_has_no_inferred_type_is_converted_whole(data, tmp_path):
    source, path = data / "models/mobilefacenet.onnx", tmp_path / "fp16.onnx"
    with pytest.warns(evo.EvoWarning, match="Without sample frames"):
        evo.convert(source, "FP16", path)
    x = np.random.default_rng(0).uniform(0, 255, (1, 112, 112, 3)).astype(np.float32)
    [expected], [found] = (
        onnxruntime.InferenceSession(file).run(None, {"prep_input": x}) for file in (source, path)
    )
    assert np.abs(found - expected).max() < 0.02 * np.abs(expected).max()


@pytest.mark.parametrize("format", ["FP16", "BF16"])
def test_a_conversion_that_does_not_open_replaces_nothing(tmp_path, monkeypatch, format):
    def break_a_node(converter, graph):
        graph.graph.node[-1].op_type = "Frob"
        return graph

    monkeypatch.setattr("evo.precision.converter.Converter._with_metadata", break_a_node)
    (tmp_path / "out.onnx").write_text("the last good model")
    with pytest.raises(evo.ModelError, match=r"(?s)Nothing was written.*not be opened.*Frob"):
        evo.convert(nets.convnet(tmp_path / "m.onnx"), format, tmp_path / "out.onnx", force=True)
    assert (tmp_path / "out.onnx").read_text() == "the last good model"

import shutil
import tracemalloc
from unittest import mock

import numpy as np
import onnx
import pytest
from PIL import Image

import evo
from evo.engine.engine import engine_core
from evo.graph.passes import int8_weights
from evo.models.processors import Processors
from evo.models.resolve import resolve
from evo.models.spec import ModelSpec
from evo.precision.ranges import observe
from evo.precision.samples import sample_frames
from tests import clips, nets
from tests.tasks.test_detect import NAMES

pytestmark = pytest.mark.filterwarnings("ignore:Only raw outputs", "ignore:I8 is slower")
IMAGE, SMALL = (1, 3, 32, 32), (1, 4, 8, 8)
ONE_THREAD = "latency:cpu_threads(1)"  # more would spin while other tests hold the cores


def distance(converted, original, shape, devices="I8:CPU"):
    with evo.Engine(converted, devices) as ours, evo.Engine(original) as theirs:
        report = evo.compare(ours, theirs, nets.feeds(5, *shape, first=1000))
    return report.metrics["RelativeEuclideanDistance"]


def test_the_speedup_is_over_what_an_fp32_engine_runs(tmp_path):
    model = nets.convnet(tmp_path / "m.onnx")
    with evo.Engine(model) as engine:
        sessions = engine_core(engine).bindings[0].runner._sessions
        with mock.patch.object(sessions, "run", wraps=sessions.run) as run:
            evo.convert(model, "I8", tmp_path / "i8.onnx", calibration=nets.feeds(24, *IMAGE))
    assert run.call_count >= 5


@pytest.mark.parametrize("method", ["minmax", "percentile", "kl"])
def test_a_converted_file_is_valid_safe_and_close(tmp_path, method):
    model, out = nets.convnet(tmp_path / "m.onnx"), tmp_path / "i8.onnx"
    report = evo.convert(model, "I8", out, calibration=nets.feeds(24, *IMAGE), method=method)
    assert (report.passed, report.layers, report.float_layers) == (True, 3, {})
    assert (report.frames, report.held_out, report.speedup > 0) == (24, 6, True)
    onnx.checker.check_model(out, full_check=True)
    constants = map(onnx.numpy_helper.to_array, onnx.load(out).graph.initializer)
    kernels = [each for each in constants if each.dtype == np.int8 and each.ndim == 4]
    assert [set(abs(k).max(axis=(1, 2, 3))) <= {63, 64} for k in kernels] == [True, True]
    assert distance(out, model, IMAGE) < 0.03
    with pytest.raises(evo.ModelError, match="is quantised to 8 bits, which FP32 does not allow"):
        evo.Engine(out, "FP32:CPU")


def test_the_sensitive_layer_alone_stays_in_float(tmp_path):
    model, out = nets.fragile(tmp_path / "m.onnx"), tmp_path / "i8.onnx"
    report = evo.convert(model, "I8", out, nets.feeds(24, *SMALL))
    assert report.float_layers == {"second": "it is sensitive"}
    assert distance(out, model, SMALL) < 0.05
    report = evo.convert(model, "I8", out, nets.feeds(24, *SMALL), keep_float=["s*", "y"])
    assert report.float_layers == {"second": "it was named", "y": "it was named"}


def test_nothing_is_written_if_the_tolerance_cannot_be_met_unless_forced(tmp_path):
    model, out = nets.fragile(tmp_path / "m.onnx"), tmp_path / "i8.onnx"
    out.write_text("a good file")
    with pytest.raises(evo.ModelError, match=r"misses the tolerance.*Nothing was written"):
        evo.convert(model, "I8", out, nets.feeds(24, *SMALL), tolerance=0)
    assert out.read_text() == "a good file"
    with pytest.warns(evo.EvoWarning, match="forced"):
        assert not evo.convert(
            model, "I8", out, nets.feeds(24, *SMALL), tolerance=0, force=True
        ).passed
    assert distance(out, model, SMALL) < 0.05


def test_a_detector_that_finds_nothing_cannot_be_judged(tmp_path):
    text = "g (float[1,3,8,8] x) => (float[1,7,64] y) { a = Conv(x, w)  y = Reshape(a, shape) }"
    constants = {"w": np.full((7, 3, 1, 1), 0.01, np.float32), "shape": np.array([1, 7, 64])}
    model = nets.save(tmp_path / "m.onnx", text, {"names": NAMES["names"]}, **constants)
    frames = [evo.Frame(clips.flat(level), "rgb") for level in range(30)]
    with pytest.raises(evo.ModelError, match="nothing to judge"):
        evo.convert(model, "I8", tmp_path / "i8.onnx", frames, postprocess=evo.Detect("yolov8"))
    assert not (tmp_path / "i8.onnx").exists()


def test_an_engine_quantises_once_for_each_model_recipe_and_data(tmp_path, monkeypatch):
    from evo.precision.converter import Converter

    runs, run = [], Converter.run
    monkeypatch.setattr(Converter, "run", lambda *given: runs.append(1) or run(*given))
    model = nets.convnet(tmp_path / "m.onnx")
    (photos := tmp_path / "photos").mkdir()
    for n in range(20):
        Image.new("RGB", (9, 9), (12 * n, 255 - 9 * n, 99)).save(photos / f"{n}.png")
    (tmp_path / "evo.toml").write_text(
        '[engines.a]\nmodel = "m.onnx"\ndevices = "I8:EVE"\ncalibration = "photos"\npreprocess = {}'
    )

    def conversions_after(**recipe):
        evo.Engine(model, "I8:CPU", calibration=photos, preprocess=evo.Preprocess(**recipe)).close()
        return len(runs)

    assert [conversions_after(), conversions_after(), conversions_after(color="bgr")] == [1, 1, 2]
    with evo.load_config(tmp_path / "evo.toml") as engines:
        assert (engines["a"].infer(photos / "3.png").device, len(runs)) == ("EVE", 2)
    shutil.copy(photos / "1.png", photos / "2.png")
    assert conversions_after() == 3


def test_a_converted_file_carries_its_recipe_and_labels(tmp_path):
    text = """g (float[1,3,8,8] x) => (float[1,3] y) {
        mean = ReduceMean<axes=[2,3], keepdims=0>(x)
        y = MatMul(mean, w) }"""
    model = nets.save(tmp_path / "m.onnx", text, NAMES, opset=9, ir=4, w=np.eye(3, dtype="f"))
    frames = [evo.Frame(clips.flat(np.roll([200, n, 0], n)), "rgb") for n in range(24)]
    recipe, task = evo.Preprocess(color="bgr"), evo.Classify(1)
    report = evo.convert(model, "I8", tmp_path / "i8.onnx", frames, recipe, task)
    assert (report.measure, report.agreement) == ("top-1 agreement", 1)
    with evo.Engine(report.path, "I8:CPU", postprocess=task) as engine:
        assert engine.infer(frames[0]).value[0].label == "emu"


def test_version_1_of_the_stored_recipe_is_read(tmp_path):
    stored = '{"version": 1, "fields": {"color": "bgr", "mean": [1.0, 2.0, 3.0], "scale": 1.0}}'
    text = "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Identity(x) }"
    model = nets.save(tmp_path / "m.onnx", text, {"evo.preprocess": stored})
    assert resolve(ModelSpec(model)).recipe == evo.Preprocess(color="bgr", mean=(1, 2, 3), scale=1)


def test_a_model_from_quantisation_aware_training_runs_without_saturating(tmp_path):
    text = """g (float[1,64,4,4] x) => (float[1,8,4,4] y) {
        q = QuantizeLinear(x, one, zero)
        d = DequantizeLinear(q, one, zero)
        w = DequantizeLinear(steps, one, signed)
        c = Conv(d, w)
        r = QuantizeLinear(c, large, zero)
        y = DequantizeLinear(r, large, zero) }"""
    constants = {"one": np.float32(1), "large": np.float32(64 * 127), "zero": np.uint8(0)}
    constants |= {"signed": np.int8(0), "steps": np.full((8, 64, 1, 1), 127, np.int8)}
    model = nets.save(tmp_path / "m.onnx", text, **{k: np.asarray(v) for k, v in constants.items()})
    with evo.Engine(model, "I8:CPU") as engine:
        assert (engine.infer(np.full((1, 64, 4, 4), 250, "f")).outputs["y"] == 250 * 64 * 127).all()


@pytest.mark.parametrize("kind", [list, iter])
def test_samples_span_the_whole_source(double, kind):
    stages = Processors(resolve(ModelSpec(double)))
    with sample_frames(kind(map(nets.floats, range(1000))), stages, ["x"], limit=10) as samples:
        numbers = [feed["x"][0] for feed in samples]
    assert (len(numbers), numbers[0], numbers[-1] > 930) == (10, 0, True)
    assert max(np.diff(numbers)) <= 130


def test_memory_does_not_grow_with_the_frames(tmp_path):
    def peak(count):
        frames = (nets.noise(1, 3, 48, 48, seed=seed) for seed in range(count))
        tracemalloc.start()
        evo.convert(model, "I8", tmp_path / "i8.onnx", frames, max_frames=50)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    model = nets.convnet(tmp_path / "m.onnx", size=48)  # too small to be compiled
    _, few, many = peak(20), peak(20), peak(150)
    assert many - few < 5 * 3 * 48 * 48 * 4  # five frames


def test_clipping_methods_ignore_a_rare_outlier():
    values = nets.noise(1, 1_000_000)
    values[0, 0] = 50
    seen = observe(["x"], lambda: [{"x": values}], histograms=True)["x"]
    assert seen.range("minmax")[1] == 50
    assert 3.5 < seen.range("percentile")[1] < 5.5
    assert 3 < seen.range("kl")[1] < 8


def test_rounding_errors_cancel_within_a_kernel_and_the_bias_takes_the_rest():
    rows, means = nets.noise(6, 4, 9), nets.noise(8, seed=1)
    steps, scales = int8_weights.quantise_rows(rows, np.zeros(6))
    errors = steps - rows / scales[:, None, None]
    assert (abs(errors).max() < 1, abs(errors.sum(axis=2)).max() <= 0.501) == (True, True)
    last_channel = (errors[5].sum(axis=1) * scales[5]) @ means[4:]
    found = int8_weights.mean_error(rows, steps, scales, means, groups=2)
    assert found[5] == pytest.approx(last_channel, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"calibration": None}, "I8 needs calibration"),
        ({"calibration": []}, "has 0 of the 2 frames"),
        ({"calibration": "rtsp://127.0.0.1/live"}, "never ends"),
        ({"calibration": [np.zeros(3)] * 2}, "must have type float32"),
        ({"method": "entropy"}, "use 'minmax', 'percentile', 'kl' or 'rows'"),
        ({"keep_float": "secnd"}, "did you mean 'second'"),
        ({"format": "FP32"}, "unknown format"),
        ({"path": "m.onnx"}, "overwrite the original"),
        ({"path": "no/such.onnx"}, "Cannot write"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    defaults = {"format": "I8", "path": "i8.onnx", "calibration": nets.feeds(4, *SMALL)}
    with pytest.raises(evo.EvoError, match=message):
        evo.convert(nets.fragile(tmp_path / "m.onnx"), **defaults | settings)


@pytest.mark.slow
def test_yolox_keeps_its_detections_on_unseen_scenes(data):
    model, task = data / "models/yolox_nano.onnx", evo.Detect("yolox")
    scenes = sorted((data / "scenes").iterdir())
    settings = {"calibration": scenes[:25], "postprocess": task, "backend": "native"}
    with (
        evo.Engine(model, "I8:CPU", ONE_THREAD, **settings) as ours,
        evo.Engine(
            model, "FP32:CPU", ONE_THREAD, postprocess=task, backend="onnxruntime"
        ) as theirs,
    ):
        assert evo.compare(ours, theirs, scenes[25:]).agreement >= 0.9


@pytest.mark.slow
def test_resnet18_keeps_its_answers_on_unseen_photos(data, built_in):
    """On onnxruntime's 8-bit kernels, as YOLOX above covers Evo's own."""
    model, photos = built_in("resnet18"), sorted((data / "photos").iterdir())
    settings = {"postprocess": evo.Classify(), "backend": "onnxruntime"}
    with (
        evo.Engine(model, "I8:CPU", ONE_THREAD, calibration=photos[::10], **settings) as ours,
        evo.Engine(model, "FP32:CPU", ONE_THREAD, **settings) as theirs,
    ):
        assert evo.compare(ours, theirs, photos[1::4]).passed


def test_frames_that_do_not_vary_prove_nothing(tmp_path):
    model, out = nets.convnet(tmp_path / "m.onnx"), tmp_path / "i8.onnx"
    still = nets.noise(*IMAGE)
    with pytest.raises(evo.ModelError, match="all the frames are the same"):
        evo.convert(model, "I8", out, [still] * 24, postprocess=evo.Classify())
    flickering = [still + each / 100 for each in nets.feeds(24, *IMAGE)]
    with pytest.warns(evo.EvoWarning, match="all the frames show one class"):
        evo.convert(model, "I8", out, flickering, postprocess=evo.Classify())


def test_a_check_that_fell_back_is_not_cached_as_the_native_backends(tmp_path):
    model = nets.convnet(tmp_path / "m.onnx")

    def quantised(backend):
        frames = list(nets.feeds(24, *IMAGE, first=500))
        with evo.Engine(model, "I8:CPU", ONE_THREAD, calibration=frames, backend=backend) as engine:
            return engine_core(engine).model.path

    with mock.patch("evo.backends.native.store.compile_cached", side_effect=evo.DeviceError("No")):
        after_failure = quantised("native")
    assert after_failure == quantised("onnxruntime")
    assert after_failure != quantised("native")

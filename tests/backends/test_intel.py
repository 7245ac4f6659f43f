"""The code for Intel's GPUs and NPUs, with OpenVINO's CPU compiling and running in their place."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

import evo
from evo.backends.selection import hardware
from evo.backends.selection.hardware import INTEL, Hardware
from evo.cache.report import describe_cache
from evo.models.model import open_model
from tests import nets

RELU = "g (float[{0}] x) => (float[{0}] y) {{ y = Relu(x) }}"


@pytest.fixture
def compiled(openvino, monkeypatch, tmp_path):
    """Records each compilation, in an empty cache."""
    from evo.backends.openvino import backend

    core, records = backend._core(), []

    def compile_model(graph, device, settings):
        model = core.compile_model(graph, "CPU", settings)
        was_cached = model.get_property("LOADED_FROM_CACHE")
        shape = str(graph.input().partial_shape)
        records.append(SimpleNamespace(settings=settings, shape=shape, was_cached=was_cached))
        return model

    stand_in = SimpleNamespace(read_model=core.read_model, compile_model=compile_model)
    monkeypatch.setattr(backend, "_core", lambda: stand_in)
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "cache"))
    return records


def relu(folder, shape):
    return open_model(nets.save(folder / "relu.onnx", RELU.format(shape)))


def run(runner, *shape):
    x = nets.noise(*shape)
    np.testing.assert_allclose(runner.call({"x": x}, 1, 30).run()["y"], x.clip(0), atol=0.01)


@pytest.mark.parametrize("device", ["GPU.0", "NPU"])
@pytest.mark.parametrize("format", ["FP16", "I8"])
def test_fp32_layers_are_kept_and_no_frame_waits(openvino, compiled, tmp_path, device, format):
    openvino(device).load(relu(tmp_path, "1,4"), format).prepare(1, 2)
    settings = compiled[-1].settings
    assert (settings["EXECUTION_MODE_HINT"], settings["ALLOW_AUTO_BATCHING"]) == ("ACCURACY", False)
    assert "INFERENCE_PRECISION_HINT" not in settings  # which would overrule the mode


def test_a_compiled_model_is_kept_in_the_cache(openvino, compiled, tmp_path):
    model = open_model(nets.convnet(tmp_path / "net.onnx"))
    feed = {"x": nets.noise(1, 3, 32, 32)}

    def open_and_run():
        compiled.clear()
        y = openvino("GPU").load(model, "FP32").call(feed, 1, 30).run()["y"]
        return y.tolist(), [record.was_cached for record in compiled]

    y, were_cached = open_and_run()
    assert were_cached == [False, True]
    assert open_and_run() == (y, [True])
    [blob] = (tmp_path / "cache").rglob("*.blob")
    assert {kind.name: kind.size for kind in describe_cache().kinds}["native"] > blob.stat().st_size
    blob.unlink()
    blob.write_bytes(b"damaged")
    assert open_and_run() == (y, [False, True])


def test_the_npu_is_given_fixed_shapes(openvino, compiled, tmp_path, monkeypatch):
    runner = openvino("NPU").load(relu(tmp_path, "n,4"), "FP16")
    runner.prepare(1, 1)
    for batch in 1, 3, 1, 3:
        run(runner, batch, 4)
    assert [record.shape for record in compiled if not record.was_cached] == ["[1,4]", "[3,4]"]
    monkeypatch.setattr("evo.backends.openvino.backend._MOST_NPU_SHAPES", 2)
    with pytest.raises(evo.FrameError, match=r"cannot run on x \(2, 4\): it has already been"):
        run(runner, 2, 4)


def test_the_npu_takes_its_size_from_the_recipe(openvino, compiled, tmp_path, monkeypatch):
    npu = Hardware("AI Boost", "OpenVINO", INTEL, 2, lambda: openvino("NPU"))
    monkeypatch.setattr(hardware, "_discover", lambda kind: hardware._Listing([npu], {}))
    path = relu(tmp_path, "n,3,h,w").path
    npu_engine = functools.partial(evo.Engine, path, "FP16:NPU", runtime=evo.Runtime())
    with pytest.raises(evo.DeviceError, match=r"An NPU needs fixed sizes.* Give width and"):
        npu_engine()
    with npu_engine(preprocess=evo.Preprocess(width=8, height=6)) as engine:
        assert compiled[-1].shape == "[1,3,6,8]"
        frame = evo.Frame(np.zeros((20, 20, 3), np.uint8), "rgb")
        assert engine.infer(frame).outputs["y"].shape == (1, 3, 6, 8)


def test_a_gpu_keeps_free_sizes(openvino, compiled, tmp_path):
    runner = openvino("GPU").load(relu(tmp_path, "1,w"), "FP32")
    run(runner, 1, 4)
    run(runner, 1, 9)
    assert [record.shape for record in compiled] == ["[1,?]"]


def test_an_integer_that_would_be_cut_short_is_refused(openvino, tmp_path):
    model = nets.save(tmp_path / "m.onnx", "g (int64[1] x) => (int64[1] y) { y = Neg(x) }")
    with pytest.warns(evo.EvoWarning, match="32 bits"):
        engine = evo.Engine(model, backend="openvino")
    with engine:
        assert engine.infer(np.int64([7])).outputs["y"] == -7
        with pytest.raises(evo.FrameError, match="does not fit in the 32 bits"):
            engine.infer(np.int64([2**32 + 7]))

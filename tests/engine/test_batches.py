"""Real models either give each frame of a batch its own outputs, or say why they take no batch."""

import numpy as np
import onnx
import pytest

import evo
from evo.backends.accelerator import Accelerator
from evo.backends.batching.batch_check import check_device
from evo.backends.batching.stacking import StackingRunner
from evo.backends.onnxruntime.cpu import CpuBackend, CpuCall
from evo.backends.selection.auto_timing import Selection
from evo.engine.batches import frames_to_fill
from evo.engine.engine import engine_core
from evo.engine.runtime import runtime_core
from evo.engine.spec import EngineSpec
from evo.models.model import open_model
from evo.scheduling.bindings import Observer
from tests import nets
from tests.fakes import HANG, until
from tests.nets import floats, noise

BATCH = "throughput:cpu_threads(1),batch(4)"
CONSTANTS = {
    "one_row": np.array([1, -1]),
    "flat": np.array([1, 8]),
    "pairs": np.array([-1, 2]),
    "heads": np.array([2, 4]),
    "first": np.array([0]),
    "axis": np.array(0),
    "last": np.array([-1]),
    "far": np.array([-99]),
    "sizes": np.array([1, 2, 8]),
    "token": noise(1, 1, 4),
    "huge": floats(1e6),
}


def net(path, body, inputs="float[1,2,4] x", output="float"):
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    model = nets.parse(f"g ({inputs}) => ({output} y) {{ {body} }}", **used)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    path.write_bytes(model.SerializeToString())
    return path


def run_together(engine, frames):
    """Queue the frames while their device has no room, so that they all wait for one call."""
    core = engine_core(engine)
    scheduler, device = core.runtime.scheduler, core.queue.devices[0]
    units, sizes = device.units, []
    observer = Observer()
    observer.call_ended = lambda attempt, now: sizes.append(attempt.batch_size)
    with core.observed_by(observer), pytest.MonkeyPatch.context() as patch:
        patch.setattr(core.bindings[0], "free_width", lambda: 0)
        futures = [engine.submit(frame) for frame in frames]
        until(lambda: len(core.queue.queue) == len(frames))
        patch.undo()
        scheduler.resize(device, units)
        errors = [future.exception(HANG) for future in futures]
    assert sizes[0] == len(frames)
    return [error or future.result() for error, future in zip(errors, futures, strict=True)]


def check_like_single_runs(engine, frames, tolerance=1e-5):
    results = run_together(engine, frames)
    for result, frame in zip(results, frames, strict=True):
        for name, expected in engine.infer(frame).outputs.items():
            scale = tolerance * np.abs(expected).max()
            np.testing.assert_allclose(result.outputs[name], expected, atol=scale, strict=True)
    return results


@pytest.mark.parametrize("rows", ["1", "n"])
@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax(x)",
        "y = Reshape(x, one_row)",
        "shape = Constant<value = int64[2] {1, 8}>() y = Reshape(x, shape)",
        "a = Reshape(x, heads) b = Softmax(a) y = Reshape(b, flat)",
        "y = Resize(x, , , sizes)",
        "y = Concat<axis=1>(token, x)",
        "a = Transpose<perm=[1,0,2]>(x) b = Softmax<axis=0>(a) y = Transpose<perm=[1,0,2]>(b)",
    ],
)
def test_a_batch_gives_each_frame_what_it_gets_alone(tmp_path, rows, body):
    model = net(tmp_path / "m.onnx", body, f"float[{rows},2,4] x")
    with evo.Engine(model, run_mode=BATCH) as engine:
        assert engine.inputs[0].shape[0] == (1 if rows == "1" else "n")
        check_like_single_runs(engine, nets.feeds(4, 1, 2, 4))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Softmax<axis=0>(x)", r"\(Softmax\) would mix the frames"),
        ("m = ReduceMean<axes=[0]>(x) y = Sub(x, m)", r"\(ReduceMean\) would mix"),
        ("m = ReduceMax(x) y = Div(x, m)", r"\(ReduceMax\) would mix"),
        # Whatever the random frames, this gives zeros.
        ("a = CumSum(x, axis) b = Sub(a, huge) y = Relu(b)", r"\(CumSum\) would mix"),
        ("y = Slice(x, last, far, first, last)", "a trial batch changed the output 'y'"),
        ("y = Reshape(x, pairs)", r"'y' has the shape \(4, 2\), and not one row"),
        ("y = ReduceSum<keepdims=0>(x)", r"'y' has the shape \(\), and not one row"),
        ("y = Identity(token)", "'y' would not have a row for each frame"),
        ("a = Squeeze(x, first) y = Unsqueeze(a, first)", r"several frames: .* \(Squeeze\) fails"),
        ("a = NonMaxSuppression(x, x) y = Cast<to=1>(a)", "NonMaxSuppression puts what it finds"),
        ("q, s, z = DynamicQuantizeLinear(x) y = Cast<to=1>(q)", "one 8-bit scale for all"),
        (
            "m = ReduceMax<keepdims=0>(x) c = Greater(m, huge) y = If(c) <then_branch = t () => "
            "(float[1,2,4] a) { a = Neg(x) }, "
            "else_branch = e () => (float[1,2,4] b) { b = Abs(x) }>",
            "If would take one path",
        ),
    ],
)
def test_a_model_that_would_mix_frames_runs_them_alone_and_says_so(tmp_path, body, reason):
    model = net(tmp_path / "m.onnx", body, "float[n,2,4] x")
    with pytest.warns(evo.EvoWarning, match=rf"batch\(4\) has no effect.*{reason}") as warnings:
        engine = evo.Engine(model, "FP32:CPU,GPU", BATCH, simulate="always", backend="onnxruntime")
    with engine:
        assert len(warnings) == 1
        for device, binding in zip(engine.plan.devices, engine_core(engine).bindings, strict=True):
            assert (device.batch, binding.batch_runner) == (1, None)
            assert device.notes[-1] in str(warnings[0].message)


@pytest.mark.parametrize(
    ("inputs", "output", "reason"),
    [
        ("float[2,4] x", "float", r"input x float32\(2, 4\) is neither 1 nor free"),
        ("float[n,4] x, float gain", "float", r"input gain float32\(\) is neither"),
        ("string[n,4] x", "string", "'x' is not a tensor of numbers"),
    ],
)
def test_inputs_without_a_row_for_a_frame_are_not_batched(tmp_path, inputs, output, reason):
    model = net(tmp_path / "m.onnx", "y = Identity(x)", inputs, output)
    with pytest.warns(evo.EvoWarning, match=reason):
        evo.Engine(model, run_mode=BATCH).close()


def test_shapes_left_over_from_a_batch_of_one_do_not_mix_frames(tmp_path):
    model = nets.parse(
        "g (float[n,2,4] x) => (float[n,8] y) <float[1,2,4] a> { a = Relu(x) s = Shape(a) "
        "n = Gather(s, first) t = Concat<axis=0>(n, last) b = Reshape(a, t) c = Softmax(b) "
        "y = Reshape(c, rows) }",
        first=CONSTANTS["first"],
        last=CONSTANTS["last"],
        rows=np.array([-1, 8]),
    )
    onnx.save(model, tmp_path / "m.onnx")
    with evo.Engine(tmp_path / "m.onnx", run_mode=BATCH, backend="onnxruntime") as engine:
        check_like_single_runs(engine, nets.feeds(4, 1, 2, 4))


def test_the_nodes_inside_a_function_are_checked(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "own": 1]>
        g (float[n,4] x) => (float[n,4] y) { y = own.Choose(x) }
        <domain: "own", opset_import: ["": 17]>
        Choose (x) => (y) {
            limit = Constant<value = float {100}>()
            largest = ReduceMax<keepdims=0>(x)
            is_bright = Greater(largest, limit)
            y = If(is_bright) <then_branch = t () => (float[n,4] a) { a = Neg(x) },
                else_branch = e () => (float[n,4] b) { b = Abs(x) }> }""")
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.warns(evo.EvoWarning, match="If would take one path"):
        evo.Engine(tmp_path / "m.onnx", run_mode=BATCH, backend="onnxruntime").close()


def test_frames_that_mix_only_at_the_scale_of_pixels_are_not_batched(tmp_path):
    body = "a = Sub(x, floor) b = Relu(a) y = CumSum(b, axis)"
    text = f"g (float[n,2,4] x) => (float[n,2,4] y) {{ {body} }}"
    model = nets.save(tmp_path / "m.onnx", text, floor=np.float32(100), axis=np.array(0))
    with pytest.warns(evo.EvoWarning, match="CumSum.*would mix the frames"):
        evo.Engine(model, run_mode=BATCH, backend="onnxruntime").close()


def test_many_free_axes_get_small_trial_frames(tmp_path):
    model = net(tmp_path / "m.onnx", "y = Relu(x)", "float[n,a,b,c,d,e] x")
    with evo.Engine(model, run_mode=BATCH, backend="onnxruntime") as engine:
        check_like_single_runs(engine, nets.feeds(2, 1, 2, 2, 2, 2, 2))


def test_only_the_users_frames_warn_of_overflow(tmp_path):
    model = open_model(net(tmp_path / "m.onnx", "y = Sqrt(x)", "float[n,2,4] x"))
    runner = Accelerator("GPU", CpuBackend(), ("FP32", "FP16")).load(model, "FP16")
    check_device(model, "FP16", runner, StackingRunner(runner), 1)  # on some negative values
    with pytest.warns(evo.EvoWarning, match="FP16 overflow"):
        runner.call({"x": np.full((1, 2, 4), -1, np.float32)}, 1, HANG).run()


def test_second_inputs_are_stacked_and_a_bad_frame_fails_alone(tmp_path):
    body = "a = Cast<to=1>(x) y = GatherElements<axis=1>(a, index)"
    model = net(tmp_path / "m.onnx", body, "uint8[1,4] x, int64[1,1] index")
    pixels = np.arange(16, dtype=np.uint8).reshape(4, 1, 4)
    frames = [{"x": x, "index": np.array([[i]])} for x, i in zip(pixels, (3, 2, 9, 0), strict=True)]
    frames[1] = dict(reversed(frames[1].items()))
    with evo.Engine(model, run_mode=BATCH) as engine:
        first, second, bad, last = run_together(engine, frames)
    assert [result.outputs["y"].item() for result in (first, second, last)] == [3, 6, 12]
    assert isinstance(bad, evo.FrameError)


def test_pictures_keep_their_own_values(colours):
    settings = {"preprocess": evo.Preprocess(), "postprocess": evo.Classify(top=1)}
    pictures = [evo.Frame(np.full((9, 9, 3), row, np.uint8), "rgb") for row in 255 * np.eye(3)]
    with evo.Engine(colours, run_mode=BATCH, **settings) as engine:
        results = run_together(engine, pictures)
        assert "1 of 1 thread, batches of up to 4" in str(engine.plan)
    assert [result.value[0].label for result in results] == ["red", "green", "blue"]


def test_openvino_batches(tmp_path, openvino):
    with evo.Engine(
        nets.convnet(tmp_path / "m.onnx"), run_mode=BATCH, backend="openvino"
    ) as engine:
        check_like_single_runs(engine, nets.feeds(4, 1, 3, 32, 32))


def test_a_device_whose_batches_differ_from_its_single_runs_gets_none(colours, monkeypatch):
    run = CpuCall.run
    monkeypatch.setattr(CpuCall, "run", lambda call: {k: v[::-1] for k, v in run(call).items()})
    runtime = evo.Runtime()
    faulty = evo.backends.registry.open_cpu_backend("onnxruntime")
    runtime_core(runtime).loader.backends[("CPU", 0, False), "openvino"] = faulty
    monkeypatch.setattr("evo.backends.registry.is_installed", lambda backend: True)
    with pytest.warns(evo.EvoWarning, match="a trial batch changed the output 'scores'"):
        evo.Engine(colours, run_mode=BATCH, backend="openvino", runtime=runtime).close()


def test_a_simulated_device_pays_a_calls_overhead_once(tmp_path):
    (tmp_path / "stick.toml").write_text(
        'name = "STICK"\nformats = ["FP32"]\nstreams = 1\nclock_mhz = 1\n'
        "macs_per_cycle = { default = 1 }\nframe_overhead_ms = 3\n"
        "faults = { fail_after = 9, recover_after = 1 }"
    )
    runtime = evo.Runtime(profiles=[tmp_path / "stick.toml"])
    model, frames = net(tmp_path / "m.onnx", "y = Add(x, x)"), nets.feeds(4, 1, 2, 4)
    with evo.Engine(model, "FP32:STICK", BATCH, runtime=runtime) as engine:
        results = check_like_single_runs(engine, frames)
        alone = engine.infer(frames[0]).timing.modelled
        assert alone > 0.003
        assert [x.timing.modelled for x in results] == [pytest.approx(4 * alone - 0.009)] * 4
        # The fault comes with the tenth frame, and only fails its batch.
        assert [x.timing.modelled for x in run_together(engine, frames)] == [alone] * 4


@pytest.mark.parametrize(
    ("devices", "settings", "batches", "reason"),
    [
        ("FP32:CPU,GPU", {"backend": "native"}, [1, 4], "compiled for one frame"),
        ("FP32:EDGE,CPU", {}, [1, 4], "its server may batch"),
        ("FP32:CPU,GPU", {"split_at": ("a",)}, [1, 1], "a split model"),
    ],
)
def test_the_plan_says_which_devices_cannot_batch(devices, settings, batches, reason):
    runtime = runtime_core(evo.Runtime(remotes={"EDGE": "http://127.0.0.1:1/v2/models/m"}))
    spec = EngineSpec("m").overridden(runtime.spec, devices=devices, run_mode=BATCH, **settings)
    plan = runtime.plan(spec)
    assert [device.batch for device in plan.devices] == batches
    assert reason in plan.devices[0].notes[0] and reason in str(plan)
    assert frames_to_fill(plan.devices) <= plan.max_pending


def test_auto_keeps_evos_own_kernels_and_says_that_they_do_not_batch(double, monkeypatch):
    native = Selection("native")
    monkeypatch.setattr("evo.backends.selection.auto.select_backend", lambda model, format: native)
    with pytest.warns(evo.EvoWarning, match="no effect.*backend='onnxruntime' batches"):
        evo.Engine(double, run_mode=BATCH).close()


def test_a_split_engine_says_that_it_does_not_batch(tmp_path):
    model = net(tmp_path / "m.onnx", "a = Add(x, x) y = Add(a, a)")
    with pytest.warns(evo.EvoWarning, match="no effect.*a split model"):
        engine = evo.Engine(model, "FP32:CPU,GPU", BATCH, split_at=["a"])
    with engine:
        assert all("a split model" in " ".join(device.notes) for device in engine.plan.devices)


@pytest.mark.parametrize("name", ["mnist", "rfb320"])
def test_real_exports_with_a_fixed_batch_of_one(data, name):
    with evo.Engine(data / f"models/{name}.onnx", run_mode=BATCH, backend="onnxruntime") as engine:
        check_like_single_runs(engine, nets.feeds(2, *engine.inputs[0].shape))

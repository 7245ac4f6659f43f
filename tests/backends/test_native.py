"""Evo's own kernels behind an Engine: what they take, what they leave, and their cache."""

import json
import os
import shutil
import threading
import time

import numpy as np
import onnx
import psutil
import pytest
from PIL import Image

import evo
from evo.backends import isolation
from evo.backends.native import NativeBackend, build, store
from evo.compiler.runtime import helpers, pages
from evo.compiler.runtime.program import CODE_FILE
from evo.graph.passes import relax_quantisation
from evo.models.model import open_model
from tests import nets
from tests.compiler.harness import assert_close, reference
from tests.programs import evo_command, python

X = nets.noise(1, 3, 48, 48)
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return nets.detector(tmp_path_factory.mktemp("native") / "detector.onnx")


@pytest.fixture
def in_process(monkeypatch):
    """Compile here, which is quicker, and lets a test change the compiler. Lists the compiles."""
    titles = []

    def run_here(title, function, *arguments):
        titles.append(title)
        return function(*arguments, lambda share: None)

    monkeypatch.setattr(isolation, "run_isolated", run_here)
    return titles


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run(path, *frames, **settings):
    """Check each frame against onnxruntime, and return the CPU's plan."""
    with evo.Engine(path, backend="native", runtime=evo.Runtime(), **settings) as engine:
        for x in frames or [X]:
            assert_close(engine.infer(x).outputs, reference(onnx.load(path), {"x": x}))
        return engine.plan.devices[0]


def test_the_plan_says_that_the_model_is_compiled(model):
    plan = run(model)
    assert (plan.backend, plan.compiled_share) == ("native", 1)
    assert plan.notes[0].endswith("kernels do 100% of the work.")


@pytest.mark.parametrize("mode", ["latency", "throughput", "throughput:streams(2)"])
def test_every_mode_gives_the_same_bits_inside_the_budget(model, four_cores, mode):
    frames = nets.feeds(40, 1, 3, 48, 48)
    with evo.Engine(model, run_mode="latency:cpu_threads(1)", backend="native") as engine:
        expected = [engine.infer(x).outputs["y"] for x in frames]
    with evo.Engine(model, run_mode=mode, backend="native") as engine:
        found = [result.outputs["y"] for result in engine.map(frames)]
        started = [thread for thread in threading.enumerate() if thread.name == "evo-kernels"]
        assert len(started) <= 4 - engine.plan.devices[0].streams
    np.testing.assert_array_equal(found, expected)


def test_an_input_need_not_be_contiguous_or_writable(model):
    frozen = X.copy()
    frozen.flags.writeable = False
    run(model, np.asfortranarray(X), X[:, ::-1], np.broadcast_to(X[:, :1], X.shape), frozen)


def test_nan_and_infinity_give_onnxruntimes_answer(model):
    frames = np.array([X, X])
    frames[0, 0, 0, 20, 20], frames[1, 0, 1, 9, 30] = np.nan, np.inf
    run(model, *frames, X)


def test_onnxruntime_runs_what_is_left_and_the_plan_says_why(tmp_path, in_process):
    tail = "top, places = TopK<axis=1>(rows, k) y = Atan(top)"
    plan = run(nets.detector(tmp_path / "m.onnx", tail=tail, k=np.array([5])))
    assert 0.99 < plan.compiled_share < 1
    reason = "onnxruntime runs 1 node (Atan): there is no kernel for the operator."
    assert plan.notes[1:] == (reason,)


def test_outputs_may_be_constants_inputs_or_twins(tmp_path, in_process):
    tail = "y = Identity(rows) twin = Identity(rows)"
    graph = onnx.load(nets.detector(tmp_path / "m.onnx", tail=tail, anchors=nets.noise(9, 4)))
    for name in "twin", "anchors", "x", "b":
        graph.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, None))
    onnx.save(graph, tmp_path / "m.onnx")
    assert run(tmp_path / "m.onnx").compiled_share == 1


def test_the_recipes_size_is_compiled_and_other_sizes_still_run(tmp_path, in_process):
    path = nets.detector(tmp_path / "m.onnx", shape="n,3,h,w")
    assert run(path).notes == (store.UNKNOWN_SIZE,)
    recipe = evo.Preprocess(width=48, height=48)
    plan = run(path, X, nets.noise(2, 3, 20, 31), preprocess=recipe)
    assert plan.compiled_share == 1
    assert "compiled for x (1, 3, 48, 48)" in plan.notes[-1]


def test_a_stopped_call_ends_and_stops_no_other(model):
    runner = NativeBackend().load(open_model(model), "FP32")
    for threads in 1, 3:
        (stopped := runner.call({"x": X}, threads, 30)).stop()
        with pytest.raises(evo.DeviceError, match="stopped"):
            stopped.run()
        found = runner.call({"x": X}, threads, 30).run()
        assert_close(found, reference(onnx.load(model), {"x": X}))
    helpers.dismiss_idle()


def test_a_fault_in_rewriting_the_graph_fails_the_check(
    tmp_path, own_cache, in_process, monkeypatch
):
    text = """g (float[1,8,16,16] x) => (float[1,8,16,16] y) {
        q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) y = Neg(d) }"""
    path = nets.save(tmp_path / "m.onnx", text, step=np.array(0.03, "f"), zero=np.array(0, "b"))
    assert NativeBackend().load(open_model(path), "I8").compiled_share == 1
    shutil.rmtree(own_cache)
    unsigned = relax_quantisation.Quantisation(0.03, 0)
    monkeypatch.setattr(relax_quantisation._Relaxer, "_quantisation", lambda *_: unsigned)
    runner = NativeBackend().load(open_model(path), "I8")
    assert runner.compiled_share == 0
    assert "its output 'y' differs from the model file's on a signed input" in runner.notes[0]


@pytest.mark.parametrize("tail", ["y = Identity(rows)", "y, places = TopK<axis=1>(rows, k)"])
def test_a_fault_in_folding_is_seen_also_before_a_decision(
    tmp_path, own_cache, in_process, monkeypatch, tail
):
    def fold_wrongly(*arguments, fold=build._fold_for_input_size):
        graph, is_widened = fold(*arguments)
        next(node for node in graph.graph.node if node.op_type == "Relu").op_type = "Abs"
        return graph, is_widened

    monkeypatch.setattr(build, "_fold_for_input_size", fold_wrongly)
    plan = run(nets.detector(tmp_path / "m.onnx", tail=tail, k=np.array([5])))
    assert "differs from the model file's on a signed input" in plan.notes[0]


@pytest.mark.parametrize(
    "tail",
    [
        "r = RandomUniformLike(rows) y = Add(r, rows)",
        "sum = Add(rows, k) noise = Sub(sum, k) error = Sub(noise, rows) y = Sign(error)",
        "wide = Mul(rows, k) y = Sin(wide)",
    ],
)
def test_right_code_passes_though_its_outputs_are_unstable(tmp_path, in_process, tail):
    path = nets.detector(tmp_path / "m.onnx", tail=tail, k=np.array(1e4, "f"))
    assert NativeBackend().load(open_model(path), "FP32").compiled_share > 0.9


def test_a_file_newer_than_onnxruntime_is_compiled(model, tmp_path, in_process):
    graph = onnx.load(model)
    graph.ir_version, graph.opset_import[0].version = (
        onnx.IR_VERSION,
        onnx.defs.onnx_opset_version(),
    )
    onnx.save(graph, tmp_path / "m.onnx")
    assert NativeBackend().load(open_model(tmp_path / "m.onnx"), "FP32").compiled_share == 1


def test_a_pool_that_rounds_up_may_come_before_onnxruntimes_stage(tmp_path, in_process):
    tail = """p = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(d)
        t = Atan(p) y = Conv<pads=[1,1,1,1]>(t, w2)"""
    plan = run(nets.detector(tmp_path / "m.onnx", 45, tail), nets.noise(1, 3, 45, 45))
    assert plan.compiled_share > 0.99


def test_a_compile_that_is_too_slow_is_given_up_for_good(model, own_cache, in_process, monkeypatch):
    monkeypatch.setattr(build, "_MAX_CPU_SECONDS", 0)
    for _ in range(2):
        assert (
            run(model).notes[0] == "Nothing is compiled, because compiling it takes over 0 seconds."
        )
    assert len(in_process) == 1


def test_a_child_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(isolation, "_WORK_TIMEOUT_S", 0.1)
    with pytest.raises(
        evo.DeviceError, match=r"Waiting failed: its process took over 0\.1 seconds"
    ):
        isolation.run_isolated("Waiting", hang)


def hang(progress):
    time.sleep(600)


def test_a_compiler_that_crashes_costs_only_speed(model, own_cache, monkeypatch):
    monkeypatch.setattr(isolation, "_CHILD_PROGRAM", "import os; os.abort()")
    assert "detector.onnx failed: its process ended with status -6" in run(model).notes[0]
    assert not list(own_cache.rglob("compiled.json"))  # so the next opening tries again


def test_where_memory_cannot_be_made_executable_onnxruntime_runs(model, monkeypatch):
    def forbid(code):
        raise PermissionError(13, "Permission denied")

    run(model)
    monkeypatch.setattr(pages, "executable_copy", forbid)
    assert "Its code cannot be loaded" in run(model).notes[0]


def damage(folder):
    (folder / "stage0" / CODE_FILE).write_bytes(b"\xcc" * 4096)


def come_from_another_key(folder):
    [key] = folder.glob("*.key")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest[key.rename(folder / "other.key").name] = manifest.pop(key.name)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def open_to_all(folder):
    (folder / "stage0" / CODE_FILE).chmod(0o666)


def give_away(folder):
    os.chown(folder / "stage0" / CODE_FILE, 12345, -1)


@pytest.mark.parametrize(
    "spoil", [damage, come_from_another_key, open_to_all, pytest.param(give_away, marks=as_root)]
)
def test_a_damaged_or_foreign_entry_is_rebuilt(model, own_cache, in_process, spoil):
    run(model), run(model)
    assert len(in_process) == 1
    spoil(next(own_cache.rglob("compiled.json")).parent)
    assert run(model).compiled_share == 1
    assert len(in_process) == 2


@pytest.mark.parametrize(
    "changed", ["backends.native.store.cpu_identity", "cache.keys.evo_version"]
)
def test_another_cpu_or_compiler_gets_its_own_entry(model, monkeypatch, changed):
    before = store.key_for(open_model(model), "FP32")
    monkeypatch.setattr(f"evo.{changed}", lambda: "another")
    assert store.key_for(open_model(model), "FP32") != before


def test_code_is_not_read_from_a_cache_that_others_can_write_to(
    model, own_cache, in_process, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    run(model)
    own_cache.chmod(0o777)
    assert run(model).compiled_share == run(model).compiled_share == 1
    assert len(in_process) == 2  # once more, into a folder of this user's
    next(tmp_path.glob("evo-*")).chmod(0o777)
    with pytest.warns(evo.EvoWarning, match="not yours alone"):
        assert run(model).compiled_share == 1
    assert len(in_process) == 3


def test_a_lax_umask_does_not_open_an_entry(model, own_cache, in_process):
    (own_cache / "v1").mkdir(parents=True)
    usual = os.umask(0)
    try:
        run(model), run(model)
    finally:
        os.umask(usual)
    assert len(in_process) == 1


def test_clearing_the_cache_does_not_disturb_an_open_engine(model, own_cache, in_process):
    with evo.Engine(model, backend="native") as engine:
        shutil.rmtree(own_cache)
        assert_close(engine.infer(X).outputs, reference(onnx.load(model), {"x": X}))


def test_cached_code_runs_without_llvm_and_in_a_forked_child(model):
    run(model)
    printed = python(f"""
        import os, sys, warnings, numpy as np, evo
        warnings.simplefilter("ignore", DeprecationWarning)
        def total():
            engine = evo.Engine({str(model)!r}, backend="native")
            return engine, engine.infer(np.ones((1, 3, 48, 48), "f")).outputs["y"].sum()
        engine, expected = total()
        if not os.fork():
            os._exit(int(total()[1] != expected))
        print(os.wait()[1], {{"llvmlite", "onnx"}} & sys.modules.keys())
    """)
    assert printed == "0 set()\n"


def test_inspect_and_profile_report_on_the_compiled_layers(model, tmp_path):
    [cpu] = json.loads(evo_command("inspect", model, "--json").stdout)["devices"]
    assert cpu["backend"] in ("native", "onnxruntime", "openvino")
    assert (cpu["compiled_share"] == 1) == (cpu["backend"] == "native") and cpu["notes"]

    Image.linear_gradient("L").save(photo := tmp_path / "ramp.png")
    flags = "--backend", "native", "--scale", 1, "--seconds", 0.1, "--json"
    layers = json.loads(evo_command("profile", model, photo, *flags).stdout)["layers"]
    assert {x["name"] for x in layers if x["op"] == "Conv" and x["seconds"] > 0} == {*"acef"}


def test_regions_share_their_threads_and_outlive_the_cache(tmp_path, own_cache, four_cores):
    blocks = (f"c{n} = Conv(t{n}, w) t{n + 1} = Atan(c{n})" for n in range(4))
    text = f"g (float[1,64,20,20] x) => (float[1,64,20,20] t4) {{ t0 = Neg(x) {' '.join(blocks)} }}"
    path = nets.save(tmp_path / "m.onnx", text, w=nets.noise(64, 64, 1, 1, scale=0.1))
    feed, before = {"x": nets.noise(1, 64, 20, 20)}, psutil.Process().num_threads()
    with evo.Engine(path, backend="native") as engine:
        assert_close(engine.infer(feed).outputs, reference(onnx.load(path), feed))
        assert psutil.Process().num_threads() - before <= 3 + 2  # the helpers and the scheduler's
        shutil.rmtree(own_cache)
        with evo.Engine(path, run_mode="latency:cpu_threads(1)", backend="onnxruntime"):
            assert_close(engine.infer(feed).outputs, reference(onnx.load(path), feed))


def test_work_that_cannot_be_counted_is_not_claimed(tmp_path, in_process):
    tail = "places = NonZero(rows) wide = Cast<to=1>(places) t = Transpose(wide) y = MatMul(t, m)"
    plan = run(nets.detector(tmp_path / "m.onnx", tail=tail, m=nets.noise(3, 3)))
    assert "of the nodes; the others' work cannot be counted" in plan.notes[0]


@pytest.mark.slow
def test_a_real_matte(data):
    recipe, outputs = evo.Preprocess(), []
    for backend in "native", "onnxruntime":
        with evo.Engine(data / "models/selfie.onnx", preprocess=recipe, backend=backend) as engine:
            outputs.append(engine.infer(data / "faces/1.jpg").outputs)
    assert_close(*outputs)


def test_a_badly_quantised_file_is_opened_with_a_warning(data):
    with pytest.warns(evo.EvoWarning, match="output0"):
        evo.Engine(data / "models/dead_scores_int8.onnx", "I8:CPU", backend="onnxruntime").close()

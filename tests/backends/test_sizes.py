"""Compiling for the sizes that come: when, for which, and at what cost to the frames."""

import itertools
import json
import threading

import numpy as np
import onnx
import psutil
import pytest
from PIL import Image

import evo
from evo.backends import isolation
from evo.backends.batching.batch_check import batchable_form
from evo.backends.native import store
from evo.backends.sizes import background, rows, runner, table, tally
from evo.models.model import open_model
from tests import nets
from tests.compiler.harness import assert_close, reference
from tests.fakes import HANG, until
from tests.programs import evo_command, python

WIDE, TALL = nets.noise(1, 3, 40, 56), nets.noise(1, 3, 56, 40, seed=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return nets.detector(tmp_path_factory.mktemp("sizes") / "free.onnx", shape="n,3,h,w")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Compile in this process, which is quicker. Lists the shape of each compile."""
    shapes = []

    def run_here(title, function, *arguments):
        if function is store._compile:
            shapes.append(arguments[0].inputs[0].shape)
        return function(*arguments, lambda share: None)

    monkeypatch.setattr(isolation, "run_isolated", run_here)
    return shapes


@pytest.fixture
def due_after(monkeypatch):
    """Makes a size worth compiling after this many frames, however quick they are."""

    def set_frames(frames):
        monkeypatch.setattr(table.CompiledSizes, "_is_due", lambda _, cost: cost.frames >= frames)

    return set_frames


def native(model, *descriptors):
    return evo.Engine(model, *descriptors, backend="native", runtime=evo.Runtime())


def checked(engine, model, x):
    """Runs a frame, compares it with onnxruntime, and returns what ran it."""
    result = engine.infer(x)
    assert_close(result.outputs, reference(onnx.load(model), {"x": x}))
    return result.backend


def wait_for_background():
    until(lambda: not background._is_busy.locked())


def test_prepare_compiles_one_size_and_each_frame_says_what_ran_it(model, compiles):
    with native(model) as engine:
        assert checked(engine, model, WIDE) == "onnxruntime"
        assert engine.plan.devices[0].compiled_share == 0
        engine.prepare(WIDE), engine.prepare(WIDE)
        assert [checked(engine, model, x) for x in (WIDE, TALL)] == ["native", "onnxruntime"]
        assert engine.stats().devices["CPU"].backends == {"onnxruntime": 2, "native": 1}
        assert "onnxruntime 2, native 1" in str(engine.stats())
        assert engine.plan.devices[0].notes[-1].startswith("For 1x3x40x56: Evo's own")
    assert compiles == [WIDE.shape]
    with pytest.raises(evo.EngineClosedError):
        engine.prepare(TALL)


def test_a_later_engine_uses_cached_code_from_its_first_frame(model, compiles):
    with native(model) as engine:
        engine.prepare(WIDE)
    with native(model) as engine:
        assert [checked(engine, model, x) for x in (WIDE, TALL)] == ["native", "onnxruntime"]
    assert len(compiles) == 1


def test_a_short_side_recipe_is_compiled_for_its_pictures(model, compiles):
    recipe, picture = evo.Preprocess(fit="short-side", short_side=40), Image.new("RGB", (120, 80))
    with evo.Engine(model, preprocess=recipe, backend="native") as engine:
        engine.prepare(picture)
        assert engine.infer(picture).backend == "native"
    assert compiles == [(1, 3, 40, 60)]


def test_a_size_is_due_when_it_has_cost_as_much_as_compiling(model, monkeypatch):
    started = []
    monkeypatch.setattr(background, "try_to_start", lambda *_: started.append(True))
    sizes = table.CompiledSizes(evo.Engine(model)._core.model, "FP32")
    sizes.count(((1, 3, 999, 999),), 600)  # one frame, however slow, may be the only one
    for _ in range(100):
        sizes.count((WIDE.shape,), 0.01)
    assert not started
    for _ in range(60):
        sizes.count((WIDE.shape,), 0.01)
    assert started


def test_the_tally_outlives_its_engine(model, compiles, due_after):
    due_after(5)
    for _ in range(2):
        with native(model) as engine:
            engine.infer(WIDE), engine.infer(WIDE)
    assert not compiles
    with native(model) as engine:
        engine.infer(WIDE)
        until(lambda: engine.infer(WIDE).backend == "native")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["latency:cpu_threads(1)", "throughput:cpu_threads(2)"])
def test_a_busy_engine_gets_its_code_and_stays_within_the_budget(model, due_after, mode):
    due_after(3)
    me, overlaps = psutil.Process(), []
    with native(model, "FP32:CPU", mode) as engine:
        cpu, budget = engine._core.bindings[0].device, engine.plan.cpu_threads
        expected = reference(onnx.load(model), {"x": WIDE})
        for result in engine.map(itertools.repeat(WIDE)):
            assert_close(result.outputs, expected)
            with engine._core._scheduler._lock:
                job, at_work = background._job, sum(each.units for each in cpu.running)
                if job and job.child._process and not job.child._is_paused:
                    overlaps.append(at_work + 1)
            if result.backend == "native":
                break
        wait_for_background()
        assert (cpu.lent, engine.plan.devices[0].streams) == (0, budget)
    assert max(overlaps, default=1) <= budget
    assert not [child for child in me.children() if "isolation" in " ".join(child.cmdline())]


def test_closing_ends_a_background_compile_at_once(model, due_after, monkeypatch):
    due_after(1)
    monkeypatch.setattr(isolation, "_CHILD_PROGRAM", "import time; time.sleep(600)")
    with native(model) as engine:
        engine.infer(WIDE)
        until(lambda: background._job and background._job.child._process)
        child = background._job.child._process
        assert checked(engine, model, WIDE) == "onnxruntime"
    assert child.wait(HANG) == -9
    wait_for_background()


def test_a_starved_background_child_is_not_taken_for_one_that_cannot_start(monkeypatch):
    monkeypatch.setattr(isolation, "_START_TIMEOUT_S", 0.5)
    child = isolation.Child(isolation.LOW_PRIORITY)
    child.pause()
    threading.Timer(0.7, child.resume).start()
    with child:
        assert child.run("Asking", callable) is True


def test_a_background_compile_that_crashes_fails_no_frame(model, due_after, monkeypatch):
    due_after(2)
    monkeypatch.setattr(isolation, "_CHILD_PROGRAM", "import os; os.abort()")
    with native(model) as engine:
        engine.infer(WIDE), engine.infer(WIDE)
        wait_for_background()
        assert "its process ended with status -6" in engine.plan.devices[0].notes[-1]
        assert checked(engine, model, WIDE) == "onnxruntime"


@pytest.mark.slow
def test_the_exit_and_a_fork_do_not_wait_for_a_compile(model):
    printed = python(f"""
        import os, time, warnings, numpy as np, evo
        from evo.backends import isolation
        from evo.backends.sizes import background, table
        warnings.simplefilter("ignore", DeprecationWarning)
        table.CompiledSizes._is_due = lambda *_: True
        program, isolation._CHILD_PROGRAM = isolation._CHILD_PROGRAM, "import time; time.sleep(600)"
        isolation._START_TIMEOUT_S = 600
        engine = evo.Engine({str(model)!r}, backend="native")
        engine.infer(np.ones((1, 3, 40, 40), "f"))
        while not background._job.child._process:
            time.sleep(0.01)
        if not os.fork():
            isolation._CHILD_PROGRAM = program
            own, x = evo.Engine({str(model)!r}, backend="native"), np.ones((1, 3, 40, 48), "f")
            while own.infer(x).backend != "native":
                time.sleep(0.05)
            raise SystemExit
        print(os.wait()[1], background._job.child._process.pid)
    """)
    status, compiler = map(int, printed.split())
    assert status == 0 and not psutil.pid_exists(compiler)


def test_sizes_that_never_recur_compile_nothing_and_take_bounded_room(model, compiles, own_cache):
    with native(model) as engine:
        for number in range(1200):
            engine.infer(np.zeros((1, 3, 4 + number % 40, 4 + number // 40), "f"))
        sizes = engine._core.bindings[0].runner.sizes
        assert len(sizes._looked_up) <= 1024 and len(sizes._tally._costs) <= tally._MAX_SIZES
    assert not compiles
    assert len(list(own_cache.rglob("*"))) < 40


def test_programs_are_bounded_and_share_their_weights(model, compiles, monkeypatch):
    monkeypatch.setattr(table, "MAX_PROGRAMS", 2)
    third = nets.noise(1, 3, 48, 48)
    with native(model) as engine:
        engine.prepare(WIDE), engine.prepare(TALL)
        sizes = engine._core.bindings[0].runner.sizes
        first, second = (sizes.find((x.shape,)).stages[0]._memory[2] for x in (WIDE, TALL))
        assert first and list(map(id, first)) == list(map(id, second))
        engine.infer(TALL), engine.prepare(third)
        del first, second
        found = [checked(engine, model, x) for x in (WIDE, TALL, third)]
    assert found == ["onnxruntime", "native", "native"]


def test_the_code_for_a_row_serves_batches_of_any_length(model, compiles, due_after):
    due_after(3)
    batches = [nets.noise(count, 3, 40, 40, seed=count) for count in (2, 3, 4)]
    with native(model) as engine:
        assert {engine.infer(x).backend for x in batches} == {"onnxruntime"}
        wait_for_background()
        assert {checked(engine, model, x) for x in batches} == {"native"}
    assert compiles == [(1, 3, 40, 40)]


@pytest.mark.parametrize(("rows_time", "is_by_rows"), [(1.0, True), (1.5, False)])
def test_a_batch_runs_in_the_faster_way(model, compiles, monkeypatch, rows_time, is_by_rows):
    monkeypatch.setattr(rows, "relative_times", lambda *_: {"rows": rows_time})
    batch = nets.noise(3, 3, 40, 40)
    with native(model) as engine:
        engine.prepare(batch)
        assert checked(engine, model, batch) == "native"
        assert engine.plan.devices[0].notes[-1].endswith("row by row.") == is_by_rows


def test_a_model_that_mixes_its_rows_gets_one_program(tmp_path, compiles):
    tail = "mean = ReduceMean<axes=[0]>(rows) y = Sub(rows, mean)"
    path, batch = (
        nets.detector(tmp_path / "m.onnx", tail=tail, shape="n,3,40,40"),
        nets.noise(3, 3, 40, 40),
    )
    with native(path) as engine:
        engine.prepare(batch)
        assert checked(engine, path, batch) == "native"
        assert checked(engine, path, batch[:2]) == "onnxruntime"


@pytest.mark.parametrize(
    ("tail", "is_apart"),
    [
        ("lifted = Unsqueeze(rows, zero) y = Squeeze(lifted, zero)", True),
        ("y = Reshape(rows, one_row)", False),  # which a rewritten copy would keep apart
    ],
)
def test_a_declared_size_of_one_need_not_mean_one_row(tmp_path, compiles, tail, is_apart):
    constants = {"zero": np.array([0]), "one_row": np.array([1, -1])}
    graph = onnx.load(nets.detector(tmp_path / "m.onnx", 0, tail, "n,3,40,40", **constants))
    graph.graph.value_info.append(onnx.helper.make_tensor_value_info("lifted", 1, [1, "n", 400, 6]))
    onnx.save(graph, tmp_path / "m.onnx")
    opened = open_model(tmp_path / "m.onnx")
    assert batchable_form(opened) is not opened
    assert rows.keeps_rows_apart(opened, ((1, 3, 40, 40),), may_work=True) is is_apart


def test_a_narrow_format_waits_for_its_code_unless_sizes_keep_changing(
    model, compiles, monkeypatch
):
    monkeypatch.setattr(runner, "_MAX_WAITS", 2)
    with native(model, "BF16:CPU") as engine:
        found = [engine.infer(x).backend for x in (WIDE, TALL, WIDE[..., :48], WIDE)]
    assert found == ["native", "native", "onnxruntime", "native"]


def test_a_frame_that_waits_for_code_can_be_cancelled(model, monkeypatch):
    monkeypatch.setattr(isolation, "_CHILD_PROGRAM", "import time; time.sleep(600)")
    engine = native(model, "BF16:CPU")
    future = engine.submit(WIDE)
    until(lambda: any(each.paused_at for each in list(engine._core.bindings[0].device.running)))
    engine.close(timeout=0)
    assert future.cancelled() or isinstance(future.exception(), evo.EngineClosedError)


@pytest.mark.slow
def test_evo_compile_fills_the_cache_and_a_few_photos_compile_nothing(model, tmp_path, own_cache):
    Image.new("RGB", (120, 80)).save(photo := tmp_path / "photo.png")
    fixed = "--width", 96, "--height", 96
    assert "onnxruntime 1" in evo_command("run", model, photo, *fixed).stderr
    assert not list(own_cache.rglob("compiled.json"))

    recipe = "--fit", "short-side", "--short-side", 40, "--backend", "native"
    assert "--size 1920x1080" in evo_command("compile", model, *recipe).stderr
    done = evo_command("compile", model, *recipe, "--size", "120x80", "--json")
    assert "1x3x40x60" in json.loads(done.stdout)["engines"]["free"]["devices"][0]["notes"][-1]
    Image.new("RGB", (80, 120)).save(tall := tmp_path / "tall.png")
    assert "native 2" in evo_command("run", model, photo, tall, *recipe).stderr
    summary = evo_command("run", model, photo, "--fit", "short-side", "--short-side", 30).stderr
    assert "free.onnx: The input's size is not known at opening" in summary


def test_in_a_flood_a_size_is_looked_up_when_it_comes_again(model, own_cache):
    with native(model) as engine:
        engine.prepare(WIDE)
    with native(model) as engine:
        for width in range(table._MAX_MISSES):
            engine.infer(nets.noise(1, 3, 16, 16 + width))
        assert [checked(engine, model, WIDE) for _ in range(2)] == ["onnxruntime", "native"]


def test_each_compile_that_is_cut_short_doubles_the_price_of_the_next(model, monkeypatch):
    monkeypatch.setattr(background, "try_to_start", lambda owner, work, lend: work())
    opened, starts = evo.Engine(model)._core.model, []
    for run in range(1, 17):  # of a program that is long enough to start a compile, and no longer
        sizes = table.CompiledSizes(opened, "FP32")
        sizes.compile = lambda *_, run=run, **__: starts.append(run)
        for _ in range(160):
            sizes.count((WIDE.shape,), 0.01)
        sizes.close()
    assert starts == [1, 3, 7, 15]


@pytest.mark.slow
def test_looking_up_damaged_code_does_not_wait_for_the_compiler(model, own_cache):
    with native(model) as engine:
        engine.prepare(WIDE)
    next(own_cache.rglob("code.bin")).write_bytes(b"damaged")
    with native(model) as engine:
        assert checked(engine, model, WIDE) == "onnxruntime"
        engine.prepare(WIDE)
        assert checked(engine, model, WIDE) == "native"

"""evo.InferenceSession does what onnxruntime's does, whether or not it has compiled code."""

import gc
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import psutil
import pytest

import evo
from evo.backends.sizes import background, table
from evo.backends.sizes.tally import Cost
from evo.compiler.runtime.executable import Executable
from evo.graph import onnx_files
from evo.integrations.dropin import budget, plain_rows, session, usage
from evo.integrations.dropin.outline import read_outline
from tests import nets
from tests.fakes import HANG, until
from tests.integrations.dropin.sessions import (
    accelerator_of,
    assert_same,
    compile_for,
    compiled,
    outcome,
    runs_compiled,
    usage_of,
)

pytestmark = pytest.mark.usefixtures("compiling_here")

X = nets.noise(1, 3, 40, 56)
FEED = {"x": X}
MIXES_ROWS = "mean = ReduceMean<axes=[0]>(rows) y = Sub(rows, mean)"


def saved(folder, text, **weights):
    onnx.save(nets.parse(text, **weights), folder / "m.onnx")
    return folder / "m.onnx"


def scaling(folder, gain, **saving):
    """A model that no other test has, so that nothing is cached for it."""
    text = "g (float[1,3,40,56] x) => (float[1,3,40,56] y) { y = Mul(x, gain) }"
    model = nets.parse(text, gain=nets.noise(3, 40, 56, seed=gain))
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "m.onnx", **saving)
    return folder / "m.onnx"


def options_with(**settings):
    options = ort.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    return options


@pytest.mark.parametrize("given", [str, lambda path: path, lambda path: path.read_bytes()])
def test_a_path_or_bytes_runs_compiled_for_the_sizes_that_have_code(model, given):
    ours = compiled(given(model), FEED)
    assert isinstance(ours, ort.InferenceSession)
    assert runs_compiled(ours, FEED, model)
    assert not runs_compiled(ours, {"x": X[..., :30]}, model)
    assert runs_compiled(evo.InferenceSession(given(model)), FEED, model)  # from the cache


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_batches_run_row_by_row(model, threads):
    options = options_with(intra_op_num_threads=threads)
    ours = compiled(model, {"x": X.repeat(2, 0)}, options)
    for rows in 1, 2, 3, 7:
        assert runs_compiled(ours, {"x": nets.noise(rows, 3, 40, 56, seed=rows)}, model)


@pytest.mark.parametrize(
    ("tail", "speedup", "is_by_rows"),
    [("y = Relu(rows)", 1.4, True), ("y = Abs(rows)", 1.0, False), (MIXES_ROWS, 1.4, False)],
)
def test_batches_of_ever_new_widths_run_row_by_row_if_that_is_right_and_faster(
    tmp_path, monkeypatch, tail, speedup, is_by_rows
):
    monkeypatch.setattr(plain_rows, "_MIN_BATCH_S", 0)
    monkeypatch.setattr(plain_rows, "relative_times", lambda *_: {"batch": speedup})
    monkeypatch.setattr(Cost, "has_paid_for", lambda cost, *_: cost.frames == 2)
    path = nets.detector(tmp_path / "m.onnx", tail=tail, shape="n,3,h,w")
    first = evo.InferenceSession(path)
    for width in 60, 61:
        runs_compiled(first, {"x": nets.noise(3, 3, 40, width)}, path)
    until(lambda: not background._is_busy.locked())
    for ours in first, evo.InferenceSession(path):
        for rows, width in (3, 62), (5, 200), (1, 63), (3, 8):  # the last two are not for it
            assert not runs_compiled(ours, {"x": nets.noise(rows, 3, 40, width)}, path)
    ending = "4 ran row by row on onnxruntime, timed at 1.4x the speed."
    assert str(usage_of(first)).endswith(ending if is_by_rows else "compiling it would.")


def test_outputs_are_new_arrays_in_the_order_asked_for(tmp_path):
    text = """g (float[1,3,40,56] x) => (float[1,3,40,56] b, float[1,3,40,56] a, float[1,3,40,56] x)
        { a = Relu(x) b = Sigmoid(x) }"""
    path = saved(tmp_path, text)
    ours, theirs = compiled(path, FEED), ort.InferenceSession(path)
    for names in None, [], ["a"], ("a", "b"), ["x", "b"]:
        found, again = ours.run(names, FEED), ours.run(output_names=names, input_feed=FEED)
        assert_same(found, theirs.run(names, FEED))
        for array in found:
            assert array.flags.writeable and array.flags.c_contiguous
            assert not any(np.shares_memory(array, other) for other in (X, *again))
    assert usage_of(ours).compiled.count == 10


def ended():
    options = ort.RunOptions()
    options.terminate = True
    return options


UNALIGNED = np.frombuffer(b"?" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
CALLS = {
    "no input": (None, {}),
    "a wrong name": (None, {"y": X}),
    "one more input": (None, {"x": X, "other": X}),
    "doubles": (None, {"x": X.astype("d")}),
    "a wrong rank": (None, {"x": X[0]}),
    "wrong channels": (None, {"x": X[:, :2]}),
    "no rows": (None, {"x": X[:0]}),
    "None": (None, {"x": None}),
    "text": (None, {"x": "cat.png"}),
    "lists": (None, {"x": X.tolist()}),
    "an OrtValue": (None, {"x": ort.OrtValue.ortvalue_from_numpy(X)}),
    "Fortran's order": (None, {"x": np.asfortranarray(X)}),
    "a reversed view": (None, {"x": X[:, ::-1]}),
    "a broadcast view": (None, {"x": np.broadcast_to(X[:, :1], X.shape)}),
    "unaligned": (None, {"x": UNALIGNED}),
    "a masked array": (None, {"x": np.ma.masked_less(X, 0)}),
    "a bare array": (None, X),
    "no feed": (None, None),
    "a wrong output": (["z"], FEED),
    "an output twice": (["y", "y"], FEED),
    "a number for an output": ([0], FEED),
    "a bare name": ("y", FEED),
    "run options": (None, FEED, ort.RunOptions()),
    "ended run options": (None, FEED, ended()),
    "wrong run options": (None, FEED, "fast"),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_odd_call_gives_onnxruntimes_answer_or_error(model, name):
    options = options_with(log_severity_level=4)
    ours, theirs = compiled(model, FEED, options), ort.InferenceSession(model, options)
    found, expected = (outcome(each.run, *CALLS[name]) for each in (ours, theirs))
    if isinstance(expected, tuple) and expected[0] is TypeError:  # whose text has addresses
        assert found[0] is TypeError
    else:
        assert_same(found, expected)


@pytest.mark.parametrize("bad", ["absent.onnx", b"", b"text", 7, None, "nul\0"])
def test_a_bad_model_gives_onnxruntimes_error(bad):
    assert outcome(evo.InferenceSession, bad) == outcome(ort.InferenceSession, bad)


def test_an_index_out_of_range_gives_onnxruntimes_error(tmp_path):
    text = "g (int64[4] i) => (float[4,8] y) { y = Gather(rows, i) }"
    path, feed = saved(tmp_path, text, rows=nets.noise(5, 8)), {"i": np.arange(4)}
    ours, bad = compiled(path, feed), {"i": np.arange(4) * 9}
    assert runs_compiled(ours, feed, path)
    expected = outcome(ort.InferenceSession(path).run, None, bad)
    assert outcome(ours.run, None, bad) == expected and "out of data bounds" in expected[1]


def test_a_fixed_dimension_in_the_options_still_refuses_other_sizes(model):
    compiled(model, FEED)
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("w", 48)
    with pytest.raises(Exception, match="Got: 56 Expected: 48"):
        evo.InferenceSession(model, options).run(None, FEED)


@pytest.mark.parametrize("way", ["shared", "external", "file"])
def test_weights_in_the_options_are_not_lost_to_cached_code(tmp_path, way):
    path = scaling(tmp_path, 1, save_as_external_data=True, location="weights")
    assert runs_compiled(compiled(path, FEED, ort.SessionOptions()), FEED, path)
    gain, options = np.ones((3, 40, 56), "f"), ort.SessionOptions()
    value, raw = ort.OrtValue.ortvalue_from_numpy(gain), gain.tobytes()
    if way == "shared":
        options.add_initializer("gain", value)
    elif way == "external":
        options.add_external_initializers(["gain"], [value])
    else:
        options.add_external_initializers_from_files_in_memory(["weights"], [raw], [len(raw)])
    ours = evo.InferenceSession(path, options)
    assert_same(ours.run(None, FEED), [X])
    assert usage_of(ours).reason == "Its options override some of its weights."


def test_a_weight_in_the_feed_is_used(tmp_path):
    text = "g (float[1,3,40,56] x, float[1] gain) => (float[1,3,40,56] y) { y = Mul(x, gain) }"
    path = saved(tmp_path, text, gain=np.float32([2]))
    ours = compiled(path, FEED)
    assert runs_compiled(ours, FEED, path)
    assert not runs_compiled(ours, FEED | {"gain": np.float32([3])}, path)


def test_io_binding_and_profiling_are_onnxruntimes(model, tmp_path):
    ours = compiled(model, FEED)
    binding = ours.io_binding()
    binding.bind_cpu_input("x", X), binding.bind_output("y")
    ours.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), ours.run(None, FEED))

    options = options_with(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    profiled = evo.InferenceSession(model, options)
    assert not runs_compiled(profiled, FEED, model)
    assert "Conv" in (tmp_path / profiled.end_profiling()).read_text()
    assert len(list(tmp_path.glob("profile*"))) == 1


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("g (string[1] x) => (string[1] y) { y = Identity(x) }", "'x' is a tensor(string)"),
        ("g (float[1] x) => (seq(float[1]) y) { y = SequenceConstruct(x) }", "'y' is a seq("),
        ("g (float[1] x) => (float[1] y) { y = RandomNormalLike(x) }", "It draws random"),
        ("g (int8[1] x, float s) => (float[1] y) { y = DequantizeLinear(x, s) }", "It is quant"),
    ],
)
def test_what_is_left_to_onnxruntime_has_a_reason(tmp_path, text, reason):
    ours = evo.InferenceSession(saved(tmp_path, text))
    assert accelerator_of(ours) is None and usage_of(ours).reason.startswith(reason)


def test_the_outline_is_what_onnx_reads(tmp_path):
    text = """g (bool c, float[1] x) => (float[1] y) {
        k = Constant<value = float[1] {2}>()
        y = If(c) <then_branch = a () => (float[1] t) { t = my.Own(x, k) },
                   else_branch = b () => (float[1] e) <float[1] inner = {3}> { e = Add(x, inner) }>
        }"""
    path = tmp_path / "m.onnx"
    onnx.save(nets.parse(text, big=X), path, save_as_external_data=True, location="é.data")
    with path.open("rb") as file:
        outline = read_outline(file, path.stat().st_size)
        with pytest.raises(ValueError, match="not ONNX"):
            read_outline(file, 40)
    assert outline.operators == {"Constant", "If", "Own", "Add"} and outline.domains == {"", "my"}
    assert outline.constants >= {"k", "inner", "big"}
    assert [*outline.external_files] == onnx_files.external_files(onnx_files.read(path), path)


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("fate", ["deleted", "replaced", "overwritten"])
def test_the_model_that_was_opened_is_the_one_that_is_compiled(tmp_path, fate, is_external):
    saving = {"save_as_external_data": is_external, "location": "weights"}
    seed = 10 * len(fate) + is_external
    original, other = scaling(tmp_path / "a", seed, **saving), scaling(tmp_path / "b", 2, **saving)
    used = shutil.copytree(original.parent, tmp_path / "used")
    ours = evo.InferenceSession(used / "m.onnx")
    if fate != "overwritten":
        shutil.rmtree(used)
    if fate != "deleted":
        shutil.copytree(other.parent, used, dirs_exist_ok=True)
    compile_for(ours, FEED)
    if fate == "overwritten":  # onnxruntime maps external data, so its own answers may change
        ours.run(None, FEED)
        assert "has changed" in accelerator_of(ours).sizes.outcome_of((X.shape,)).notes[0]
        assert not usage_of(ours).compiled.count
    else:
        assert runs_compiled(ours, FEED, original)


def test_a_file_for_each_tensor_takes_no_descriptor_for_each(tmp_path):
    weights = {f"w{n}": nets.noise(3, 40, 56, seed=n) for n in range(20)}
    text = f"g (float[1,3,40,56] x) => (float[1,3,40,56] y) {{ y = Sum(x, {','.join(weights)}) }}"
    path = tmp_path / "m.onnx"
    saving = {"save_as_external_data": True, "all_tensors_to_one_file": False}
    onnx.save(nets.parse(text, **weights), path, **saving)
    before, ours = psutil.Process().num_fds(), evo.InferenceSession(path)
    assert psutil.Process().num_fds() <= before + 1
    assert runs_compiled(compile_for(ours, FEED), FEED, path)


def test_set_providers_reads_the_file_again_as_onnxruntime_does(tmp_path):
    ours = compiled(scaling(tmp_path, 3), FEED)
    path = scaling(tmp_path, 4)
    ours.set_providers(["CPUExecutionProvider"])
    assert not runs_compiled(ours, FEED, path)
    assert runs_compiled(compile_for(ours, FEED), FEED, path)


class Picklable(evo.InferenceSession):
    """As insightface has it."""

    def __init__(self, model_path, **kwargs):
        super().__init__(model_path, **kwargs)
        self.model_path = model_path

    def __getstate__(self):
        return {"model_path": self.model_path}

    def __setstate__(self, values):
        self.__init__(values["model_path"])


def test_a_subclass_runs_compiled(model):
    ours = compile_for(Picklable(model, providers=["CPUExecutionProvider"]), FEED)
    assert runs_compiled(pickle.loads(pickle.dumps(ours)), FEED, model)
    assert ours._providers == ["CPUExecutionProvider"] and ours._model_path == str(model)


def test_many_threads_each_get_their_own_answer(model):
    ours, theirs = compiled(model, FEED), ort.InferenceSession(model)
    feeds = [{"x": nets.noise(1, 3, 40, 56, seed=seed)} for seed in range(40)]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda feed: ours.run(None, feed), feeds))
    assert_same(found, [theirs.run(None, feed) for feed in feeds])
    assert usage_of(ours).compiled.count == 40


def test_a_stated_thread_count_is_kept_and_other_sessions_share_one_budget(model, monkeypatch):
    shared = budget.Budget(4)
    monkeypatch.setattr(budget, "_shared_budget", lambda: shared)
    first, second = compiled(model, FEED), compiled(model, FEED)
    stated = compiled(model, FEED, options_with(intra_op_num_threads=3))
    run, counts, is_running, may_end = Executable.run, [], threading.Event(), threading.Event()

    def hold_the_first(self, feed, threads, flags):
        counts.append(threads)
        if len(counts) == 1:
            is_running.set(), may_end.wait(HANG)
        return run(self, feed, threads, flags)

    monkeypatch.setattr(Executable, "run", hold_the_first)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(first.run, None, FEED), is_running.wait(HANG)
        second.run(None, FEED), stated.run(None, FEED), may_end.set()
    second.run(None, FEED)
    assert counts == [4, 1, 3, 4]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(table.CompiledSizes, "__init__"), (table.CompiledSizes, "look_up"), (Executable, "run")],
)
def test_no_failure_of_evos_reaches_the_program(model, monkeypatch, capfd, owner, name):
    compiled(model, FEED)
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    assert not runs_compiled(evo.InferenceSession(model), FEED, model)
    assert capfd.readouterr().out == ""


def test_a_mistyped_cache_limit_is_no_error(model, monkeypatch):
    compiled(model, FEED)
    monkeypatch.setenv("EVO_CACHE_LIMIT", "lots")
    assert not runs_compiled(evo.InferenceSession(model), {"x": X}, model)


def test_a_session_leaves_nothing_open(model):
    compiled(model, FEED), gc.collect()
    before = psutil.Process().num_fds()
    for _ in range(5):
        assert runs_compiled(evo.InferenceSession(model), FEED, model)
    assert psutil.Process().num_fds() <= before


def test_i8_converts_matrix_products_and_leaves_other_models_in_fp32(model, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "format", "I8")
    assert runs_compiled(compiled(model, FEED), FEED, model)
    assert runs_compiled(evo.InferenceSession(model), FEED, model)

    text = "g (float[1,64,256] x) => (float[1,64,256] y) { y = MatMul(x, w) }"
    path, feed = saved(tmp_path, text, w=nets.noise(256, 256)), {"x": nets.noise(1, 64, 256)}
    compiled(path, feed)
    ours = evo.InferenceSession(path)
    assert_same(ours.run(None, feed), ort.InferenceSession(path).run(None, feed), 0.03)
    assert usage_of(ours).compiled.count == 1 and "I8" in str(usage_of(ours))


def test_the_summary_has_a_line_for_each_model(model, tmp_path):
    for _ in range(2):
        compiled(model, FEED).run(None, FEED)
    evo.InferenceSession(model).run(None, {"x": X[..., :9]})
    options = options_with(use_deterministic_compute=True)
    evo.InferenceSession(scaling(tmp_path, 5), options).run(None, FEED)
    assert usage.summary() == [
        "free.onnx: 2 of 3 calls ran compiled, timed at 2.0x the speed.",
        "m.onnx: 0 of 1 call ran compiled. Its options ask for deterministic results, and "
        "compiled code rounds differently.",
    ]

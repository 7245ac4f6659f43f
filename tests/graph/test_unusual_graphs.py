"""What a plain InferenceSession runs, Evo runs, with the same answers."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import evo
from evo.backends.arithmetic import Arithmetic
from evo.backends.onnxruntime.cpu import CpuRunner
from evo.backends.onnxruntime.graph_cache import export_portable, fold_constants, optimise_model
from evo.models.model import open_model
from tests import nets
from tests.nets import floats

WIDE = 2000
LONG = 400  # floats; enough for a constant to be saved as external data


def nested(*kinds):
    """Each kind's body holds the next, and the innermost computes 3x from two constants."""
    threes = ",".join(["3"] * LONG)
    body = f"""one = Constant<value = float[1] {{1}}>()
        three = Constant<value = float[{LONG}] {{{threes}}}>()
        same = Mul(x, one)
        v0 = Mul(same, three)"""
    row = f"float[{LONG}]"
    for n, kind in enumerate(kinds):
        body = {
            "If": f"""v{n + 1} = If(c) <then_branch = t () => ({row} v{n}) {{ {body} }},
                else_branch = e () => ({row} other{n}) {{ other{n} = Neg(x) }}>""",
            "Loop": f"""trips{n} = Constant<value = int64 {{2}}>()
                v{n + 1} = Loop(trips{n}, c, x) <body = b (int64 i{n}, bool go{n}, {row} s{n})
                => (bool on{n}, {row} v{n}) {{ on{n} = Identity(go{n}) {body} }}>""",
            "Scan": f"""steps{n} = Constant<value = float[2,1] {{0, 0}}>()
                v{n + 1} = Scan(x, steps{n}) <num_scan_inputs = 1,
                body = b ({row} s{n}, float[1] step{n}) => ({row} v{n}) {{ {body} }}>""",
        }[kind]
    text = f"g ({row} x, bool c) => ({row} y) {{ {body} y = Identity(v{len(kinds)}) }}"
    x = np.arange(LONG, dtype=np.float32)
    return nets.parse(text), {"x": x, "c": np.array(True)}, 3 * x


def only_nested_ifs():
    """With nothing to optimise around it, onnxruntime saves the inner constant twice."""
    text = """g (float[1] x, bool c) => (float[1] y) {
        y = If(c) <else_branch = e () => (float[1] a) { a = Abs(x) },
            then_branch = t () => (float[1] b) {
                b = If(c) <else_branch = e () => (float[1] p) { p = Neg(x) },
                    then_branch = t () => (float[1] q) {
                        five = Constant<value = float[1] {5}>()
                        q = Add(x, five) }> }> }"""
    return nets.parse(text), {"x": floats(2), "c": np.array(True)}, [7]


def wide_join(op):
    names = [f"p{n}" for n in range(WIDE)]
    parts = " ".join(f"{name} = Add(x, w{n % 2})" for n, name in enumerate(names))
    expected = floats(1, 2).repeat(WIDE // 2).reshape(2, -1).T.ravel()
    expected = expected if op.startswith("Concat") else expected.sum(keepdims=True)
    text = f"g (float[1] x) => (float[{expected.size}] y) {{ {parts} y = {op}({','.join(names)}) }}"
    return nets.parse(text, w0=floats(0), w1=floats(1)), {"x": floats(1)}, expected


def wide_split():
    names = [f"p{n}" for n in range(WIDE)]
    text = f"""g (float[{WIDE}] x) => (float[{WIDE}] y) {{
        {",".join(names)} = Split(x, sizes)
        y = Concat<axis=0>({",".join(reversed(names))}) }}"""
    x = np.arange(WIDE, dtype=np.float32)
    return nets.parse(text, sizes=np.ones(WIDE, np.int64)), {"x": x}, x[::-1]


def many_inputs():
    feed = {f"x{n}": floats(n) for n in range(WIDE)}
    inputs = ",".join(f"float[1] {name}" for name in feed)
    text = f"g ({inputs}) => (float[{WIDE}] y) {{ y = Concat<axis=0>({','.join(feed)}) }}"
    return nets.parse(text), feed, np.arange(WIDE)


def local_functions():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "mine": 1]>
        g (float[2] x) => (float[2] y) { a = mine.Outer(x) y = mine.Outer(a) }
        <domain: "mine", opset_import: ["": 17, "mine": 1]>
        Outer (p) => (q) { r = mine.Triple(p) q = Add(r, p) }
        <domain: "mine", opset_import: ["": 17]>
        Triple (p) => (q) { k = Constant<value = float {3}>() q = Mul(p, k) }""")
    return model, {"x": floats(1, 2)}, [16, 32]


def sparse_weights():
    model = nets.parse(f"g (float[{LONG}] x) => (float[{LONG}] y) {{ y = Add(x, w) }}")
    values, places = numpy_helper.from_array(floats(5, 7), "w"), np.array([1, 300])
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(places), [LONG])
    model.graph.sparse_initializer.append(sparse)
    expected = np.ones(LONG)
    expected[places] = 6, 8
    return model, {"x": np.ones(LONG, np.float32)}, expected


def constant_output():
    weight = np.arange(LONG, dtype=np.float32)
    text = f"g (float[1] x) => (float[{LONG}] y, float[1] z) {{ z = Neg(x) }}"
    return nets.parse(text, y=weight), {"x": floats(1)}, weight


def pixel_unshuffle():
    text = """g (float[1,2,2,2] x) => (float[1,1,1,1] y) {
        s = SpaceToDepth<blocksize=2, mode="CRD">(x)
        y = Conv(s, w) }"""
    x = np.arange(8, dtype=np.float32)
    model = nets.parse(text, opset=28, ir=13, w=x.reshape(1, 8, 1, 1))
    return model, {"x": x.reshape(1, 2, 2, 2)}, [[[[x @ x]]]]


def blank_band():
    """A convolution's zeros must be exact: the root of a slightly negative sum is NaN."""
    text = """g (float[1,64,14,3] x) => (float[1,64,12,1] y) { e = Conv(x, w) y = Sqrt(e) }"""
    x = np.zeros((1, 64, 14, 3), np.float32)
    x[:, :, 6] = 3
    expected = np.zeros((1, 64, 12, 1))
    expected[:, :, 4:7] = 24
    return nets.parse(text, w=np.ones((64, 64, 3, 3), np.float32)), {"x": x}, expected


def shared_8_bit_constant(kind=np.int8):
    text = """g (float[3] x) => (float[3] y) {
        c = DequantizeLinear(q, scale, zero)
        a = Add(x, c)
        y = Mul(a, c) }"""
    weights = {"q": np.array([127, 2, 100], kind), "zero": np.array(0, kind)}
    model = nets.parse(text, scale=np.array(2, np.float32), **weights)
    return model, {"x": floats(1, 1, 1)}, [255 * 254, 5 * 4, 201 * 200]


CASES = {
    "If in If": lambda: nested("If", "If"),
    "If in Loop": lambda: nested("If", "Loop"),
    "only If in If": only_nested_ifs,
    "Loop in Scan": lambda: nested("Loop", "Scan"),
    "Scan in Loop in If": lambda: nested("Scan", "Loop", "If"),
    "wide Concat": lambda: wide_join("Concat<axis=0>"),
    "wide Sum": lambda: wide_join("Sum"),
    "wide Split": wide_split,
    "many inputs": many_inputs,
    "local functions": local_functions,
    "sparse weights": sparse_weights,
    "constant output": constant_output,
    "pixel unshuffle": pixel_unshuffle,
    "blank band": blank_band,
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def run(tmp_path):
    """Check an engine's answer to a case, and return the engine's plan."""

    def check(case, devices="FP32:CPU", **settings):
        model, feed, expected = case
        onnx.save(model, tmp_path / "m.onnx")
        with evo.Engine(tmp_path / "m.onnx", devices, **settings) as engine:
            np.testing.assert_array_equal(engine.infer(feed).outputs["y"], expected)
            return engine.plan

    return check


@pytest.mark.parametrize("devices", ["FP32:CPU", "FP16:CPU", "FP32:GPU"])
@pytest.mark.parametrize("name", CASES)
def test_an_unusual_graph_gives_the_right_answer(run, name, devices):
    run(CASES[name](), devices)


@pytest.mark.parametrize("name", CASES)
def test_an_unusual_graph_can_be_folded(tmp_path, name):
    model, feed, expected = CASES[name]()
    onnx.save(model, tmp_path / "m.onnx")
    session = ort.InferenceSession(
        fold_constants(open_model(tmp_path / "m.onnx")).SerializeToString()
    )
    np.testing.assert_array_equal(session.run(["y"], feed)[0], expected)


@pytest.mark.parametrize("name", CASES)
def test_only_nested_bodies_need_the_source_graph(run, name):
    notes = run(CASES[name](), backend="onnxruntime").devices[0].notes
    assert len(notes) == (" in " in name)


@pytest.mark.parametrize("saturates", [False, True])
@pytest.mark.parametrize("kind", [np.int8, np.uint8])
def test_nodes_may_share_an_8_bit_constant(run, monkeypatch, kind, saturates):
    monkeypatch.setattr("evo.backends.onnxruntime.graph_cache.saturates_8_bit", lambda: saturates)
    run(shared_8_bit_constant(kind), "I8:CPU")


def fail(*arguments):
    raise RuntimeError("out of order")


@pytest.mark.parametrize("devices", ["FP32:CPU", "FP16:CPU"])
@pytest.mark.parametrize(
    "step",
    [
        "evo.graph.passes.clean.clean",
        "evo.graph.onnx_files.save",
        "evo.backends.onnxruntime.optimiser.cpu_session",
        "evo.backends.onnxruntime.optimiser.check_loads",
    ],
)
def test_a_step_that_fails_leaves_the_source_graph(run, monkeypatch, step, devices):
    monkeypatch.setattr(step, fail)
    note = "The source graph is used, because optimising it failed. The error was: out of order."
    for _ in "built", "cached":
        plan = run(local_functions(), devices, backend="onnxruntime")
        assert plan.devices[0].notes[0] == note
        assert f"CPU: {note}" in str(plan).splitlines()
        monkeypatch.setattr("evo.backends.onnxruntime.graph_cache._build", fail)


@pytest.mark.parametrize(
    "step", ["evo.graph.passes.clean.clean", "evo.backends.onnxruntime.optimiser.optimise"]
)
def test_folding_that_fails_leaves_a_graph_that_runs(double, monkeypatch, step):
    monkeypatch.setattr(step, fail)
    session = ort.InferenceSession(fold_constants(open_model(double)).SerializeToString())
    assert session.run(None, {"x": floats(4)})[0] == 8


def test_the_source_graph_outlives_its_files(tmp_path):
    model, feed, expected = nested("If", "If")
    model.graph.initializer.append(numpy_helper.from_array(feed.pop("x"), "x"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.weights")
    runner = CpuRunner(open_model(tmp_path / "m.onnx"), "FP32")
    (tmp_path / "m.onnx").unlink(), (tmp_path / "m.weights").unlink()
    np.testing.assert_array_equal(runner.call(feed, 2, 30).run()["y"], expected)


def test_a_function_may_keep_a_constant_in_external_data(run, tmp_path):
    model, feed, expected = local_functions()
    three = model.functions[1].node[0].attribute[0].t
    three.CopyFrom(numpy_helper.from_array(np.array(3, np.float32)))
    (tmp_path / "three").write_bytes(three.raw_data)
    onnx.external_data_helper.set_external_data(three, "three")
    three.ClearField("raw_data")
    run((model, feed, expected))


def test_saving_ignores_the_working_folder(tmp_path, monkeypatch):
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    names = ["model.onnx", "model.onnx.data", "source.onnx.data", "weights"]
    for name in names:
        (working / name).write_text("mine")
    model, feed, expected = constant_output()
    onnx.save(model, tmp_path / "m.onnx")
    opened = open_model(tmp_path / "m.onnx")
    for path in export_portable(opened, Arithmetic()), optimise_model(opened, Arithmetic()).path:
        np.testing.assert_array_equal(ort.InferenceSession(path).run(["y"], feed)[0], expected)
    assert {x.name: x.read_text() for x in working.iterdir()} == dict.fromkeys(names, "mine")

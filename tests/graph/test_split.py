import numpy as np
import onnx
import pytest

import evo
from evo.graph import split
from tests import nets
from tests.backends.test_conformance import MODELS
from tests.fakes import submit, until
from tests.marks import slow
from tests.nets import floats

PROFILE = 'name = "{}"\nformats = ["FP32", "I8"]\nclock_mhz = 1e6\nmacs_per_cycle.default = 100\n'


@pytest.fixture
def runtime(tmp_path):
    lacking = 'unsupported = ["MaxPool", "Concat", "Sigmoid", "Tanh", "Reshape"]'
    (tmp_path / "a.toml").write_text(PROFILE.format("PARTIAL") + lacking)
    (tmp_path / "b.toml").write_text(PROFILE.format("WHOLE"))
    return evo.Runtime(profiles=[tmp_path / "a.toml", tmp_path / "b.toml"])


def outputs(model, devices, x, **settings):
    with evo.Engine(model, devices, **settings) as engine:
        return engine.infer(x).outputs, engine.plan


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=2e-5 * abs(value).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "onnxruntime") for name in ("mnist", "rfb320", "yolox_nano", "yunet")),
        slow("rfb320", "auto"),
    ],
)
def test_a_split_model_equals_the_whole(data, runtime, request, name, backend):
    if backend != "auto":
        request.getfixturevalue("no_compiling")
    path, (shape, scale) = data / f"models/{name}.onnx", MODELS[name]
    x = abs(nets.noise(*shape, scale=scale))
    expected, _ = outputs(path, "FP32:CPU", x)
    found, plan = outputs(path, "FP32:PARTIAL", x, runtime=runtime)
    assert plan.devices[0].fallbacks
    assert_same(found, expected)
    first, *others = [n.output[0] for n in onnx.load(path).graph.node if n.op_type == "Conv"]
    cuts = [first, others[len(others) // 2]]
    found, _ = outputs(path, "FP32:WHOLE,CPU,PARTIAL", x, split_at=cuts, runtime=runtime)
    assert_same(found, expected)


@pytest.mark.filterwarnings("ignore::evo.EvoWarning")
def test_a_quantised_model_is_cut_between_its_integers(tmp_path, runtime):
    model, [x, *frames] = nets.convnet(tmp_path / "net.onnx"), nets.feeds(9, 1, 3, 32, 32)
    expected, _ = outputs(model, "I8:CPU", x, calibration=frames)
    for devices, cuts in ("I8:PARTIAL", None), *(("I8:WHOLE,EVE", [cut]) for cut in "acd"):
        found, _ = outputs(model, devices, x, calibration=frames, split_at=cuts, runtime=runtime)
        assert_same(found, expected)


def test_branches_make_as_few_pieces_as_possible():
    text = """g (float[n] x) => (float[n] y) {
        a = Relu(x)  b = Sin(a)  c = Relu(b)
        d = Relu(x)  e = Sin(d)  f = Sin(x)  y = Sum(c, e, f) }"""
    graph = nets.parse(text).graph
    pieces = split.around(graph, {1, 4, 5}, {0, 2, 3, 6})
    assert [(p.nodes, p.apart) for p in pieces] == [
        ((0, 3), False),
        ((1, 4, 5), True),
        ((2, 6), False),
    ]
    assert [p.apart for p in split.around(graph, {0, 3, 5}, {1, 2, 4, 6})] == [True, False]


def test_early_outputs_inputs_constants_and_bodies_cross_a_cut(tmp_path):
    text = """g (float[n] x, bool flag) => (float[1] k, float[n] a, float[n] y) {
        k = Constant<value = float[1] {3}>()
        a = Mul(x, k)
        b = Neg(a)
        y = If(flag) <then_branch = t () => (float[n] p) { p = Sum(a, b, x, k) },
                      else_branch = e () => (float[n] q) { q = Neg(b) }> }"""
    model, x = nets.save(tmp_path / "m.onnx", text), {"x": floats(1, 2), "flag": np.array(True)}
    found, _ = outputs(model, "FP32:GPU,CPU,GPU.1", x, split_at=["a", "b"])
    assert {n: v.tolist() for n, v in found.items()} == {"k": [3], "a": [3, 6], "y": [4, 5]}


@pytest.mark.parametrize(
    ("devices", "cuts", "message"),
    [
        ("FP32:GPU,CPU", ["cc"], "unknown tensor 'cc'; did you mean 'c'"),
        ("FP32:GPU,CPU", ["y"], "No layer comes after 'y'"),
        ("FP32:GPU,CPU,GPU.1", ["e", "c"], "must follow the graph's order"),
        ("FP32:CPU", ["c"], "makes 2 groups of layers, but the descriptor lists 1 device"),
        ("FP32:GPU,CPU", [3], "list of tensors' names"),
    ],
)
def test_bad_cuts(tmp_path, devices, cuts, message):
    with pytest.raises(evo.ConfigError, match=message):
        evo.Engine(nets.convnet(tmp_path / "net.onnx"), devices, split_at=cuts)


@pytest.fixture
def chain(rig, tmp_path):
    """The fake GPU and then the fake CPU. Each doubles, and names its result as a group would."""
    rig.model = nets.save(
        tmp_path / "m.onnx", "g (float[n] x) => (float[n] y) { a = Add(x, x)  y = Add(a, a) }"
    )
    rig.gpu.outputs, rig.cpu.outputs = {"x": "a"}, {"x": "y", "a": "y"}
    return rig.engine("FP32:GPU,CPU", split_at=["a"])


def test_one_frame_is_in_the_second_group_while_the_next_is_in_the_first(rig, chain):
    first, _ = submit(chain, 1, 5)
    rig.gpu.next().finish()
    until(lambda: (rig.gpu.running, rig.cpu.running) == ([5], [2]))
    rig.cpu.next().finish()
    result = first.result()
    assert (result.outputs["y"], result.device, result.simulated) == (4, "GPU,CPU", True)


def test_waiting_for_the_first_device_holds_no_stream_of_the_second(rig, chain):
    other = rig.engine(run_mode="throughput")
    submit(other, 11), submit(chain, 1, 2), submit(other, 12, 13)
    assert (rig.gpu.running, rig.cpu.running) == ([1], [11, 12, 13])


def test_a_failed_group_fails_that_frame_alone_and_cancel_spares_those_begun(rig, chain):
    first, second, third = submit(chain, 1, 2, 3)
    rig.gpu.next().fail()
    assert "GPU (simulated): unplugged." in str(first.exception())
    begun = rig.gpu.next()
    chain._core.runtime.scheduler.cancel(chain._core.queue, running=False)
    begun.finish()
    rig.cpu.next().finish()
    assert second.result().outputs["y"] == 8
    until(third.cancelled)


def test_a_cut_that_no_output_needs_is_refused(tmp_path):
    text = "g (float[n] x) => (float[n] y) { dead = Neg(x)  y = Abs(x) }"
    with pytest.raises(evo.ConfigError, match="no output needs"):
        evo.Engine(nets.save(tmp_path / "m.onnx", text), "FP32:GPU,CPU", split_at=["dead"])


def test_onnxruntimes_own_operators_may_come_before_a_cut(tmp_path):
    text = "g (float[n] x) => (float[n] y) { a = com.microsoft.Gelu(x)  b = Neg(a)  y = Sin(b) }"
    model = nets.parse(text)
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, tmp_path / "m.onnx")
    found, _ = outputs(tmp_path / "m.onnx", "FP16:MYRIAD", floats(9))
    assert found["y"] == pytest.approx(np.sin(-9))

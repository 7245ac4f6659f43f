"""What is compiled whole, what a failed check costs, and the frames that the code gives up on."""

import numpy as np
import onnx
import pytest

import evo
from evo.backends.native import build, model_check, region_check
from evo.backends.native.runner import NativeRunner
from evo.compiler.kernels import functions
from evo.compiler.runtime import helpers
from evo.models.model import open_model
from tests import nets
from tests.compiler.harness import assert_close, reference

X = nets.noise(1, 3, 48, 48)
HEAD = """scores = ReduceMax<axes=[2], keepdims=0>(rows) best, places = TopK(scores, k)
    y = Gather<axis=1>(rows, places)"""


@pytest.fixture
def load(tmp_path):
    """Compiles in this process, so that a test can change the compiler."""

    def load(path, format="FP32"):
        (folder := tmp_path / "compiled").mkdir()
        model = open_model(path)
        return NativeRunner(
            model, format, build.compile_model(model, format, folder, lambda _: None)
        )

    yield load
    helpers.dismiss_idle()


def assert_right(runner, path, feed, tolerance=1e-4):
    assert_close(runner.call(feed, 1, 30).run(), reference(onnx.load(path), feed), tolerance)


def test_a_head_that_ranks_near_ties_is_part_of_the_one_program(tmp_path, load):
    runner = load(path := nets.detector(tmp_path / "m.onnx", tail=HEAD, k=np.array([576])))
    assert (len(runner.stages), runner.notes[1:]) == (1, ())
    found = runner.call({"x": X}, 1, 30).run()["y"].max(axis=-1)
    assert_close({"y": found}, {"y": reference(onnx.load(path), {"x": X})["y"].max(axis=-1)})


@pytest.mark.slow
def test_wrong_code_costs_only_the_node_at_fault(tmp_path, load, monkeypatch):
    monkeypatch.setitem(functions.FUNCTIONS, "tanh", functions.FUNCTIONS["erf"])
    tail = "g = Conv<pads=[1,1,1,1]>(d, w2) t = Tanh(g) h = Conv<pads=[1,1,1,1]>(t, w2) y = Neg(h)"
    runner = load(path := nets.detector(tmp_path / "m.onnx", tail=tail))
    assert runner.compiled_share > 0.99
    assert runner.notes[1].startswith("onnxruntime runs 1 node (Tanh): the compiled code failed")
    assert_right(runner, path, {"x": X})


def test_a_fault_in_fusing_costs_only_the_fusion(tmp_path, load, monkeypatch):
    monkeypatch.setitem(functions.FUNCTIONS, "silu", functions.FUNCTIONS["sigmoid"])
    runner = load(path := nets.detector(tmp_path / "m.onnx"))
    assert runner.compiled_share == 1
    assert_right(runner, path, {"x": X})


def test_a_fault_after_a_decision_is_seen(tmp_path, load, monkeypatch):
    monkeypatch.setitem(functions.FUNCTIONS, "tanh", functions.FUNCTIONS["erf"])
    tail = "best, places = TopK<axis=1>(rows, k) y = Tanh(best)"
    runner = load(path := nets.detector(tmp_path / "m.onnx", tail=tail, k=np.array([5])))
    assert "1 node (Tanh)" in runner.notes[1]
    assert_right(runner, path, {"x": X})


@pytest.mark.parametrize(
    "tail",
    [
        "twice = Add(rows, rows) y = Div(one, twice)",
        "sum = Add(rows, one) near = Sub(sum, one) error = Sub(near, rows) y = Div(one, error)",
        """t = Tanh(rows) r = Add(rows, rows) u = Sigmoid(r) v = Add(u, u) w = Sub(v, one)
           error = Sub(t, w) y = Mul(error, million)""",
        """m = GlobalAveragePool(d) flat_image = Expand(m, sides) g = Conv(flat_image, w2)
           y = InstanceNormalization<epsilon=1e-12>(g, ones, ones)""",
    ],
)
def test_right_code_passes_though_it_magnifies_rounding(tmp_path, load, tail):
    constants = {"one": np.array(1, "f"), "million": np.array(1e6, "f"), "ones": np.ones(32, "f")}
    sides = np.array([1, 32, 24, 24])
    runner = load(nets.detector(tmp_path / "m.onnx", tail=tail, sides=sides, **constants))
    assert (runner.compiled_share, runner.notes[1:]) == (1, ())


def test_right_code_passes_though_rounded_weights_change_its_output(tmp_path, load):
    text = """g (float[1,3,48,48] x) => (float[1,32,46,46] y) {
        a = Conv(x, w) b = Conv(x, near) y = Sub(a, b) }"""
    w = nets.noise(32, 3, 3, 3)
    path = nets.save(tmp_path / "m.onnx", text, w=w, near=w * np.float32(1.001))
    assert load(path, "FP16").compiled_share == 1


def test_right_code_passes_where_the_optimiser_misreads_a_bias(tmp_path, load, monkeypatch):
    """onnxruntime takes a bias's scale to be the product of the other two, whatever it is."""
    monkeypatch.setattr(model_check, "saturates_8_bit", lambda: True)
    text = """g (float[64,256] x) => (float[64,256] y) {
        xq = QuantizeLinear(x, step, zero) xd = DequantizeLinear(xq, step, zero)
        wd = DequantizeLinear(w, small, none) bd = DequantizeLinear(b, step)
        sum = Gemm<beta=1.0>(xd, wd, bd)
        yq = QuantizeLinear(sum, step, zero) y = DequantizeLinear(yq, step, zero) }"""
    constants = {"step": np.array(0.05, "f"), "small": np.array(0.003, "f")}
    constants |= {"zero": np.array(128, "u1"), "w": nets.noise(256, 256, scale=10).astype("i1")}
    constants |= {"none": np.array(0, "i1"), "b": np.full(256, 40, "i4")}
    path = nets.save(tmp_path / "m.onnx", text, **constants)
    runner = load(path, "I8")
    assert runner.compiled_share == 1
    found = runner.call({"x": np.zeros((64, 256), "f")}, 1, 30).run()
    np.testing.assert_allclose(found["y"], 40 * 0.05, rtol=1e-5)


def test_a_node_on_which_onnxruntime_differs_from_itself_costs_nothing(tmp_path, load):
    text = """g (float[1,32,400,1] x) => (float[1,32,201,1] y) {
        p = AveragePool<kernel_shape=[7,3], strides=[2,4], pads=[4,0,4,1], count_include_pad=1>(x)
        y = Conv<pads=[1,1,1,1]>(p, w) }"""
    path = nets.save(tmp_path / "m.onnx", text, w=nets.noise(32, 32, 3, 3))
    assert load(path).compiled_share > 0.99


def test_a_plain_network_is_checked_once_and_against_its_file(tmp_path, load, monkeypatch):
    monkeypatch.setattr(region_check, "open_reference", None)
    assert load(nets.detector(tmp_path / "m.onnx")).compiled_share == 1


def test_nodes_whose_integers_are_always_too_large_are_left(tmp_path, load):
    tail = "wide = Mul(rows, k) whole = Cast<to=7>(wide) y = Cast<to=1>(whole)"
    runner = load(path := nets.detector(tmp_path / "m.onnx", tail=tail, k=np.array(1e12, "f")))
    assert runner.compiled_share > 0.99
    assert "2 nodes (Cast)" in runner.notes[1]
    assert_right(runner, path, {"x": X})


def test_onnxruntime_answers_or_refuses_what_the_code_gives_up_on(tmp_path, load):
    text = """g (int64[2] n) => (float[2,4] y, int64[2] big) {
        rest = Mod<fmod=1>(n, ten) y = Gather(table, rest) big = Mul(n, n) }"""
    runner = load(
        path := nets.save(tmp_path / "m.onnx", text, table=X[0, 0, :5, :4], ten=np.array(10))
    )
    assert runner.compiled_share == 1
    assert runner.call({"n": np.array([-3, 2**30])}, 1, 30).run()["big"].tolist() == [9, 2**60]
    with pytest.raises(evo.FrameError, match="out of data bounds"):
        runner.call({"n": np.array([0, 5])}, 1, 30).run()
    assert_right(runner, path, {"n": np.array([-5, 14])}, tolerance=0)


def test_a_float16_graph_is_computed_in_fp32(tmp_path, load):
    text = """g (float16[1,3,48,48] x) => (float16[1,32,46,46] c, float16[1,32,46,46] y) {
        c = Conv(x, w) big = Mul(c, gain) square = Mul(big, big) root = Sqrt(square)
        y = Div(root, gain) }"""
    weights = {"w": nets.noise(32, 3, 3, 3).astype("e"), "gain": np.array(1000, "e")}
    runner, feed = (
        load(path := nets.save(tmp_path / "m.onnx", text, **weights)),
        {"x": X.astype("e")},
    )
    assert (runner.compiled_share, len(runner.stages)) == (1, 1)
    assert_right(runner, path, feed, tolerance=2e-3)
    found = runner.call(feed, 1, 30).run()
    np.testing.assert_array_equal(found["y"], abs(found["c"]), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "format"), [("deimv2_atto", "FP32"), ("yolov5n_half", "FP32"), ("yolo26n_int8", "I8")]
)
def test_a_real_detector_is_one_program(data, load, name, format):
    runner = load(data / f"models/{name}.onnx", format)
    assert (len(runner.stages), runner.compiled_share) == (1, 1)

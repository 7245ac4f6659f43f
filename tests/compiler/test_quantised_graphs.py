"""Files that onnxruntime's quantiser writes, in each of its forms, compile whole."""

import logging

import numpy as np
import onnx
import pytest

from evo.backends.onnxruntime.optimiser import optimise
from evo.backends.onnxruntime.options import Level
from evo.graph.passes.relax_quantisation import relax
from tests import nets
from tests.compiler.harness import lowered, reference, run_guarded
from tests.compiler.test_narrow import arithmetic_of, build
from tests.marks import slow

NET = """g (float[1,3,16,16] x) => (float[1,10] y) {
    a = Conv<pads=[1,1,1,1]>(x, w1, b1) r = Relu(a)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    c = Conv(p, w2) s = Sigmoid(c) m = Mul(c, s) l = LeakyRelu(m) sum = Add(l, p)
    j = Concat<axis=1>(sum, p) v = AveragePool<kernel_shape=[2,2]>(j) h = GlobalAveragePool(v)
    f = Flatten(h) n = MatMul(f, w3) o = Gemm<transB=1>(n, w4, b4) y = Softmax(o) }"""
FEEDS = [{"x": x} for x in nets.feeds(8, 1, 3, 16, 16)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    shapes = {"w1": (16, 3, 3, 3), "b1": (16,), "w2": (16, 16, 1, 1), "w3": (32, 12)}
    shapes |= {"w4": (10, 12), "b4": (10,)}
    weights = {
        name: nets.noise(*x, seed=n, scale=0.2) for n, (name, x) in enumerate(shapes.items())
    }
    return nets.save(tmp_path_factory.mktemp("quantised") / "float.onnx", NET, **weights)


def quantise(source, path, form, signed, per_channel):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(FEEDS)

        def get_next(self):
            return next(self.feeds, None)

    kind = quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            quantization.quantize_dynamic(source, path, per_channel=per_channel, weight_type=kind)
        else:
            settings = {"per_channel": per_channel, "activation_type": kind, "weight_type": kind}
            format = quantization.QuantFormat[form]
            quantization.quantize_static(source, path, Reader(), format, **settings)
    finally:
        logging.disable(logging.NOTSET)
    (folded := path.with_name("folded")).mkdir()
    optimise(onnx.load(path), folded / "model.onnx", Level.ORT_ENABLE_BASIC)
    return onnx.load(folded / "model.onnx")


@pytest.mark.usefixtures("always_narrow")
@pytest.mark.filterwarnings("ignore")  # the quantiser's own
@pytest.mark.parametrize(("signed", "per_channel"), [slow(False, False), (True, True)])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_the_compiled_model_stays_close_to_the_float_one(
    tmp_path, source, form, signed, per_channel
):
    model = quantise(source, tmp_path / "quantised.onnx", form, signed, per_channel)
    executable = build(model, tmp_path / "program")
    assert arithmetic_of(executable).count("I8") == (2 if form == "dynamic" else 4)
    for feed in FEEDS[:3]:
        found, expected = (
            run_guarded(executable, feed)["y"],
            reference(onnx.load(source), feed)["y"],
        )
        assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def test_integers_that_something_else_reads_are_still_made():
    text = """g (float[8] x, uint8[8] given) => (uint8[8] q, float[8] y, float[8] z) {
        q = QuantizeLinear(x, step, zero) y = DequantizeLinear(q, other, zero)
        z = DequantizeLinear(given, step, zero) }"""
    model = nets.parse(text, step=np.array(0.1, "f"), other=np.array(3, "f"), zero=np.array(9, "B"))
    feed = {"x": nets.noise(8), "given": np.arange(8, dtype="B") * 30}
    found, expected = reference(relax(model)[0], feed), reference(model, feed)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, 1e-6, strict=True)


def test_a_dynamic_scale_that_is_used_otherwise_is_left_alone():
    text = """g (float[2,4] x) => (float[2,3] y, float twice) {
        q, scale, zero = DynamicQuantizeLinear(x) sums = MatMulInteger(q, w, zero)
        wide = Cast<to=1>(sums) both = Mul(scale, step) y = Mul(wide, both) %s }"""
    constants = {"w": np.arange(12, dtype=np.int8).reshape(4, 3), "step": np.array(0.5, "f")}
    shared = nets.parse(text % "twice = Add(scale, scale)", **constants)
    assert relax(shared)[0].graph.node[0].op_type == "DynamicQuantizeLinear"
    alone = nets.parse(text % "twice = ReduceSum<keepdims=0>(x)", **constants)
    assert lowered(*relax(alone)).outputs["y"].shape == (2, 3)


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-128), np.uint8(0), np.uint8(128)], ids=repr)
@pytest.mark.parametrize(
    "body",
    [
        "y = DequantizeLinear(q, step)",
        'r = com.microsoft.QLinearLeakyRelu<alpha=0.5>(q, step, zero, step, "") '
        "y = DequantizeLinear(r, step)",
        'r = com.microsoft.QLinearSigmoid(q, step, , fine, "") y = DequantizeLinear(r, fine)',
        "r = com.microsoft.QLinearAdd(q, step, zero, q, step, zero, step) "
        "y = DequantizeLinear(r, step)",
    ],
)
def test_a_zero_point_that_is_left_out_has_the_type_of_its_integers(body, zero):
    text = f"g (float[500] x) => (float[500] y) {{ q = QuantizeLinear(x, step, zero) {body} }}"
    steps = {"step": np.array(0.03, "f"), "fine": np.array(0.005, "f")}
    model, feed = nets.parse(text, zero=np.array(zero), **steps), {"x": nets.noise(500, scale=3)}
    model.opset_import.add(domain="com.microsoft", version=1)
    relaxed, _ = relax(model)
    assert not any(node.domain for node in relaxed.graph.node)
    np.testing.assert_allclose(
        reference(relaxed, feed)["y"], reference(model, feed)["y"], atol=0.05
    )

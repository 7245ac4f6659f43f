import numpy as np
import pytest

import evo
from evo.graph import onnx_files
from evo.graph.quantisation_faults import find_faults
from evo.models.model import open_model
from evo.models.quantisation_warning import warn_if_badly_quantised
from tests import nets
from tests.programs import python

ROUNDED = "q = QuantizeLinear(joined, step, zero)  y = DequantizeLinear(q, step, zero)"
FINE = "f = QuantizeLinear(x, fine, zero)  p = DequantizeLinear(f, fine, zero)"
JOINED = "joined = Concat<axis=0>(boxes, p)"
DAMAGED = {
    "sigmoid": f"p = Sigmoid(x) {JOINED} {ROUNDED}",
    "finer scale": f"{FINE} {JOINED} {ROUNDED}",
    "moved": f"""s = Softmax(x)  t = Transpose(s)  p = Flatten(t)
        c = Concat<axis=0>(boxes, p)  joined = Transpose(c) {ROUNDED}""",
    "product": f"a = Sigmoid(x)  b = Sigmoid(boxes)  p = Mul(a, b) {JOINED} {ROUNDED}",
    "used later": f"""p = Sigmoid(x) {JOINED} q = QuantizeLinear(joined, step, zero)
        d = DequantizeLinear(q, step, zero)  y = ReduceMax(d)""",
    "operators": """a = QuantizeLinear(x, step, zero)  b = QuantizeLinear(boxes, step, zero)
        p = com.microsoft.QLinearSigmoid(a, step, zero, fine, zero)
        q = com.microsoft.QLinearConcat<axis=0>(step, zero, b, step, zero, p, fine, zero)
        y = DequantizeLinear(q, step, zero)""",
    "constant node": f"""s = Constant<value_float=2.5>()  p = Sigmoid(x) {JOINED}
        q = QuantizeLinear(joined, s)  y = DequantizeLinear(q, s)""",
}
SOUND = {
    "joined in float": f"{FINE} y = Concat<axis=0>(boxes, p)",
    "inside the network": f"""{FINE} {JOINED} q = QuantizeLinear(joined, step, zero)
        d = DequantizeLinear(q, step, zero)  y = MatMul(d, x)""",
    "split again": f"""p = Sigmoid(x)  c = Concat<axis=0>(boxes, p)
        joined, rest = Split(c) {ROUNDED}""",
    "gate": f"p = Sigmoid(x)  joined = Mul(p, x) {ROUNDED}",
    "constant part": f"""f = QuantizeLinear(fine, fine, zero)  p = DequantizeLinear(f, fine, zero)
        {JOINED} {ROUNDED}""",
    "computed scale": f"""p = Sigmoid(x) {JOINED} q, s, z = DynamicQuantizeLinear(joined)
        y = DequantizeLinear(q, s, z)""",
}


def save(folder, body, step=2.5, dtype="uint8"):
    text = f"g (float[2,2] x, float[2,2] boxes) => (float[n,m] y) {{ {body} }}"
    scales = {"step": np.array(step, np.float32), "fine": np.array(1 / 255, np.float32)}
    return nets.save(folder / "m.onnx", text, zero=np.array(0, dtype), **scales)


def faults(path):
    return find_faults(onnx_files.load(path).graph)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("case", DAMAGED)
def test_a_narrow_range_on_a_coarse_scale_is_found(tmp_path, case, dtype):
    [(output, fault)] = faults(save(tmp_path, DAMAGED[case], dtype=dtype)).items()
    assert (output, fault.step, fault.width) == ("y", 2.5, pytest.approx(1))


@pytest.mark.parametrize("case", sorted(DAMAGED.keys() - {"constant node"}))
def test_a_scale_that_leaves_enough_levels_is_no_fault(tmp_path, case):
    assert faults(save(tmp_path, DAMAGED[case], step=0.03)) == {}


@pytest.mark.parametrize("case", SOUND)
def test_no_false_alarm(tmp_path, case):
    assert faults(save(tmp_path, SOUND[case])) == {}


@pytest.mark.parametrize(
    ("step", "outcome"), [(2.5, "all round to the same number"), (0.25, "keep only 5 levels")]
)
def test_the_warning_names_the_output_the_cause_and_the_fix(tmp_path, step, outcome):
    with pytest.warns(evo.EvoWarning) as caught:
        warn_if_badly_quantised(open_model(save(tmp_path, DAMAGED["sigmoid"], step)))
    assert [str(each.message) for each in caught] == [
        "m.onnx is badly quantised. In its output 'y', the values from the Sigmoid 'p' span 1 but "
        f"share a scale with much larger ones, in steps of {step}, so they {outcome}. Quantise the "
        "float model again with `evo convert`, or leave the nodes that join these values in float."
    ]


def test_the_finding_is_added_to_a_filled_cache_and_read_back_without_onnx(tmp_path):
    path = save(tmp_path, DAMAGED["sigmoid"], step=3)
    open_model(path)
    program = f"""
        import pathlib, sys, warnings
        from evo.models.model import open_model
        from evo.models.quantisation_warning import warn_if_badly_quantised
        with warnings.catch_warnings(record=True, action="always") as caught:
            warn_if_badly_quantised(open_model(pathlib.Path({str(path)!r})))
        print(len(caught), "onnx" in sys.modules)
    """
    assert [python(program), python(program)] == ["1 True\n", "1 False\n"]


def test_published_files(data):
    with pytest.warns(evo.EvoWarning, match=r"'output0'.* the Sigmoid .* same number"):
        warn_if_badly_quantised(open_model(data / "models/dead_scores_int8.onnx"))
    warn_if_badly_quantised(open_model(data / "models/yolo26n_int8.onnx"))

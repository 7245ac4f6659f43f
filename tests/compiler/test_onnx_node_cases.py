"""ONNX's own test cases for each operator that has a rule."""

import re
import warnings
from collections import defaultdict

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from evo.compiler.errors import OutOfRangeError, UnsupportedError
from evo.compiler.lowering import NEWEST_OPSET, RULES
from evo.graph import graphs
from evo.graph.passes import clean
from tests.compiler.harness import compiled, run_guarded

# Operators whose inputs are all tensors. The others get theirs, after the first, as constants.
VARIADIC = {
    *("Add", "And", "Concat", "Div", "Einsum", "Equal", "Gather", "GatherElements", "GatherND"),
    *("Greater", "GridSample", "Less", "MatMul", "Max", "Min", "Mod", "Mul", "Sub", "Sum", "Where"),
}
# How many of each operator's cases compile, in onnx 1.24. The others must be declined.
COUNTS = """
Abs:1 Add:6 And:8 ArgMax:16 ArgMin:16 Attention:64
AveragePool:16 BatchNormalization:2 Cast:4 Ceil:2 Clip:12
Concat:12 Conv:6 ConvTranspose:9 Cos:2 CumSum:9 DepthToSpace:2 Div:8 Einsum:5 Elu:3 Equal:6
Erf:1 Exp:2 Expand:2 Flatten:9 Floor:2 Gather:4 GatherElements:3 GatherND:4 Gelu:4 Gemm:11
GlobalAveragePool:2 GlobalMaxPool:3 Greater:6 GreaterOrEqual:6 GridSample:10
GroupNormalization:2 HardSigmoid:3 HardSwish:1 Identity:1 InstanceNormalization:2 IsInf:4
IsNaN:2 LayerNormalization:19 LeakyRelu:3 Less:6 LessOrEqual:6 Log:2 LogSoftmax:16
LpNormalization:7 MatMul:7 Max:12 MaxPool:12 Min:12 Mish:1 Mod:8 Mul:7 Neg:2 Not:3 Or:8 PRelu:2
Pad:9 Pow:1 RMSNormalization:19 Reciprocal:2 ReduceL1:8 ReduceL2:8 ReduceMax:9 ReduceMean:8
ReduceMin:9 ReduceSum:8 ReduceSumSquare:8 Relu:1 Reshape:9 Resize:27 Round:1 ScatterND:1 Selu:3
Sigmoid:2 Sign:1 Sin:2 Slice:7 Softmax:7 Softplus:2 SpaceToDepth:4 Split:14 Sqrt:2 Squeeze:2
Sub:7 Sum:3 Tanh:2 Tile:2 TopK:6 Transpose:7 Trilu:16 Unsqueeze:7 Upsample:1 Where:2 Xor:8
"""
COMPILED = {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", COUNTS)}


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case import node

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        every = node.collect_testcases()
    by_operator = defaultdict(list)
    for case in every:
        if len(case.model.graph.node) == 1 and not case.name.endswith("_expanded"):
            by_operator[case.model.graph.node[0].op_type].append(case)
    return by_operator


def as_array(value):
    """Doubles become floats, since some operators have hardly any other cases."""
    value = numpy_helper.to_array(value) if isinstance(value, TensorProto) else value
    return value.astype(np.float32) if getattr(value, "dtype", "") == "float64" else value


def as_model_and_feed(case, inputs):
    model = graphs.copy(case.model)
    for value in *model.graph.input, *model.graph.output:
        if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    arrays = dict(zip((value.name for value in model.graph.input), inputs, strict=True))
    if model.graph.node[0].op_type not in VARIADIC:
        for name in list(arrays)[1:]:
            model.graph.initializer.append(numpy_helper.from_array(arrays.pop(name), name))
    if model.graph.node[0].op_type == "LayerNormalization":  # its others are for training
        del model.graph.node[0].output[1:], model.graph.output[1:]
    for opset in model.opset_import:  # a later one has only allowed more, so far
        opset.version = min(opset.version, NEWEST_OPSET)
    return clean.clean(model), arrays


@pytest.mark.parametrize("operator", sorted(RULES))
@pytest.mark.slow
def test_each_case_is_right_or_declined(tmp_path, cases, operator):
    passed = []
    for case in cases[operator]:
        [(inputs, expected)] = case.data_sets
        inputs, expected = (list(map(as_array, values)) for values in (inputs, expected))
        if not all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *expected)):
            continue
        model, feed = as_model_and_feed(case, map(np.asarray, inputs))
        try:
            found = run_guarded(compiled(model, tmp_path / case.name), feed)
        except (UnsupportedError, OutOfRangeError):
            continue
        for output, values in zip(model.graph.output, expected, strict=False):
            np.testing.assert_allclose(
                found[output.name], values, case.rtol, 1e-6, err_msg=case.name, strict=True
            )
        passed.append(case.name)
    assert len(passed) >= COMPILED[operator] > 0

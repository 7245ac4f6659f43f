"""ONNX's own test cases for each operator that has a rule."""

import warnings
from collections import defaultdict

import numpy as np
import pytest
from onnx import numpy_helper

from evo.compiler.errors import UnsupportedError
from evo.compiler.lowering import NEWEST_OPSET, RULES
from evo.graph import graphs
from evo.graph.passes import clean
from tests.compiler.harness import compiled, run_guarded

# ONNX's cases for these are all of types or forms that are left to onnxruntime.
WITHOUT_A_CASE = {"Cast"}
# Operators whose inputs are all tensors. The others get theirs, after the first, as constants.
VARIADIC = {"Add", "Concat", "Div", "MatMul", "Max", "Min", "Mul", "Sub", "Sum"}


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


def as_model_and_feed(case, inputs):
    model = graphs.copy(case.model)
    arrays = dict(zip((value.name for value in model.graph.input), inputs, strict=True))
    if model.graph.node[0].op_type not in VARIADIC:
        for name in list(arrays)[1:]:
            model.graph.initializer.append(numpy_helper.from_array(arrays.pop(name), name))
    if model.graph.node[0].op_type == "LayerNormalization":  # its others are for training
        del model.graph.node[0].output[1:], model.graph.output[1:]
    for opset in model.opset_import:  # a later one has only allowed more, so far
        opset.version = min(opset.version, NEWEST_OPSET)
    return clean.clean(model), arrays


@pytest.mark.parametrize("operator", sorted(RULES.keys() - WITHOUT_A_CASE))
@pytest.mark.slow
def test_each_case_is_right_or_declined(tmp_path, cases, operator):
    passed = []
    for case in cases[operator]:
        [(inputs, expected)] = case.data_sets
        if not all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *expected)):
            continue
        model, feed = as_model_and_feed(case, map(np.asarray, inputs))
        try:
            executable = compiled(model, tmp_path / case.name)
        except UnsupportedError:
            continue
        found = run_guarded(executable, feed)
        for output, values in zip(model.graph.output, expected, strict=False):
            np.testing.assert_allclose(
                found[output.name], values, case.rtol, 1e-6, err_msg=case.name, strict=True
            )
        passed.append(case.name)
    assert passed

"""ONNX's own cases for each operator give the same answer or error through both classes."""

import warnings

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, numpy_helper

import evo
from evo.compiler.lowering import NEWEST_OPSET
from tests.integrations.dropin.sessions import (
    accelerator_of,
    assert_same,
    compile_for,
    outcome,
    usage_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compiling_here")]

PARTS = 8
RANDOM = ("bernoulli", "random", "training_dropout")


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case import node

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        every = node.collect_testcases()
    return [case for case in every if not any(x in case.name for x in ("_expanded", *RANDOM))]


def as_value(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def runs_compiled(case):
    """Compare the classes on a case, and return whether compiled code ran it."""
    for opset in case.model.opset_import:
        opset.version = min(opset.version, NEWEST_OPSET)
    model, options = case.model.SerializeToString(), ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    theirs = outcome(ort.InferenceSession, model, options)
    ours = outcome(evo.InferenceSession, model, options)
    if isinstance(theirs, tuple):
        assert ours == theirs
        return False
    names = [value.name for value in case.model.graph.input]
    feed = dict(zip(names, map(as_value, case.data_sets[0][0]), strict=True))
    expected, before = outcome(theirs.run, None, feed), usage_of(ours).compiled.count
    if isinstance(expected, list) and accelerator_of(ours):
        compile_for(ours, feed)
    is_half = any(value.type == "tensor(float16)" for value in theirs.get_outputs())
    assert_same(outcome(ours.run, None, feed), expected, 2e-3 if is_half else 1e-4)
    return usage_of(ours).compiled.count > before


@pytest.mark.parametrize("part", range(PARTS))
def test_both_classes_agree(cases, part):
    results = {case.name: outcome(runs_compiled, case) for case in cases[part::PARTS]}
    assert {name: x for name, x in results.items() if isinstance(x, tuple)} == {}
    assert sum(results.values()) >= 30

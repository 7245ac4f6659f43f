"""Random graphs give onnxruntime's outputs. Set EVO_TEST_SEEDS=2000 for a long run."""

import os

import numpy as np
import pytest

from tests.compiler.harness import LANE_COUNTS, assert_close, compiled, reference, run_guarded
from tests.compiler.random_decisions import DECIDING_STEPS
from tests.compiler.random_graphs import WELL_DEFINED_ON_NAN, RandomGraph, einsum, usual_conv
from tests.marks import seeds

SEEDS = int(os.environ.get("EVO_TEST_SEEDS", 30))


@pytest.fixture(autouse=True)
def share_every_step(monkeypatch):
    monkeypatch.setattr("evo.compiler.assembly._MIN_PIECE_MACS", 1)


@pytest.mark.parametrize("lanes", LANE_COUNTS)
@pytest.mark.parametrize("seed", seeds(SEEDS, quick=6))
def test_outputs_match_on_any_number_of_threads(tmp_path, lanes, seed):
    graph = RandomGraph([seed, lanes])
    executable = compiled(graph.model, tmp_path, lanes)
    alone = run_guarded(executable, graph.feed)
    assert_close(alone, reference(graph.model, graph.feed))
    shared = run_guarded(executable, graph.feed, threads=3, at_start=True)
    assert all(np.array_equal(shared[name], alone[name]) for name in alone)


@pytest.mark.parametrize("lanes", LANE_COUNTS)
@pytest.mark.parametrize("seed", seeds(SEEDS // 3, quick=2))
def test_nan_and_infinity_reach_the_same_outputs(tmp_path, lanes, seed):
    graph = RandomGraph([seed, lanes, 1], WELL_DEFINED_ON_NAN, length=3)
    executable, x = compiled(graph.model, tmp_path, lanes), graph.feed["x"].copy()
    x.flat[graph.random.integers(x.size, size=2)] = graph.picks(2, np.nan, np.inf, -np.inf)
    assert_close(run_guarded(executable, {"x": x}), reference(graph.model, {"x": x}))
    # Nothing of that frame is left for the next.
    assert_close(run_guarded(executable, graph.feed), reference(graph.model, graph.feed))


@pytest.mark.parametrize("step", [*DECIDING_STEPS, einsum])
@pytest.mark.parametrize("seed", seeds(SEEDS // 5, quick=1))
def test_each_step_that_indexes_matches_beside_convolutions(tmp_path, step, seed):
    graph = RandomGraph([seed, *step.__name__.encode()], [step, step, usual_conv], length=3)
    executable = compiled(graph.model, tmp_path, LANE_COUNTS[seed % len(LANE_COUNTS)])
    assert_close(run_guarded(executable, graph.feed, 3), reference(graph.model, graph.feed))

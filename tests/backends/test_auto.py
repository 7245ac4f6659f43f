"""Choosing the CPU's backend."""

import os

import numpy as np
import psutil
import pytest

import evo
from evo.backends import forking, isolation
from evo.backends.isolation import run_isolated
from evo.backends.selection import auto, auto_timing
from tests import nets


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return nets.detector(tmp_path_factory.mktemp("auto") / "detector.onnx", size=40)


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """Steers the trial, which then runs in this process, with an empty cache."""
    seconds = {"native": 1.0, "onnxruntime": 1.0, "openvino": 1.0}
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(isolation, "run_isolated", lambda _, f, *given: f(*given, lambda _: None))
    monkeypatch.setattr(
        auto_timing, "relative_times", lambda calls, *_: {x: seconds[x] for x in calls}
    )
    return seconds


def cpu_plan(model, **settings):
    with evo.Engine(model, **settings) as engine:
        return engine.plan.devices[0]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ((1, 0.96, 0.96), "native"),
        ((1, 0.9, 0.87), "onnxruntime"),
        ((1, 0.9, 0.8), "openvino"),
        ((1, 0.97, 0.94), "onnxruntime"),
    ],
)
def test_a_preferred_backend_loses_only_to_one_that_is_five_percent_ahead(seconds, expected):
    names = "native", "onnxruntime", "openvino"
    assert auto_timing.fastest(dict(zip(names, seconds, strict=True))) == expected


def test_the_choice_is_explained_and_kept(model, timings):
    timings["native"] = 1.5
    plan = cpu_plan(model)
    assert (plan.backend, plan.compiled_share) == ("onnxruntime", 0)
    assert plan.notes == (
        "Evo's own kernels are not used, because onnxruntime is 1.50x as fast here.",
    )
    timings["native"] = 0.5
    assert cpu_plan(model).backend == "onnxruntime"
    assert cpu_plan(model, backend="native").backend == "native"


def test_a_backend_with_other_outputs_is_not_chosen(model, timings, monkeypatch, openvino):
    timings["openvino"] = 0.1
    wrong = {"y": nets.noise(1, 400, 6)}
    monkeypatch.setattr("evo.backends.openvino.backend.OpenVinoRunner.infer", lambda *_: wrong)
    plan = cpu_plan(model)
    assert plan.backend == "native"
    assert "openvino was not timed: its output 'y' differs from onnxruntime's." in plan.notes


def test_openvino_is_not_chosen_if_an_input_may_hold_indices(
    tmp_path, timings, monkeypatch, openvino
):
    monkeypatch.setattr(auto, "_MIN_MACS", 0)
    timings["openvino"] = 0.1
    text = "g (int32[1] x) => (float[1] y) <float[2] table = {5, 6}> { y = Gather(table, x) }"
    with (
        evo.Engine(nets.save(tmp_path / "lookup.onnx", text)) as engine,
        pytest.raises(evo.FrameError, match="cannot run"),
    ):
        engine.infer(np.int32([7]))


def test_a_chosen_backend_that_cannot_start_gives_way(model, timings, monkeypatch, openvino):
    timings["openvino"] = 0.1
    assert cpu_plan(model).backend == "openvino"
    monkeypatch.setitem(forking._first_user, "OpenVINO", -1)  # as after a fork
    plan = cpu_plan(model, runtime=evo.Runtime())
    assert plan.backend == "onnxruntime" and "fork" in plan.notes[0]


def test_a_tiny_model_keeps_to_onnxruntime(colours):
    assert cpu_plan(colours).notes == (
        "Nothing is compiled, because the model is too small to gain.",
    )


def test_openvino_is_not_loaded_where_it_has_no_chance(model, timings, monkeypatch, openvino):
    timings["onnxruntime"] = 1.4
    monkeypatch.setattr(auto_timing, "_load_rivals", lambda *_: pytest.fail("It was loaded."))
    assert cpu_plan(model).backend == "native"


def process_id(progress):
    return os.getpid()


def test_one_child_serves_a_whole_block_and_is_replaced_if_it_dies():
    with isolation.one_child():
        first = run_isolated("Asking", process_id)
        assert run_isolated("Asking", process_id) == first
        with pytest.raises(evo.DeviceError):
            run_isolated("Dividing", chatty, 0)
        last = run_isolated("Asking", process_id)
    assert last != first and not psutil.pid_exists(last)


def chatty(value, progress):
    print("a library's noise")
    progress(0.5)
    return 1 / value


def test_a_child_gives_its_result_or_the_cause_of_its_end():
    assert run_isolated("Dividing", chatty, 4) == 0.25
    with pytest.raises(evo.DeviceError, match=r"^Dividing failed.*status 1\. ZeroDivisionError"):
        run_isolated("Dividing", chatty, 0)


def test_what_a_child_prints_as_it_starts_is_ignored(monkeypatch):
    program = f"print('Loading', end=''); {isolation._CHILD_PROGRAM}"
    monkeypatch.setattr(isolation, "_CHILD_PROGRAM", program)
    assert run_isolated("Dividing", chatty, 4) == 0.25


def test_a_child_that_never_answers_is_ended(monkeypatch):
    monkeypatch.setattr(isolation, "_CHILD_PROGRAM", "input()")
    monkeypatch.setattr(isolation, "_START_TIMEOUT_S", 0.1)
    with pytest.raises(evo.DeviceError):
        run_isolated("Dividing", chatty, 4)

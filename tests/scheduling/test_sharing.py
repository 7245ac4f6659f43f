"""Engines share one budget, take turns, and follow their dispatch policy."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import evo
from evo.scheduling import placement
from tests.fakes import HANG, submit, until
from tests.nets import floats


def test_a_second_instance_gets_the_gpu_while_the_first_is_on_the_cpu(rig):
    first, second = rig.engine("FP32:CPU,GPU"), rig.engine("FP32:CPU,GPU")
    with ThreadPoolExecutor() as pool:
        one = pool.submit(first.infer, floats(1))
        on_cpu = rig.cpu.next()
        two = pool.submit(second.infer, floats(2))
        rig.gpu.next().finish()
        assert two.result(HANG).device == "GPU"
        assert not one.done()
        on_cpu.finish()
        assert one.result(HANG).device == "CPU"


@pytest.mark.parametrize(
    ("policy", "expected"), [("round-robin", ["GPU.0", "CPU"] * 2), ("priority", ["GPU.0"] * 4)]
)
def test_the_cursor_is_shared_between_instances(rig, policy, expected):
    rig.cpu.flow(), rig.gpu.flow()
    engines = [rig.engine("FP32:GPU.0,CPU", dispatch=policy) for _ in range(2)]
    assert [engine.infer(floats(1)).device for engine in engines * 2] == expected


def test_priority_spills_over_and_binds_late(rig):
    submit(rig.engine("FP32:GPU,CPU", dispatch="priority"), 1, 2, 3)
    assert (rig.gpu.running, rig.cpu.running) == ([1], [2])
    rig.cpu.next().finish()
    assert rig.cpu.next().number == 3


def test_earliest_finish_risks_no_frame_on_a_slow_device(rig):
    engine = rig.engine("FP32:GPU,CPU", dispatch="earliest-finish")
    rig.cpu.flow()
    assert {result.device for result in engine.map([floats(1)] * 50)} == {"CPU"}
    assert rig.gpu.running == [0]


def test_earliest_finish_uses_a_second_device_once_it_is_measured(rig):
    engine = rig.engine("FP32:GPU,CPU", dispatch="earliest-finish")
    rig.gpu.flow()
    assert engine.infer(floats(1)).device == "GPU"
    rig.gpu.automatic = False
    rig.cpu.next().finish()
    until(lambda: not engine._core.bindings[1].probing)
    for binding in engine._core.bindings:
        binding.service_time = 100.0
    submit(engine, 2, 3)
    assert (rig.gpu.running, rig.cpu.running) == ([2], [3])


def test_all_instances_stay_within_one_budget(rig):
    engines = [rig.engine(run_mode="throughput:cpu_threads(3)") for _ in range(8)]
    for number, engine in enumerate(engines, 1):
        submit(engine, number)
    assert [(call.number, call.units) for call in rig.cpu.calls] == [(1, 1), (2, 1), (3, 1)]


def test_uneven_streams_use_the_whole_budget(rig):
    submit(rig.engine(run_mode="throughput:cpu_threads(7),streams(3)"), 1, 2, 3, 4)
    assert [call.units for call in rig.cpu.calls] == [3, 2, 2]


def test_engines_take_turns(rig):
    greedy, modest = rig.engine(), rig.engine()
    futures = submit(greedy, 1, 2, 3, 4) + submit(modest, 11, 12)
    rig.cpu.flow()
    assert all(future.result(HANG) for future in futures)
    assert [call.number for call in rig.cpu.calls] == [1, 2, 11, 3, 12, 4]


def test_narrow_streams_do_not_starve_a_wide_one(rig):
    narrow, wide = rig.engine(run_mode="throughput:cpu_threads(2)"), rig.engine()
    submit(narrow, 1, 2), submit(wide, 11), submit(narrow, 3, 4)
    rig.cpu.next().finish(), rig.cpu.next().finish()
    third = rig.cpu.next()
    assert (third.number, third.units, rig.cpu.running) == (11, 2, [11])


def test_a_frame_whose_devices_are_busy_holds_up_no_other(rig):
    submit(rig.engine("FP32:GPU"), 1, 2)
    rig.cpu.flow()
    assert rig.engine().infer(floats(3)).outputs["y"] == 6


def test_the_budget_follows_the_open_engines(rig):
    first = rig.engine(run_mode="latency:cpu_threads(4)")
    submit(first, 1, 2, 3)
    with pytest.warns(evo.EvoWarning, match="cpu_threads of 2 and 4, but they share one budget: 2"):
        second = rig.engine(run_mode="throughput:cpu_threads(2)")
    assert (first.plan.cpu_threads, first.plan.devices[0].units) == (2, (2,))
    assert rig.cpu.running == [1]
    rig.cpu.next().finish()
    narrowed = rig.cpu.next()
    second.close()
    narrowed.finish()
    assert (narrowed.units, rig.cpu.next().units, first.plan.cpu_threads) == (2, 4, 4)


def test_the_runtime_caps_the_budget(double, four_cores):
    runtime = evo.Runtime(cpu_threads=3)
    mode = "throughput:cpu_threads(6)"
    with evo.Engine(double, run_mode=mode, backend="onnxruntime", runtime=runtime) as engine:
        assert str(engine.plan) == (
            "device  runs            streams        arithmetic\n"
            "CPU     on onnxruntime  3 of 1 thread  FP32\n"
            "throughput mode, round-robin dispatch, at most 16 frames pending, "
            "a shared budget of 3 CPU threads."
        )


def test_earliest_finish_holds_no_stream_of_a_device_that_it_would_not_use(rig):
    picky = rig.engine("FP32:GPU,CPU", dispatch="earliest-finish")
    other = rig.engine(run_mode="throughput")
    for binding, seconds in zip(picky._core.bindings, [100, 1e6], strict=True):
        binding.measure(seconds, time.perf_counter())
    submit(other, 11), submit(picky, 1, 2), submit(other, 12, 13)
    assert (rig.gpu.running, rig.cpu.running) == ([1], [11, 12, 13])


def test_starting_a_frame_does_not_visit_every_waiting_engine(rig, monkeypatch):
    submit(rig.engine("FP32:GPU"), 1, 2)
    futures = [future for _ in range(60) for future in submit(rig.engine(), 1, 2)]
    visits, take = [], placement.take
    monkeypatch.setattr(placement, "take", lambda *given: visits.append(1) or take(*given))
    rig.cpu.flow()
    assert all(future.result(HANG) for future in futures)
    assert len(visits) == len(futures) - 1  # the first had started already

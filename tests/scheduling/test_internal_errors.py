"""An exception that nobody expected, in a backend or in Evo's own code, loses no frame."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import evo
from evo.scheduling.bindings import Observer
from tests.fakes import HANG, submit, until
from tests.faults import FAULT_SITES, raise_once
from tests.nets import floats


@pytest.mark.parametrize("site", FAULT_SITES)
def test_every_frame_ends_and_the_engine_goes_on(rig, monkeypatch, site):
    engine = rig.engine("FP32:GPU,CPU")
    futures = submit(engine, 1, 2, 3, 4)
    raised = raise_once(monkeypatch, site)
    rig.gpu.next().fail()
    rig.cpu.flow(), rig.gpu.flow()
    assert not wait(futures, HANG).not_done
    until(lambda: raised)
    assert sum(future.exception() is None for future in futures) >= 1
    assert engine.infer(floats(5)).outputs["y"] == 10
    engine.close()
    stats = engine.stats()
    assert (stats.completed + stats.failed, stats.pending) == (5, 0)


@pytest.mark.parametrize("error", [SystemExit(), KeyboardInterrupt(), MemoryError()], ids=repr)
def test_whatever_a_call_raises_sends_its_frame_elsewhere(rig, error):
    [future] = submit(rig.engine("FP32:GPU,CPU"), 1)
    rig.cpu.flow()
    rig.gpu.next().finish(error)
    assert future.result(HANG).device == "CPU"


def test_a_call_that_cannot_be_set_up_counts_against_its_device(rig):
    rig.gpu.call = lambda *_: 1 / 0
    rig.cpu.flow()
    engine = rig.engine("FP32:GPU,CPU")
    assert engine.infer(floats(1)).device == "CPU"
    assert engine.stats().devices["GPU"].errors == 1


def test_a_call_that_raises_as_it_is_stopped_still_times_out(rig, monkeypatch):
    monkeypatch.setattr("tests.fakes.Call.stop", lambda _: 1 / 0)
    with pytest.raises(evo.DeviceError, match="no answer"):
        rig.engine("FP32:GPU", device_timeout=0.05).infer(floats(1))


def test_timeouts_go_on_after_an_error_in_the_watchdog(rig, monkeypatch, caplog):
    for _ in range(3):
        raise_once(monkeypatch, "evo.scheduling.recovery._time_out")
    [future] = submit(rig.engine("FP32:GPU", device_timeout=0.05), 1)
    assert isinstance(future.exception(HANG), evo.DeviceError)
    assert "failed on Evo's watchdog" in caplog.text


def test_whatever_preprocessing_raises_fails_that_frame(colours):
    class Exits:
        def __fspath__(self):
            raise SystemExit

    with evo.Engine(colours, preprocess=evo.Preprocess()) as engine:
        assert isinstance(engine.submit(Exits()).exception(HANG), SystemExit)


def test_an_observer_sees_each_event_and_its_errors_harm_no_frame(rig):
    class Recorder(Observer):
        def request_admitted(self, request):
            events.append("admitted")

        def call_ended(self, attempt, now):
            events.append((attempt.binding.name, attempt.succeeded))
            raise RuntimeError

        def device_failed(self, binding):
            events.append(f"{binding} failed")

        def request_finished(self, request):
            events.append(request.status)

    events, engine = [], rig.engine("FP32:GPU,CPU")
    rig.cpu.flow()
    with engine._core.observed_by(Recorder()), ThreadPoolExecutor() as pool:
        pool.submit(engine.infer, floats(1))
        rig.gpu.next().fail()
    engine.infer(floats(2))
    assert events == [
        "admitted",
        ("GPU", False),
        "GPU (simulated) failed",
        ("CPU", True),
        "completed",
    ]
    assert engine.stats().completed == 2

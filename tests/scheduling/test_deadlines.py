"""One-off work and suspension are not timed. The clock here moves when a test moves it."""

import threading
import time

import pytest

from evo.backends import preparation
from evo.backends.onnxruntime.cpu import CpuRunner
from evo.backends.preparation import preparing
from evo.models.model import open_model
from tests import fakes
from tests.fakes import HANG, submit
from tests.nets import floats

HOUR = 3600


@pytest.fixture
def skip_time(monkeypatch):
    """Moves the scheduler's clock on, and has it act on the deadlines that have passed."""
    skipped = []

    def now():
        return time.perf_counter() + sum(skipped)

    for module in "state", "recovery", "scheduler", "watchdog":
        monkeypatch.setattr(f"evo.scheduling.{module}.perf_counter", now)
    monkeypatch.setattr("evo.engine.executor.perf_counter", now)

    def skip(engine, seconds, suspended=False):
        """Unless the process is suspended, the watchdog looks every second."""
        scheduler = engine._core.runtime.scheduler
        scheduler.check_deadlines()
        for step in [seconds] if suspended else [1] * seconds:
            skipped.append(step)
            scheduler.check_deadlines()

    return skip


class SlowStart:
    """Makes the first call to a fake device prepare until `finish`."""

    def __init__(self, monkeypatch):
        self.begun, self._allowed, self._ended = (threading.Event() for _ in range(3))
        run = fakes.Call.run

        def prepare_and_run(call):
            if not self.begun.is_set():
                with preparing():
                    with preparing():  # leaving this one must not start the clock
                        pass
                    self.begun.set()
                    self._allowed.wait(HANG)
                self._ended.set()
            return run(call)

        monkeypatch.setattr(fakes.Call, "run", prepare_and_run)

    def finish(self):
        self._allowed.set()
        assert self._ended.wait(HANG)


@pytest.fixture
def slow_start(monkeypatch):
    return SlowStart(monkeypatch)


def test_preparation_counts_as_queueing(rig, skip_time, slow_start):
    engine = rig.engine(device_timeout=100)
    [future] = submit(engine, 1)
    assert slow_start.begun.wait(HANG)
    skip_time(engine, HOUR)
    slow_start.finish()
    skip_time(engine, 1)
    rig.cpu.flow()
    result = future.result(HANG)
    assert result.outputs["y"] == 2
    assert result.timing.inference < HOUR <= result.timing.queued


def test_the_timeout_applies_again_after_preparation(rig, skip_time, slow_start):
    engine = rig.engine(device_timeout=100)
    [future] = submit(engine, 1)
    assert slow_start.begun.wait(HANG)
    skip_time(engine, HOUR)
    slow_start.finish()
    skip_time(engine, 101)
    assert "no answer within device_timeout=100" in str(future.exception(HANG))


def test_time_spent_suspended_does_not_count_against_a_device(rig, skip_time):
    engine = rig.engine(device_timeout=100)
    first, second = submit(engine, 1, 2)
    for seconds in HOUR, 99, 99:
        skip_time(engine, seconds, suspended=True)
    rig.cpu.next().finish()
    assert first.result(HANG).outputs["y"] == 2
    skip_time(engine, HOUR, suspended=True)
    skip_time(engine, 101)
    assert "no answer within device_timeout=100" in str(second.exception(HANG))


def test_frames_wait_behind_a_cancelled_call_that_is_preparing(rig, skip_time, slow_start):
    closed, engine = rig.engine(), rig.engine(device_timeout=100)
    submit(closed, 1)
    assert slow_start.begun.wait(HANG)
    closed._core.runtime.scheduler.cancel(closed._core.queue, running=True)
    [future] = submit(engine, 2)
    skip_time(engine, HOUR)
    slow_start.finish()
    rig.cpu.flow()
    assert future.result(HANG).outputs["y"] == 4


class Clock:
    paused = False
    pauses = 0

    def pause(self):
        self.paused, self.pauses = True, self.pauses + 1

    def resume(self):
        self.paused = False


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_only_the_first_call_on_a_new_thread_count_prepares(request, monkeypatch, double, backend):
    model, clock, paused = open_model(double), Clock(), []
    if backend == "openvino":
        runner = request.getfixturevalue("openvino")("CPU").load(model, "FP32")
        owner, method = runner, "_compile"
    else:
        runner = CpuRunner(model, "FP32")
        runner._sessions = owner = type(runner._sessions)(model, runner._sessions._arithmetic)
        method = "_create"
    create = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *x: paused.append(clock.paused) or create(*x))
    monkeypatch.setattr(preparation.this_thread, "clock", clock)
    for threads in 2, 2, 1, 1:
        assert runner.call({"x": floats(3)}, threads, 30).run()["y"] == 6
    assert (paused, clock.pauses, clock.paused) == ([True, True], 2, False)

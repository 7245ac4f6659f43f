"""Whatever happens in whatever order, each frame ends exactly once, within the budget."""

import contextlib
import itertools
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import evo
from evo.scheduling.dispatch import POLICIES
from tests.fakes import HANG, Rig, until
from tests.nets import floats

ANY = st.integers(0, 99)
ENGINE = {
    "devices": st.sampled_from(["CPU", "GPU", "GPU,CPU", "CPU,GPU"]),
    "mode": st.sampled_from(["latency:", "throughput:", "throughput:streams(2),"]),
    "threads": st.integers(0, 4),
    "dispatch": st.sampled_from(POLICIES),
}


class Engines(RuleBasedStateMachine):
    def __init__(self, model):
        super().__init__()
        self.rig, self.closing = Rig(model), ThreadPoolExecutor(32)
        self.open_engines, self.futures = {}, defaultdict(dict)
        self.numbers, self.endings, self.overruns = itertools.count(1), Counter(), []
        self.budget = 8
        self.watch(self.rig.cpu, lambda: self.budget), self.watch(self.rig.gpu, lambda: 2)

    def watch(self, device, units):
        def call(feed, width, timeout):
            if sum(each.units for each in device.calls if not each.ended) + width > units():
                self.overruns.append(width)
            return unwatched(feed, width, timeout)

        unwatched, device.call = device.call, call

    def pick(self, things, n):
        things = list(things)
        return things[n % len(things)] if things else None

    def follow_budget(self):
        self.budget = min(filter(None, self.open_engines.values()), default=4)

    @initialize(**ENGINE)
    def first(self, **settings):
        self.open(**settings)

    @precondition(lambda self: len(self.open_engines) < 4)
    @rule(**ENGINE)
    def open(self, devices, mode, threads, dispatch):
        run_mode = f"{mode}cpu_threads({threads})"
        engine = self.rig.engine(f"FP32:{devices}", run_mode, dispatch=dispatch, max_pending=999)
        self.open_engines[engine] = threads
        self.follow_budget()

    @rule(n=ANY, count=st.integers(1, 6))
    def submit(self, n, count):
        if engine := self.pick(self.open_engines, n):
            for number in itertools.islice(self.numbers, count):
                self.futures[engine][number] = future = engine.submit(floats(number))
                future.add_done_callback(lambda _, number=number: self.endings.update([number]))

    @rule(n=ANY)
    def cancel(self, n):
        waiting = (f for each in self.futures.values() for f in each.values() if not f.done())
        if future := self.pick(waiting, n):
            future.cancel()

    @rule(n=ANY, error=st.sampled_from([None, None, RuntimeError, evo.FrameError]))
    def answer(self, n, error):
        calls = (c for c in (*self.rig.cpu.calls, *self.rig.gpu.calls) if not c.ended)
        if call := self.pick(calls, n):
            call.finish(error and error("on purpose"))
            until(lambda: all(attempt.call is not call for attempt in self.attempts()))

    @rule(n=ANY)
    def hang(self, n):
        """Time runs out for one call."""
        if attempt := self.pick((each for each in self.attempts() if not each.abandoned), n):
            attempt.deadline = 0
            self.rig.runtime._scheduler._tick()

    @rule(n=ANY, how=st.sampled_from([{}, {"cancel": True}, {"timeout": 0}]))
    def close(self, n, how):
        if engine := self.pick(self.open_engines, n):
            del self.open_engines[engine]
            self.follow_budget()
            self.closing.submit(engine.close, **how)
            until(lambda: engine._ledger.closed)
            with pytest.raises(evo.EngineClosedError):
                engine.submit(floats(0))

    def attempts(self):
        devices = {lane.device for e in self.futures for lane in e._lease.client.lanes}
        found = [attempt for device in devices for attempt in list(device.running)]
        return sorted(found, key=lambda attempt: attempt.started)

    def teardown(self):
        self.budget = 4
        self.rig.close()
        self.closing.shutdown()
        assert self.overruns == []
        assert self.rig.runtime.cpu_threads == 4
        for engine, futures in self.futures.items():
            assert not wait(futures.values(), HANG).not_done
            ended = Counter(self.ending(number, future) for number, future in futures.items())
            stats = engine.stats()
            assert ended == Counter(
                {name: getattr(stats, name) for name in ("completed", "failed", "cancelled")}
            )
            assert stats.pending == 0
            assert [self.endings[number] for number in futures] == [1] * len(futures)
        for device in self.rig.cpu, self.rig.gpu:  # a frame meets a device at most once
            assert max(Counter(c.number for c in device.calls if c.number).values(), default=1) == 1

    def ending(self, number, future):
        if future.cancelled() or isinstance(future.exception(), evo.EngineClosedError):
            return "cancelled"
        with contextlib.suppress(evo.DeviceError, evo.FrameError):
            assert future.result().outputs["y"] == 2 * number
            return "completed"
        return "failed"


@pytest.mark.filterwarnings("ignore::evo.EvoWarning")
def test_any_order_of_events(double, four_cores, monkeypatch):
    monkeypatch.setattr("evo.scheduling.health.FIRST_PROBE_DELAY", 0.001)
    monkeypatch.setattr("evo.engine.engine._GRACE", 0.01)
    chosen = settings(max_examples=150, stateful_step_count=40)
    run_state_machine_as_test(lambda: Engines(double), settings=chosen)

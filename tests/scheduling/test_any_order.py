"""Whatever happens in whatever order, each frame ends exactly once, within the budget."""

import itertools
from collections import Counter, defaultdict
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import evo
from evo.scheduling.bindings import Observer
from evo.scheduling.dispatch import POLICIES
from tests import nets
from tests.fakes import HANG, Rig, until
from tests.faults import BATCH_FAULT_SITES, FAULT_SITES, InjectedError, raise_once
from tests.nets import floats

ANY = st.integers(0, 99)
MODES = ["latency:", "throughput:", "throughput:streams(2),"]
MODES += ["throughput:batch(2),", "throughput:batch(4),", "throughput:streams(1),batch(3),"]
ENGINE = {
    "devices": st.sampled_from(["CPU", "GPU", "GPU,CPU", "CPU,GPU"]),
    "mode": st.sampled_from(MODES),
    "threads": st.integers(0, 4),
    "dispatch": st.sampled_from(POLICIES),
    "split": st.booleans(),
}
ERRORS = [None, None, None, RuntimeError, evo.FrameError, MemoryError]
EXPECTED = evo.DeviceError, evo.FrameError, evo.EngineClosedError, CancelledError, InjectedError


def fake_call(attempt):
    """A batch makes its call only once a worker has stacked the frames."""
    return attempt.call.call._call if attempt.batch_size > 1 else attempt.call


class Tally(Observer):
    def __init__(self):
        self.admitted, self.finished = [], {}

    def request_admitted(self, request):
        self.admitted.append(request)

    def request_finished(self, request):
        assert self.finished.setdefault(request, request.status) == request.status


class Engines(RuleBasedStateMachine):
    def __init__(self, whole, two_layers, batched):
        super().__init__()
        self.batched = batched  # the frames of all the runs that have been in a batch
        self.models = whole, two_layers
        self.rig, self.threads, self.patches = (
            Rig(whole),
            ThreadPoolExecutor(64),
            pytest.MonkeyPatch(),
        )
        self.rig.cpu.outputs = self.rig.gpu.outputs = {"x": "y", "s": "a", "a": "y"}
        self.open_engines, self.tallies, self.futures = {}, {}, defaultdict(dict)
        self.maps, self.numbers, self.callbacks = [], itertools.count(1), Counter()
        self.budget, self.overruns, self.injected = 8, [], False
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

    @precondition(lambda self: len(self.open_engines) < 4 and not self.injected)
    @rule(**ENGINE)
    def open(self, devices, mode, threads, dispatch, split):
        split = split and "," in devices
        self.rig.model = self.models[split]
        until(lambda: all(map(fake_call, self.attempts())))  # or it would meet a smaller budget
        engine = self.rig.engine(
            f"FP32:{devices}",
            f"{mode}cpu_threads({threads})",
            dispatch=dispatch,
            max_pending=999,
            split_at=["a"] if split else None,
        )
        self.open_engines[engine], self.tallies[engine] = threads, Tally()
        self.rig.observe(engine, self.tallies[engine])
        self.follow_budget()

    @rule(n=ANY, count=st.integers(1, 6))
    def submit(self, n, count):
        if engine := self.pick(self.open_engines, n):
            for number in itertools.islice(self.numbers, count):
                try:
                    self.futures[engine][number] = future = engine.submit(floats(number))
                except InjectedError:
                    continue
                future.add_done_callback(lambda _, number=number: self.callbacks.update([number]))

    @rule(n=ANY)
    def infer(self, n):
        if engine := self.pick(self.open_engines, n):
            number, before = next(self.numbers), len(self.tallies[engine].admitted)
            self.futures[engine][number] = future = self.threads.submit(
                engine.infer, floats(number)
            )
            future.add_done_callback(lambda _: self.callbacks.update([number]))
            until(lambda: len(self.tallies[engine].admitted) > before)

    @rule(n=ANY, kind=st.sampled_from([list, iter]), ordered=st.booleans(), read=st.integers(1, 4))
    def map(self, n, kind, ordered, read):
        """A map of four frames, which is abandoned after `read` results."""
        if engine := self.pick(self.open_engines, n):
            numbers = list(itertools.islice(self.numbers, 4))
            before = len(self.tallies[engine].admitted)
            results = engine.map(kind(list(map(floats, numbers))), ordered, errors="yield")
            taken = self.threads.submit(list, itertools.islice(results, read))
            self.maps.append((engine, numbers, ordered, read, taken))
            until(lambda: len(self.tallies[engine].admitted) > before)

    @rule(n=ANY)
    def cancel(self, n):
        waiting = (f for each in self.futures.values() for f in each.values() if not f.done())
        if future := self.pick(waiting, n):
            future.cancel()

    @rule(n=ANY, error=st.sampled_from(ERRORS))
    def answer(self, n, error):
        calls = (c for c in (*self.rig.cpu.calls, *self.rig.gpu.calls) if not c.ended)
        if call := self.pick(calls, n):
            call.finish(error and error("on purpose"))
            until(lambda: all(fake_call(attempt) is not call for attempt in self.attempts()))

    @rule(n=ANY)
    def hang(self, n):
        """Time runs out for one call."""
        if attempt := self.pick((each for each in self.attempts() if not each.abandoned_at), n):
            attempt.deadline = 0
            self.rig.runtime._core.scheduler.watchdog.wake()
            until(lambda: attempt.abandoned_at or attempt not in self.attempts())

    @precondition(lambda self: not self.injected and self.futures)
    @rule(site=st.sampled_from(FAULT_SITES + BATCH_FAULT_SITES))
    def inject(self, site):
        self.injected = True
        raise_once(self.patches, site)

    @rule(n=ANY, how=st.sampled_from([{}, {"cancel": True}, {"timeout": 0}]))
    def close(self, n, how):
        if engine := self.pick(self.open_engines, n):
            del self.open_engines[engine]
            self.follow_budget()
            self.threads.submit(engine.close, **how)
            until(lambda: engine._core.admission.closed)
            with pytest.raises(evo.EngineClosedError):
                engine.submit(floats(0))

    def attempts(self):
        devices = {device for engine in self.tallies for device in engine._core.queue.devices}
        found = [attempt for device in devices for attempt in list(device.running)]
        return sorted(found, key=lambda attempt: attempt.started)

    def teardown(self):
        self.budget = 4
        try:
            self.rig.close()
        finally:
            self.patches.undo()
        self.threads.shutdown()
        assert self.rig.runtime.cpu_threads == 4
        for engine, tally in self.tallies.items():
            self.check_engine(engine, tally)
        for arguments in self.maps:
            self.check_map(*arguments)
        if not self.injected:  # which may abandon a call that the fake still counts
            assert self.overruns == []
            for device in self.rig.cpu, self.rig.gpu:  # a frame meets a device at most once alone
                met = Counter((c.number, c.input) for c in device.calls if len(c.numbers) == 1)
                assert all(count == 1 for (number, _), count in met.items() if number)
            calls = *self.rig.cpu.calls, *self.rig.gpu.calls
            batched = [n for call in calls if len(call.numbers) > 1 for n in call.numbers]
            assert len(batched) == len(set(batched)) and 0 not in batched
            self.batched += batched

    def check_engine(self, engine, tally):
        stats, futures = engine.stats(), self.futures[engine]
        assert stats.pending == 0
        assert set(tally.admitted) == tally.finished.keys()
        assert Counter(tally.finished.values()) == Counter(
            {name: getattr(stats, name) for name in ("completed", "failed", "cancelled")}
        )
        assert not wait(futures.values(), HANG).not_done
        assert [self.callbacks[number] for number in futures] == [1] * len(futures)
        answered = 0
        for number, future in futures.items():
            if not future.cancelled() and not isinstance(future.exception(), EXPECTED):
                self.check_result(engine, number, future.result())
                answered += 1
        if not self.injected:
            singles = [
                status for request, status in tally.finished.items() if request.index is None
            ]
            assert (len(singles), singles.count("completed")) == (len(futures), answered)

    def check_map(self, engine, numbers, ordered, read, taken):
        if isinstance(taken.exception(), evo.EngineClosedError | InjectedError):
            return
        indices = [result.index for result in taken.result()]
        assert indices == list(range(read)) if ordered else len(set(indices)) == read
        for result in taken.result():
            if not isinstance(result.error, EXPECTED):
                self.check_result(engine, numbers[result.index], result)

    def check_result(self, engine, number, result):
        assert result.outputs["y"] == (4 if engine.plan.split_at else 2) * number


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::evo.EvoWarning")
def test_any_order_of_events(double, four_cores, monkeypatch, tmp_path):
    monkeypatch.setattr("evo.scheduling.health.FIRST_PROBE_DELAY_S", 0.001)
    monkeypatch.setattr("evo.engine.core._STOP_TIMEOUT_S", 0.01)
    text = "g (float[n] s) => (float[n] y) { a = Add(s, s)  y = Add(a, a) }"
    two_layers = nets.save(tmp_path / "two.onnx", text)
    chosen = settings(max_examples=150, stateful_step_count=40, phases=[Phase.generate])
    batched = []
    run_state_machine_as_test(lambda: Engines(double, two_layers, batched), settings=chosen)
    assert len(batched) > 50

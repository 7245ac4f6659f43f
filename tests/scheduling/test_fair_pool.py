"""Maps whose frames go through every stage on the threads that all engines share."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import evo
from evo.scheduling import fair_pool
from evo.scheduling.thread_pool import ThreadPool
from samples.photos import CAT
from tests.fakes import HANG, until
from tests.nets import floats


@pytest.fixture
def one_worker(monkeypatch):
    monkeypatch.setattr(fair_pool, "_STALLED_AFTER_S", math.inf)
    workers = ThreadPool("evo-test")
    yield fair_pool.FairPool(1, workers, lambda: None)
    workers.stop()


def test_owners_take_turns_on_one_thread(one_worker):
    gate, done = threading.Event(), []
    one_worker.add("first", gate.wait)
    for owner in "aaabbc":
        one_worker.add(owner, lambda owner=owner: done.append((owner, threading.get_ident())))
    gate.set()
    until(lambda: len(done) == 6)
    owners, threads = zip(*done, strict=True)
    assert ("".join(owners), len(set(threads))) == ("abcaba", 1)
    until(lambda: not one_worker._active)


def test_a_task_that_raises_stops_no_other(one_worker, caplog):
    done = threading.Event()
    one_worker.add("a", lambda: 1 / 0)
    one_worker.add("a", done.set)
    assert done.wait(HANG)
    until(lambda: "ZeroDivisionError" in caplog.text)


def test_stalled_files_hold_up_no_other_engine(colours, four_cores):
    gate, stalled = threading.Event(), []

    class Stalled:
        def __fspath__(self):
            stalled.append(self)
            gate.wait(HANG)
            return str(CAT)

    settings = {"run_mode": "throughput", "preprocess": evo.Preprocess(), "runtime": evo.Runtime()}
    with (
        evo.Engine(colours, **settings) as slow,
        evo.Engine(colours, **settings) as other,
        ThreadPoolExecutor(1) as pool,
    ):
        waiting = pool.submit(list, slow.map([Stalled() for _ in range(9)]))
        until(lambda: len(stalled) == 4)
        assert len(list(other.map([CAT] * 20))) == 20
        assert len(stalled) == 4
        gate.set()
        assert [result.index for result in waiting.result(HANG)] == list(range(9))


@pytest.mark.parametrize("kind", [list, iter])
def test_closing_ends_a_map_after_the_frames_that_it_had_started(double, four_cores, kind):
    with evo.Engine(double, run_mode="throughput", max_pending=3, runtime=evo.Runtime()) as engine:
        results = engine.map(kind([floats(n) for n in range(9)]))
        taken = [next(results)]
    with pytest.raises(evo.EngineClosedError):
        taken.extend(results)
    assert [each.outputs["y"][0] / 2 for each in taken] == list(range(engine.stats().completed))
    assert len(taken) <= 4

import gc
import itertools
import threading
import time
import weakref
from collections import Counter

import numpy as np
import pytest

import evo
from evo.frames.sources import av_frames
from tests import clips
from tests.fakes import HANG, until


@pytest.fixture
def clip(tmp_path):
    return clips.write(tmp_path / "clip.mp4", [clips.flat(level) for level in range(20)])


def test_files_lose_nothing_and_each_source_keeps_its_order(clip):
    with evo.Pipeline({"a": clip, "b": str(clip), "c": range(20)}, id, in_flight=4) as pipeline:
        items = list(pipeline)
    for name, stats in pipeline.stats().items():
        assert [item.index for item in items if item.source == name] == list(range(20))
        assert (stats.produced, stats.delivered, stats.dropped, stats.errors) == (20, 20, 0, 0)
        assert stats.rate > 0 < stats.lag.p50
    assert all(item.value == id(item.frame) and item.dropped == 0 for item in items)


def test_a_later_frame_that_finishes_first_waits_its_turn():
    second_done = threading.Event()

    def step(number):
        return second_done.set() if number else second_done.wait(HANG)

    assert [item.value for item in evo.Pipeline({"a": [0, 1]}, step)] == [True, None]


def test_one_in_flight_runs_steps_one_after_another_and_reads_little_ahead():
    log, numbers = [], itertools.count()
    with evo.Pipeline({"a": numbers}, lambda n: log.extend([n, n]), in_flight=1) as pipeline:
        assert [item.index for item in itertools.islice(pipeline, 3)] == [0, 1, 2]
        until(lambda: pipeline.stats()["a"].produced == 5)
    assert (log, next(numbers)) == ([0, 0, 1, 1, 2, 2, 3, 3], 5)


def test_sources_are_served_fairly():
    sources, served = {name: itertools.count() for name in "abc"}, Counter()
    with evo.Pipeline(sources, str) as pipeline:
        for _ in range(60):
            until(lambda: pipeline._finished.qsize() == 6)
            served[next(pipeline).source] += 1
    assert served == {"a": 20, "b": 20, "c": 20}


def test_a_stalled_source_blocks_no_other():
    resume = threading.Event()
    with evo.Pipeline({"stalled": map(resume.wait, [HANG]), "fine": range(9)}, str) as pipeline:
        assert [item.source for item in itertools.islice(pipeline, 9)] == ["fine"] * 9
        resume.set()
        assert [item.source for item in pipeline] == ["stalled"]


def test_a_live_source_accounts_for_every_frame(clip, monkeypatch):
    stepping, to_frame = threading.Event(), av_frames.to_frame
    waits = iter([0, HANG])  # the second frame waits for the first step, however late that starts

    def gated(*arguments):
        stepping.wait(next(waits, 0))
        return to_frame(*arguments)

    def step(frame):
        stepping.set()
        until(lambda: source.produced == 20)

    monkeypatch.setattr(av_frames, "to_frame", gated)
    source = evo.open_source(clip, live=True)
    with evo.Pipeline({"camera": source}, step, in_flight=1) as pipeline:
        _, last = pipeline
    assert (last.index, last.dropped) == (19, 18)
    stats = pipeline.stats()["camera"]
    assert (stats.produced, stats.delivered, stats.dropped) == (20, 2, 18)


def test_a_source_may_reuse_its_buffer():
    def camera(buffer):
        for level in range(30):
            buffer[:] = level
            yield buffer

    items = list(evo.Pipeline({"a": camera(np.zeros(4))}, np.sum, in_flight=4))
    assert [(item.value, item.frame[0]) for item in items] == [(4 * n, n) for n in range(30)]


def test_a_reused_buffer_may_be_inside_a_dict():
    buffer = np.zeros(1)
    feeds = (buffer.fill(n) or {"x": buffer} for n in range(9))
    assert [item.frame["x"] for item in list(evo.Pipeline({"a": feeds}, id))] == list(range(9))


def test_stop_iteration_in_a_step_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="step raised StopIteration"):
        list(evo.Pipeline({"a": [iter([])]}, next))


def test_errors_can_be_yielded(tmp_path):
    sources = {"step": [1, 0, 2], "source": (1 // n for n in (1, 0)), "gone": tmp_path / "gone.mp4"}
    items = list(evo.Pipeline(sources, lambda n: 2 // n, errors="yield"))
    found = {
        name: [(i.index, i.value or type(i.error)) for i in items if i.source == name]
        for name in sources
    }
    assert found == {
        "step": [(0, 2), (1, ZeroDivisionError), (2, 1)],
        "source": [(0, 2), (None, ZeroDivisionError)],
        "gone": [(None, evo.FrameError)],
    }


def test_by_default_an_error_ends_the_pipeline_after_the_earlier_items():
    values = []
    with pytest.raises(ZeroDivisionError) as caught:
        values.extend(i.value for i in evo.Pipeline({"a": itertools.count(-2)}, lambda n: 2 // n))
    assert (values, caught.value.__notes__) == ([-1, -2], ["In the pipeline's source 'a'."])


def test_an_abandoned_pipeline_stops(clip):
    pipeline = evo.Pipeline({"a": itertools.count(), "b": evo.open_source(clip, live=True)}, str)
    next(pipeline)
    del pipeline
    until(lambda: not any(each.name.startswith("evo-") for each in threading.enumerate()))


def test_one_picture_is_not_taken_for_a_series_of_rows():
    with pytest.raises(evo.ConfigError, match="'a' is one picture"):
        evo.Pipeline({"a": clips.flat(0)}, str)


@pytest.mark.parametrize("fails", [False, True])
def test_only_the_frames_in_flight_stay_in_memory(fails):
    class Picture:
        pass

    alive, counts = weakref.WeakSet(), []

    def pictures():
        for _ in range(50):
            picture = Picture()
            alive.add(picture)
            counts.append(len(alive))
            yield picture

    def step(picture):
        if fails:
            raise ValueError

    gc.disable()  # which counts objects, and so would let large frames pile up
    try:
        with evo.Pipeline({"a": pictures()}, step, in_flight=2, errors="yield") as items:
            assert sum(item.error is not None for item in items) == 50 * fails
    finally:
        gc.enable()
    # Two in flight, one read ahead, one with the consumer, and each thread's last.
    assert max(counts) <= 8


def test_then_runs_in_order_and_alone_while_steps_overlap():
    def step(number):
        if number < 3:
            all_three.wait(HANG)
        return 10 // (number - 4)

    def then(source):
        def finish(item):
            assert alone.acquire(blocking=False)
            time.sleep(0.001)
            alone.release()
            seen.append(item.frame)
            return source, 1 / (item.frame - 6), item.value

        return finish

    all_three, alone, seen = threading.Barrier(3), threading.Lock(), []
    items = list(evo.Pipeline({"a": range(40)}, step, in_flight=3, errors="yield", then=then))
    assert seen == [number for number in range(40) if number != 4]
    assert [item.index for item in items if item.error] == [4, 6]
    assert (items[5].value, items[6].value) == (("a", -1, 10), None)


def test_a_slow_then_holds_up_no_other_source():
    gate = threading.Event()
    finishes = {"slow": lambda _: gate.wait(HANG), "quick": lambda _: 1}
    with evo.Pipeline({"slow": [0], "quick": range(9)}, str, then=finishes.get) as items:
        assert [next(items).source for _ in range(9)] == ["quick"] * 9
        gate.set()
        assert [item.value for item in items] == [True]


def test_then_must_return_a_function():
    with pytest.raises(evo.ConfigError, match="then=lambda source: finish"):
        evo.Pipeline({"a": [0]}, str, then=lambda item: None)

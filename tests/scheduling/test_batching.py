"""Which frames share a call, and what becomes of each when something happens to another."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import evo
from evo.scheduling import batching
from tests import nets
from tests.engine.test_interrupts import interrupted
from tests.fakes import HANG, submit, until
from tests.faults import BATCH_FAULT_SITES, InjectedError, raise_once
from tests.nets import floats


def one_stream(rig, batch=4, devices="FP32:CPU", **settings):
    return rig.engine(devices, f"throughput:cpu_threads(1),batch({batch})", **settings)


def block(engine, device):
    """Take up a stream with a frame of its own, so that later ones have to wait."""
    submit(engine, 99)
    return device.next()


def after(call):
    """End a call, and return the next one on its device."""
    call.finish()
    return call.device.next()


def answers(futures):
    return [future.result(HANG).outputs["y"].tolist() for future in futures]


def attempts(engine):
    return engine._core.queue.attempts()


def time_out(engine):
    for attempt in attempts(engine):
        attempt.deadline = 0
    engine._core.runtime.scheduler.check_deadlines()


def test_a_frame_never_waits_for_a_batch_and_those_that_wait_share_calls(rig):
    engine = one_stream(rig)
    first = block(engine, rig.cpu)
    futures = submit(engine, 1, 2, 3, 4, 5, 6)
    second = after(first)
    third = after(second)
    third.finish()
    assert [first.numbers, second.numbers, third.numbers] == [[99], [1, 2, 3, 4], [5, 6]]
    assert answers(futures) == [[2], [4], [6], [8], [10], [12]]
    assert engine.stats().devices["CPU"].frames == 7


@pytest.mark.parametrize("devices", ["FP32:CPU", "FP32:GPU"])
def test_by_default_no_device_batches(rig, devices):
    assert [device.batch for device in rig.engine(devices, "throughput").plan.devices] == [1]


def test_a_batch_takes_one_stream_and_its_frames_share_the_busy_time(rig):
    engine = rig.engine("FP32:GPU", "throughput:batch(3)")
    first, second = block(engine, rig.gpu), block(engine, rig.gpu)
    submit(engine, 1, 2, 3, 4)
    assert [after(first).numbers, after(second).numbers] == [[1, 2, 3], [4]]
    assert sum(attempt.share for attempt in attempts(engine)) == pytest.approx(1)


def test_engines_fill_a_batch_in_turn_and_within_the_limit_of_each(rig):
    wide, narrow, single = one_stream(rig, 8), one_stream(rig, 3), one_stream(rig, 1)
    call = block(wide, rig.cpu)
    submit(wide, 1, 2, 3, 4, 5, 6), submit(narrow, 11, 12), submit(single, 21, 22)
    calls = [(call := after(call)).numbers for _ in range(5)]
    assert calls == [[1, 11, 2], [12, 3, 4], [21], [5, 6], [22]]


def test_other_models_and_shapes_get_calls_of_their_own(rig, tmp_path):
    rig.model = nets.identity(tmp_path / "rows.onnx", ["n", "width"])
    rows = one_stream(rig)
    rig.model = nets.identity(tmp_path / "other.onnx", ["n", 2])
    other = one_stream(rig)
    rows.submit(np.full((1, 2), 99, np.float32))
    call = rig.cpu.next()
    for number, shape in enumerate([(1, 2), (1, 3), (2, 2), (1, 2), (2, 2), (1, 3)], 1):
        rows.submit(np.full(shape, number, np.float32))
    other.submit(np.full((1, 2), 7, np.float32))
    calls = [(call := after(call)).numbers for _ in range(5)]
    assert calls == [[1, 4], [7], [2, 6], [3, 3], [5, 5]]


@pytest.mark.parametrize("error", [evo.FrameError("bad"), MemoryError("too large")])
def test_a_failed_batch_is_tried_alone_and_blames_no_device(rig, caplog, error):
    engine = one_stream(rig, devices="FP32:CPU,GPU")
    first, *_ = block(engine, rig.cpu), block(engine, rig.gpu), block(engine, rig.gpu)
    good, bad, also_good = submit(engine, 1, 2, 3)
    after(first).finish(error)
    for expected, outcome in (1, None), (2, evo.FrameError("this one")), (3, None):
        call = rig.cpu.next()
        assert call.numbers == [expected]
        call.finish(outcome)
    assert answers([good, also_good]) == [[2], [6]]
    assert str(bad.exception(HANG)) == "this one"
    cpu = engine.stats().devices["CPU"]
    assert (cpu.errors, cpu.set_aside, cpu.frames) == (0, False, 3)
    assert caplog.messages == [
        f"A batch of 3 frames failed on CPU, so each is tried alone: {error}"
    ]


def test_a_device_that_also_fails_a_single_frame_is_set_aside(rig):
    engine = one_stream(rig, devices="FP32:CPU,GPU")
    first, *_ = block(engine, rig.cpu), block(engine, rig.gpu), block(engine, rig.gpu)
    futures = submit(engine, 1, 2, 3)
    after(first).fail()
    rig.cpu.next().fail()
    until(lambda: engine.stats().devices["CPU"].set_aside)
    rig.gpu.flow()
    assert answers(futures) == [[2], [4], [6]]


@pytest.mark.parametrize("impatient_leads", [True, False])
def test_one_engines_timeout_leaves_the_call_running_for_the_other(rig, impatient_leads):
    patient, impatient = one_stream(rig, device_timeout=900), one_stream(rig, device_timeout=100)
    engines = [impatient, patient] if impatient_leads else [patient, impatient]
    first = block(patient, rig.cpu)
    futures = {engine: submit(engine, 1 if engine is patient else 2) for engine in engines}
    batch = after(first)
    allowed = [attempt.deadline - attempt.started for attempt in attempts(impatient)]
    assert allowed == [pytest.approx(100)]
    time_out(impatient)
    assert not batch.ended and [attempt.units for attempt in attempts(patient)] == [1]
    alone = after(batch)
    assert alone.numbers == [2] and answers(futures[patient]) == [[2]]
    alone.finish()
    assert answers(futures[impatient]) == [[4]]
    assert impatient.stats().devices["CPU"].errors == 0


def test_a_batch_that_times_out_for_all_is_stopped(rig):
    engine = one_stream(rig)
    first = block(engine, rig.cpu)
    futures = submit(engine, 1, 2)
    batch = after(first)
    rig.cpu.automatic = True
    time_out(engine)
    assert batch.ended and answers(futures) == [[2], [4]]


@pytest.mark.parametrize("closing_leads", [True, False])
def test_an_engine_closes_at_once_though_its_frame_is_in_anothers_batch(rig, closing_leads):
    staying, closing = one_stream(rig), one_stream(rig)
    engines = [closing, staying] if closing_leads else [staying, closing]
    first = block(staying, rig.cpu)
    futures = {engine: submit(engine, 1) for engine in engines}
    batch = after(first)
    closing.close(timeout=0)
    assert isinstance(futures[closing][0].exception(HANG), evo.EngineClosedError)
    submit(staying, 5)
    assert not batch.ended and len(rig.cpu.calls) == 2  # the batch still holds the only stream
    assert after(batch).numbers == [5] and answers(futures[staying]) == [[2]]


def test_a_cancelled_frame_is_left_out(rig, monkeypatch):
    engine = one_stream(rig)
    monkeypatch.setattr(engine._core.executor, "on_cancel", lambda: None)  # as if it came late
    first = block(engine, rig.cpu)
    futures = submit(engine, 1, 2, 3, 4)
    assert futures[0].cancel() and futures[2].cancel()
    assert after(first).numbers == [2, 4]
    assert not futures[1].cancel()


def test_callers_of_infer_and_a_map_fill_batches_on_a_saturated_cpu(rig):
    engine = rig.engine("FP32:CPU", "throughput:batch(8)")
    first, *_ = (block(engine, rig.cpu) for _ in range(4))
    with ThreadPoolExecutor(3) as threads:
        mapped = threads.submit(list, engine.map([floats(n) for n in range(1, 7)]))
        inferred = [threads.submit(engine.infer, floats(n)) for n in (7, 8)]
        until(lambda: len(engine._core.queue.queue) == 8)
        batch = after(first)
        rig.cpu.flow()
    assert sorted(batch.numbers) == list(range(1, 9))
    assert [result.outputs["y"][0] for result in mapped.result()] == [2, 4, 6, 8, 10, 12]
    assert answers(inferred) == [[14], [16]]


def test_the_window_has_room_for_batches_however_large_the_frames(rig, monkeypatch):
    monkeypatch.setattr("evo.scheduling.window.MAX_PENDING_BYTES", 4)
    engine = rig.engine("FP32:GPU", "throughput:batch(16)")
    window, request = engine._core.new_window(), engine._core.executor.new_request
    assert engine.plan.max_pending == 64
    assert sum(window.reserve(request(None, window)) for _ in range(99)) == 3 * 16 + 1
    with pytest.warns(evo.EvoWarning, match=r"max_pending=20.*batch\(16\).*raise it to 48"):
        rig.engine("FP32:GPU", "throughput:batch(16)", max_pending=20)


@pytest.mark.parametrize(("cpu_seconds", "joins"), [(100.0, True), (0.001, False)])
def test_earliest_finish_batches_only_what_no_other_device_finishes_sooner(rig, cpu_seconds, joins):
    engine = one_stream(rig, devices="FP32:GPU,CPU", dispatch="earliest-finish")
    queue = engine._core.queue
    gpu, cpu = queue.bindings
    gpu.service_time, cpu.service_time = 1.0, cpu_seconds
    queue.queue.append("a waiting frame")
    assert batching._gains_by_riding(queue, gpu, size=2) == joins
    queue.queue.clear()


def test_a_result_keeps_no_other_frame_alive(rig):
    engine = one_stream(rig)
    first = block(engine, rig.cpu)
    futures = submit(engine, 1, 2)
    gc.disable()
    try:
        after(first).finish()
        kept, other = (future.result(HANG).outputs["y"] for future in futures)
        assert kept.base is None and other.base is None
        freed = weakref.ref(other)
        del futures, other
        until(lambda: freed() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize("site", BATCH_FAULT_SITES)
def test_a_fault_of_evos_own_loses_no_frame(rig, monkeypatch, site):
    engine = one_stream(rig)
    first = block(engine, rig.cpu)
    futures = submit(engine, 1, 2, 3)
    raised = raise_once(monkeypatch, site)
    if site.endswith("_retry_alone"):
        after(first).fail()
    rig.cpu.flow()
    errors = [future.exception(HANG) for future in futures]
    assert raised and errors.count(None) >= 2
    assert all(isinstance(error, InjectedError | None) for error in errors)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_anywhere_in_forming_a_batch_loses_no_frame(rig):
    """A caller's thread may start other frames, as it does here once a second stream appears."""
    engine = rig.engine("FP32:CPU", "throughput:batch(3)")
    scheduler, device = engine._core.runtime.scheduler, engine._core.queue.devices[0]
    for point in itertools.count():
        scheduler.resize(device, 1)
        rig.cpu.automatic = False
        futures = submit(engine, 1, 2, 3, 4)
        rig.cpu.automatic, device.units = True, 2
        engine._core.bindings[0].update_widths()
        struck = interrupted(point, lambda: scheduler._change(scheduler._state.advance))
        rig.cpu.flow()
        assert answers(futures) == [[2], [4], [6], [8]], point
        until(lambda: not device.running)
        if not struck:
            break
    assert point > 50 and rig.cpu.calls[-1].numbers == [2, 3, 4]

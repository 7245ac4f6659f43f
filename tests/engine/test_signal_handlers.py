"""Calls from a signal handler, at every point where Python could run one."""

import asyncio
import contextlib
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import evo
from samples.photos import CAT
from tests.fakes import HANG, submit, until
from tests.marks import POINTS
from tests.nets import floats

X = floats(1)
INTERRUPTED = {
    "infer": lambda engine: engine.infer(X),
    "submit": lambda engine: [future.result() for future in submit(engine, 1, 1)][-1],
    "map": lambda engine: list(engine.map([X] * 2))[-1],
    "stats": lambda engine: engine.stats() and engine.infer(X),
    "pipeline": lambda engine: [engine.infer(X) for _ in evo.Pipeline({"a": [X]}, engine.infer)][
        -1
    ],
}


def use(engine):
    assert engine.stats().failed == 0 and engine.plan.cpu_threads == 1
    for call in INTERRUPTED["infer"], INTERRUPTED["submit"], INTERRUPTED["map"]:
        try:
            assert call(engine).outputs["y"] == 2
        except evo.EvoError as error:
            assert "signal handler" in str(error)


def with_handler_at(point, handler, work):
    """Run `handler` on top of `work`, at its point-th call or return. False if there was none."""
    events = itertools.count()

    def interrupt(frame, event, _):
        ours = frame.f_globals["__name__"].startswith(("evo.", "concurrent.futures"))
        if ours and event in ("call", "c_return") and next(events) == point:
            handler()

    sys.setprofile(interrupt)
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(events) > point


@pytest.mark.parametrize("handler", [use, evo.Engine.close], ids=["use", "close"])
@pytest.mark.parametrize("call", INTERRUPTED)
@pytest.mark.parametrize("is_tried", POINTS)
def test_a_handler_works_or_raises_and_loses_no_frame(double, request, handler, call, is_tried):
    def work():
        with contextlib.suppress(evo.EngineClosedError):
            assert INTERRUPTED[call](engine).outputs["y"] == 2

    settings = {"run_mode": "latency:cpu_threads(1)", "max_pending": 1, "runtime": evo.Runtime()}
    settings |= {"backend": "onnxruntime"}
    if handler is use:  # while another is open, an engine opens in half the time
        request.addfinalizer(evo.Engine(double, runtime=evo.Runtime()).close)
    for point in filter(is_tried, itertools.count()):
        with evo.Engine(double, **settings) as engine:
            reached = with_handler_at(point, lambda: handler(engine), work)
        assert (engine.stats().failed, engine.stats().cancelled, engine.stats().pending) == (0,) * 3
        if not reached:
            break
    assert point > 20


def test_close_drains_when_it_interrupts_a_wait_for_room(rig):
    def close_before_waiting(frame, event, called):
        if event == "c_call" and frame.f_code.co_name == "wait_for_room":
            rig.cpu.flow()
            engine.close()
            done.append(future.done())

    engine, done = rig.engine(max_pending=1), []
    [future] = submit(engine, 1)
    sys.setprofile(close_before_waiting)
    try:
        with pytest.raises(evo.EngineClosedError):
            engine.submit(X)
    finally:
        sys.setprofile(None)
    assert done == [True]


def test_a_timeout_holds_even_where_close_cannot_wait(rig):
    engine = rig.engine("FP32:GPU,CPU", postprocess=lambda *_: engine.close(timeout=0))
    [hung] = submit(engine, 1)
    rig.cpu.flow()
    engine.infer(X)
    assert isinstance(hung.exception(HANG), evo.EngineClosedError)


def test_close_wakes_every_caller_that_waits_for_room(rig):
    async def two():
        return await asyncio.gather(*map(engine.infer_async, [X, X]), return_exceptions=True)

    engine = rig.engine(max_pending=1)
    submit(engine, 1)
    with ThreadPoolExecutor() as pool:
        blocked = [pool.submit(engine.submit, X) for _ in range(3)]
        awaiting = pool.submit(asyncio.run, two())
        until(lambda: engine.stats().pending == 2)
        engine.close(timeout=0)
        errors = [future.exception(HANG) for future in blocked] + awaiting.result(HANG)
    assert [type(error) for error in errors] == [evo.EngineClosedError] * 5


@pytest.mark.parametrize("thread", ["watchdog", "preprocessing"])
def test_a_finaliser_on_one_of_evos_threads_may_close_the_engine(colours, thread):
    class Closes:
        def __fspath__(self):
            engine.close()
            return str(CAT)

    engine = evo.Engine(colours, preprocess=evo.Preprocess())
    if thread == "watchdog":
        engine._core.runtime.scheduler.watchdog.post(engine.close)
    else:
        assert engine.submit(Closes()).result(HANG).outputs
    assert engine._core.admission.drained.wait(HANG)

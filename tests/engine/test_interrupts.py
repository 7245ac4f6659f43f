"""Ctrl-C, at every point where Python could deliver it to the calling thread."""

import contextlib
import gc
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import evo
from evo.scheduling.reply import FutureReply
from tests.fakes import HANG, until
from tests.marks import POINTS

PACKAGE = str(Path(evo.__file__).parent)
PICTURE = np.zeros((8, 8, 3), np.uint8)
CALLS = {
    "infer": lambda engine: engine.infer(PICTURE),
    "submit": lambda engine: engine.submit(PICTURE).result(HANG),
    "map": lambda engine: list(engine.map([PICTURE] * 2)),
    "unordered map": lambda engine: list(engine.map([PICTURE] * 2, ordered=False)),
    "close": lambda engine: engine.close(),
}


def interrupted(point, work):
    """Signals are handled as a function starts and as a call returns. False if `work` ran out."""
    events = itertools.count()

    def strike(frame, event, called):
        # No program can guard the instant between a lock's __enter__ and its block.
        entering = getattr(called, "__name__", "") == "__enter__"
        ours = frame.f_code.co_filename.startswith(PACKAGE) and not entering
        if ours and event in ("call", "c_return") and next(events) == point:
            raise KeyboardInterrupt

    gc.disable()  # a finaliser would swallow it
    sys.setprofile(strike)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(events) > point


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("devices", ["FP32:CPU", "FP32:GPU,CPU"])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("is_tried", POINTS)
def test_an_interrupt_anywhere_leaks_nothing(colours, four_cores, request, devices, call, is_tried):
    runtime = evo.Runtime()
    settings = {"preprocess": evo.Preprocess(), "pixel_format": "rgb", "max_pending": 2}
    settings |= {"backend": "onnxruntime"}
    if call != "close":  # while another is open, an engine opens in half the time
        request.addfinalizer(evo.Engine(colours, runtime=evo.Runtime(), **settings).close)
    for point in filter(is_tried, itertools.count()):
        engine = evo.Engine(colours, devices, "latency:cpu_threads(1)", runtime=runtime, **settings)
        with contextlib.closing(engine):
            others = engine.submit(PICTURE)
            if call == "close":
                until(lambda: not engine._core.admission.in_flight)  # noqa: B023
            struck = interrupted(point, lambda: CALLS[call](engine))  # noqa: B023
            assert others.result(HANG).outputs, point
            if call != "close":
                assert len(list(engine.map([PICTURE] * 3))) == 3, point
            until(lambda: engine.stats().pending == 0)  # noqa: B023
            engine.close(timeout=HANG)
        assert runtime.cpu_threads == 4, point
        if not struck:
            break
    assert point > 11


def test_a_futures_lock_is_taken_where_no_interrupt_can_strike():
    called, future = [], FutureReply(print)
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        future.done()
    finally:
        sys.setprofile(None)
    assert called == ["done"]


@pytest.mark.parametrize(
    "step", ["evo.engine.runtime.RuntimeCore._apply_budget", "evo.engine.core.Executor"]
)
def test_an_interrupted_opening_keeps_no_budget(double, four_cores, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    runtime = evo.Runtime()
    monkeypatch.setattr(step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        evo.Engine(double, run_mode="latency:cpu_threads(1)", runtime=runtime)
    assert runtime.cpu_threads == 4

"""infer, submit, map and infer_async."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import evo
from tests.fakes import HANG, submit, until
from tests.nets import floats


@pytest.fixture
def engine(double):
    with evo.Engine(double, run_mode="throughput") as engine:
        yield engine


def doubled(results):
    return [int(result.outputs["y"][0]) for result in results]


def test_a_result_says_what_happened(engine):
    result = engine.infer(floats(1, 2))
    assert result.outputs["y"].tolist() == [2, 4]
    assert (result.device, result.simulated) == ("CPU", False)
    assert result.value is result.index is result.error is result.timing.modelled is None
    assert result.timing.inference > 0
    assert [str(spec) for spec in engine.inputs + engine.outputs] == [
        "x float32(n)",
        "y float32(n)",
    ]


def test_many_threads_each_get_their_own_answers(double):
    with evo.Engine(double, "FP32:CPU,GPU", "throughput") as engine, ThreadPoolExecutor(16) as pool:
        results = list(pool.map(engine.infer, map(floats, range(2000))))
    assert doubled(results) == list(range(0, 4000, 2))
    assert sum(device.frames for device in engine.stats().devices.values()) == 2000


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"X": floats(1)}, "unknown input 'X'; did you mean 'x'"),
        ({"x": floats(1), "more": floats(1)}, "unknown input 'more'"),
        ({}, r"lacks the model's input x float32\(n\)"),
        ({"x": [1.0]}, "must be a numpy array, not list"),
        (np.zeros(3), "must have type float32, not float64"),
        (np.zeros((2, 2), np.float32), r"must have shape \(n\), not \(2, 2\)"),
        (np.zeros((8, 8, 3), np.uint8), "pixel_format"),
        (evo.Frame(np.zeros((8, 8, 3), np.uint8), "rgb"), "Pass preprocess="),
        (None, "not NoneType"),
    ],
)
def test_a_bad_input_is_named_and_the_engine_keeps_working(engine, x, message):
    async def awaited(x):
        return await engine.infer_async(x)

    for call in (
        engine.infer,
        lambda x: engine.submit(x).result(),
        lambda x: asyncio.run(awaited(x)),
    ):
        with pytest.raises(evo.FrameError, match=message):
            call(x)
    assert engine.infer(floats(1)).outputs["y"] == 2
    assert (engine.stats().failed, engine.stats().completed) == (3, 1)


def test_the_caller_may_overwrite_a_submitted_tensor(rig):
    engine, x = rig.engine(), floats(1)
    future, coroutine = engine.submit(x), engine.infer_async(x)
    x[:] = 9
    rig.cpu.flow()
    assert doubled([future.result(HANG), asyncio.run(coroutine)]) == [2, 2]


@pytest.mark.parametrize("interpolation", ["linear", "area"])
def test_the_caller_may_overwrite_a_submitted_picture(colours, interpolation):
    def corner(outputs, context):
        return context.frame.to_array("rgb")[0, 0, 0]

    recipe, picture = evo.Preprocess(interpolation=interpolation), np.zeros((8, 8, 3), np.uint8)
    for postprocess in None, corner:
        with evo.Engine(
            colours, preprocess=recipe, postprocess=postprocess, pixel_format="rgb"
        ) as e:
            futures = []
            for level in range(50):
                picture[:] = level
                futures.append(e.submit(picture))
        for level, result in enumerate(future.result() for future in futures):
            assert result.outputs["scores"][0, 0] == pytest.approx(5 * level / 255)
            assert result.value == (level if postprocess else None)


def test_submit_waits_at_max_pending_and_a_cancel_makes_room(rig):
    engine = rig.engine(max_pending=2)
    running, queued = submit(engine, 1, 2)
    with ThreadPoolExecutor() as pool:
        third = pool.submit(engine.submit, floats(3))
        assert not wait([third], timeout=0.1).done
        assert (running.cancel(), queued.cancel()) == (False, True)
        third.result(HANG)
    assert wait([queued], HANG).done
    rig.cpu.flow()
    engine.close()
    assert [call.number for call in rig.cpu.calls] == [1, 3]
    assert (engine.stats().completed, engine.stats().cancelled) == (2, 1)


def test_map_orders_its_results_unless_told_not_to(rig):
    engine = rig.engine("FP32:GPU,CPU", dispatch="priority")
    rig.cpu.flow()
    results = engine.map([floats(1), floats(2)], ordered=False)
    assert next(results).index == 1
    rig.gpu.flow()
    assert [result.index for result in results] == [0]
    assert [result.index for result in engine.map([floats(1)] * 200)] == list(range(200))


def test_map_is_lazy_and_bounded_and_can_be_abandoned(rig):
    engine, pulled = rig.engine(max_pending=3), []
    results = engine.map(pulled.append(n) or floats(n) for n in itertools.count(1))
    assert pulled == []
    with ThreadPoolExecutor() as pool:
        first = pool.submit(next, results)
        rig.cpu.next().finish()
        assert first.result(HANG).index == 0
    until(lambda: engine.stats().pending == 3)
    results.close()
    until(lambda: engine.stats().cancelled == 2)
    assert pulled == [1, 2, 3, 4]


@pytest.mark.parametrize("mode", ["latency", "throughput"])
def test_map_copies_from_a_source_that_refills_one_buffer(double, mode):
    def camera():
        buffer = floats(0)
        for buffer[0] in range(200):
            yield buffer

    with evo.Engine(double, run_mode=mode) as engine:
        assert [result.outputs["y"] for result in engine.map(camera())] == [*range(0, 400, 2)]


def test_a_list_in_throughput_mode_fails_cancels_and_counts_as_any_map_does(rig):
    engine = rig.engine(run_mode="throughput", max_pending=12)
    results = engine.map([floats(1), None, *map(floats, range(2, 30))], errors="yield")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(next, results)
        until(lambda: 1 in rig.cpu.running and len(rig.cpu.running) == 4)
        next(call for call in rig.cpu.calls if call.number == 1).finish()
        assert first.result(HANG).outputs["y"] == 2
    assert isinstance(next(results).error, evo.FrameError)
    until(lambda: engine.stats().pending == 12 and len(rig.cpu.running) == 4)
    results.close()
    rig.cpu.flow()
    engine.close()
    stats = engine.stats()
    assert (stats.completed, stats.failed, stats.cancelled, stats.pending) == (5, 1, 8, 0)


def test_map_gives_a_result_while_its_source_waits_for_the_next_frame(engine):
    seen = threading.Event()

    def camera():
        yield floats(1)
        assert seen.wait(HANG)

    for _ in engine.map(camera()):
        seen.set()
    assert seen.is_set()


def test_map_raises_in_order_or_yields_its_errors(engine):
    xs = [floats(1), "no-such.jpg", floats(3)]
    results = engine.map(xs)
    assert next(results).index == 0
    with pytest.raises(evo.FrameError, match=r"no-such\.jpg"):
        next(results)
    outcomes = [(r.index, type(r.error)) for r in engine.map(xs, errors="yield")]
    assert outcomes == [(0, type(None)), (1, evo.FrameError), (2, type(None))]


def test_a_source_that_raises_loses_no_earlier_frame(engine):
    results = []
    with pytest.raises(ZeroDivisionError):
        results.extend(engine.map(floats(6 // n) for n in (3, 2, 1, 0)))
    assert doubled(results) == [4, 6, 12]


def test_infer_async_waits_for_room_without_blocking_the_loop(rig):
    engine = rig.engine(max_pending=2)

    async def main():
        tasks = [asyncio.create_task(engine.infer_async(floats(n))) for n in range(1, 7)]
        await asyncio.sleep(0)
        assert engine.stats().pending == 2
        tasks.pop().cancel()
        rig.cpu.flow()
        return await asyncio.gather(*tasks)

    assert doubled(asyncio.run(main())) == [2, 4, 6, 8, 10]


def test_callbacks_may_use_any_engine_without_deadlock(double):
    def again(outputs, context):
        y = outputs["y"]
        return engine.submit(y).result(HANG).value if y < 8 else int(y[0])

    chained = []
    settings = {"postprocess": again, "max_pending": 1}
    with evo.Engine(double, run_mode="latency:cpu_threads(1)", **settings) as engine:
        assert engine.infer(floats(1)).value == 8
        future = engine.submit(floats(3))
        future.add_done_callback(lambda _: chained.append(engine.submit(floats(5))))
        until(lambda: chained)
    assert (future.result().value, chained[0].result().value) == (12, 10)


def test_a_decoder_may_use_an_engine_under_a_map(double):
    def decoder(outputs, context):
        other.infer(floats(1))
        return np.float32([[0, 0, 1, 1]]), np.float32([1]), np.int64([0])

    with (
        evo.Engine(double) as other,
        evo.Engine(double, run_mode="throughput", postprocess=evo.Detect(decoder)) as engine,
    ):
        assert [len(result.value) for result in engine.map([floats(1)] * 9)] == [1] * 9


def test_an_exception_in_postprocess_fails_that_frame_alone(double):
    with evo.Engine(double, postprocess=lambda outputs, _: 4 // int(outputs["y"][0])) as engine:
        bad, good = submit(engine, 0, 1)
    assert (type(bad.exception()), good.result().value) == (ZeroDivisionError, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dispatch": "roundrobin"}, "did you mean 'round-robin'"),
        ({"simulate": True}, "use 'missing', 'never' or 'always'"),
        ({"max_pending": 0}, "max_pending must be a whole number of at least 1"),
        ({"device_timeout": 0}, "device_timeout must be above 0"),
        ({"postprocess": evo.Classify}, "an instance such as"),
        ({"preprocess": {}}, "must be an evo.Preprocess"),
        ({"pixel_format": "bgr"}, "Pass preprocess="),
    ],
)
def test_bad_arguments(double, settings, message):
    with pytest.raises(evo.ConfigError, match=message):
        evo.Engine(double, **settings)


def test_stop_iteration_in_postprocess_does_not_hang_its_awaiter(double):
    engine = evo.Engine(double, postprocess=lambda *_: next(iter([])))
    with engine, pytest.raises(RuntimeError, match="postprocess raised StopIteration"):
        asyncio.run(engine.infer_async(floats(1)))

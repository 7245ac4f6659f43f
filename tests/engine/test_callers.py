"""What callers do to engines over months."""

import asyncio
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import evo
from tests import nets
from tests.fakes import HANG, submit, until
from tests.nets import floats


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"backend": "openvino"},
        {"devices": "FP16:MYRIAD"},
        {"devices": "FP32:GPU,CPU", "split_at": ["a"]},
    ],
    ids=str,
)
def test_a_result_outlives_its_input_later_frames_and_the_engine(tmp_path, request, settings):
    if "backend" in settings:
        request.getfixturevalue("openvino")
    text = """g (float[n] x) => (float[n] x, float[n] same, float[n] y) {
        same = Identity(x)  a = Sin(x)  y = Neg(a) }"""
    x, results = np.zeros(1000, np.float32), []
    with evo.Engine(nets.save(tmp_path / "m.onnx", text), **settings) as engine:
        for number in range(20):
            x[:] = number
            results.append(engine.infer(x))
    x[:] = -1
    del engine
    gc.collect()
    for number, result in enumerate(results):
        assert (result.outputs["x"] == number).all() and (result.outputs["same"] == number).all()
        np.testing.assert_allclose(result.outputs["y"], -np.sin(number), atol=1e-3)


def test_cancelled_tasks_give_back_their_room(rig):
    async def main():
        tasks = [asyncio.create_task(engine.infer_async(floats(n))) for n in range(1, 9)]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        rig.cpu.flow()
        return await asyncio.gather(*(engine.infer_async(floats(9)) for _ in range(4)))

    engine = rig.engine(max_pending=3)
    assert [result.outputs["y"] for result in asyncio.run(main())] == [18] * 4
    assert [call.number for call in rig.cpu.calls] == [1, 9, 9, 9, 9]
    until(lambda: engine.stats().pending == 0)


def test_a_frame_may_outlive_its_event_loop(rig):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.infer_async(floats(1)), 0.01)

    engine = rig.engine()
    asyncio.run(main())
    rig.cpu.flow()
    engine.close()
    assert (engine.stats().completed, engine.stats().pending) == (1, 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::evo.EvoWarning")
def test_engines_come_and_go_from_many_threads_under_load(double, four_cores):
    def churn(seed):
        choose = random.Random(seed).choice
        for _ in range(25):
            mode = f"{choose(['latency', 'throughput'])}:cpu_threads({choose(range(5))})"
            engine = evo.Engine(double, choose(["FP32:CPU", "FP32:GPU,CPU"]), mode, runtime=runtime)
            futures = submit(engine, *range(10))
            next(engine.map(floats(n) for n in range(99)))  # and abandoned
            choose([engine.close, lambda: None])()  # or dropped
            del engine
            assert [future.result(HANG).outputs["y"] for future in futures] == [*range(0, 20, 2)]

    runtime = evo.Runtime()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(churn, range(8)))
    until(lambda: gc.collect() >= 0 and not runtime._core.threads.engines)
    assert runtime.cpu_threads == 4


def test_a_device_lost_in_mid_stream_costs_no_frame_and_comes_back(
    double, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("evo.scheduling.health.FIRST_PROBE_DELAY_S", 0.001)
    for name, fault in ("FAILS", "fail_after"), ("HANGS", "hang_after"):
        (tmp_path / f"{name}.toml").write_text(
            f'name = "{name}"\nformats = ["FP32"]\nclock_mhz = 1\nmacs_per_cycle.default = 1\n'
            f"faults = {{ {fault} = 5, recover_after = 2 }}"
        )

    def frames():
        while min(engine.stats().devices[name].frames for name in ("FAILS", "HANGS")) <= 5:
            sent.append(len(sent))
            yield floats(sent[-1])

    sent, runtime = [], evo.Runtime(profiles=list(tmp_path.glob("*.toml")))
    with evo.Engine(double, "FP32:FAILS,HANGS,GPU", device_timeout=0.05, runtime=runtime) as engine:
        assert [result.outputs["y"][0] / 2 for result in engine.map(frames())] == sent
    for name in "FAILS", "HANGS":
        assert engine.stats().devices[name].errors >= 1
        assert f"{name} (simulated) failed and is set aside" in caplog.text
        assert f"{name} (simulated) answered a probe" in caplog.text


def test_frames_wait_their_turn_when_the_system_allows_no_more_threads(double, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with evo.Engine(double, "FP32:GPU,CPU", "throughput") as engine:
        engine.submit(floats(0)).result(HANG)
        monkeypatch.setattr(threading.Thread, "start", refuse)
        futures = submit(engine, *range(50))
    assert [future.result(0).outputs["y"] for future in futures] == [*range(0, 100, 2)]

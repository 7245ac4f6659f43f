"""A million frames over failing devices, and a thousand input sizes: `make soak`."""

import asyncio
import logging
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil

import evo
from benchmarks.pairs import main, seconds
from benchmarks.work import data
from evo.scheduling.dispatch import POLICIES
from tests import nets

FRAMES, THREADS, BATCH = 1_000_000, 32, 50
GROWTH = 0.05
FAULTS = {"FAILS": "fail_after = 2000", "HANGS": "hang_after = 3000"}
PROFILE = """name = "{}"
formats = ["FP32"]
streams = 2
clock_mhz = 100
macs_per_cycle.default = 1
faults = {{ {}, recover_after = 2 }}"""


def by_infer(engine, frames):
    return [engine.infer(x) for x in frames]


def by_submit(engine, frames):
    """Submit the frames, cancel the last if that is still possible, and send it again."""
    futures = [engine.submit(x) for x in frames]
    if futures[-1].cancel():
        futures[-1] = engine.submit(frames[-1])
    assert not wait(futures, 120).not_done, "a frame was lost"
    return [future.result() for future in futures]


def by_map(engine, frames):
    return list(engine.map(frames))


def by_unordered_map(engine, frames):
    return sorted(engine.map(frames, ordered=False), key=lambda result: result.index)


def by_asyncio(engine, frames):
    async def together():
        return await asyncio.gather(*map(engine.infer_async, frames))

    return asyncio.run(together())


CALL_STYLES = by_infer, by_submit, by_map, by_unordered_map, by_asyncio


class Memory:
    """Records resident megabytes against the share of the work done, and checks for growth."""

    def __init__(self):
        self._samples = []

    def sample(self, share):
        self._samples.append((share, psutil.Process().memory_info().rss / 1e6))

    def check(self, warm_up):
        before = statistics.median(
            mb for at, mb in self._samples if warm_up <= at <= warm_up + 0.05
        )
        after = statistics.median(mb for at, mb in self._samples if at >= 0.95)
        print(
            f"  memory {before:.1f} MB when warm, {after:.1f} at the end, {after / before - 1:+.1%}"
        )
        if after > before * (1 + GROWTH):
            sys.exit(f"Memory grew by more than {GROWTH:.0%}.")


def open_engines(folder):
    for name, fault in FAULTS.items():
        Path(folder, f"{name}.toml").write_text(PROFILE.format(name, fault))
    runtime = evo.Runtime(profiles=list(Path(folder).glob("*.toml")))
    text = "g (float[n] x) => (float[n] y) { a = Add(x, x)  y = Abs(a) }"
    model = nets.save(Path(folder, "m.onnx"), text)
    settings = {"runtime": runtime, "simulate": "always"}
    # GPU is timed by its model, so it never fails, and every frame has somewhere to go.
    return [
        *(
            evo.Engine(
                model,
                "FP32:FAILS,HANGS,CPU,GPU",
                mode,
                dispatch=policy,
                device_timeout=1,
                **settings,
            )
            for mode in ("latency", "throughput")
            for policy in POLICIES
        ),
        evo.Engine(model, "FP32:FAILS,CPU", "throughput", **settings),
        evo.Engine(model, "FP32:GPU,CPU", split_at=["a"], **settings),
    ]


def a_million_frames():
    seen, memory, counting = np.ones(FRAMES, np.uint8), Memory(), threading.Lock()
    seen[:] = 0  # written now, so that its pages do not pass for growth
    batches = iter(range(0, FRAMES, BATCH))

    def caller(seed):
        choose = random.Random(seed).choice
        for first in batches:
            numbers = range(first, first + BATCH)
            results = choose(CALL_STYLES)(
                choose(engines), [np.full(4, n, np.float32) for n in numbers]
            )
            answers = [int(result.outputs["y"][0]) // 2 for result in results]
            assert answers == list(numbers), "a frame was given another's result"
            with counting:
                np.add.at(seen, answers, 1)
                if first % 2000 == 0:
                    memory.sample(first / FRAMES)

    logging.getLogger("evo").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(THREADS) as pool:
        engines = open_engines(folder)
        took = seconds(lambda: list(pool.map(caller, range(THREADS))))
        for engine in engines:
            engine.close()
    stats = [engine.stats() for engine in engines]
    frames, errors = Counter(), Counter()
    for name, device in (pair for engine_stats in stats for pair in engine_stats.devices.items()):
        frames[name] += device.frames
        errors[name] += device.errors
    print(f"{FRAMES:,} frames from {THREADS} threads in {took:.0f} s, mostly on simulated devices")
    print(f"  lost {(seen == 0).sum()}, duplicated {(seen > 1).sum()}")
    print(f"  cancelled and sent again: {sum(engine_stats.cancelled for engine_stats in stats):,}")
    print(f"  calls by device: {dict(frames)}; failures: {dict(+errors)}")
    assert (seen == 1).all() and sum(engine_stats.completed for engine_stats in stats) == FRAMES
    assert not any(engine_stats.failed or engine_stats.pending for engine_stats in stats)
    assert all(errors[name] for name in FAULTS), "a device never failed"
    time.sleep(1)
    assert threading.active_count() == 1, "a thread was left"
    memory.check(warm_up=0.2)


def a_thousand_sizes():
    sizes = [(1, 3, 32 * h, 32 * w) for h in range(1, 26) for w in range(1, 41)]
    random.Random(0).shuffle(sizes)
    for devices in "FP32:CPU", "FP16:GPU":
        memory = Memory()
        with evo.Engine(data() / "models/yunet.onnx", devices, simulate="always") as engine:
            for number, size in enumerate(sizes):
                engine.infer(np.zeros(size, np.float32))
                memory.sample(number / len(sizes))
        print(f"{len(sizes):,} input sizes, up to 1280x800, into YuNet on {devices}")
        memory.check(warm_up=0.4)


def signals():
    """Time `evo run` from a signal to its exit, with eight videos queued for ResNet-50."""
    command = [sys.executable, "-m", "evo", "run", "resnet50", *[data() / "video/cars.mp4"] * 8]
    command += ["--devices", "FP16:MYRIAD,GPU,CPU", "--json"]
    for number in signal.SIGINT, signal.SIGTERM:
        waits = []
        for _ in range(5):
            signal.signal(number, signal.default_int_handler)  # or a child may ignore it
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            ) as run:
                run.stdout.readline()
                time.sleep(1)
                run.send_signal(number)
                waits.append(seconds(run.wait))
        print(f"{number.name} ends `evo run` in {min(waits):.2f} to {max(waits):.2f} s")


if __name__ == "__main__":
    main(a_million_frames, a_thousand_sizes, signals)

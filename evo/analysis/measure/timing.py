"""Times engines."""

import itertools
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from evo.engine.batches import frames_to_fill
from evo.engine.engine import Engine
from evo.engine.result import Timing
from evo.models.processors import Input


@dataclass(frozen=True)
class LoadResult:
    """The throughput under full load, and the times of each call."""

    fps: float
    latencies: list[float]  # of whole calls, in seconds
    timings: list[Timing]


def run_load(engines: Sequence[Engine], inputs: Sequence[Input], seconds: float) -> LoadResult:
    """Keep every stream of every engine busy with calls to `infer`, each at least once."""

    def call(number: int, engine: Engine) -> list[tuple[float, Timing]]:
        calls = []
        first = number * len(inputs) // len(callers)  # each caller starts elsewhere
        for frame in _cycle_for(seconds, [*inputs[first:], *inputs[:first]]):
            started = time.perf_counter()
            timing = engine.infer(frame).timing
            calls.append((time.perf_counter() - started, timing))
            if stop.is_set():
                break
        return calls

    callers: list[Engine] = []
    for engine in engines:
        callers += [engine] * frames_to_fill(engine.plan.devices)
    stop = threading.Event()
    began = time.perf_counter()
    with ThreadPoolExecutor(len(callers)) as pool:
        try:
            all_calls = [
                pair for calls in pool.map(call, itertools.count(), callers) for pair in calls
            ]
        finally:
            stop.set()  # on Ctrl-C
    fps = len(all_calls) / (time.perf_counter() - began)
    return LoadResult(
        fps, [latency for latency, _ in all_calls], [timing for _, timing in all_calls]
    )


def measure_map_fps(engine: Engine, inputs: Sequence[Input], count: int) -> float:
    """Return the frames per second of an ordered `map` over `count` frames."""
    started = time.perf_counter()
    for _ in engine.map(itertools.islice(itertools.cycle(inputs), count)):
        pass
    return count / (time.perf_counter() - started)


def measure_latency(engine: Engine, inputs: Sequence[Input], seconds: float) -> float:
    """Return the median seconds of a call to `infer`, with no other under way."""
    times = []
    for frame in _cycle_for(seconds, inputs):
        started = time.perf_counter()
        engine.infer(frame)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _cycle_for(seconds: float, inputs: Sequence[Input]) -> Iterator[Input]:
    """Yield the inputs over and over for `seconds`, and at least one."""
    end = time.perf_counter() + seconds
    for frame in itertools.cycle(inputs):
        yield frame
        if time.perf_counter() >= end:
            return

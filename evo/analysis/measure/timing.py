"""Timing engines. Machines are noisy, so things to be compared are measured in turns."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from evo.engine.engine import Engine
from evo.engine.processors import Input
from evo.engine.result import Timing

Key = TypeVar("Key")


@dataclass(frozen=True)
class Run:
    fps: float
    latencies: list[float]  # of whole calls, in seconds
    timings: list[Timing]


def drive(engines: Sequence[Engine], inputs: Sequence[Input], seconds: float) -> Run:
    """Keep every stream of every engine busy with calls to `infer`, each at least once."""

    def call(number: int, engine: Engine) -> list[tuple[float, Timing]]:
        calls = []
        first = number * len(inputs) // len(callers)
        for x in _for(seconds, [*inputs[first:], *inputs[:first]]):
            started = time.perf_counter()
            timing = engine.infer(x).timing
            calls.append((time.perf_counter() - started, timing))
            if stop.is_set():
                break
        return calls

    callers = [e for e in engines for device in e.plan.devices for _ in range(device.streams)]
    began, stop = time.perf_counter(), threading.Event()
    with ThreadPoolExecutor(len(callers)) as pool:
        try:
            every = [pair for calls in pool.map(call, itertools.count(), callers) for pair in calls]
        finally:
            stop.set()  # on Ctrl-C
    fps = len(every) / (time.perf_counter() - began)
    return Run(fps, [latency for latency, _ in every], [timing for _, timing in every])


def map_rate(engine: Engine, inputs: Sequence[Input], count: int) -> float:
    """The frames a second of an ordered `map` over `count` frames."""
    started = time.perf_counter()
    for _ in engine.map(itertools.islice(itertools.cycle(inputs), count)):
        pass
    return count / (time.perf_counter() - started)


def latency(engine: Engine, inputs: Sequence[Input], seconds: float) -> float:
    """The median seconds of a call to `infer`, with no other under way."""
    times = []
    for x in _for(seconds, inputs):
        started = time.perf_counter()
        engine.infer(x)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def in_turns(measures: Mapping[Key, Callable[[], float]], rounds: int) -> dict[Key, float]:
    """Each measure's median. Every other round goes backwards, so that none is always first."""
    found: dict[Key, list[float]] = {key: [] for key in measures}
    for number in range(rounds):
        for key in reversed(found) if number % 2 else found:
            found[key].append(measures[key]())
    return {key: statistics.median(values) for key, values in found.items()}


def _for(seconds: float, inputs: Sequence[Input]) -> Iterator[Input]:
    end = time.perf_counter() + seconds
    for x in itertools.cycle(inputs):
        yield x
        if time.perf_counter() >= end:
            return

"""Measures an engine's speed and memory, by run mode and number of instances."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np
import psutil

from evo._util.progress import tracked
from evo._util.text import duration, table, with_simulation
from evo.analysis.measure.timing import run_load
from evo.descriptors import RunMode
from evo.engine.hosted import HostedEngine
from evo.engine.runtime import Runtime
from evo.engine.spec import EngineSpec
from evo.models.processors import Input
from evo.scheduling.stats import Percentiles

_MEMORY_POLL_S = 0.02


@dataclass(frozen=True)
class BenchRow:
    """The measurements for one run mode and number of instances."""

    run_mode: str
    instances: int
    first: float  # seconds from opening the first instance to its first result
    frames: int
    fps: float
    latency: Percentiles  # of a call to `infer`, with as many callers as there are streams
    peak_memory: int  # resident bytes of the whole process


@dataclass(frozen=True)
class Bench:
    """The report that `evo bench` prints. `simulated` says whether any device was simulated."""

    model: str
    devices: str
    simulated: bool
    input: str  # "tensors", or "frames" that were decoded beforehand
    rows: tuple[BenchRow, ...]

    @property
    def title(self) -> str:
        return f"{self.model} on {self.devices}{with_simulation(self.simulated)}, from {self.input}"

    def __str__(self) -> str:
        header = "run mode", "instances", "first result", "frames a second", "latency", "memory"
        rows = [
            (
                row.run_mode,
                row.instances,
                duration(row.first),
                f"{row.fps:,.1f}",
                row.latency,
                f"{row.peak_memory / 1e6:,.0f} MB",
            )
            for row in self.rows
        ]
        return (
            f"{table(header, rows)}\n{self.title}. Latency is p50/p95/p99 in ms, and memory is the "
            "whole process's peak."
        )


def bench(
    spec: EngineSpec,
    runtime: Runtime,
    inputs: Sequence[Input],
    modes: Sequence[RunMode],
    instances: Sequence[int],
    seconds: float,
) -> tuple[BenchRow, ...]:
    """Measure an engine for `seconds` in each run mode and number of instances."""
    cases = [(mode, count) for count in instances for mode in modes]
    rows = [
        _measure_row(replace(spec, run_mode=mode), runtime, inputs, count, seconds)
        for mode, count in tracked(cases, "Measuring")
    ]
    return tuple(sorted(rows, key=lambda row: row.run_mode))


def _measure_row(
    spec: EngineSpec, runtime: Runtime, inputs: Sequence[Input], count: int, seconds: float
) -> BenchRow:
    with _watch_peak_memory() as peak, contextlib.ExitStack() as stack:
        started = perf_counter()
        engines = [stack.enter_context(HostedEngine(spec, runtime))]
        engines[0].infer(inputs[0])
        first = perf_counter() - started
        engines += [stack.enter_context(HostedEngine(spec, runtime)) for _ in range(count - 1)]
        run_load(engines[:1], inputs, 0)  # a warm-up, since each stream's first run allocates
        run = run_load(engines, inputs, seconds)
    latency = Percentiles(*np.percentile(run.latencies, [50, 95, 99]).tolist())
    mode = str(spec.run_mode)
    return BenchRow(mode, count, first, len(run.latencies), run.fps, latency, peak[0])


@contextlib.contextmanager
def _watch_peak_memory() -> Iterator[list[int]]:
    """Poll the resident memory, and keep its peak in the one-item list that is yielded.

    The operating system's own peak cannot be reset between rows.
    """
    memory = psutil.Process().memory_info
    done = threading.Event()
    peak = [memory().rss]

    def watch() -> None:
        while not done.wait(_MEMORY_POLL_S):
            peak[0] = max(peak[0], memory().rss)

    watcher = threading.Thread(target=watch, name="evo-memory", daemon=True)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()

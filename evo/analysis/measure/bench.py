"""An engine's speed and memory, by run mode and number of instances."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import psutil

from evo._util.progress import tracked
from evo._util.text import duration, table, with_simulation
from evo.analysis.measure.timing import drive
from evo.descriptors import RunMode
from evo.engine.engine import Engine
from evo.engine.processors import Input
from evo.scheduling.stats import Percentiles

_SAMPLING = 0.02  # seconds between looks at the memory


@dataclass(frozen=True)
class Row:
    run_mode: str
    instances: int
    first: float  # seconds from opening the first instance to its first result
    frames: int
    fps: float
    latency: Percentiles  # of a call to `infer`, with as many callers as there are streams
    peak_memory: int  # resident bytes of the whole process


@dataclass(frozen=True)
class Bench:
    """Measured on this host. If `simulated`, so were the simulated devices."""

    model: str
    devices: str
    simulated: bool
    input: str  # "tensors", or "frames" that were decoded beforehand
    rows: tuple[Row, ...]

    @property
    def title(self) -> str:
        return f"{self.model} on {self.devices}{with_simulation(self.simulated)}, from {self.input}"

    def __str__(self) -> str:
        header = "run mode", "instances", "first result", "frames a second", "latency", "memory"
        rows = [
            (
                *(x.run_mode, x.instances, duration(x.first)),
                *(f"{x.fps:,.1f}", x.latency, f"{x.peak_memory / 1e6:,.0f} MB"),
            )
            for x in self.rows
        ]
        return (
            f"{table(header, rows)}\n{self.title}. Latency is p50/p95/p99 in ms, and memory is the "
            "whole process's peak."
        )


def bench(
    arguments: Mapping[str, Any],
    inputs: Sequence[Input],
    modes: Sequence[RunMode],
    instances: Sequence[int],
    seconds: float,
) -> tuple[Row, ...]:
    """`arguments` are Engine's. Each row is measured for `seconds`."""
    cases = [(mode, count) for count in instances for mode in modes]
    rows = [
        _row({**arguments, "run_mode": mode}, inputs, count, seconds)
        for mode, count in tracked(cases, "Measuring")
    ]
    return tuple(sorted(rows, key=lambda row: row.run_mode))


def _row(arguments: Mapping[str, Any], inputs: Sequence[Input], count: int, seconds: float) -> Row:
    with _peak_memory() as peak, contextlib.ExitStack() as stack:
        started = perf_counter()
        engines = [stack.enter_context(Engine(**arguments))]
        engines[0].infer(inputs[0])
        first = perf_counter() - started
        engines += [stack.enter_context(Engine(**arguments)) for _ in range(count - 1)]
        drive(engines[:1], inputs, 0)  # every stream's first run allocates
        run = drive(engines, inputs, seconds)
    latency = Percentiles(*np.percentile(run.latencies, [50, 95, 99]).tolist())
    mode = str(arguments["run_mode"])
    return Row(mode, count, first, len(run.latencies), run.fps, latency, peak[0])


@contextlib.contextmanager
def _peak_memory() -> Iterator[list[int]]:
    """The system's own peak cannot be reset between rows."""
    memory, done = psutil.Process().memory_info, threading.Event()
    peak = [memory().rss]

    def watch() -> None:
        while not done.wait(_SAMPLING):
            peak[0] = max(peak[0], memory().rss)

    (watcher := threading.Thread(target=watch, name="evo-memory", daemon=True)).start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()

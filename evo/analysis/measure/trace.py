"""A run as a Chrome trace, which Perfetto opens: one lane for each stream and each host thread."""

import contextlib
import json
import math
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, TextIO

from evo._util.atomic import check_writable, replacing
from evo.engine.hosted import HostedEngine
from evo.engine.result import Timing
from evo.scheduling.bindings import Attempt, Observer


class Trace(Observer):
    """Writes events as they come, so a long run takes no more memory than a short one."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._began = perf_counter()
        self._lock = threading.Lock()
        self._closed = False
        self._free_at: dict[str, list[float]] = {}  # of each lane, by its group
        self._calls = deque[tuple[str, float, float]]()  # not yet written: device, start and end
        file.write("[")
        self._separator = "\n"

    def call_ended(self, attempt: Attempt, now: float) -> None:
        if attempt.units:  # the frames of a batch make one call, and one of them holds its stream
            self._calls.append((str(attempt.binding), attempt.started, now))

    def frame(self, name: str, began: float, decoded: float, timing: Timing) -> None:
        """Note the host's work on a frame whose `infer`, called at `decoded`, has just returned."""
        now = perf_counter()
        stages = {
            "decode": (began, decoded),
            "preprocess": (decoded, decoded + timing.preprocess),
            "postprocess": (now - timing.postprocess, now),
        }
        with self._lock:
            if not self._closed:
                lane = self._lane("Host", "thread", began, now)
                self._slice(lane, name, began, now)
                for stage, (start, end) in stages.items():
                    if end > start:
                        self._slice(lane, stage, start, end)
                self._write_calls()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._write_calls()
            self._file.write("\n]\n")

    def _write_calls(self) -> None:
        while self._calls:
            device, start, end = self._calls.popleft()
            lane = self._lane(device, "stream", start, end)
            self._slice(lane, "inference", start, end)

    def _lane(self, group: str, noun: str, start: float, end: float) -> dict[str, int]:
        """Return a lane of the group that is free at `start`, adding one if there is none."""
        # Work comes in the order that it ended, so the best fit needs the fewest lanes.
        lanes = self._free_at.setdefault(group, [])
        number = max(
            ((at, n) for n, at in enumerate(lanes) if at <= start), default=(0, len(lanes))
        )[1]
        pid = list(self._free_at).index(group) + 1
        place = {"pid": pid, "tid": pid * 10_000 + number}
        if number == len(lanes):
            lanes.append(-math.inf)
            self._write(ph="M", name="process_name", args={"name": group}, **place)
            self._write(ph="M", name="thread_name", args={"name": f"{noun} {number}"}, **place)
        lanes[number] = end
        return place

    def _slice(self, lane: dict[str, int], name: str, start: float, end: float) -> None:
        first, last = (round((each - self._began) * 1e6) for each in (start, end))
        self._write(ph="X", name=name, ts=first, dur=last - first, **lane)

    def _write(self, **event: Any) -> None:
        self._file.write(self._separator + json.dumps(event))
        self._separator = ",\n"


@contextlib.contextmanager
def tracing(path: Path, engine: HostedEngine) -> Iterator[Trace]:
    """Write a trace of an engine to a file, for as long as the block lasts."""
    check_writable(path)
    with (
        replacing(path, even_if_interrupted=True) as partial,
        partial.open("w", encoding="utf-8") as file,
        contextlib.closing(Trace(file)) as trace,
        engine.observed_by(trace),
    ):
        yield trace

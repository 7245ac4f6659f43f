"""Runs large batches row by row on onnxruntime, where that is faster and their size has no code.

Text recognition sends nearly every batch at a new width, so little of it is ever compiled. But one
row stays in the CPU's caches where a batch does not, and each thread can have a row to itself.
"""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from evo import cache
from evo._util.tensors import random_tensor
from evo._util.timing import relative_times
from evo.backends import isolation
from evo.backends.arithmetic import Arithmetic
from evo.backends.native import store
from evo.backends.onnxruntime.cpu import CpuRunner
from evo.backends.onnxruntime.options import Level, cpu_session, session_options
from evo.backends.onnxruntime.sessions import Sessions
from evo.backends.protocols import Runner
from evo.backends.sizes import background, rows
from evo.backends.sizes.tally import Size, Tally
from evo.integrations.dropin.source import SessionSource
from evo.models.model import Model

_ALL_SIZES: Size = ()
_MIN_BATCH_S = 0.05  # of CPU time
_TRIAL_S, _TRIAL_BATCHES = 3.0, 6  # what a trial is expected to cost
_TIMING_SECONDS = 2.0
_REQUIRED_SPEEDUP = 1.1
_SMALLEST_SHARE = 0.25  # of the row that was timed; much smaller ones may well be faster together


class PlainRows:
    """Has one batch timed both ways, in the background, once batches have cost as much as that.

    `has_arena` is the session's `enable_cpu_mem_arena`, which the rows' sessions follow.
    """

    def __init__(self, source: SessionSource, has_arena: bool) -> None:
        self.speedup = 0.0
        self._source, self._has_arena = source, has_arena
        self._key = cache.key_of(store.key_for(source.model, "plain rows"), has_arena)
        self.tally = Tally(self._key)
        self._runner: Runner | None = None
        self._min_values = 0.0
        self._has_looked = self._is_settled = False

    def find(self, size: Size) -> Runner | None:
        """Return the runner, if this size is a batch that should gain from it."""
        row = rows.row_of(self._source.model, size)
        if row and not self._has_looked:
            self._has_looked = True
            if folder := cache.find("selection", self._key, cache.Lease()):
                self._settle(folder, self._source.model)
        return self._runner if row and _values(row) >= self._min_values else None

    def count(self, size: Size, cpu_seconds: float) -> None:
        """Count a call that ran in the user's session, and start the trial if it is due."""
        if self._is_settled or cpu_seconds < _MIN_BATCH_S:
            return
        if not (row := rows.row_of(self._source.model, size)):
            return
        cost = self.tally.add(_ALL_SIZES, cpu_seconds)

        def work() -> None:
            self.tally.restart(_ALL_SIZES, cost.attempts + 1)
            model, _ = self._source.fetch()

            def write(folder: Path) -> None:
                arguments = model, size, self._has_arena
                is_apart = rows.keeps_rows_apart(model, row, may_work=True)
                speedup = is_apart and isolation.run_isolated("Timing a batch", _time, *arguments)
                (folder / "verdict.json").write_text(json.dumps([speedup, _values(row)]))

            self._settle(cache.entry("selection", self._key, write, model.lease), model)

        if cost.has_paid_for(_TRIAL_S, _TRIAL_BATCHES):
            background.try_to_start(self, work)

    def _settle(self, folder: Path, model: Model) -> None:
        self._is_settled = True
        self.speedup, timed_values = json.loads((folder / "verdict.json").read_bytes())
        if self.speedup >= _REQUIRED_SPEEDUP:
            self._min_values = _SMALLEST_SHARE * timed_values
            self._runner = _by_rows(model, self._has_arena)


def _by_rows(model: Model, has_arena: bool) -> Runner:
    return rows.RowByRow(CpuRunner(model, "FP32", Sessions(model, Arithmetic(), has_arena)))


def _values(size: Size) -> int:
    return sum(map(math.prod, size))


def _time(model: Model, size: Size, has_arena: bool, progress: isolation.Progress) -> float:
    """Return how many times as fast the rows are as the batch, on one thread."""
    options = session_options(1, Level.ORT_ENABLE_ALL, exact_8_bit=False)
    options.enable_cpu_mem_arena = has_arena
    specs = zip(model.inputs, size, strict=True)
    feed = {spec.name: random_tensor(spec, shape) for spec, shape in specs}
    by_rows = _by_rows(model, has_arena)
    by_rows.call(feed, 1, math.inf).run()  # which opens its session
    calls: dict[str, Callable[[], object]] = {
        "rows": lambda: by_rows.call(feed, 1, math.inf).run(),
        "batch": partial(cpu_session(model.path, options).run, None, feed),
    }
    return relative_times(calls, _TIMING_SECONDS)["batch"]

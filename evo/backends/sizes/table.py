"""A model's code for each input size, and the decision of when to make more.

A size is compiled once it has cost about as much without code as compiling it would. So compiling
at most doubles the CPU time, whatever sizes come, and a size that never recurs costs nothing.
Each attempt that is cut short doubles that price, so a short program soon stops making them.

Frames read the table without a lock. A change replaces a dict, or sets one of its items.
"""

import itertools
import time
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from evo import cache
from evo._util.tensors import Tensors
from evo._util.text import dimensions
from evo.backends import isolation
from evo.backends.native import store
from evo.backends.native.runner import NativeRunner
from evo.backends.protocols import Runner
from evo.backends.registry import AUTO
from evo.backends.selection import auto
from evo.backends.selection.auto_timing import Selection
from evo.backends.sizes import background, rows
from evo.backends.sizes.tally import Cost, Size, Tally
from evo.compiler.runtime.sharing import SharedMemory
from evo.errors import DeviceError, EvoError
from evo.models.model import Model

MAX_PROGRAMS = 64  # each holds two file descriptors
MIN_FRAME_S = 1e-4  # a quicker model gains nothing
_MAX_SIZES_SEEN, _MAX_MISSES = 1024, 32
# What compiling is expected to cost: a fixed part, the weights' part, and the checks' frames.
_COMPILE_S, _COMPILED_BYTES_PER_S, _CHECKED_FRAMES = 1.5, 100e6, 4
_ROW_BY_ROW_WEIGHT = 0.1  # of a batch's time, which is about the most that its own code saves
_PROVEN_SPEEDUP = 1.2  # after which the next sizes are not timed


class Outcome(NamedTuple):
    """What came of compiling one size."""

    size: Size
    notes: tuple[str, ...]
    compiled_share: float = 0.0
    precision: str = ""
    speedup: float | None = None  # over onnxruntime, if that was measured

    def __str__(self) -> str:
        return f"For {' and '.join(map(dimensions, self.size))}: {' '.join(self.notes)}"


class Source(Protocol):
    """Stands behind a Model of which only the fingerprint, inputs and outputs are known."""

    size: int  # in bytes

    def fetch(self) -> tuple[Model, str]:
        """Return the whole model, with a file that is there now, and the format for its code."""


@dataclass
class _Entry:
    runner: Runner | None  # None if onnxruntime is to run this size
    used_at: float


class CompiledSizes:
    """Any thread may use it. `close` ends its background work, and frees its code.

    backend: "auto" keeps code only if it is faster than onnxruntime, and "native" always does.
    lend: gives background work its place in a thread budget.
    times_every_size: with "auto", whether to go on timing sizes after one has won clearly.
    source: is asked for the model before each compile.
    runner: the class that runs a size's code.
    """

    def __init__(
        self,
        model: Model,
        format: str,
        backend: str = AUTO,
        lend: background.Lend | None = None,
        times_every_size: bool = False,
        source: Source | None = None,
        runner: type[NativeRunner] = NativeRunner,
    ) -> None:
        self.outcomes: dict[Size, Outcome] = {}  # the last few, oldest first
        self._compiling: Size | None = None
        self._source, self._runner_class = source, runner
        self._model, self._format, self._backend, self._lend = model, format, backend, lend
        self._times_every_size, self._is_proven = times_every_size, False
        self._names = [spec.name for spec in model.inputs]
        self._entries: dict[Size, _Entry] = {}
        self._usual: dict[Size, _Entry] = {}  # the size that was known at opening, which stays
        self._looked_up: dict[Size, bool] = {}  # for each size that has come
        self._misses = 0
        self._keeps_rows_apart: bool | None = None
        self._memory = SharedMemory()
        self._tally = Tally(store.key_for(model, f"{format} tally"))
        model_bytes = source.size if source else model.path.stat().st_size
        self._compile_seconds = _COMPILE_S + model_bytes / _COMPILED_BYTES_PER_S
        self._is_closed = False

    @property
    def compiling(self) -> Size | None:
        """The size that this process is compiling in the background."""
        return self._compiling if background.is_working_for(self) else None

    def add_usual(self, size: Size, runner: Runner | None) -> None:
        """Record the size that was known at opening, and its code if it has any."""
        self._usual[size] = _Entry(runner, 0)
        if isinstance(runner, NativeRunner):
            self._memory = runner.memory

    def size_of(self, feed: Tensors) -> Size:
        return tuple([feed[name].shape for name in self._names])

    def is_settled(self, size: Size) -> bool:
        """Whether there is nothing more to compile for this size."""
        return size in self._usual or size in self._entries

    def find(self, size: Size) -> Runner | None:
        """Return the code for this size, if there is some in memory."""
        if entry := self._usual.get(size) or self._entries.get(size):
            entry.used_at = time.monotonic()
            return entry.runner
        row = rows.row_of(self._model, size) if self._keeps_rows_apart else None
        runner = self.find(row) if row else None
        return rows.RowByRow(runner) if runner else None

    def outcome_of(self, size: Size) -> Outcome | None:
        """Return what came of compiling this size, or else its row."""
        return self.outcomes.get(size) or self.outcomes.get(rows.row_of(self._model, size) or ())

    def is_new(self, size: Size) -> bool:
        """Whether `look_up` would look in the cache. It does not once the table is full."""
        return not self._looked_up.get(size) and len(self._entries) < MAX_PROGRAMS

    def look_up(self, size: Size) -> Runner | None:
        """Do as `find` does, but the first time that a size comes, also look in the cache.

        That takes a millisecond, so after many misses in a row it waits for the second time.
        """
        if self.is_new(size):
            if len(self._looked_up) >= _MAX_SIZES_SEEN:
                self._looked_up = {}
            is_due = self._misses < _MAX_MISSES or size in self._looked_up
            self._looked_up[size] = is_due
            if is_due:
                self.compile(size, may_work=False)
                self._misses = 0 if self.find(size) else self._misses + 1
        return self.find(size)

    def count(self, size: Size, cpu_seconds: float) -> None:
        """Count a frame of a size that is not settled, and start compiling it if that is due."""
        if (self._backend == AUTO and cpu_seconds < MIN_FRAME_S) or size == self.compiling:
            return
        charged, row = size, rows.row_of(self._model, size)
        if row and self._keeps_rows_apart is not False and not self.is_settled(row):
            charged = row  # whose code would serve a batch of any length
        weight = _ROW_BY_ROW_WEIGHT if self.find(size) else 1
        cost = self._tally.add(charged, cpu_seconds * weight)
        if not self._is_due(cost) or self._is_closed:
            return

        def work() -> None:
            self._compiling = size
            try:
                self._tally.restart(charged, cost.attempts + 1)  # first, as the process may end
                self.compile(size, stops_at_rows=True)
                if self.is_settled(charged):
                    self._tally.restart(charged, attempts=0)
            finally:
                self._compiling = None

        background.try_to_start(self, work, self._lend)

    def compile(self, size: Size, may_work: bool = True, stops_at_rows: bool = False) -> None:
        """Settle a size. If that fails, onnxruntime goes on running it, and an outcome says why.

        may_work: if false, only use what the cache has.
        stops_at_rows: for a batch that had no code, be content with the code for one row.
        """
        try:
            with isolation.one_child() if may_work else isolation.no_child():
                if may_work and self._source:
                    self._model, self._format = self._source.fetch()
                self._compile(size, may_work, stops_at_rows)
        except (EvoError, OSError, MemoryError) as error:
            self._report(Outcome(size, (auto.nothing_compiled(error),)))

    def save_tally(self) -> None:
        self._tally.save()

    def close(self) -> None:
        self._is_closed = True
        background.cancel(self)
        self._entries, self._usual, self._memory = {}, {}, SharedMemory()
        self.save_tally()

    def _is_due(self, cost: Cost) -> bool:
        return cost.has_paid_for(self._compile_seconds, _CHECKED_FRAMES)

    def _compile(self, size: Size, may_work: bool, stops_at_rows: bool) -> None:
        row = rows.row_of(self._model, size)
        if row and not self.is_settled(size) and not self.find(size):
            if self._keeps_rows_apart is None:
                self._keeps_rows_apart = rows.keeps_rows_apart(self._model, row, may_work)
            if self._keeps_rows_apart:
                self._compile(row, may_work, stops_at_rows)
            if stops_at_rows and self.find(size):
                return
        if self.is_settled(size):
            return
        model, by_rows = self._at(size), self.find(size)
        if not (may_work or auto.is_cached(model, self._format, self._backend)):
            return
        runner, selection = self._load(model)
        if runner and by_rows and row:
            is_faster = rows.is_whole_faster(model, self._at(row), self._format, may_work)
            if is_faster is None:
                return
            runner = runner if is_faster else None
        if by_rows and row and not runner and (of_row := self.outcomes.get(row)):
            selection = selection._replace(speedup=of_row.speedup)
        self._add(size, runner or by_rows, selection)

    def _at(self, size: Size) -> Model:
        """Return the model with its inputs fixed. Its lease ends when its code is dropped."""
        specs = zip(self._model.inputs, size, strict=True)
        inputs = tuple(replace(spec, shape=shape) for spec, shape in specs)
        return replace(self._model, inputs=inputs, image_input=None, lease=cache.Lease())

    def _load(self, model: Model) -> tuple[Runner | None, Selection]:
        selection = Selection("native")
        if self._backend == AUTO:
            briefly = replace(model, lease=cache.Lease())  # a choice, once read, need not stay open
            selection = auto.select_for_size(briefly, self._format, is_timed=not self._is_proven)
        if selection.backend != "native":
            return None, selection
        if (selection.speedup or 0) >= _PROVEN_SPEEDUP and not self._times_every_size:
            self._is_proven = True
        compiled = store.compile_cached(model, self._format)
        if not compiled.stages:
            return None, selection._replace(notes=compiled.notes)
        source = replace(self._model, image_input=None, lease=model.lease)
        shapes = model.expected_shapes()
        return self._runner_class(source, self._format, compiled, shapes, self._memory), selection

    def _add(self, size: Size, runner: Runner | None, selection: Selection) -> None:
        """Put a size in the table, in place of the one that was used longest ago if it is full."""
        if self._is_closed:
            raise DeviceError("The engine was closed.")
        newest_first = sorted(self._entries.copy().items(), key=lambda item: -item[1].used_at)
        kept = dict(newest_first[: MAX_PROGRAMS - 1])
        self._entries = kept | {size: _Entry(runner, time.monotonic())}
        if runner:
            share, speedup = runner.compiled_share, selection.speedup
            self._report(Outcome(size, runner.notes, share, runner.precision, speedup))
        else:
            self._report(Outcome(size, selection.notes))

    def _report(self, outcome: Outcome) -> None:
        others = [item for item in self.outcomes.items() if item[0] != outcome.size]
        self.outcomes = dict(itertools.chain(others[1 - MAX_PROGRAMS :], [(outcome.size, outcome)]))

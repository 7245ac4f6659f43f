"""Runs a batch through the code for one row, if the model keeps its rows apart."""

import contextlib
import json
import queue
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from evo import cache
from evo._util.tensors import Tensors, random_tensor
from evo._util.timing import relative_times
from evo.backends import isolation
from evo.backends.batching.stacking import stack
from evo.backends.failures import is_resource_failure
from evo.backends.native import NativeBackend, store
from evo.backends.onnxruntime.options import Level, cpu_session, run_options, session_options
from evo.backends.protocols import Call, Runner
from evo.backends.sizes.tally import Size
from evo.compiler.runtime.helpers import helped_by
from evo.models.model import Model

_REQUIRED_SPEEDUP = 1.05
_TIMING_SECONDS = 2.0
_STOP_TIMEOUT_S = 0.5


class RowByRow(Runner):
    """Gives each row of a batch to a runner for one row."""

    def __init__(self, row: Runner) -> None:
        self._row = row
        self.precision, self.compiled_share = row.precision, row.compiled_share
        self.notes = (*row.notes, "A batch runs row by row.")

    def call(self, feed: Tensors, units: int, timeout: float) -> Call:
        return _RowCalls(self._row, feed, units, timeout)


class _RowCalls(Call):
    """Threads that each have a row of their own never wait for each other, so rows come first."""

    def __init__(self, row: Runner, feed: Tensors, units: int, timeout: float) -> None:
        self._row, self._feed, self._units, self._timeout = row, feed, units, timeout
        self._count = len(next(iter(feed.values())))
        self._outputs: Tensors = {}
        self._calls: dict[int, Call] = {}  # those under way, by row
        self._is_stopped = False

    def run(self) -> Tensors:
        done = 0
        while left := self._count - done:
            lanes = min(left, self._units)
            self._run_rows(range(done, done := self._count - left % lanes), lanes)
        return self._outputs

    def stop(self) -> None:
        self._is_stopped = True
        for call in self._calls.copy().values():
            call.stop()

    def _run_rows(self, rows: range, lanes: int) -> None:
        """Run some rows, `lanes` at a time. Any that a helper is too late for, this thread runs."""
        waiting, ended = deque(rows), queue.SimpleQueue[Exception | None]()

        def take_rows() -> None:
            with contextlib.suppress(IndexError):
                while True:
                    ended.put(self._try_row(waiting.popleft(), self._units // lanes))

        try:
            with helped_by([take_rows] * (lanes - 1)):
                take_rows()
                errors = [ended.get() for _ in rows]
        except BaseException:  # Ctrl-C. A helper that is in onnxruntime at the exit would abort it.
            waiting.clear()
            self.stop()
            deadline = time.monotonic() + _STOP_TIMEOUT_S
            while self._calls and time.monotonic() < deadline:
                time.sleep(0.001)
            raise
        if error := next(filter(None, errors), None):
            raise error

    def _try_row(self, row: int, units: int) -> Exception | None:
        feed = {name: array[row : row + 1] for name, array in self._feed.items()}
        try:
            # This stores the call and then reads the flag, and `stop` does the reverse.
            call = self._calls[row] = self._row.call(feed, units, self._timeout)
            if self._is_stopped:
                call.stop()
            for name, array in call.run().items():
                if name not in self._outputs:
                    shape = self._count, *array.shape[1:]
                    self._outputs.setdefault(name, np.empty(shape, array.dtype))
                np.concatenate([array], out=self._outputs[name][row : row + 1])  # no broadcasting
            self.backend = call.backend
        except Exception as error:
            return error
        finally:
            self._calls.pop(row, None)
        return None


def row_of(model: Model, size: Size) -> Size | None:
    """Return the size of one row, or None unless this is a batch along a free first axis."""
    firsts = {shape[:1] for shape in size}
    if len(firsts) != 1 or firsts.pop() <= (1,):
        return None
    row = tuple((1, *shape[1:]) for shape in size)
    return (
        row
        if all(spec.fits(shape) for spec, shape in zip(model.inputs, row, strict=True))
        else None
    )


def keeps_rows_apart(model: Model, row: Size, may_work: bool) -> bool | None:
    """Whether each row of a batch gets what it would alone. None if that would take work."""
    key = store.key_for(model, "rows apart")
    return _verdict(key, may_work, "Trying a batch", _check_rows, model, row)


def is_whole_faster(whole: Model, row: Model, format: str, may_work: bool) -> bool | None:
    """Whether a batch's own code beats the code for a row. None if that would take work."""
    key = store.key_for(whole, f"{format} against rows")
    return _verdict(key, may_work, "Timing a batch", _time_both, whole, row, format)


def _verdict(
    key: str, may_work: bool, title: str, function: Callable[..., bool], *arguments: Any
) -> bool | None:
    def write(folder: Path) -> None:
        verdict = isolation.run_isolated(title, function, *arguments)
        (folder / "verdict.json").write_text(json.dumps(verdict))

    lease = cache.Lease()
    folder = (
        cache.entry("selection", key, write, lease)
        if may_work
        else cache.find("selection", key, lease)
    )
    return bool(json.loads((folder / "verdict.json").read_bytes())) if folder else None


def _check_rows(model: Model, row: Size, progress: isolation.Progress) -> bool:
    from evo.backends.batching.batch_check import CannotBatchError, batchable_form

    try:
        return batchable_form(model) is model or _batches_as_it_is(model, row)
    except CannotBatchError:
        return False


def _batches_as_it_is(model: Model, row: Size) -> bool:
    """Whether a model whose layers were only tried in a rewritten copy needed no rewriting.

    Any declared size of 1 is reason enough to make that copy, and most exports have one.
    """
    from evo.compiler.verification import is_close

    specs = list(zip(model.inputs, row, strict=True))
    feeds = [{x.name: random_tensor(x, shape, seed) for x, shape in specs} for seed in range(3)]
    feeds[1] = {name: (array / 4).astype(array.dtype) for name, array in feeds[1].items()}
    session = cpu_session(model.path, session_options(1, Level.ORT_ENABLE_ALL, exact_8_bit=False))
    try:
        *alone, together = (session.run(None, x, run_options()) for x in (*feeds, stack(feeds)))
    except Exception as error:  # onnxruntime's errors derive from Exception alone
        if is_resource_failure(error):
            raise
        return False
    # Outputs that are the same for every row could hide that rows are mixed.
    return all(
        found.shape == (expected := np.concatenate(rows)).shape
        and is_close(found, expected)
        and not np.array_equal(rows[0], rows[1])
        for found, *rows in zip(together, *alone, strict=True)
    )


def _time_both(whole: Model, row: Model, format: str, progress: isolation.Progress) -> bool:
    shapes, backend = whole.expected_shapes() or {}, NativeBackend()
    feed = {spec.name: random_tensor(spec, shapes[spec.name]) for spec in whole.inputs}

    def run(runner: Runner) -> Tensors:
        return runner.call(feed, 1, np.inf).run()

    runners = {"whole": backend.load(whole, format), "rows": RowByRow(backend.load(row, format))}
    calls = {name: partial(run, runner) for name, runner in runners.items()}
    return relative_times(calls, _TIMING_SECONDS)["rows"] > _REQUIRED_SPEEDUP

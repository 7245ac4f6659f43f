"""Gives a session's calls to compiled code where there is some, and has more made."""

import math
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn

import numpy as np
import onnxruntime as ort

from evo._util.tensors import Array, Tensors
from evo.backends.native.runner import NativeRunner
from evo.backends.sizes import background
from evo.backends.sizes.table import MIN_FRAME_S, CompiledSizes
from evo.backends.sizes.tally import Size
from evo.errors import DeviceError
from evo.integrations.dropin.budget import budget_for
from evo.integrations.dropin.model_files import ModelFiles
from evo.integrations.dropin.plain_rows import PlainRows
from evo.integrations.dropin.source import SessionSource
from evo.integrations.dropin.usage import Usage

PlainRun = Callable[[Any, Any, Any], Any]
"""onnxruntime's own `run`."""

_QUICK_CALLS = 50  # after this many in a row that were too quick to gain, as many go unexamined
_CALLS_AFTER_FAILURE = 10  # that go straight to onnxruntime, lest each be run twice


class _CodeOnly(NativeRunner):
    """Leaves the frames that its code cannot take to the user's session, and opens no second."""

    @property
    def fallback_sessions(self) -> NoReturn:
        raise DeviceError("its code does not handle a value in the input")


class _Contained:
    """Makes a block's failure the reason why a call was not compiled, and no error."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._usage.reason = f"Evo gave way to onnxruntime: {str(error).rstrip('.')}."
        return True


class Accelerator:
    """Any thread may use it. Only what onnxruntime itself raises comes out of `run`."""

    def __init__(
        self, session: ort.InferenceSession, files: ModelFiles, format: str, usage: Usage
    ) -> None:
        source = SessionSource(session, files, format)
        self.sizes = CompiledSizes(
            source.model, source.format, times_every_size=True, source=source, runner=_CodeOnly
        )
        options = session.get_session_options()
        self.plain_rows = PlainRows(source, options.enable_cpu_mem_arena)
        weakref.finalize(self, self.sizes.save_tally)
        weakref.finalize(self, self.plain_rows.tally.save)
        self._usage, self._contained = usage, _Contained(usage)
        self._inputs = source.model.inputs
        self._outputs = [spec.name for spec in source.model.outputs]
        self._may_have_adapters = bool(session.get_overridable_initializers())
        self._budget = budget_for(options.intra_op_num_threads)
        self._quick_calls = self._calls_to_skip = 0

    def run(self, plain_run: PlainRun, names: Any, feed: Any, options: Any) -> Any:
        if self._calls_to_skip > 0:
            self._calls_to_skip -= 1
            return plain_run(names, feed, options)
        if not (self._is_plain_feed(feed) and self._is_plain_request(names, options)):
            self._usage.reason = "Compiled code takes an array for each input, and nothing else."
            return plain_run(names, feed, options)
        size, threads = self.sizes.size_of(feed), self._budget.take()
        try:
            found, has_failed = None, True
            with self._contained:
                found, has_failed = self._run_faster(size, feed, threads), False
            # If the run was ended meanwhile, onnxruntime raises its own error for that.
            if found and not (options and options.terminate):
                return [found[name] for name in names or self._outputs]
            started = perf_counter()
            outputs = plain_run(names, feed, options)
            if has_failed:
                self._calls_to_skip = _CALLS_AFTER_FAILURE
                return outputs
            with self._contained:
                self._count_plain_call(size, (perf_counter() - started) * threads)
            return outputs
        finally:
            self._budget.give_back(threads)

    def _is_plain_feed(self, feed: Any) -> bool:
        """Whether it holds just the model's inputs, as arrays that onnxruntime would accept."""
        return (
            isinstance(feed, dict)
            and len(feed) == len(self._inputs)
            and all(
                isinstance(array := feed.get(spec.name), np.ndarray)
                and array.dtype == spec.dtype
                and array.size
                and spec.fits(array.shape)
                for spec in self._inputs
            )
        )

    def _is_plain_request(self, names: Any, options: Any) -> bool:
        if options is not None and (
            not isinstance(options, ort.RunOptions) or options.terminate or self._may_have_adapters
        ):
            return False
        return names is None or (
            isinstance(names, list | tuple)
            and all(isinstance(name, str) and name in self._outputs for name in names)
            and len({*names}) == len(names)
        )

    def _run_faster(self, size: Size, feed: Tensors, threads: int) -> Tensors | None:
        """Return new arrays for all of the outputs, or None if there is no faster way."""
        code = self.sizes.look_up(size)
        if not (runner := code or self.plain_rows.find(size)):
            return None
        started = perf_counter()
        feed = {name: np.require(np.asarray(x), None, "A") for name, x in feed.items()}
        outputs = _as_own_arrays(runner.call(feed, threads, math.inf).run(), feed)
        seconds, self._quick_calls = perf_counter() - started, 0
        if not self.sizes.is_settled(size):  # it ran row by row
            self.sizes.count(size, seconds * threads)
        if code:
            outcome = self.sizes.outcome_of(size)
            self._usage.compiled.add(seconds, outcome.speedup if outcome else None)
            self._usage.precision = code.precision
        else:
            self._usage.by_rows.add(seconds, self.plain_rows.speedup)
            self._usage.reason = self._explain(size)
        return outputs

    def _count_plain_call(self, size: Size, cpu_seconds: float) -> None:
        """Count a call towards getting a faster way, and note why it had none."""
        if cpu_seconds < MIN_FRAME_S:
            self._usage.reason = "Its calls are too quick to gain."
            self._quick_calls += 1
            if self._quick_calls >= _QUICK_CALLS:
                self._calls_to_skip = _QUICK_CALLS
            return
        self._quick_calls = 0
        if not self.sizes.is_settled(size):
            self.sizes.count(size, cpu_seconds)
        self.plain_rows.count(size, cpu_seconds)
        self._usage.reason = self._explain(size)

    def _explain(self, size: Size) -> str:
        outcome = self.sizes.outcome_of(size)
        if outcome and not outcome.compiled_share:
            return " ".join(outcome.notes)
        if outcome or background.is_working():
            return "The compiler had not finished by the last call. `evo compile` can run it first."
        return "No input size has yet taken as long, over all runs, as compiling it would."


def _as_own_arrays(outputs: Tensors, feed: Tensors) -> Tensors:
    """Copy any output that is an input or another output, as in a graph that only passes it on."""
    arrays: dict[str, Array] = {}
    for name, array in outputs.items():
        is_shared = any(array is other for other in (*feed.values(), *arrays.values()))
        arrays[name] = array.copy() if is_shared else array
    return arrays

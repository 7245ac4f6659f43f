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
from evo.backends.protocols import Runner
from evo.backends.sizes.table import MIN_FRAME_S, CompiledSizes
from evo.backends.sizes.tally import Size
from evo.errors import DeviceError
from evo.integrations.dropin.budget import budget_for
from evo.integrations.dropin.model_files import ModelFiles
from evo.integrations.dropin.source import SessionSource
from evo.integrations.dropin.usage import Usage

PlainRun = Callable[[Any, Any, Any], Any]
"""onnxruntime's own `run`."""

_QUICK_CALLS = 50  # after this many in a row that were too quick to gain, as many go unexamined


class _CodeOnly(NativeRunner):
    """Leaves the frames that its code cannot take to the user's session, and opens no second."""

    @property
    def fallback_sessions(self) -> NoReturn:
        raise DeviceError("it does not handle a value in the input")


class Accelerator:
    """Any thread may use it. Only what onnxruntime itself raises comes out of `run`."""

    def __init__(
        self, session: ort.InferenceSession, files: ModelFiles, format: str, usage: Usage
    ) -> None:
        source = SessionSource(session, files, format)
        self.sizes = CompiledSizes(
            source.model, source.format, times_every_size=True, source=source, runner=_CodeOnly
        )
        weakref.finalize(self, self.sizes.save_tally)
        self._usage = usage
        self._inputs = source.model.inputs
        self._outputs = [spec.name for spec in source.model.outputs]
        self._may_have_adapters = bool(session.get_overridable_initializers())
        self._budget = budget_for(session.get_session_options().intra_op_num_threads)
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
            code = self._look_up(size)
            found = self._run_code(code, size, feed, threads) if code else None
            # If the run was ended meanwhile, onnxruntime raises its own error for that.
            if found and not (options and options.terminate):
                return [found[name] for name in names or self._outputs]
            started = perf_counter()
            outputs = plain_run(names, feed, options)
            if not code:
                self._count(size, (perf_counter() - started) * threads)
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

    def _look_up(self, size: Size) -> Runner | None:
        try:
            return self.sizes.look_up(size)
        except Exception as error:
            self._usage.reason = f"The cache cannot be read: {error}"
            return None

    def _run_code(self, code: Runner, size: Size, feed: Tensors, threads: int) -> Tensors | None:
        """Return new arrays for all of the outputs, or None if the code fails."""
        started = perf_counter()
        try:
            feed = {name: np.require(np.asarray(x), None, "A") for name, x in feed.items()}
            outputs = _as_own_arrays(self._run_rows(code, size, feed, threads), feed)
        except Exception as error:
            self._usage.reason = f"The compiled code gave way to onnxruntime: {error}."
            return None
        self._quick_calls = 0
        outcome = self.sizes.outcome_of(size)
        speedup = outcome.speedup if outcome else None
        self._usage.add_compiled(perf_counter() - started, speedup, code.precision)
        return outputs

    def _run_rows(self, code: Runner, size: Size, feed: Tensors, threads: int) -> Tensors:
        started = perf_counter()
        outputs = code.call(feed, threads, math.inf).run()
        if not self.sizes.is_settled(size):  # it ran row by row, and its own code may be faster
            self.sizes.count(size, (perf_counter() - started) * threads)
        return outputs

    def _count(self, size: Size, cpu_seconds: float) -> None:
        """Count a call that had no code, and note why it had none."""
        if cpu_seconds < MIN_FRAME_S:
            self._usage.reason = "Its calls are too quick to gain."
            self._quick_calls += 1
            if self._quick_calls >= _QUICK_CALLS:
                self._calls_to_skip = _QUICK_CALLS
            return
        self._quick_calls = 0
        try:
            if not self.sizes.is_settled(size):
                self.sizes.count(size, cpu_seconds)
        except Exception as error:
            self._usage.reason = f"Compiling could not start: {error}"
        else:
            self._usage.reason = self._explain(size)

    def _explain(self, size: Size) -> str:
        if self.sizes.compiling:
            return "The compiler had not finished by the last call. `evo compile` works ahead."
        if outcome := self.sizes.outcome_of(size):
            return " ".join(outcome.notes)
        return "No input size has yet taken as long, over all runs, as compiling it would."


def _as_own_arrays(outputs: Tensors, feed: Tensors) -> Tensors:
    """Copy any output that is an input or another output, as in a graph that only passes it on."""
    arrays: dict[str, Array] = {}
    for name, array in outputs.items():
        is_shared = any(array is other for other in (*feed.values(), *arrays.values()))
        arrays[name] = array.copy() if is_shared else array
    return arrays

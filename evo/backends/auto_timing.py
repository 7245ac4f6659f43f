"""Times the CPU's backends against each other on one model. It runs in a child process."""

import functools
import statistics
import time
import warnings
from collections.abc import Callable, Mapping

from evo._util.tensors import Tensors, noise
from evo.backends import registry
from evo.backends.auto import DEFAULT, Selection
from evo.backends.isolation import Progress
from evo.backends.native import NativeRunner
from evo.backends.native.store import CompiledModel
from evo.backends.protocols import Runner
from evo.compiler.verification import is_close
from evo.errors import EvoWarning, FrameError
from evo.models.model import Model

_LEAD = 1.05  # that a backend needs over a preferred one
_TOLERANCES = {"I8": 0.05}  # as in the conformance suite; the others are held to FP32's
_CLEAR_LEAD = 1.2  # in every round, which ends the timing early
_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 3, 41, 3.0


def run_trial(model: Model, format: str, compiled: CompiledModel, progress: Progress) -> Selection:
    """Select the fastest backend that gives onnxruntime's outputs, on one thread."""
    others = [name for name in registry.installed_for("CPU") if name not in ("native", DEFAULT)]
    notes = [] if compiled.stages else list(compiled.notes)
    shapes = model.expected_shapes() or {}
    feed = {spec.name: noise(spec, shapes[spec.name]) for spec in model.inputs}
    runners: dict[str, Runner] = {}
    try:
        if compiled.stages:  # which were verified one by one
            runners["native"] = NativeRunner(model, format, compiled)
        runners[DEFAULT] = registry.module_of(DEFAULT).cpu_backend().load(model, format)
        expected = _run(runners[DEFAULT], feed) if others or compiled.stages else {}
    except FrameError:
        return Selection(DEFAULT, ("No backends are timed, as the model rejects a random input.",))
    progress(0.3)

    for name in others:
        try:
            with warnings.catch_warnings(action="error", category=EvoWarning):
                runner = registry.module_of(name).cpu_backend().load(model, format)
                found = _run(runner, feed)
        except Exception:  # a native library that does not load raises anything
            continue
        tolerance = _TOLERANCES.get(format)
        if all(is_close(found[output], values, tolerance) for output, values in expected.items()):
            runners[name] = runner
    progress(0.7)
    if len(runners) == 1:
        return Selection(DEFAULT, tuple(notes))

    seconds = _time_in_turns(
        {name: functools.partial(_run, x, feed) for name, x in runners.items()}
    )
    best = fastest(seconds)
    if compiled.stages and best != "native":
        lead = seconds["native"] / seconds[best]
        notes.append(f"Evo's own kernels are not used, because {best} is {lead:.2f}x as fast here.")
    return Selection(best, tuple(notes))


def fastest(seconds: Mapping[str, float]) -> str:
    """The first backend, in order of preference, that no other is clearly ahead of."""
    return next(name for name, taken in seconds.items() if taken < _LEAD * min(seconds.values()))


def _run(runner: Runner, feed: Tensors) -> Tensors:
    return runner.call(feed, 1, float("inf")).run()


def _time_in_turns(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Return each call's time as a multiple of the first's, the median over interleaved rounds."""
    first, *rest = calls
    ratios: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + _SECONDS
    calls[first]()  # the others have run once already
    for rounds in range(1, _MAX_ROUNDS + 1):
        seconds = {}
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            seconds[name] = time.perf_counter() - started
        for name, taken in seconds.items():
            ratios[name].append(taken / seconds[first])
        is_clear = all(min(ratios[name]) > _CLEAR_LEAD for name in rest)
        if rounds >= _MIN_ROUNDS and (is_clear or time.perf_counter() > deadline):
            break
    return {name: statistics.median(values) for name, values in ratios.items()}

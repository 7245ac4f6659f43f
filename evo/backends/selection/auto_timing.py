"""Times the CPU's backends against each other on one model. It runs in a child process."""

import functools
import statistics
import textwrap
import time
import warnings
from collections.abc import Callable, Mapping

from evo._util.tensors import Tensors, random_tensor
from evo.backends import registry
from evo.backends.isolation import Progress
from evo.backends.native import NativeRunner
from evo.backends.native.store import CompiledModel
from evo.backends.protocols import Runner
from evo.backends.selection.auto import DEFAULT, Selection
from evo.compiler.verification import is_close
from evo.errors import EvoWarning, FrameError
from evo.models.model import Model

_REQUIRED_SPEEDUP = 1.05  # for a backend to be chosen over a preferred one
_TOLERANCES = {"I8": 0.05}  # as in the conformance suite; the others are held to FP32's
_DECISIVE_SPEEDUP = 1.2  # the timing ends early if the first backend has this in every round
_MIN_ROUNDS, _MAX_ROUNDS = 3, 41
_TIME_LIMIT_S = 3.0


def time_backends(
    model: Model, format: str, compiled: CompiledModel, progress: Progress
) -> Selection:
    """Select the fastest backend that gives onnxruntime's outputs, on one thread."""
    others = [name for name in registry.installed_for("CPU") if name not in ("native", DEFAULT)]
    notes = [] if compiled.stages else list(compiled.notes)
    if others and any(spec.dtype.kind == "i" and spec.dtype.itemsize >= 4 for spec in model.inputs):
        notes += [f"{name} was not timed: it may not check indices." for name in others]
        others = []
    shapes = model.expected_shapes() or {}
    feed = {spec.name: random_tensor(spec, shapes[spec.name]) for spec in model.inputs}
    runners: dict[str, Runner] = {}
    try:
        if compiled.stages:  # which were verified one by one
            runners["native"] = NativeRunner(model, format, compiled)
        runners[DEFAULT] = registry.open_cpu_backend(DEFAULT).load(model, format)
        expected = _run(runners[DEFAULT], feed) if others or compiled.stages else {}
    except FrameError:
        return Selection(DEFAULT, ("No backends are timed, as the model rejects a random input.",))
    progress(0.3)

    for name in others:
        try:
            with warnings.catch_warnings(action="error", category=EvoWarning):
                runner = registry.open_cpu_backend(name).load(model, format)
                runner.prepare(1, 1)
                _check_outputs(_run(runner, feed), expected, format)
        except Exception as error:  # a native library raises anything
            cause = textwrap.shorten(str(error), 200, placeholder=" ...") or type(error).__name__
            notes.append(f"{name} was not timed: {cause.rstrip('. ')}.")
        else:
            runners[name] = runner
    progress(0.7)
    if len(runners) == 1:
        return Selection(DEFAULT, tuple(notes))

    calls = {name: functools.partial(_run, runner, feed) for name, runner in runners.items()}
    seconds = _time_interleaved(calls)
    best = fastest(seconds)
    if compiled.stages and best != "native":
        gain = seconds["native"] / seconds[best]
        notes.append(f"Evo's own kernels are not used, because {best} is {gain:.2f}x as fast here.")
    return Selection(best, tuple(notes))


def fastest(seconds: Mapping[str, float]) -> str:
    """Return the first backend, in order of preference, that no other beats by 5%."""
    threshold = _REQUIRED_SPEEDUP * min(seconds.values())
    return next(name for name, taken in seconds.items() if taken < threshold)


def _check_outputs(found: Tensors, expected: Tensors, format: str) -> None:
    """Raise ValueError unless a backend's outputs are close to onnxruntime's."""
    for name, values in expected.items():
        if name not in found or not is_close(found[name], values, _TOLERANCES.get(format)):
            raise ValueError(f"its output {name!r} differs from onnxruntime's")


def _run(runner: Runner, feed: Tensors) -> Tensors:
    return runner.call(feed, 1, float("inf")).run()


def _time_interleaved(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Return each call's time as a multiple of the first's, the median over interleaved rounds."""
    first, *rest = calls
    ratios: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + _TIME_LIMIT_S
    calls[first]()  # the others have run once already
    for rounds in range(1, _MAX_ROUNDS + 1):
        seconds = {}
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            seconds[name] = time.perf_counter() - started
        for name, taken in seconds.items():
            ratios[name].append(taken / seconds[first])
        is_decided = all(min(ratios[name]) > _DECISIVE_SPEEDUP for name in rest)
        if rounds >= _MIN_ROUNDS and (is_decided or time.perf_counter() > deadline):
            break
    return {name: statistics.median(values) for name, values in ratios.items()}

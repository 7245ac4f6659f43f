"""Times the CPU's backends against each other on one model. It runs in a child process."""

import functools
import textwrap
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from evo._util.tensors import Tensors, random_tensor
from evo._util.timing import relative_times
from evo.backends import registry
from evo.backends.failures import is_resource_failure
from evo.backends.isolation import Progress
from evo.backends.native.compiled import CompiledModel
from evo.backends.native.runner import NativeRunner
from evo.backends.protocols import Runner
from evo.backends.registry import DEFAULT
from evo.errors import EvoWarning, FrameError
from evo.models.model import Model

_REQUIRED_SPEEDUP = 1.05  # for a backend to be chosen over a preferred one
_TOLERANCES = {"I8": 0.05}  # as in the conformance suite; the others are held to FP32's
# The timing ends early if the first backend has this in every round. With as much over onnxruntime
# in FP32, no other backend is worth the seconds that it takes to load.
_DECISIVE_SPEEDUP = 1.2
_TIME_LIMIT_S = 1.5


class Selection(NamedTuple):
    """The chosen backend, with sentences for the user that explain the choice."""

    backend: str
    notes: tuple[str, ...] = ()
    speedup: float | None = None  # over onnxruntime, if that was measured


def time_backends(
    model: Model, format: str, compiled: CompiledModel, tries_others: bool, progress: Progress
) -> Selection:
    """Select the fastest backend that gives onnxruntime's outputs, on one thread."""
    others = [name for name in registry.installed_for("CPU") if name not in ("native", DEFAULT)]
    notes = [] if compiled.stages else list(compiled.notes)
    if not (compiled.stages or (others and tries_others)):
        return Selection(DEFAULT, tuple(notes))
    shapes = model.expected_shapes() or {}
    feed = {spec.name: random_tensor(spec, shapes[spec.name]) for spec in model.inputs}
    runners: dict[str, Runner] = {}
    if compiled.stages:  # which have passed their checks
        runners["native"] = NativeRunner(model, format, compiled)
    runners[DEFAULT] = registry.open_cpu_backend(DEFAULT).load(model, format)
    try:
        seconds = _time(runners, feed)
        progress(0.5)
        is_exact = format in ("FP32", "FP16")
        if tries_others and not (is_exact and seconds[DEFAULT] >= _DECISIVE_SPEEDUP):
            rivals = _load_rivals(others, model, format, feed, runners[DEFAULT], notes)
            seconds = _time(runners | rivals, feed) if rivals else seconds
    except FrameError:
        return Selection(DEFAULT, ("No backends are timed, as the model rejects a random input.",))
    best = fastest(seconds)
    if compiled.stages and best != "native":
        gain = seconds["native"] / seconds[best]
        notes.append(f"Evo's own kernels are not used, because {best} is {gain:.2f}x as fast here.")
    return Selection(best, tuple(notes), seconds[DEFAULT] / seconds[best])


def _load_rivals(
    names: list[str], model: Model, format: str, feed: Tensors, reference: Runner, notes: list[str]
) -> dict[str, Runner]:
    """Load those backends that give the reference's outputs, and add a note for each other."""
    if any(spec.dtype.kind == "i" and spec.dtype.itemsize >= 4 for spec in model.inputs):
        notes += [f"{name} was not timed: it may not check indices." for name in names]
        return {}
    runners, expected = {}, _run(reference, feed) if names else {}
    for name in names:
        try:
            with warnings.catch_warnings(action="error", category=EvoWarning):
                runner = registry.open_cpu_backend(name).load(model, format)
                runner.prepare(1, 1)
                _check_outputs(_run(runner, feed), expected, format)
        except Exception as error:  # a native library raises anything
            if is_resource_failure(error) or isinstance(error.__cause__, OSError):  # so not cached
                raise
            cause = textwrap.shorten(str(error), 200, placeholder=" ...") or type(error).__name__
            notes.append(f"{name} was not timed: {cause.rstrip('. ')}.")
        else:
            runners[name] = runner
    return runners


def fastest(seconds: Mapping[str, float]) -> str:
    """Return the first backend, in order of preference, that no other beats by 5%."""
    threshold = _REQUIRED_SPEEDUP * min(seconds.values())
    return next(name for name, taken in seconds.items() if taken < threshold)


def _check_outputs(found: Tensors, expected: Tensors, format: str) -> None:
    """Raise ValueError unless a backend's outputs are close to onnxruntime's."""
    from evo.compiler.verification import is_close

    for name, values in expected.items():
        if name not in found or not is_close(found[name], values, _TOLERANCES.get(format)):
            raise ValueError(f"its output {name!r} differs from onnxruntime's")


def _run(runner: Runner, feed: Tensors) -> Tensors:
    return runner.call(feed, 1, float("inf")).run()


def _time(runners: Mapping[str, Runner], feed: Tensors) -> dict[str, float]:
    """Return each runner's time as a multiple of the first's."""
    if len(runners) == 1:
        return dict.fromkeys(runners, 1.0)
    for runner in runners.values():
        runner.prepare(1, 1)
    calls = {name: functools.partial(_run, runner, feed) for name, runner in runners.items()}
    return relative_times(calls, _TIME_LIMIT_S, _DECISIVE_SPEEDUP)

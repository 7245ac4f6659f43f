"""Finding the fastest settings on this machine that still give the right answers."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from evo._util.progress import tracked
from evo._util.text import duration, table
from evo.analysis.compare.engines import compare
from evo.analysis.measure.timing import drive, in_turns, latency
from evo.backends import hardware, registry
from evo.descriptors import DEVICE_FORMATS, FORMATS, DeviceDescriptor, RunMode, split_unit
from evo.engine.engine import Engine
from evo.engine.processors import Input
from evo.engine.runtime import Runtime
from evo.errors import DeviceError, EvoError, EvoWarning
from evo.models.lookup import find_model
from evo.scheduling.machine import Machine, read_machine

GOALS = ("throughput", "latency")
_ROUNDS = 5
_CLEAR = 1.03  # what a less usual setting must gain, so that noise does not choose


@dataclass(frozen=True)
class Settings:
    devices: str
    run_mode: str
    backend: str = registry.AUTO
    dispatch: str = "round-robin"


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    agreement: float | None  # with the reference
    fps: float | None  # for the goal of latency, one frame at a time
    error: str | None = None  # why it was left out


@dataclass(frozen=True)
class Tuning:
    goal: str
    best: Settings
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        def speed(each: Candidate) -> str:
            if each.fps is None:
                return f"left out: {each.error}"
            text = f"{each.fps:,.1f} frames a second"
            text = duration(1 / each.fps) if self.goal == "latency" else text
            return text + "  <- chosen" * (each.settings == self.best)

        rows = [
            (
                *(x.settings.devices, x.settings.run_mode, x.settings.backend),
                *("-" if x.agreement is None else f"{x.agreement:.1%}", speed(x)),
            )
            for x in self.candidates
        ]
        return table(("devices", "run mode", "backend", "agreement", self.goal), rows)


def tune(
    arguments: Mapping[str, Any], inputs: Sequence[Input], goal: str, threads: int, seconds: float
) -> Tuning:
    """`arguments` are Engine's, less those to be chosen. `threads` caps the budget unless 0."""
    if find_model(arguments["model"])[0].quantised:
        formats = ["I8"]
    else:
        formats = list(FORMATS) if arguments.get("calibration") else ["FP32"]
    engines: dict[Settings, Engine] = {}
    agreements: dict[Settings, float] = {}
    errors: dict[Settings, str] = {}
    every = list(candidates(read_machine(), _accelerators(), formats, goal, threads))
    with (
        contextlib.ExitStack() as stack,
        warnings.catch_warnings(action="ignore", category=EvoWarning),
    ):

        def opened(settings: Settings) -> Engine:
            # Each has a runtime of its own, or they would all get the smallest budget.
            chosen = {**vars(settings), "runtime": Runtime(), "simulate": "never"}
            return stack.enter_context(Engine(**{**arguments, **chosen}))

        reference = opened(every[0])
        for settings in tracked(every, "Checking"):
            try:
                check = compare(engine := opened(settings), reference, inputs)
            except EvoError as error:
                if settings == every[0]:
                    raise
                errors[settings] = " ".join(str(error).split())[:200]
                continue
            agreements[settings] = check.agreement
            if check.passed or settings == every[0]:
                engines[settings] = engine
            else:
                errors[settings] = f"its outputs differ ({check.measure})"
        measure = partial(_rate, goal, inputs, seconds / _ROUNDS / len(engines))
        rates = in_turns({key: partial(measure, each) for key, each in engines.items()}, _ROUNDS)
    found = (Candidate(x, agreements.get(x), rates.get(x), errors.get(x)) for x in every)
    best = next(key for key, fps in rates.items() if fps * _CLEAR >= max(rates.values()))
    return Tuning(goal, best, tuple(found))


def candidates(
    machine: Machine, accelerators: Sequence[str], formats: Sequence[str], goal: str, threads: int
) -> Iterator[Settings]:
    """The most usual and most precise come first."""
    backends = registry.installed_for("CPU")
    for format in formats:
        if format != "FP16":  # which the CPU computes in FP32
            for backend, mode in itertools.product(backends, _modes(machine, goal, threads)):
                if format != "BF16" or backend == "native":  # likewise on the others
                    yield Settings(f"{format}:CPU", str(mode), backend)
        able = [name for name in accelerators if format in DEVICE_FORMATS[split_unit(name)[0]]]
        usual = str(RunMode(goal, threads))
        yield from (Settings(f"{format}:{name}", usual) for name in able)
        if able and goal == "throughput":
            together = DeviceDescriptor(format, (*able, "CPU"))
            yield Settings(str(together), usual, dispatch="earliest-finish")


def _modes(machine: Machine, goal: str, threads: int) -> list[RunMode]:
    budget = min(threads, machine.threads) or machine.cores
    halves = [budget >> shift for shift in range(1, 4) if budget >> shift]
    modes = [RunMode(goal, threads)]
    modes += [RunMode(goal, n) if goal == "latency" else RunMode(goal, threads, n) for n in halves]
    if not threads and machine.threads > machine.cores:
        modes.append(RunMode(goal, machine.threads))
    return modes


def _accelerators() -> list[str]:
    names: list[str] = []
    for kind in "GPU", "NPU":
        with contextlib.suppress(DeviceError):  # `evo devices` explains a broken backend
            count = len(hardware.list_hardware(kind))
            names += (f"{kind}.{n}" if n else kind for n in range(count))
    return names


def _rate(goal: str, inputs: Sequence[Input], seconds: float, engine: Engine) -> float:
    if goal == "latency":
        return 1 / latency(engine, inputs, seconds)
    return drive([engine], inputs, seconds).fps

"""Finds the fastest settings on this machine that still give the right answers."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from evo._util.progress import tracked
from evo._util.text import duration, table
from evo._util.timing import measure_interleaved
from evo.analysis.compare.engines import compare
from evo.analysis.measure.timing import measure_latency, run_load
from evo.backends import registry
from evo.backends.selection import hardware
from evo.descriptors import (
    DEVICE_FORMATS,
    FORMATS,
    DeviceDescriptor,
    FormatTable,
    RunMode,
    parse_run_mode,
    split_unit,
)
from evo.engine.engine import Engine
from evo.engine.hosted import HostedEngine
from evo.engine.runtime import Runtime
from evo.engine.spec import EngineSpec, RuntimeSpec
from evo.errors import EvoError, EvoWarning
from evo.models.processors import Input
from evo.models.resolve import resolve
from evo.scheduling.machine import Machine, read_machine

GOALS = ("throughput", "latency")
_ROUNDS = 5
_MIN_GAIN = 1.03  # what a less usual setting must gain, so that noise does not choose


@dataclass(frozen=True)
class Settings:
    """The arguments of Engine that tuning chooses."""

    devices: str
    run_mode: str
    backend: str = registry.AUTO
    dispatch: str = "round-robin"

    def applied_to(self, spec: EngineSpec, runtime: RuntimeSpec) -> EngineSpec:
        """Return a spec with these settings."""
        return replace(
            spec,
            devices=runtime.catalogue.parse_devices(self.devices),
            run_mode=parse_run_mode(self.run_mode),
            backend=self.backend,
            dispatch=self.dispatch,
            split_at=(),
        )


@dataclass(frozen=True)
class Candidate:
    """One choice of settings, with its accuracy and speed."""

    settings: Settings
    agreement: float | None  # with the reference
    fps: float | None  # for the goal of latency, one frame at a time
    error: str | None = None  # why it was left out


@dataclass(frozen=True)
class Tuning:
    """The report that `evo tune` prints."""

    goal: str
    best: Settings
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        def speed(candidate: Candidate) -> str:
            if candidate.fps is None:
                return f"left out: {candidate.error}"
            text = f"{candidate.fps:,.1f} frames a second"
            text = duration(1 / candidate.fps) if self.goal == "latency" else text
            return f"{text}  <- chosen" if candidate.settings == self.best else text

        rows = [
            (
                candidate.settings.devices,
                candidate.settings.run_mode,
                candidate.settings.backend,
                "-" if candidate.agreement is None else f"{candidate.agreement:.1%}",
                speed(candidate),
            )
            for candidate in self.candidates
        ]
        return table(("devices", "run mode", "backend", "agreement", self.goal), rows)


def tune(
    spec: EngineSpec,
    runtime: RuntimeSpec,
    inputs: Sequence[Input],
    goal: str,
    threads: int,
    seconds: float,
) -> Tuning:
    """Check and time each candidate, and choose the fastest that agrees with the first.

    The runtime's remote devices are tried too. `threads` caps the CPU budget unless it is 0.
    """
    model = resolve(spec)
    formats = list(FORMATS) if spec.calibration else ["FP32"]
    if model.model.quantised:
        formats = ["I8"]
    engines: dict[Settings, Engine] = {}
    agreements: dict[Settings, float] = {}
    errors: dict[Settings, str] = {}
    remotes = runtime.remotes
    device_formats = {**DEVICE_FORMATS, **{name: remotes[name].formats for name in remotes}}
    devices = [*_accelerators(), *remotes]
    all_settings = list(candidates(read_machine(), devices, formats, goal, threads, device_formats))
    with (
        contextlib.ExitStack() as stack,
        warnings.catch_warnings(action="ignore", category=EvoWarning),
    ):

        def open_engine(settings: Settings) -> Engine:
            # Each has a runtime of its own, or they would all get the smallest budget.
            chosen = replace(settings.applied_to(spec, runtime), simulate="never")
            return stack.enter_context(HostedEngine(chosen, Runtime(remotes=remotes), model))

        reference = open_engine(all_settings[0])
        for settings in tracked(all_settings, "Checking"):
            try:
                engine = open_engine(settings)
                check = compare(engine, reference, inputs)
            except EvoError as error:
                if settings == all_settings[0]:
                    raise
                errors[settings] = " ".join(str(error).split())[:200]
                continue
            agreements[settings] = check.agreement
            if check.passed or settings == all_settings[0]:
                engines[settings] = engine
            else:
                errors[settings] = f"its outputs differ ({check.measure})"
        measure = partial(_measure_fps, goal, inputs, seconds / _ROUNDS / len(engines))
        timers = {settings: partial(measure, engine) for settings, engine in engines.items()}
        rates = measure_interleaved(timers, _ROUNDS)
    found = [
        Candidate(settings, agreements.get(settings), rates.get(settings), errors.get(settings))
        for settings in all_settings
    ]
    best = next(
        settings for settings, fps in rates.items() if fps * _MIN_GAIN >= max(rates.values())
    )
    return Tuning(goal, best, tuple(found))


def candidates(
    machine: Machine,
    accelerators: Sequence[str],
    formats: Sequence[str],
    goal: str,
    threads: int,
    device_formats: FormatTable = DEVICE_FORMATS,
) -> Iterator[Settings]:
    """Yield the settings to try, the most usual and most precise first."""
    backends = registry.installed_for("CPU")
    for format in formats:
        if format != "FP16":  # the CPU would compute it in FP32
            for backend, mode in itertools.product(backends, _modes(machine, goal, threads)):
                if format != "BF16" or backend == "native":  # only native has BF16
                    yield Settings(f"{format}:CPU", str(mode), backend)
        supporting = [
            name for name in accelerators if format in device_formats[split_unit(name)[0]]
        ]
        usual = str(RunMode(goal, threads))
        yield from (Settings(f"{format}:{name}", usual) for name in supporting)
        if supporting and goal == "throughput":
            together = DeviceDescriptor(format, (*supporting, "CPU"))
            yield Settings(str(together), usual, dispatch="earliest-finish")


def _modes(machine: Machine, goal: str, threads: int) -> list[RunMode]:
    """Return the default run mode, some with fewer threads or streams, and one with SMT."""
    budget = min(threads, machine.threads) or machine.cores
    halves = [budget >> shift for shift in range(1, 4) if budget >> shift]
    modes = [RunMode(goal, threads)]
    for half in halves:
        modes.append(RunMode(goal, half) if goal == "latency" else RunMode(goal, threads, half))
    if not threads and machine.threads > machine.cores:
        modes.append(RunMode(goal, machine.threads))
    return modes


def _accelerators() -> list[str]:
    """Return the names of this machine's real GPUs and NPUs."""
    names: list[str] = []
    for kind in "GPU", "NPU":
        count = len(hardware.list_hardware(kind))
        names += (f"{kind}.{n}" if n else kind for n in range(count))
    return names


def _measure_fps(goal: str, inputs: Sequence[Input], seconds: float, engine: Engine) -> float:
    if goal == "latency":
        return 1 / measure_latency(engine, inputs, seconds)
    return run_load([engine], inputs, seconds).fps

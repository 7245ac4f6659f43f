"""Where an engine's time goes, and what would save some."""

import contextlib
import shlex
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from evo._util.text import duration, labelled, table, with_simulation
from evo.analysis.measure.advice import Trial, advise
from evo.analysis.measure.layer_times import LayerTime, layer_times
from evo.analysis.measure.timing import in_turns, latency, map_rate
from evo.descriptors import DeviceDescriptor, RunMode, split_unit
from evo.engine.engine import Engine, engine_core
from evo.errors import EvoError, EvoWarning
from evo.frames.frame import Frame

_ROUNDS = 3
_SHOWN = 12


@dataclass(frozen=True)
class DeviceTime:
    name: str
    simulated: bool
    seconds: float


@dataclass(frozen=True)
class Profile:
    """Measured on this host. If `simulated`, so were the simulated devices."""

    simulated: bool
    fps: float
    stages: Mapping[str, float]  # mean seconds a frame, one frame at a time
    devices: tuple[DeviceTime, ...]  # the same for inference, on each device that got a frame
    layers: tuple[LayerTime, ...]
    advice: tuple[str, ...]

    def __str__(self) -> str:
        whole, all_layers = sum(self.stages.values()), sum(x.seconds for x in self.layers) or 1
        stages = [(name, duration(x), f"{x / whole:.0%}") for name, x in self.stages.items()]
        if len(self.devices) > 1:
            stages[3:3] = [
                (f"  on {labelled(x.name, x.simulated)}", duration(x.seconds), "")
                for x in self.devices
            ]
        layers = [
            (x.name, x.op, duration(x.seconds), f"{x.seconds / all_layers:.0%}")
            for x in self.layers[:_SHOWN]
        ]
        where = with_simulation(self.simulated)
        return "\n\n".join(
            [
                table(("stage", "a frame", "share"), stages),
                table(("slowest layers on the CPU", "operator", "time", "share"), layers),
                f"{self.fps:,.1f} frames a second{where}, once they are decoded.",
                "\n".join(self.advice or ["No other setting that was tried is clearly faster."]),
            ]
        )


def profile(
    arguments: Mapping[str, Any], frames: Sequence[Frame], decoding: float, seconds: float
) -> Profile:
    """`arguments` are Engine's, and `decoding` is the seconds that reading a frame took."""
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(Engine(**arguments))
        stages, devices = _stages(engine, frames)
        stages = {"decode": decoding, **stages}
        engines, findings = {"": engine}, {"": ""}
        for flag, finding, settings in _alternatives(engine):
            if other := _opened({**arguments, **settings}):
                engines[flag], findings[flag] = stack.enter_context(other), finding
        each = seconds / _ROUNDS / (len(engines) + 2)
        streams = sum(device.streams for device in engine.plan.devices)
        count = streams * max(2, round(each / sum(stages.values())))
        modes = {flag: e for flag, e in engines.items() if not flag or "latency" in flag}
        fps = in_turns(
            {k: partial(map_rate, e, frames, count) for k, e in engines.items()}, _ROUNDS
        )
        waits = in_turns({k: partial(latency, e, frames, each) for k, e in modes.items()}, _ROUNDS)
        plan, feeds = (
            engine.plan,
            [engine_core(engine).processors.prepare(frame).feed for frame in frames[:8]],
        )
        threads = plan.cpu_threads if plan.mode == "latency" else 1
        cpu = next((x.runner for x in engine_core(engine).bindings if x.name == "CPU"), None)
        layers = layer_times(engine_core(engine).model, plan.format, threads, feeds, cpu)
    simulated = any(device.simulated for device in plan.devices)
    base, *trials = (
        Trial(flag, findings[flag], fps[flag], waits.get(flag), _modelled_gain(engine, other))
        for flag, other in engines.items()
    )
    said = advise(stages, base, trials, simulated)
    return Profile(simulated, fps[""], stages, devices, layers, tuple(said))


def _stages(
    engine: Engine, frames: Sequence[Frame]
) -> tuple[dict[str, float], tuple[DeviceTime, ...]]:
    for _ in engine.plan.devices:  # a first run allocates
        engine.infer(frames[0])
    results = [engine.infer(frame) for frame in frames]
    stages = {
        stage: statistics.fmean(getattr(result.timing, stage) for result in results)
        for stage in ("preprocess", "inference", "postprocess")
    }
    devices = defaultdict[tuple[str, bool], list[float]](list)
    for result in results:
        devices[str(result.device), result.simulated].append(result.timing.inference)
    return stages, tuple(DeviceTime(*key, statistics.fmean(x)) for key, x in devices.items())


def _alternatives(engine: Engine) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The flag that asks for each, what it means if it is faster, and Engine's arguments."""
    request, formats = engine_core(engine).options, engine_core(engine).runtime.catalogue.formats
    mode = "latency" if request.run_mode.mode == "throughput" else "throughput"
    other_mode = RunMode(mode, request.run_mode.cpu_threads)
    yield (
        f"--run-mode {shlex.quote(str(other_mode))}",
        "The other mode is faster",
        {"run_mode": other_mode},
    )
    format, names = request.devices.format, request.devices.devices
    for preferred in {formats[split_unit(name)[0]][0] for name in names} - {format}:
        other = DeviceDescriptor(preferred, names)
        yield f"--devices {other}", "A preferred format is faster", {"devices": other}
    if len(names) > 1 and not request.split_at:
        for name in list({split_unit(name)[0]: name for name in names}.values()):
            other = DeviceDescriptor(format, tuple(each for each in names if each != name))
            yield f"--devices {other}", f"{name} slows the rest", {"devices": other}
        if request.dispatch != (policy := "earliest-finish"):
            yield f"--dispatch {policy}", "A slow device holds up the rest", {"dispatch": policy}


def _opened(arguments: Mapping[str, Any]) -> Engine | None:
    """An alternative that cannot be opened is simply not advised."""
    with (
        contextlib.suppress(EvoError),
        warnings.catch_warnings(action="ignore", category=EvoWarning),
    ):
        return Engine(**arguments)
    return None


def _modelled_gain(engine: Engine, other: Engine) -> float | None:
    """What the profiles predict of another format. Simulating FP16 slows the host, and misleads."""
    before, after = (
        sum(device.modelled.p50 for device in each.stats().devices.values() if device.modelled)
        for each in (engine, other)
    )
    return before / after if before and after and engine.plan.format != other.plan.format else None

"""Measures where an engine's time goes, and which other settings would be faster."""

import contextlib
import shlex
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from evo._util.text import duration, labelled, table, with_simulation
from evo._util.timing import measure_interleaved
from evo.analysis.measure.advice import Trial, advise
from evo.analysis.measure.layer_times import LayerTime, measure_layer_times
from evo.analysis.measure.timing import measure_latency, measure_map_fps
from evo.descriptors import DeviceDescriptor, FormatTable, RunMode, split_unit
from evo.engine.engine import Engine
from evo.engine.hosted import HostedEngine
from evo.engine.runtime import Runtime, runtime_spec
from evo.engine.spec import EngineSpec
from evo.errors import EvoError, EvoWarning
from evo.frames.frame import Frame
from evo.models.resolve import ResolvedModel

_BASE = ""  # the flag of the engine as it was given
_ROUNDS = 3
_LAYERS_SHOWN = 12


@dataclass(frozen=True)
class DeviceTime:
    name: str
    simulated: bool
    seconds: float


@dataclass(frozen=True)
class Profile:
    """The report that `evo profile` prints. `simulated` says whether any device was simulated."""

    simulated: bool
    fps: float
    stages: Mapping[str, float]  # mean seconds a frame, one frame at a time
    devices: tuple[DeviceTime, ...]  # the same for inference, on each device that got a frame
    layers: tuple[LayerTime, ...]
    advice: tuple[str, ...]

    def __str__(self) -> str:
        frame_seconds = sum(self.stages.values())
        stages = [
            (name, duration(seconds), f"{seconds / frame_seconds:.0%}")
            for name, seconds in self.stages.items()
        ]
        if len(self.devices) > 1:
            below_inference = list(self.stages).index("inference") + 1
            stages[below_inference:below_inference] = [
                (f"  on {labelled(device.name, device.simulated)}", duration(device.seconds), "")
                for device in self.devices
            ]
        layer_seconds = sum(layer.seconds for layer in self.layers) or 1
        layers = [
            (layer.name, layer.op, duration(layer.seconds), f"{layer.seconds / layer_seconds:.0%}")
            for layer in self.layers[:_LAYERS_SHOWN]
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
    spec: EngineSpec, runtime: Runtime, frames: Sequence[Frame], decoding: float, seconds: float
) -> Profile:
    """Time the stages and layers of an engine, and try other settings against it.

    `decoding` is the seconds that reading one frame took.
    """
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(HostedEngine(spec, runtime))
        stages, devices = _time_stages(engine, frames)
        stages = {"decode": decoding, **stages}
        engines, findings = {_BASE: engine}, {_BASE: ""}
        formats = runtime_spec(runtime).catalogue.formats
        for flag, finding, other_spec in _alternatives(engine.spec, formats):
            if other := _try_open(other_spec, runtime, engine.resolved):
                engines[flag], findings[flag] = stack.enter_context(other), finding
        sample_seconds = seconds / _ROUNDS / (len(engines) + 2)  # two also have latency timed
        at_once = sum(device.streams * device.batch for device in engine.plan.devices)
        count = at_once * max(2, round(sample_seconds / sum(stages.values())))
        fps_timers = {
            flag: partial(measure_map_fps, tried, frames, count) for flag, tried in engines.items()
        }
        latency_timers = {
            flag: partial(measure_latency, tried, frames, sample_seconds)
            for flag, tried in engines.items()
            if flag == _BASE or "latency" in flag
        }
        fps = measure_interleaved(fps_timers, _ROUNDS)
        latencies = measure_interleaved(latency_timers, _ROUNDS)
        layers = _time_layers(engine, frames[:8])
        simulated = any(device.simulated for device in engine.plan.devices)
    base, *trials = (
        Trial(flag, findings[flag], fps[flag], latencies.get(flag), _modelled_gain(engine, other))
        for flag, other in engines.items()
    )
    advice = advise(stages, base, trials, simulated)
    return Profile(simulated, fps[_BASE], stages, devices, layers, tuple(advice))


def _time_layers(engine: HostedEngine, frames: Sequence[Frame]) -> tuple[LayerTime, ...]:
    """Time the engine's layers on the CPU, with as many threads as one of its frames gets."""
    plan = engine.plan
    feeds = [engine.processors.prepare(frame).feed for frame in frames]
    threads = plan.cpu_threads if plan.mode == "latency" else 1
    runner = next((binding.runner for binding in engine.devices if binding.name == "CPU"), None)
    return measure_layer_times(engine.model, plan.format, threads, feeds, runner)


def _time_stages(
    engine: Engine, frames: Sequence[Frame]
) -> tuple[dict[str, float], tuple[DeviceTime, ...]]:
    """Return the mean seconds of each stage, and of inference on each device."""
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
    means = tuple(
        DeviceTime(name, simulated, statistics.fmean(times))
        for (name, simulated), times in devices.items()
    )
    return stages, means


def _alternatives(spec: EngineSpec, formats: FormatTable) -> Iterator[tuple[str, str, EngineSpec]]:
    """Yield the settings to try, each as a flag, a finding if it is faster, and a spec."""
    mode = "latency" if spec.run_mode.mode == "throughput" else "throughput"
    other_mode = RunMode(mode, spec.run_mode.cpu_threads)
    flag = f"--run-mode {shlex.quote(str(other_mode))}"
    yield flag, "The other mode is faster", replace(spec, run_mode=other_mode)
    format, names = spec.descriptor.format, spec.descriptor.devices
    for preferred in {formats[split_unit(name)[0]][0] for name in names} - {format}:
        other = DeviceDescriptor(preferred, names)
        yield f"--devices {other}", "A preferred format is faster", replace(spec, devices=other)
    if len(names) > 1 and not spec.split_at:
        last_of_kind = {split_unit(name)[0]: name for name in names}
        for name in last_of_kind.values():
            other = DeviceDescriptor(format, tuple(kept for kept in names if kept != name))
            yield f"--devices {other}", f"{name} slows the rest", replace(spec, devices=other)
        if spec.dispatch != (policy := "earliest-finish"):
            finding = "A slow device holds up the rest"
            yield f"--dispatch {policy}", finding, replace(spec, dispatch=policy)


def _try_open(spec: EngineSpec, runtime: Runtime, model: ResolvedModel) -> HostedEngine | None:
    """Open an engine, or return None if these settings cannot be used."""
    with (
        contextlib.suppress(EvoError),
        warnings.catch_warnings(action="ignore", category=EvoWarning),
    ):
        runtime_spec(runtime).catalogue.parse_devices(spec.descriptor)  # do all take the format?
        return HostedEngine(spec, runtime, model)
    return None


def _modelled_gain(engine: Engine, other: Engine) -> float | None:
    """Return the speedup that the device profiles predict for `other`, if its format differs.

    A measurement would mislead, because simulating FP16 slows the host.
    """
    if engine.plan.format == other.plan.format:
        return None
    before, after = _modelled_seconds(engine), _modelled_seconds(other)
    return before / after if before and after else None


def _modelled_seconds(engine: Engine) -> float:
    devices = engine.stats().devices.values()
    return sum(device.modelled.p50 for device in devices if device.modelled)

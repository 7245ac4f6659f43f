"""Whether some devices would keep up with some cameras."""

import functools
from dataclasses import dataclass

from evo._util import checks, limits
from evo._util.text import counted, duration, table
from evo.analysis.predict.deployment import Design, Stage
from evo.analysis.predict.queue_simulation import Pool, Rehearsal
from evo.descriptors import RunMode
from evo.errors import ConfigError
from evo.scheduling.dispatch import POLICIES
from evo.scheduling.stats import Percentiles
from evo.scheduling.stream_layout import stream_widths

_SATURATED = 0.95
_SHORTEST = 1e-9  # seconds; a model that only moves data is modelled as taking none


@dataclass(frozen=True)
class Load:
    name: str
    streams: int
    seconds: float  # for a frame, on one of the streams
    frames: int
    utilisation: float


@dataclass(frozen=True)
class Capacity:
    """Every figure is modelled. Frames that were neither delivered nor dropped were under way."""

    offered_fps: float
    fps: float
    produced: int
    delivered: int
    dropped: int
    latency: Percentiles
    bottleneck: str | None  # a device, "devices" for them all, or "in_flight"
    verdict: str
    devices: tuple[Load, ...]
    notes: tuple[str, ...]
    modelled: bool = True

    def __str__(self) -> str:
        rows = [
            (x.name, x.streams, duration(x.seconds), f"{x.frames:,}", f"{x.utilisation:.0%}")
            for x in self.devices
        ]
        return "\n".join(
            [
                table(("device", "streams", "a frame takes", "frames", "busy"), rows),
                f"\nModelled, not measured: {self.fps:,.1f} of {self.offered_fps:,.1f} frames a "
                f"second, {self.dropped / self.produced:.1%} dropped, latency p50/p95/p99 "
                f"{self.latency} ms.",
                self.verdict,
                *self.notes,
            ]
        )


def plan(
    design: Design,
    run_mode: RunMode,
    dispatch: str,
    cameras: int,
    fps: float,
    seconds: float,
    in_flight: int,
) -> Capacity:
    checks.choice("dispatch", dispatch, POLICIES)
    offered = checks.whole("cameras", cameras, 1, 10**6) * checks.number("fps", fps, 0.001)
    if offered * checks.positive("seconds", seconds) > limits.PLANNED_FRAMES:
        raise ConfigError(
            f"That is more than the limit of {limits.PLANNED_FRAMES:,} frames; use fewer seconds."
        )
    streams = _streams(design, run_mode)
    groups = [[each] for each in streams] if design.chained else [streams]
    pools = [Pool(group, dispatch) for group in groups]
    run = Rehearsal(pools, cameras, checks.whole("in_flight", in_flight, 1, 1024))
    run.run(fps, seconds)
    if not run.delivered:
        raise ConfigError(f"No frame would be done within {duration(seconds)}; plan more seconds.")

    used = (each for pool in pools for each in zip(pool.frames, pool.busy, strict=True))
    loads = tuple(
        Load(stage.name, len(times), times[0], frames, busy / len(times) / seconds)
        for stage, times, (frames, busy) in zip(design.stages, streams, used, strict=True)
    )
    rates = [sum(1 / each for times in group for each in times) for group in groups]
    bottleneck, verdict = _judge(loads, rates, offered, fps, bool(run.dropped))
    return Capacity(
        offered,
        run.delivered / seconds,
        run.produced,
        run.delivered,
        run.dropped,
        run.latency.percentiles(),
        bottleneck,
        verdict,
        loads,
        (
            *design.notes(),
            *_scaling(design, run_mode),
            "Decoding and pre- and postprocessing are not modelled.",
        ),
    )


def _streams(design: Design, mode: RunMode) -> list[list[float]]:
    """For each device, the seconds that a frame takes on each of its streams."""
    stages = {stage.costs: stage for stage in design.stages}  # units of one kind share theirs
    seconds = functools.cache(lambda costs, units: stages[costs].frame(units).seconds)

    def widths(stage: Stage) -> tuple[int, ...]:
        if stage.name != "CPU":
            return stream_widths(mode.mode, stage.profile.streams)
        threads = min(mode.cpu_threads, limits.STREAMS) or stage.profile.streams
        return stream_widths(mode.mode, threads, mode.streams)

    return [[seconds(x.costs, n) or _SHORTEST for n in widths(x)] for x in design.stages]


def _scaling(design: Design, mode: RunMode) -> list[str]:
    return [
        f"CPU's profile is of {counted(stage.profile.streams, 'thread')}; scaling it to "
        f"{mode.cpu_threads:,} is a guess."
        for stage in design.stages
        if stage.name == "CPU" and mode.cpu_threads > stage.profile.streams
    ]


def _judge(
    loads: tuple[Load, ...], rates: list[float], offered: float, fps: float, drops: bool
) -> tuple[str | None, str]:
    """`rates` has the most frames a second that each pool of devices can take."""
    most = min(rates)
    enough = f"{most:,.1f} frames a second, enough for {counted(int(most / fps), 'camera')}"
    if offered <= most and not drops:
        return None, f"There is no bottleneck: the devices can take {enough}."
    if len(rates) == len(loads):
        slowest = loads[rates.index(most)]
        if offered > most or slowest.utilisation >= _SATURATED:
            return slowest.name, f"The bottleneck is {slowest.name}, which can take {enough}."
    elif offered > most:
        return "devices", f"The bottleneck is the devices, which together can take {enough}."
    return "in_flight", (
        f"The devices can take {enough}, but a camera's frames are under way for too long. Raise "
        "in_flight, or try latency mode or earliest-finish dispatch."
    )

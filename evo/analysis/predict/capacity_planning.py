"""Capacity planning: predicts whether some devices would keep up with some cameras."""

import functools
from collections import defaultdict
from dataclasses import dataclass

from evo._util import checks, limits
from evo._util.text import counted, duration, listing, table
from evo.analysis.predict.deployment import DeployedDevice, Deployment, describe_range
from evo.analysis.predict.queue_simulation import Device, DevicePool, QueueSimulation
from evo.backends.simulated.cost import CostModel
from evo.descriptors import RunMode, split_unit
from evo.errors import ConfigError
from evo.scheduling.dispatch import POLICIES
from evo.scheduling.stats import Percentiles
from evo.scheduling.stream_layout import stream_widths

_SATURATED = 0.95
_MIN_SECONDS = 1e-9  # seconds; a model that only moves data is modelled as taking none


@dataclass(frozen=True)
class DeviceLoad:
    """One device's share of the simulated work."""

    name: str
    streams: int
    seconds: float  # for a frame that runs alone, on one of the streams
    frames: int
    utilisation: float


@dataclass(frozen=True)
class Capacity:
    """The report that `evo plan` prints. Every figure is modelled.

    Frames that were neither delivered nor dropped were still under way at the end.
    """

    offered_fps: float
    fps: float
    produced: int
    delivered: int
    dropped: int
    latency: Percentiles
    bottleneck: str | None  # a device, "devices" for them all, or "in_flight"
    verdict: str
    devices: tuple[DeviceLoad, ...]
    notes: tuple[str, ...]
    modelled: bool = True

    def __str__(self) -> str:
        rows = [
            (
                load.name,
                load.streams,
                duration(load.seconds),
                f"{load.frames:,}",
                f"{load.utilisation:.0%}",
            )
            for load in self.devices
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
    deployment: Deployment,
    run_mode: RunMode,
    dispatch: str,
    cameras: int,
    fps: float,
    seconds: float,
    in_flight: int,
) -> Capacity:
    """Simulate `cameras` cameras, each at `fps`, on a deployment for `seconds` of virtual time."""
    checks.choice("dispatch", dispatch, POLICIES)
    offered = checks.whole_number("cameras", cameras, 1, 10**6) * checks.number("fps", fps, 0.001)
    if offered * checks.positive("seconds", seconds) > limits.PLANNED_FRAMES:
        raise ConfigError(
            f"That is more than the limit of {limits.PLANNED_FRAMES:,} frames; use fewer seconds."
        )
    devices = _model_devices(deployment, run_mode)
    groups = [[device] for device in devices] if deployment.chained else [devices]
    pools = [DevicePool(group, dispatch) for group in groups]
    simulation = QueueSimulation(
        pools, cameras, checks.whole_number("in_flight", in_flight, 1, 1024)
    )
    simulation.run(fps, seconds)
    if not simulation.delivered:
        raise ConfigError(f"No frame would be done within {duration(seconds)}; plan more seconds.")

    used = (usage for pool in pools for usage in zip(pool.frames, pool.busy, strict=True))
    loads = tuple(
        DeviceLoad(device.name, len(streams), streams[0](1), frames, busy / len(streams) / seconds)
        for device, (streams, _), (frames, busy) in zip(
            deployment.devices, devices, used, strict=True
        )
    )
    rates = [sum(device.max_fps for device in group) for group in groups]
    fps_range = deployment.total_fps_range(device.max_fps for device in devices)
    bottleneck, verdict = _find_bottleneck(loads, rates, offered, fps, bool(simulation.dropped))
    return Capacity(
        offered_fps=offered,
        fps=simulation.delivered / seconds,
        produced=simulation.produced,
        delivered=simulation.delivered,
        dropped=simulation.dropped,
        latency=simulation.latency.percentiles(),
        bottleneck=bottleneck,
        verdict=verdict,
        devices=loads,
        notes=(
            *([describe_range(fps_range)] if fps_range else []),
            *deployment.notes(),
            *_batch_notes(deployment, run_mode),
            *_scaling_notes(deployment, run_mode),
            "Decoding and pre- and postprocessing are not modelled.",
        ),
    )


def _model_devices(deployment: Deployment, mode: RunMode) -> list[Device]:
    """Return, for each device, the time of a call on each of its streams."""
    # Units of one kind share their costs.
    by_costs = {device.costs: device for device in deployment.devices}

    @functools.cache
    def call_seconds(costs: CostModel, units: int, frames: int) -> float:
        return by_costs[costs].frame(units, frames).seconds or _MIN_SECONDS

    def widths(device: DeployedDevice) -> tuple[int, ...]:
        if device.name != "CPU":
            return stream_widths(mode.mode, device.profile.streams)
        threads = min(mode.cpu_threads, limits.STREAMS) or device.profile.streams
        return stream_widths(mode.mode, threads, mode.streams)

    return [
        Device(
            [functools.partial(call_seconds, device.costs, width) for width in widths(device)],
            1 if _why_unbatched(deployment, device) else max(mode.batch, 1),
        )
        for device in deployment.devices
    ]


def _why_unbatched(deployment: Deployment, device: DeployedDevice) -> str | None:
    """Return why a device takes one frame in each call whatever the run mode, or None."""
    kind = split_unit(device.name)[0]
    if deployment.chained:
        return "a split model passes on one frame at a time"
    if any(device.shapes[spec.name][:1] != (1,) for spec in deployment.inputs):
        return "the first axis of an input is not 1"
    if kind == "CPU":
        return "it is modelled on Evo's own kernels, which are compiled for one frame"
    if kind == "NPU":
        return "an NPU needs a fixed shape"
    if deployment.catalogue.is_remote(kind):
        return "a remote device gets one frame in each request"
    return None


def _batch_notes(deployment: Deployment, mode: RunMode) -> list[str]:
    """Return notes on which devices the plan gives batches, if the run mode asks for them."""
    if mode.batch <= 1:
        return []
    names_by_reason = defaultdict[str | None, list[str]](list)
    for device in deployment.devices:
        names_by_reason[_why_unbatched(deployment, device)].append(device.name)
    return [
        f"Frames are not batched on {listing(names, 'and')}, because {reason}."
        if reason
        else "The plan assumes that the model can be batched, which an engine checks as it opens. "
        "The gain from batches is modelled from overheads and weights, and has not been measured."
        for reason, names in names_by_reason.items()
    ]


def _scaling_notes(deployment: Deployment, mode: RunMode) -> list[str]:
    """Return a note if the run mode has more CPU threads than the profile was measured with."""
    return [
        f"CPU's profile is of {counted(device.profile.streams, 'thread')}; scaling it to "
        f"{mode.cpu_threads:,} is a guess."
        for device in deployment.devices
        if device.name == "CPU" and mode.cpu_threads > device.profile.streams
    ]


def _find_bottleneck(
    loads: tuple[DeviceLoad, ...], rates: list[float], offered: float, fps: float, drops: bool
) -> tuple[str | None, str]:
    """Return the bottleneck, if any, and a sentence about it.

    `rates` has the most frames per second that each pool of devices can take.
    """
    max_fps = min(rates)
    enough = f"{max_fps:,.1f} frames a second, enough for {counted(int(max_fps / fps), 'camera')}"
    if offered <= max_fps and not drops:
        return None, f"There is no bottleneck: the devices can take {enough}."
    if len(rates) == len(loads):
        slowest = loads[rates.index(max_fps)]
        if offered > max_fps or slowest.utilisation >= _SATURATED:
            return slowest.name, f"The bottleneck is {slowest.name}, which can take {enough}."
    elif offered > max_fps:
        return "devices", f"The bottleneck is the devices, which together can take {enough}."
    return "in_flight", (
        f"The devices can take {enough}, but a camera's frames are under way for too long. Raise "
        "--in-flight, or try latency mode or earliest-finish dispatch."
    )

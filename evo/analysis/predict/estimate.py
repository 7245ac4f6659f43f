"""Predicts how fast a model would run on devices that need not be present."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evo._util.text import dimensions, duration, table
from evo.analysis.predict.deployment import (
    DeployedDevice,
    Deployment,
    Shapes,
    deploy,
    describe_range,
)
from evo.descriptors import DeviceDescriptor
from evo.engine.runtime import Runtime
from evo.models.spec import ModelReference


@dataclass(frozen=True)
class LayerEstimate:
    """One layer's modelled work and time."""

    name: str
    op: str
    device: str
    inputs: tuple[tuple[int, ...] | None, ...]  # their shapes
    shape: tuple[int, ...] | None  # of its first output; None where that depends on the data
    macs: int
    cycles: float
    seconds: float


@dataclass(frozen=True)
class DeviceEstimate:
    """One device's modelled speed. `seconds` includes `transfers`, the time on its link."""

    name: str
    seconds: float
    transfers: float
    fps: float
    pieces: int  # more than 1 where the CPU has to run some operators
    fps_range: tuple[float, float] | None = None  # None if the profile states no error


@dataclass(frozen=True)
class Estimate:
    """A model's predicted speed, without decoding and pre- and postprocessing.

    `layers`, `macs`, `cycles` and `seconds` are of one frame in latency mode: on the first device
    or, for a split model, through them all. `fps` is of all the devices in throughput mode.
    The real figure is likely to be within `fps_range`, which is None unless every device's profile
    states its error.
    """

    macs: int
    cycles: int
    seconds: float
    fps: float
    layers: tuple[LayerEstimate, ...]
    devices: tuple[DeviceEstimate, ...]
    notes: tuple[str, ...]
    modelled: bool = True
    fps_range: tuple[float, float] | None = None

    def __str__(self) -> str:
        layers = [
            (
                layer.name,
                layer.op,
                layer.device,
                dimensions(layer.inputs[0]),
                dimensions(layer.shape),
                f"{layer.macs:,}",
                f"{layer.cycles:,.0f}",
                duration(layer.seconds),
            )
            for layer in self.layers
        ]
        devices = [
            (
                device.name,
                duration(device.seconds),
                duration(device.transfers),
                f"{device.fps:,.1f}",
                "{:,.1f} to {:,.1f}".format(*device.fps_range) if device.fps_range else "unknown",
                device.pieces,
            )
            for device in self.devices
        ]
        total = (
            f"Modelled, not measured: {self.macs:,} MACs, {self.cycles:,} cycles, "
            f"{duration(self.seconds)} a frame, {self.fps:,.1f} frames a second."
        )
        if self.fps_range:
            total += f"\n{describe_range(self.fps_range)}"
        header = "layer", "operator", "device", "input", "output", "MACs", "cycles", "time"
        tables = [
            table(header, layers),
            table(
                ("device", "latency", "transfers", "frames a second", "range", "pieces"), devices
            ),
        ]
        return "\n\n".join([*tables, "\n".join([total, *self.notes])])


def estimate(
    model: ModelReference,
    devices: str | DeviceDescriptor,
    runtime: Runtime | None = None,
    *,
    split_at: Sequence[str] | None = None,
    shapes: Shapes | None = None,
) -> Estimate:
    """Predict a model's speed from its shapes and the devices' profiles. It need not be trained.

    runtime: the one that holds your own profiles.
    split_at: as for Engine.
    shapes: of the input, or of each by name, where the model leaves them free.
    """
    return estimate_deployment(deploy(model, devices, runtime, split_at, shapes))


def estimate_deployment(deployment: Deployment) -> Estimate:
    """Predict the speed of a model that has been placed on its devices."""
    per_device = tuple(map(_estimate_device, deployment.devices))
    route = deployment.devices if deployment.chained else deployment.devices[:1]
    layers = tuple(layer for device in route for layer in _estimate_layers(device))
    rates = [device.fps for device in per_device]
    return Estimate(
        macs=sum(layer.macs for layer in layers),
        cycles=math.ceil(round(sum(layer.cycles for layer in layers), 6)),
        seconds=sum(device.seconds for device in per_device[: len(route)]),
        fps=deployment.total_fps(rates),
        layers=layers,
        devices=per_device,
        notes=deployment.notes(),
        fps_range=deployment.total_fps_range(rates),
    )


def _estimate_device(device: DeployedDevice) -> DeviceEstimate:
    streams = device.profile.streams
    alone = device.frame(streams)  # one frame on the whole device
    shared = device.frame(1).seconds  # one frame on each stream
    fps = streams / shared if shared else math.inf
    pieces = len(device.costs.pieces)
    return DeviceEstimate(
        device.name, alone.seconds, alone.transfers, fps, pieces, device.fps_range(fps)
    )


def _estimate_layers(device: DeployedDevice) -> list[LayerEstimate]:
    return [
        LayerEstimate(
            cost.layer.name,
            cost.layer.op,
            "CPU" if cost.on_cpu else device.name,
            cost.layer.inputs,
            cost.layer.shape,
            cost.layer.macs,
            cost.cycles,
            cost.seconds,
        )
        for cost in device.frame(device.profile.streams).layers
    ]

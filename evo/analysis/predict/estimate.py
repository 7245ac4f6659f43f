"""How fast a model would run on devices that need not be there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evo._util.text import dimensions, duration, table
from evo.analysis.predict.deployment import Design, Shapes, Stage
from evo.descriptors import DeviceDescriptor
from evo.engine.runtime import Runtime
from evo.models.lookup import ModelReference


@dataclass(frozen=True)
class LayerEstimate:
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
    """`seconds` includes `transfers`, which are the seconds on the link."""

    name: str
    seconds: float
    transfers: float
    fps: float
    pieces: int  # more than 1 where the CPU has to run some operators


@dataclass(frozen=True)
class Estimate:
    """Every figure is modelled, and leaves out decoding and pre- and postprocessing.

    `layers`, `macs`, `cycles` and `seconds` are of one frame in latency mode: on the first device
    or, for a split model, through them all. `fps` is of all the devices in throughput mode.
    """

    macs: int
    cycles: int
    seconds: float
    fps: float
    layers: tuple[LayerEstimate, ...]
    devices: tuple[DeviceEstimate, ...]
    notes: tuple[str, ...]
    modelled: bool = True

    def __str__(self) -> str:
        layers = [
            (
                *(x.name, x.op, x.device, dimensions(x.inputs[0]), dimensions(x.shape)),
                *(f"{x.macs:,}", f"{x.cycles:,.0f}", duration(x.seconds)),
            )
            for x in self.layers
        ]
        devices = [
            (x.name, duration(x.seconds), duration(x.transfers), f"{x.fps:,.1f}", x.pieces)
            for x in self.devices
        ]
        total = (
            f"Modelled, not measured: {self.macs:,} MACs, {self.cycles:,} cycles, "
            f"{duration(self.seconds)} a frame, {self.fps:,.1f} frames a second."
        )
        header = "layer", "operator", "device", "input", "output", "MACs", "cycles", "time"
        tables = [
            table(header, layers),
            table(("device", "latency", "transfers", "frames a second", "pieces"), devices),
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
    design = Design(model, devices, runtime, split_at, shapes)
    each = tuple(map(_device, design.stages))
    route = design.stages if design.chained else design.stages[:1]
    layers = tuple(layer for stage in route for layer in _layers(stage))
    return Estimate(
        sum(layer.macs for layer in layers),
        math.ceil(round(sum(layer.cycles for layer in layers), 6)),
        sum(device.seconds for device in each[: len(route)]),
        min(device.fps for device in each) if design.chained else sum(d.fps for d in each),
        layers,
        each,
        design.notes(),
    )


def _device(stage: Stage) -> DeviceEstimate:
    streams = stage.profile.streams
    alone, shared = stage.frame(streams), stage.frame(1).seconds
    fps = streams / shared if shared else math.inf
    return DeviceEstimate(stage.name, alone.seconds, alone.transfers, fps, len(stage.costs.pieces))


def _layers(stage: Stage) -> list[LayerEstimate]:
    return [
        LayerEstimate(
            cost.layer.name,
            cost.layer.op,
            "CPU" if cost.on_cpu else stage.name,
            cost.layer.inputs,
            cost.layer.shape,
            cost.layer.macs,
            cost.cycles,
            cost.seconds,
        )
        for cost in stage.frame(stage.profile.streams).layers
    ]

"""Predicts a graph's time on a device from the device's profile, for simulation and estimates."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from evo.backends.simulated.profile import Profile
from evo.backends.simulated.work import Work, WorkCounter
from evo.graph import split
from evo.graph.layers import Count, Layer, LayerCounter, Shape
from evo.graph.split import Piece

if TYPE_CHECKING:
    from onnx import ModelProto

BYTES = {"FP32": 4, "FP16": 2, "BF16": 2, "I8": 1}
_QUANTISATION_OPS = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class LayerCost:
    """The predicted cost of one layer."""

    layer: Layer
    on_cpu: bool  # because the device lacks its operator
    cycles: float  # of the processor that runs it
    seconds: float


@dataclass(frozen=True)
class FrameCost:
    """The predicted cost of one call: its layers, transfers and fixed overhead."""

    layers: tuple[LayerCost, ...]
    transfers: float  # seconds on the link
    overhead: float

    @property
    def seconds(self) -> float:
        return sum(layer.seconds for layer in self.layers) + self.transfers + self.overhead


@dataclass(frozen=True)
class Workload:
    """What one frame asks of a device that runs all of its layers, whatever the device's rates."""

    layers: Mapping[Work, int]  # how many have each amount of work
    transferred: int  # elements
    format: str

    def seconds(self, profile: Profile, units: int) -> float:
        """Predict the frame's time on `units` of the streams."""
        layers = sum(
            count * layer_seconds(profile, work, self.format, units)
            for work, count in self.layers.items()
        )
        transfers = link_seconds(profile, self.transferred, self.format, units)
        return layers + transfers + profile.frame_overhead_ms / 1e3


class CostModel:
    """Predicts the cost of one graph on one device.

    `host` is the CPU's profile, for the operators that the device cannot run.
    """

    def __init__(self, graph: "ModelProto", profile: Profile, host: Profile, format: str) -> None:
        self._profile, self._host, self._format = profile, host, format
        self._counter = LayerCounter(graph)
        # Which operator a layer is does not depend on the input's size.
        self.layers = layers = self._counter.count({}).layers
        self._work_counter = WorkCounter(graph.graph, layers)
        self._cpu_nodes = {layer.node for layer in layers if profile.lacks(layer.op, layer.variant)}
        if self._cpu_nodes:
            computing = {layer.node for layer in layers if layer.op not in _QUANTISATION_OPS}
            self.pieces = split.around(graph.graph, self._cpu_nodes, computing - self._cpu_nodes)
        else:
            inputs = tuple(value.name for value in graph.graph.input)
            outputs = tuple(value.name for value in graph.graph.output)
            self.pieces = [Piece(tuple(range(len(graph.graph.node))), inputs, outputs)]

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """The layers that the device leaves to the CPU."""
        on_cpu = (layer for layer in self.layers if layer.node in self._cpu_nodes)
        return tuple(f"{layer.name} ({layer.variant})" for layer in on_cpu)

    def frame(self, shapes: Mapping[str, Shape], units: int, batch: int = 1) -> FrameCost:
        """Predict the cost of one call of `batch` frames, on `units` of the streams.

        `shapes` are those of one frame's inputs. A call reads the weights once, and pays each
        overhead once.
        """
        count, profile = self._counter.count(shapes), self._profile
        work = work_on_cpu = self._count_work(count, profile)
        if self._cpu_nodes:  # a layer that is left to the CPU has none there to fuse with
            work_on_cpu = self._count_work(count, replace(self._host, fusable=()))
        layers = []
        for layer, own, hosts in zip(count.layers, work, work_on_cpu, strict=True):
            on_cpu = layer.node in self._cpu_nodes
            if on_cpu:
                seconds = layer_seconds(self._host, hosts, self._format, 1, batch)
            else:
                seconds = layer_seconds(profile, own, self._format, units, batch)
            clock_mhz = (self._host if on_cpu else profile).clock_mhz
            layers.append(LayerCost(layer, on_cpu, seconds * clock_mhz * 1e6, seconds))
        visits = sum(not piece.apart for piece in self.pieces)
        return FrameCost(
            tuple(layers),
            link_seconds(profile, batch * self._count_transfers(count), self._format, units),
            visits * profile.frame_overhead_ms / 1e3,
        )

    def workload(self, shapes: Mapping[str, Shape]) -> Workload:
        """Return all that a frame asks of the device, for fitting the device's rates."""
        count = self._counter.count(shapes)
        work = Counter(self._count_work(count, self._profile))
        return Workload(work, self._count_transfers(count), self._format)

    def _count_work(self, count: Count, profile: Profile) -> list[Work]:
        format = _computed_format(profile, self._format)
        return self._work_counter.count(count.layers, profile, format)

    def _count_transfers(self, count: Count) -> int:
        """Count the elements that go to the device and back."""
        device_pieces = (piece for piece in self.pieces if not piece.apart)
        names = (name for piece in device_pieces for name in (*piece.inputs, *piece.outputs))
        return sum(math.prod(shape) for shape in map(count.shapes.get, names) if shape is not None)


def layer_seconds(profile: Profile, work: Work, format: str, units: int, batch: int = 1) -> float:
    """Predict a layer's time on `units` streams: compute, memory traffic and a fixed overhead."""
    format = _computed_format(profile, format)
    rate = profile.macs_per_cycle[work.rate] * profile.format_speed[format]
    computing = batch * work.operations / (rate * profile.clock_mhz * 1e6)
    gigabytes = BYTES[format] / 1e9  # of an element
    activations = batch * work.activations * gigabytes / profile.memory_gb_per_s
    if profile.weights_gb_per_s is None:
        busy = computing + activations + work.weights * gigabytes / profile.memory_gb_per_s
    else:  # the weights are fetched while the layer computes
        busy = max(computing, work.weights * gigabytes / profile.weights_gb_per_s) + activations
    share = 1 - profile.parallel_share + profile.parallel_share / units  # Amdahl's law
    overhead = profile.layer_overhead_us / 1e6 if work.is_launched else 0
    return busy * profile.streams * share + overhead


def link_seconds(profile: Profile, elements: int, format: str, units: int) -> float:
    """Predict the time to move elements to or from the device, with `units` streams' share."""
    return elements * BYTES[format] / (profile.link_gb_per_s * 1e9) * profile.streams / units


def _computed_format(profile: Profile, format: str) -> str:
    """Return the format that a device computes in when given `format`. A CPU widens FP16."""
    is_widened = (profile.name, format) == ("CPU", "FP16")
    return profile.formats[0] if is_widened or format not in profile.formats else format

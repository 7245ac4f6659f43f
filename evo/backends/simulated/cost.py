"""The time that a profile predicts for a graph. It paces the simulation and makes the estimates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evo.backends.simulated.profile import Profile
from evo.graph import split
from evo.graph.layers import VIEWS, Layer, LayerCounter, Shape
from evo.graph.split import Piece

if TYPE_CHECKING:
    from onnx import ModelProto

BYTES = {"FP32": 4, "FP16": 2, "BF16": 2, "I8": 1}
_ENCODINGS = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class LayerCost:
    layer: Layer
    on_cpu: bool  # because the device lacks its operator
    cycles: float  # of whichever runs it
    seconds: float


@dataclass(frozen=True)
class FrameCost:
    layers: tuple[LayerCost, ...]
    transfers: float  # seconds on the link
    overhead: float

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.layers) + self.transfers + self.overhead


class CostModel:
    """One graph on one device. `host` is the CPU's profile, for what the device cannot run."""

    def __init__(self, graph: "ModelProto", profile: Profile, host: Profile, format: str) -> None:
        self._profile, self._host, self._format = profile, host, format
        self._counter = LayerCounter(graph)
        # Which operator a layer is does not depend on the input's size.
        self.layers = layers = self._counter.count({}).layers
        self._apart = {each.node for each in layers if profile.lacks(each.op, each.variant)}
        others = {each.node for each in layers if each.op not in _ENCODINGS} - self._apart
        ends = [value.name for value in graph.graph.input], [v.name for v in graph.graph.output]
        whole = Piece(tuple(range(len(graph.graph.node))), tuple(ends[0]), tuple(ends[1]))
        self.pieces = split.around(graph.graph, self._apart, others) if self._apart else [whole]

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return tuple(f"{x.name} ({x.variant})" for x in self.layers if x.node in self._apart)

    def frame(self, shapes: Mapping[str, Shape], units: int) -> FrameCost:
        """One frame on `units` of the device's streams."""
        count, profile = self._counter.count(shapes), self._profile
        visits = [piece for piece in self.pieces if not piece.apart]
        moved = [count.shapes.get(n) for piece in visits for n in (*piece.inputs, *piece.outputs)]
        return FrameCost(
            tuple(self._layer(layer, units) for layer in count.layers),
            link_seconds(profile, moved, self._format) * profile.streams / units,
            len(visits) * profile.frame_overhead_ms / 1e3,
        )

    def _layer(self, layer: Layer, units: int) -> LayerCost:
        on_cpu = layer.node in self._apart
        profile, units = (self._host, 1) if on_cpu else (self._profile, units)
        seconds = layer_seconds(profile, layer, self._format, units)
        return LayerCost(layer, on_cpu, seconds * profile.clock_mhz * 1e6, seconds)


def layer_seconds(profile: Profile, layer: Layer, format: str, units: int) -> float:
    """Computing, then memory traffic, on a share of the device; and an overhead that is fixed."""
    if layer.op in VIEWS or layer.op in profile.fused:
        return 0.0
    if format not in profile.formats or (profile.name, format) == ("CPU", "FP16"):
        format = profile.formats[0]  # the CPU computes FP16 in FP32
    direct = (format, layer.variant) == ("I8", "ConvWide")  # its own rate is for floats
    rate = (
        profile.rate(layer.op, layer.op if direct else layer.variant) * profile.format_speed[format]
    )
    computing = layer.macs / (rate * profile.clock_mhz * 1e6)
    memory = layer.elements * BYTES[format] / (profile.memory_gb_per_s * 1e9)
    share = 1 - profile.parallel_share + profile.parallel_share / units  # Amdahl's law
    return (computing + memory) * profile.streams * share + profile.layer_overhead_us / 1e6


def link_seconds(profile: Profile, shapes: Sequence[Shape | None], format: str) -> float:
    elements = sum(math.prod(shape) for shape in shapes if shape is not None)
    return elements * BYTES[format] / (profile.link_gb_per_s * 1e9)

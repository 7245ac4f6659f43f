"""Predicts a graph's time on a device from the device's profile, for simulation and estimates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from evo.backends.simulated.profile import Profile
from evo.graph import split
from evo.graph.layers import MOVES, VIEWS, Layer, LayerCounter, Shape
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


class CostModel:
    """Predicts the cost of one graph on one device.

    `host` is the CPU's profile, for the operators that the device cannot run.
    """

    def __init__(self, graph: "ModelProto", profile: Profile, host: Profile, format: str) -> None:
        self._profile, self._host, self._format = profile, host, format
        self._counter = LayerCounter(graph)
        # Which operator a layer is does not depend on the input's size.
        self.layers = layers = self._counter.count({}).layers
        self._weight_inputs = _weight_inputs(graph, layers)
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
        device_pieces = [piece for piece in self.pieces if not piece.apart]
        transferred = [name for piece in device_pieces for name in (*piece.inputs, *piece.outputs)]
        moved = [count.shapes.get(name) for name in transferred]
        return FrameCost(
            tuple(self._layer_cost(layer, units, batch) for layer in count.layers),
            batch * link_seconds(profile, moved, self._format) * profile.streams / units,
            len(device_pieces) * profile.frame_overhead_ms / 1e3,
        )

    def _layer_cost(self, layer: Layer, units: int, batch: int) -> LayerCost:
        on_cpu = layer.node in self._cpu_nodes
        profile, units = (self._host, 1) if on_cpu else (self._profile, units)
        weights = sum(math.prod(layer.inputs[n] or (0,)) for n in self._weight_inputs[layer.node])
        elements = batch * (layer.elements - weights) + weights
        batched = replace(layer, macs=batch * layer.macs, elements=elements)
        seconds = layer_seconds(profile, batched, self._format, units)
        return LayerCost(layer, on_cpu, seconds * profile.clock_mhz * 1e6, seconds)


def _weight_inputs(graph: "ModelProto", layers: Sequence[Layer]) -> dict[int, list[int]]:
    """Return, for each layer's node, the positions of the inputs that are the same every frame."""
    nodes = graph.graph.node
    varying = {value.name for value in graph.graph.input}
    varying -= {tensor.name for tensor in graph.graph.initializer}
    varying |= {name for layer in layers for name in nodes[layer.node].output}
    return {
        layer.node: [
            position
            for position, name in enumerate(nodes[layer.node].input)
            if name not in varying and layer.op not in MOVES
        ]
        for layer in layers
    }


def layer_seconds(profile: Profile, layer: Layer, format: str, units: int) -> float:
    """Predict a layer's time on `units` streams: compute, memory traffic and a fixed overhead."""
    if layer.op in VIEWS or layer.op in profile.fused:
        return 0.0
    if format not in profile.formats or (profile.name, format) == ("CPU", "FP16"):
        format = profile.formats[0]  # the CPU computes FP16 in FP32
    variant = layer.variant
    if format == "I8" and variant == "ConvWide":  # whose own rate is for floats
        variant = layer.op
    rate = profile.rate(layer.op, variant) * profile.format_speed[format]
    computing = layer.macs / (rate * profile.clock_mhz * 1e6)
    memory = layer.elements * BYTES[format] / (profile.memory_gb_per_s * 1e9)
    share = 1 - profile.parallel_share + profile.parallel_share / units  # Amdahl's law
    return (computing + memory) * profile.streams * share + profile.layer_overhead_us / 1e6


def link_seconds(profile: Profile, shapes: Sequence[Shape | None], format: str) -> float:
    """Predict the time to move tensors of these shapes to or from the device."""
    elements = sum(math.prod(shape) for shape in shapes if shape is not None)
    return elements * BYTES[format] / (profile.link_gb_per_s * 1e9)

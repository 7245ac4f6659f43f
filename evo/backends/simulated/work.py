"""Works out what each layer asks of a device, once its compiler has fused and padded it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx import GraphProto, helper

from evo.backends.simulated.profile import Profile
from evo.graph.layers import MOVES, VIEWS, Layer, Shape

_WINOGRAD_CHANNELS = 8  # in and out, from which the method is worth its transforms
_WINOGRAD_WEIGHTS = 2.5  # times the plain ones: between 16/9 for the smallest tile and 4
_SCALES_AND_SHIFTS = ("Add", "Div", "Mul", "Sub")
_WHOLE_INPUT_OPS = ("ArgM", "Global", "Reduce")  # prefixes of those that read all for few outputs
_THREE_PASS_OPS = ("InstanceNormalization", "LayerNormalization", "LogSoftmax", "Softmax")
_RESIZE_TAPS = {b"linear": 4, b"cubic": 16}
_ATTRIBUTES = ("dilations", "group", "kernel_shape", "mode", "size", "strides")


class Work(NamedTuple):
    """One layer's work for one frame."""

    rate: str = "default"  # the entry of `macs_per_cycle` at which its operations run
    operations: float = 0
    activations: float = 0  # elements read and written
    weights: float = 0  # elements read
    is_launched: bool = False  # whether it runs as a step of its own, and so has an overhead


class _Node(NamedTuple):
    """The part of a node that its work depends on."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class WorkCounter:
    """Counts the work of a graph's layers on any device. It keeps none of the graph's weights."""

    def __init__(self, graph: GraphProto, layers: Sequence[Layer]) -> None:
        self._nodes: dict[int, _Node] = {}
        self._readers = defaultdict[str, set[int]](set)
        self._producers: dict[str, Layer] = {}
        self._varying = {value.name for value in graph.input}
        self._varying -= {tensor.name for tensor in graph.initializer}
        originals: dict[str, str] = {}  # a view's output is its input under another name
        for layer in layers:
            node = graph.node[layer.node]
            inputs = tuple(originals.get(name, name) for name in node.input)
            attributes = {
                attribute.name: helper.get_attribute_value(attribute)
                for attribute in node.attribute
                if attribute.name in _ATTRIBUTES
            }
            self._nodes[layer.node] = _Node(inputs, tuple(filter(None, node.output)), attributes)
            if layer.op in VIEWS and inputs[0] in self._varying:
                originals[node.output[0]] = inputs[0]
                continue
            self._varying.update(filter(None, node.output))
            self._producers |= dict.fromkeys(node.output, layer)
            for name in inputs:
                self._readers[name].add(layer.node)
        self._layers = {layer.node: layer for layer in layers}

    def count(self, layers: Sequence[Layer], profile: Profile, format: str) -> list[Work]:
        """Return the work of each of `layers`, which are the graph's at one input size."""
        steps: dict[str, int] = {}  # the node that computes each tensor, with all fused into it
        work: dict[int, Work] = {}
        for layer in layers:
            node = self._nodes[layer.node]
            host = self._find_host(layer, profile, steps)
            if layer.op in VIEWS or layer.op in profile.fused:
                work[layer.node] = Work()
            elif host is not None:
                work[layer.node] = self._fused_work(layer, profile, steps, host)
            elif (host := self._find_pooled_convolution(layer, profile, steps)) is not None:
                unstored = _size(layer.inputs[0]) - _size(layer.shape)
                work[host] = work[host]._replace(activations=work[host].activations - unstored)
                work[layer.node] = Work()
            elif layer.op == "Concat" and layer.op in profile.fusable:
                work[layer.node] = self._concat_work(layer)
            else:
                work[layer.node] = self._own_work(layer, profile, format)
            if layer.op not in MOVES and not profile.lacks(layer.op, layer.variant):
                steps |= dict.fromkeys(node.outputs, layer.node if host is None else host)
        return list(work.values())

    def _find_host(self, layer: Layer, profile: Profile, steps: dict[str, int]) -> int | None:
        """Return the node that can apply this layer to each result before it stores it, if any."""
        if not self._is_fusable(layer, profile):
            return None
        hosts = (
            steps[name]
            for name, shape in zip(self._nodes[layer.node].inputs, layer.inputs, strict=True)
            if name in steps and shape == layer.shape and self._need_not_be_stored(name, profile)
        )
        return max(hosts, default=None)  # the latest, by when the other operands are ready

    def _find_pooled_convolution(
        self, layer: Layer, profile: Profile, steps: dict[str, int]
    ) -> int | None:
        """Return the convolution that can do this 2x2 pooling before it stores its result."""
        if layer.op != "MaxPool" or layer.op not in profile.fusable:
            return None
        (source, *_), _, attributes = self._nodes[layer.node]
        is_halving = attributes.get("kernel_shape") == attributes.get("strides") == [2, 2]
        if not is_halving or source not in steps or self._readers[source] != {layer.node}:
            return None
        host = self._layers[steps[source]]
        return host.node if _filters(host)[2:] == (3, 3) and host.op not in profile.fused else None

    def _is_fusable(self, layer: Layer, profile: Profile) -> bool:
        """Whether a layer works value by value, and the device can fold it into another."""
        if layer.op in MOVES or layer.op == "MaxPool":
            return False
        operands = self._varying.intersection(self._nodes[layer.node].inputs)
        is_constant = len(operands) < len(set(self._nodes[layer.node].inputs))
        is_like_batch_norm = layer.op in _SCALES_AND_SHIFTS and is_constant
        return layer.op in profile.fusable or (
            is_like_batch_norm and "BatchNormalization" in profile.fusable
        )

    def _need_not_be_stored(self, tensor: str, profile: Profile) -> bool:
        """Whether only fusable layers read a tensor, and end in one result, as x * Sigmoid(x)."""
        pending = set(self._readers[tensor])
        while pending:
            first = min(pending)
            if not self._is_fusable(self._layers[first], profile):
                return False
            pending.remove(first)
            if pending:
                pending.update(*(self._readers[name] for name in self._nodes[first].outputs))
        return True

    def _fused_work(self, layer: Layer, profile: Profile, steps: dict[str, int], host: int) -> Work:
        """A fused layer reads its other operands. It computes for free unless it has a rate."""
        operands = dict(zip(self._nodes[layer.node].inputs, layer.inputs, strict=True))
        read = sum(
            _size(shape)
            for name, shape in operands.items()
            if name in self._varying and steps.get(name) != host
        )
        if layer.op in profile.macs_per_cycle:
            return Work(layer.op, layer.macs, read)
        return Work(activations=read)

    def _concat_work(self, layer: Layer) -> Work:
        """A layer can write its result straight into one joined tensor. The rest are copied."""
        names, copied = self._nodes[layer.node].inputs, 0
        for position, (name, shape) in enumerate(zip(names, layer.inputs, strict=True)):
            producer = self._producers.get(name)
            is_computed = producer and (producer.op not in MOVES or producer.op == "Concat")
            joins = (node for node in self._readers[name] if self._layers[node].op == "Concat")
            is_first_join = min(joins) == layer.node and names.index(name) == position
            if not (is_computed and is_first_join):
                copied += _size(shape)
        return Work(activations=2 * copied, is_launched=copied > 0)

    def _own_work(self, layer: Layer, profile: Profile, format: str) -> Work:
        """Return the work of a layer that runs as a step of its own."""
        node = self._nodes[layer.node]
        operands = zip(node.inputs, layer.inputs, strict=True)
        constants = (shape for name, shape in operands if name not in self._varying)
        weights = 0 if layer.op in MOVES else sum(map(_size, constants))
        names = _rate_names(layer, node.attributes, format)
        rate = next(name for name in names if name in profile.macs_per_cycle)
        operations: float = layer.macs
        if rate == "Window":
            operations = _window_values(layer, node.attributes)
        elif layer.op == "Conv":
            operations *= _padding(layer, node.attributes, profile)
        stored_weights = weights * (_WINOGRAD_WEIGHTS if rate == "ConvWinograd" else 1)
        return Work(rate, operations, layer.elements - weights, stored_weights, is_launched=True)


def _rate_names(layer: Layer, attributes: dict[str, Any], format: str) -> list[str]:
    """List the entries of `macs_per_cycle` that could apply to a layer, the most specific first."""
    names = [] if layer.variant == layer.op else [layer.variant]
    filters = _filters(layer)
    if len(filters) in (3, 4):
        is_dilated = any(step > 1 for step in attributes.get("dilations", ()))
        is_plain = {*attributes.get("strides", ()), attributes.get("group", 1)} == {1}
        is_wide = min(filters[:2]) >= _WINOGRAD_CHANNELS
        if filters[2:] == (3, 3) and is_plain and is_wide and not is_dilated:
            names.insert(0, "ConvWinograd")
        if is_dilated or len(filters) == 3 or 1 in filters[2:]:
            names.append("ConvFlat")
    if format == "I8":  # these two rates are of Winograd's method, which needs floats
        names = [name for name in names if name not in ("ConvWide", "ConvWinograd")]
    names.append(layer.op)
    if _window_values(layer, attributes):
        names.append("Window")
    return [*names, "default"]


def _filters(layer: Layer) -> Shape:
    """Return the shape of a convolution's weights, or () for another layer."""
    if layer.op != "Conv" or len(layer.inputs) < 2:
        return ()
    is_qlinear = len(layer.inputs) >= 8  # its input's scale and zero point come first
    return layer.inputs[3 if is_qlinear else 1] or ()


def _window_values(layer: Layer, attributes: dict[str, Any]) -> int:
    """Count the input values that go into each output, over all outputs; 0 if there is one each."""
    if layer.op.startswith(_WHOLE_INPUT_OPS):
        return _size(layer.inputs[0])
    if layer.op.endswith("Pool"):
        return layer.macs * math.prod(attributes.get("kernel_shape", [1]))
    if layer.op == "LRN":
        return layer.macs * int(attributes.get("size", 1))
    if layer.op in ("Resize", "Upsample"):
        return layer.macs * _RESIZE_TAPS.get(attributes.get("mode", b""), 0)
    return 3 * layer.macs if layer.op in _THREE_PASS_OPS else 0


def _padding(layer: Layer, attributes: dict[str, Any], profile: Profile) -> float:
    """Return how many times larger a convolution's output is, rounded up to whole tiles."""
    if not layer.macs or layer.shape is None or len(layer.shape) < 3:
        return 1
    groups = 1 if layer.variant == "ConvDepthwise" else max(attributes.get("group", 1), 1)
    channels, width = layer.shape[1] / groups, layer.shape[-1]
    factor = math.ceil(channels / profile.tile_channels) * profile.tile_channels / channels
    if width > 1:  # a single pixel is a fully connected layer, which has a kernel of its own
        factor *= math.ceil(width / profile.tile_width) * profile.tile_width / width
    return factor


def _size(shape: Shape | None) -> int:
    return 0 if shape is None else math.prod(shape)

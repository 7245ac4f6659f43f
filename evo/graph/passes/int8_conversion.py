"""Quantises a float graph, by putting QuantizeLinear and DequantizeLinear around its layers.

onnxruntime fuses each such group into an integer kernel. The search for sensitive layers builds
hundreds of variants, so ranges and integer weights are worked out once and each build is cheap.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Protocol

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo._util.tensors import Array
from evo.graph import graphs
from evo.graph.passes import fp16_emulation, int8_weights

_WEIGHTED = ("Conv", "Gemm", "MatMul")
_SELECTING = ("MaxPool", "Resize", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")
_COMPUTING = ("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
_CLAMPING = ("Relu", "Clip")
_SATURATED = 8.0  # beyond this a sigmoid is within 0.0004 of 0 or 1

Range = tuple[float, float]


class Observer(Protocol):
    """What calibration has found out about one tensor."""

    finite: bool  # whether every value was
    moments: Array | None  # the summed products of each pair of channels

    @property
    def channel_means(self) -> Array | None:
        """The mean of each channel, if their number is fixed."""

    def range(self, method: str, /) -> Range:
        """Return the lowest and highest value to keep, by this calibration method."""


class Quantiser:
    """Builds 8-bit versions of one float model. Call `calibrate` once, and then `build`."""

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._floats = fp16_emulation.tensors_of_type(model, TensorProto.FLOAT)
        self._floats -= fp16_emulation.control_tensors(model.graph)
        self._outputs = {value.name for value in model.graph.output}
        self._readers: defaultdict[str, list[NodeProto]] = defaultdict(list)
        for node in graphs.nodes(model.graph):
            for name in node.input:
                self._readers[name].append(node)
        self.layers = {node.name: node for node in model.graph.node if self._is_layer(node)}
        # After the last layer come heads that mix boxes with scores, which share no range.
        self._before_last_layer: set[str] = set()
        for node in reversed(model.graph.node):
            if node.name in self.layers or self._before_last_layer.intersection(node.output):
                self._before_last_layer.update(node.input)
        self._observers: Mapping[str, Observer] = {}
        self._ranges: dict[str, Range] = {}
        self._weight_cache: dict[str, list[tuple[Array, Array, int]]] = {}

    @property
    def activations(self) -> set[str]:
        """The tensors whose ranges are needed."""
        inputs = {node.input[0] for node in self.layers.values()}
        return inputs | set(self._integer_tensors(self.layers)[1])

    @property
    def dense_inputs(self) -> set[str]:
        """The tensors whose channels' correlations help in rounding weights."""
        return {node.input[0] for name, node in self.layers.items() if self._is_dense(name)}

    def calibrate(self, observers: Mapping[str, Observer], method: str) -> None:
        """Choose each tensor's range, and drop the layers that met an infinity or a NaN."""
        self._observers = observers
        self.layers = {
            name: node
            for name, node in self.layers.items()
            if observers[node.input[0]].finite
            if self._fused_output(node) not in observers
            or observers[self._fused_output(node)].finite
        }
        for name, observer in observers.items():
            # An output's rare extremes are the detections, so those are never clipped.
            low, high = observer.range(method if name in self._before_last_layer else "minmax")
            floor, ceiling = self._useful_range(name)
            self._ranges[name] = max(low, floor), min(high, ceiling)

    def build(self, layers: Collection[str], as_compiled: bool = False) -> ModelProto:
        """Build the model with these layers, and whatever lies between them, in integers.

        `as_compiled` imitates what Evo's own kernels make of it: they round only the tensors that a
        dense layer reads, and just saturate the others.
        """
        integer_nodes, range_of = self._integer_tensors(layers)
        dense_inputs = {self.layers[name].input[0] for name in layers if self._is_dense(name)}
        graph = _QdqBuilder(rounds=lambda name: not as_compiled or name in dense_inputs)
        for node in self._model.graph.node:
            copy = graphs.copy(node)
            if node.name in layers:
                source = node.input[0]
                scale, zero = self._scale_and_zero(range_of.get(source, source))
                if source not in range_of:
                    copy.input[0] = graph.round_trip(
                        source, f"{source}/rounded", scale, zero, source
                    )
                for index, weight in enumerate(self._quantise_weights(node, scale), 1):
                    name = graph.dequantise(f"{node.name}/{index}", *weight)
                    copy.input[index : index + 1] = [name]
            graph.nodes.append(copy)
            name = node.output[0]
            if name in range_of and node.name in integer_nodes:
                copy.output[0] = f"{name}/exact"
                graph.round_trip(copy.output[0], name, *self._scale_and_zero(range_of[name]), name)
        return graphs.rebuild(self._model, graph.nodes, graph.constants)

    def _integer_tensors(self, layers: Collection[str]) -> tuple[set[str], dict[str, str]]:
        """Find the nodes with 8-bit outputs, and the tensor whose range each output uses."""
        nodes: set[str] = set()
        range_of: dict[str, str] = {}
        for node in self._model.graph.node:
            output, result = node.output[0], self._fused_output(node)
            data = node.input[:1] if node.op_type in (*_SELECTING, *_CLAMPING) else node.input
            follows = (
                output in self._before_last_layer
                and output in self._floats
                and range_of.keys() >= set(data)
            )
            if node.name in layers:
                if node.op_type != "Conv" and result not in self._before_last_layer:
                    continue  # a last matrix product can give floats, so that scores do not tie
            elif not follows or len(node.output) > 1:
                continue
            elif node.op_type in _SELECTING:
                nodes.add(node.name)
                range_of[output] = range_of[data[0]]
                continue
            elif node.op_type not in _COMPUTING:
                continue
            nodes.add(node.name if result == output else self._readers[output][0].name)
            range_of[result] = result
        return nodes, range_of

    def _fused_output(self, node: NodeProto) -> str:
        """Return a node's output, or that of the ReLU after it, which rounding does for free."""
        output = node.output[0]
        readers = self._readers[output]
        alone = len(readers) == 1 and output not in self._outputs
        fused = alone and readers[0].op_type in _CLAMPING and readers[0].output[0] in self._floats
        return readers[0].output[0] if fused else output

    def _useful_range(self, name: str) -> Range:
        """Return the range outside which the sigmoid or SiLU that reads a tensor is flat."""
        readers = [] if name in self._outputs else self._readers[name]
        gates = {node.output[0] for node in readers if node.op_type == "Sigmoid"}
        others = [node for node in readers if node.op_type != "Sigmoid"]
        if gates and all(n.op_type == "Mul" and gates.intersection(n.input) for n in others):
            return -_SATURATED, np.inf if others else _SATURATED
        return -np.inf, np.inf

    def _scale_and_zero(self, name: str) -> tuple[float, int]:
        low, high = self._ranges[name]
        scale = max(high - low, 1e-8) / 255
        return scale, round(-low / scale)

    def _is_dense(self, layer: str) -> bool:
        """Whether a layer mixes channels, as all but depthwise convolutions do."""
        node = self.layers[layer]
        is_grouped = graphs.attributes(node).get("group", 1) > 1
        return not is_grouped or self._constants[node.input[1]].dims[1] > 1

    def _is_layer(self, node: NodeProto) -> bool:
        """Whether a node is a convolution or a plain matrix product, with constant weights."""
        if node.op_type not in _WEIGHTED or node.input[0] not in self._floats:
            return False
        if not all(name in self._constants for name in node.input[1:] if name):
            return False
        kernel, attributes = self._constants[node.input[1]], graphs.attributes(node)
        is_unscaled = attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
        is_plain_product = len(kernel.dims) == 2 and is_unscaled and not attributes.get("transA")
        has_vector_bias = all(
            len(self._constants[name].dims) == 1 for name in node.input[2:] if name
        )
        return node.op_type == "Conv" or (is_plain_product and has_vector_bias)

    def _quantise_weights(
        self, node: NodeProto, input_scale: float
    ) -> list[tuple[Array, Array, int]]:
        """Return the integers, scales and channel axis of a kernel and of its corrected bias."""
        key = f"{node.name} {input_scale}"
        if key not in self._weight_cache:
            kernel = numpy_helper.to_array(self._constants[node.input[1]])
            attributes = graphs.attributes(node)
            axis = 0 if node.op_type == "Conv" or attributes.get("transB") else 1
            by_channel = np.moveaxis(kernel, axis, 0)
            rows = by_channel.reshape(*by_channel.shape[:2], -1)
            bias = np.zeros(len(rows))
            if node.input[2:] and node.input[2]:
                bias += numpy_helper.to_array(self._constants[node.input[2]])
            # A channel with tiny weights needs coarser steps, for its bias to fit 32 bits.
            least_scale = np.abs(bias) / input_scale / 2**30 + 1e-20
            moments = self._observers[node.input[0]].moments if node.op_type == "Conv" else None
            is_depthwise = not self._is_dense(node.name)
            steps, scales = int8_weights.quantise_rows(rows, least_scale, moments, is_depthwise)
            found = [(np.moveaxis(steps.reshape(by_channel.shape), 0, axis), scales, axis)]
            if node.op_type != "MatMul":
                means = self._observers[node.input[0]].channel_means
                if means is not None:
                    bias -= int8_weights.mean_error(
                        rows, steps, scales, means, attributes.get("group", 1)
                    )
                bias_scales = scales * np.float32(input_scale)
                found.append(((bias / bias_scales).round().astype(np.int32), bias_scales, 0))
            self._weight_cache[key] = found
        return self._weight_cache[key]


class _QdqBuilder:
    """Collects the nodes and constants of a quantised graph."""

    def __init__(self, rounds: Callable[[str], bool]) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._made: set[str] = set()
        self._rounds = rounds

    def round_trip(self, source: str, target: str, scale: float, zero: int, original: str) -> str:
        """Quantise and dequantise what the float graph calls `original`, or only saturate it."""
        if target in self._made:
            return target
        self._made.add(target)
        if not self._rounds(original):
            ends = {"low": -zero * scale, "high": (255 - zero) * scale}
            limits = [self._constant(f"{target}/{k}", np.array(v, "f")) for k, v in ends.items()]
            self.nodes.append(helper.make_node("Clip", [source, *limits], [target]))
            return target
        step = self._scale_and_zero(target, np.array(scale, np.float32), np.array(zero, np.uint8))
        self.nodes += [
            helper.make_node("QuantizeLinear", [source, *step], [f"{target}/u8"]),
            helper.make_node("DequantizeLinear", [f"{target}/u8", *step], [target]),
        ]
        return target

    def dequantise(self, name: str, steps: Array, scales: Array, axis: int) -> str:
        """Add integer weights and the node that dequantises them, and return its output."""
        step = self._scale_and_zero(name, scales, np.zeros(len(scales), steps.dtype))
        inputs = [self._constant(f"{name}/steps", steps), *step]
        self.nodes.append(helper.make_node("DequantizeLinear", inputs, [name], axis=axis))
        return name

    def _scale_and_zero(self, name: str, scale: Array, zero: Array) -> list[str]:
        return [self._constant(f"{name}/scale", scale), self._constant(f"{name}/zero", zero)]

    def _constant(self, name: str, value: Array) -> str:
        self.constants.append(numpy_helper.from_array(value, name))
        return name

"""Divides a graph into regions that are compiled and regions that are left to onnxruntime."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from onnx import ModelProto, NodeProto, helper, numpy_helper

from evo._util.tensors import Array
from evo.compiler.errors import UnsupportedError, require
from evo.compiler.lowering import TensorType, lower
from evo.compiler.operations import Graph
from evo.graph import split
from evo.graph.layers import LayerCounter
from evo.graph.passes.clean import opset_of
from evo.graph.quantisation import Quantisation
from evo.graph.split import Piece

_HEAVY_OPERATORS = (
    "Attention",
    "Conv",
    "ConvTranspose",
    "Einsum",
    "Gemm",
    "If",
    "Loop",
    "MatMul",
    "Scan",
)
_MAX_NODES = 10_000
_MAX_NODE_WIDTH = 256  # inputs and outputs, each of which may become a kernel
MIN_REGION_MACS = 500_000  # with less work, handing tensors over costs more than compiling gains


@dataclass(frozen=True)
class Region:
    piece: Piece
    graph: Graph | None  # lowered, or None if onnxruntime runs it
    macs: int
    is_counted: bool = True  # whether all its heavy work is in `macs`


@dataclass(frozen=True)
class Partition:
    regions: list[Region]  # in the order in which they run
    reasons: dict[int, str]  # why a node is not compiled, by its place in the graph


def partition(
    model: ModelProto,
    quantisations: Mapping[str, Quantisation] = MappingProxyType({}),
    min_region_macs: int = MIN_REGION_MACS,
    refused: Mapping[int, str] = MappingProxyType({}),
) -> Partition:
    """Find the fewest regions. The model's inputs must have fixed shapes.

    `refused` has nodes that are not to be compiled, by their places, each with the reason.
    """
    nodes, opset = model.graph.node, opset_of(model)
    require(len(nodes) <= _MAX_NODES, f"the graph has over {_MAX_NODES:,} nodes")
    constants, count = _constants(model), LayerCounter(model).count({})
    macs = {layer.node: layer.macs for layer in count.layers}
    uncounted = {x.node for x in count.layers if not x.counted and x.op in _HEAVY_OPERATORS}
    varying = {value.name for value in model.graph.input}
    varying.update(name for place in macs for name in nodes[place].output)
    types = {
        name: TensorType(shape, helper.tensor_dtype_to_np_dtype(count.element_types[name]))
        for name in varying
        if (shape := count.shapes.get(name)) is not None
    }

    reasons = dict(refused)
    for place in macs:
        try:
            types |= _output_types(nodes[place], types, constants, opset)
        except UnsupportedError as error:
            reasons[place] = str(error)

    while True:
        compiled = macs.keys() - reasons.keys()
        pieces = split.around(model.graph, set(range(len(nodes))) - compiled, compiled)
        work = [sum(macs.get(place, 0) for place in piece.nodes) for piece in pieces]
        too_small = [
            place
            for piece, piece_macs in zip(pieces, work, strict=True)
            if len(pieces) > 1 and piece_macs < min_region_macs
            for place in compiled.intersection(piece.nodes)
        ]
        if not too_small:
            break
        reasons |= dict.fromkeys(too_small, "it is in a region with too little work")

    regions = []
    for piece, piece_macs in zip(pieces, work, strict=True):
        if piece.apart or compiled.isdisjoint(piece.nodes):
            regions.append(Region(piece, None, piece_macs, uncounted.isdisjoint(piece.nodes)))
            continue
        own = [nodes[place] for place in piece.nodes if place in compiled]
        made = {name for node in own for name in node.output}
        outputs = tuple(name for name in piece.outputs if name in made)
        inputs = {name: types[name] for name in piece.inputs}
        graph = lower(own, inputs, outputs, constants, opset, quantisations)
        regions.append(Region(replace(piece, outputs=outputs), graph, piece_macs))
        if fixed := tuple(name for name in piece.outputs if name not in made):  # such as anchors
            makers = tuple(place for place in piece.nodes if place not in compiled)
            regions.append(Region(Piece(makers, (), fixed, apart=True), None, 0))
    return Partition(regions, reasons)


def _constants(model: ModelProto) -> dict[str, Array]:
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if (node.op_type, node.domain) == ("Constant", "") and node.attribute[0].name == "value":
            tensors[node.output[0]] = node.attribute[0].t
    return {name: numpy_helper.to_array(tensor) for name, tensor in tensors.items()}


def _output_types(
    node: NodeProto, types: Mapping[str, TensorType], constants: Mapping[str, Array], opset: int
) -> dict[str, TensorType]:
    """Lower a node by itself, to learn whether that works and what it gives."""
    is_narrow = len(node.input) + len(node.output) <= _MAX_NODE_WIDTH
    require(is_narrow, f"it has over {_MAX_NODE_WIDTH} inputs and outputs")
    inputs = {name: types[name] for name in node.input if name in types}
    graph = lower([node], inputs, list(filter(None, node.output)), constants, opset)
    return {name: TensorType(tensor.shape, tensor.dtype) for name, tensor in graph.outputs.items()}

"""Cheaper ways to compute what some common blocks do. Each is exact, but for rounding.

They expect a graph that onnxruntime has folded, which turns YOLO's Focus slices into SpaceToDepth.
"""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo.models import graphs


def may_apply(model: ModelProto) -> bool:
    """Folding is slow, so look first."""
    counts = Counter(node.op_type for node in model.graph.node)
    return counts["MaxPool"] > 1 or counts["Slice"] >= 4 or counts["SpaceToDepth"] > 0


def shortened(model: ModelProto) -> ModelProto:
    nodes, constants = _fold_space_to_depth(model.graph)
    return graphs.rebuilt(model, _cascade_pools(nodes), constants)


def _fold_space_to_depth(graph: GraphProto) -> tuple[list[NodeProto], list[TensorProto]]:
    """SpaceToDepth, perhaps a Gather of channels, and a Conv are one Conv with a larger stride."""
    makers = {name: node for node in graph.node for name in node.output}
    weights = {tensor.name: tensor for tensor in graph.initializer}
    uses = Counter(name for node in graph.node for name in graphs.reads(node))
    uses.update(value.name for value in graph.output)

    def private(name: str, op: str) -> NodeProto | None:
        node = makers.get(name)
        return node if node and (node.op_type, node.domain, uses[name]) == (op, "", 1) else None

    constants, gone = [], set()
    for conv in graph.node:
        if (conv.op_type, conv.domain) != ("Conv", "") or conv.input[1] not in weights:
            continue
        gather, settings = private(conv.input[0], "Gather"), graphs.settings(conv)
        spread = private((gather or conv).input[0], "SpaceToDepth")
        if not spread or settings.get("group", 1) != 1 or not _plain(settings):
            continue
        if gather and (graphs.settings(gather).get("axis") != 1 or gather.input[1] not in weights):
            continue
        kernel = numpy_helper.to_array(weights[conv.input[1]])
        if gather:
            order = numpy_helper.to_array(weights[gather.input[1]]).tolist()
            shuffles = np.ndim(order) == 1 and sorted(order) == list(range(kernel.shape[1]))
            if not shuffles or len(order) != _depth(graph, spread):
                continue
            kernel = kernel[:, np.argsort(order)]
        block, (outputs, _, height, width) = graphs.settings(spread)["blocksize"], kernel.shape
        kernel = kernel.reshape(outputs, block, block, -1, height, width).transpose(
            0, 3, 4, 1, 5, 2
        )
        kernel = kernel.reshape(outputs, -1, height * block, width * block)
        constants.append(numpy_helper.from_array(kernel, f"{conv.output[0]}/wide"))
        gone |= {spread.output[0], conv.input[0]}
        conv.input[:2] = spread.input[0], constants[-1].name
        strides, pads = settings.get("strides", [1, 1]), settings.get("pads", [0] * 4)
        _set(conv, strides=[n * block for n in strides], pads=[n * block for n in pads])
    return [node for node in graph.node if gone.isdisjoint(node.output)], constants


def _depth(graph: GraphProto, spread: NodeProto) -> int | None:
    """The channels that come out of a SpaceToDepth on one of the graph's inputs."""
    for value in graph.input:
        if value.name == spread.input[0] and len(dims := value.type.tensor_type.shape.dim) == 4:
            return int(dims[1].dim_value * graphs.settings(spread)["blocksize"] ** 2)
    return None


def _cascade_pools(nodes: list[NodeProto]) -> list[NodeProto]:
    """Of several max pools over one tensor, each wider one can start from the one before."""
    families = defaultdict[str, dict[int, NodeProto]](dict)
    for node in nodes:
        if reach := _reach(node):
            families[node.input[0]].setdefault(reach, node)
    members = {pool.output[0]: family for family in families.values() for pool in family.values()}
    ordered = []
    for node in nodes:
        if (family := members.get(node.output[0])) is None:
            ordered.append(node)
            continue
        before = 0
        for reach, pool in sorted(family.items()):  # all at the place of the first
            if before:
                pool.input[0] = family[before].output[0]
                _set(pool, kernel_shape=[2 * (reach - before) + 1] * 2, pads=[reach - before] * 4)
            ordered.append(pool)
            before = reach
        family.clear()
    return ordered


def _reach(node: NodeProto) -> int:
    """How far to each side a square MaxPool looks, if it keeps the size. Otherwise 0."""
    if (node.op_type, node.domain, len(node.output)) != ("MaxPool", "", 1):
        return 0
    settings = graphs.settings(node)
    reach: int = settings.get("pads", [0])[0]
    wanted = {"kernel_shape": [2 * reach + 1] * 2, "pads": [reach] * 4, "strides": [1, 1]}
    fits = all(settings.get(name, [1, 1]) == value for name, value in wanted.items())
    return reach if fits and _plain(settings) else 0


def _plain(settings: dict[str, Any]) -> bool:
    return settings.get("auto_pad", b"NOTSET") == b"NOTSET" and {
        *settings.get("dilations", [1])
    } == {1}


def _set(node: NodeProto, **settings: list[int]) -> None:
    del node.attribute[:]
    node.attribute.extend(helper.make_attribute(name, value) for name, value in settings.items())

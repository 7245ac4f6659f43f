"""Corrects the shapes that onnx infers where runtimes compute others."""

from typing import Any

from onnx import NodeProto, helper

from evo.graph import graphs

_POOLS = ("AveragePool", "LpPool", "MaxPool")


def for_shape_inference(node: NodeProto) -> NodeProto:
    """Return a node from which onnx infers the shapes that this one has when it runs.

    Its values may differ, so it is not for running.
    """
    if node.op_type not in (*_POOLS, "ConvTranspose"):
        return node
    attributes = graphs.attributes(node)
    is_same = attributes.get("auto_pad", b"").startswith(b"SAME")
    if attributes.pop("ceil_mode", 0):
        if not is_same:
            attributes |= {"auto_pad": "NOTSET", "pads": _pads_to_round_down(attributes)}
    elif is_same and "output_padding" in attributes:
        attributes["output_padding"] = _output_padding_that_counts(attributes)
    else:
        return node
    stated = {name: value for name, value in attributes.items() if value != []}
    return helper.make_node(node.op_type, node.input, node.output, node.name, **stated)


def _pads_to_round_down(attributes: dict[str, Any]) -> list[int]:
    """The padding with which a pool needs no `ceil_mode`.

    Runtimes drop a last window that would start in the padding. Before opset 22, onnx counts it.
    """
    windows = _windows(attributes)
    pads = attributes.get("pads", [0] * 2 * len(windows))
    axes = zip(pads[len(windows) :], windows, strict=False)
    after = [min(pad + stride - 1, span - 1) for pad, (span, stride) in axes]
    return [*pads[: len(windows)], *after]


def _output_padding_that_counts(attributes: dict[str, Any]) -> list[int]:
    """With SAME padding, runtimes cut a ConvTranspose's output to its input times the stride."""
    axes = zip(attributes["output_padding"], _windows(attributes), strict=False)
    return [min(extra, max(stride - span, 0)) for extra, (span, stride) in axes]


def _windows(attributes: dict[str, Any]) -> list[tuple[int, int]]:
    """The window's span and stride along each axis, if the node states its size."""
    taps = attributes.get("kernel_shape", [])
    strides, dilations = (attributes.get(x, [1] * len(taps)) for x in ("strides", "dilations"))
    axes = zip(taps, dilations, strides, strict=False)
    return [((count - 1) * gap + 1, stride) for count, gap, stride in axes]

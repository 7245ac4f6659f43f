"""Corrects what onnx infers for a pool that rounds its output's size up."""

from onnx import NodeProto, helper

from evo.graph import graphs

_POOLS = ("AveragePool", "LpPool", "MaxPool")


def without_ceil_mode(node: NodeProto) -> NodeProto:
    """Return a node whose outputs have the same shapes, to infer them from. Values may differ.

    With `ceil_mode`, runtimes drop a last window that would start in the padding, but before opset
    22 onnx's inference counts it. Padding further and rounding down gives the runtimes' size.
    """
    attributes = graphs.attributes(node) if node.op_type in _POOLS else {}
    if not attributes.pop("ceil_mode", 0):
        return node
    if not attributes.get("auto_pad", b"").startswith(b"SAME"):
        attributes.pop("auto_pad", None)
        taps = attributes.get("kernel_shape", [])
        strides, dilations = (attributes.get(x, [1] * len(taps)) for x in ("strides", "dilations"))
        pads = attributes.get("pads", [0] * 2 * len(taps))
        axes = zip(pads[len(taps) :], taps, strides, dilations, strict=False)
        after = [min(pad + stride - 1, (count - 1) * gap) for pad, count, stride, gap in axes]
        if not after:  # the node is not valid, as inference will say
            return node
        attributes["pads"] = [*pads[: len(taps)], *after]
    return helper.make_node(node.op_type, node.input, node.output, node.name, **attributes)

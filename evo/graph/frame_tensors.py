"""Finds the tensors that hold a frame's values, and the nodes that may mix several frames'."""

from onnx import GraphProto, NodeProto, TensorProto, helper

from evo.graph import graphs

_READ_ONLY_THE_SHAPE = ("Shape", "Size")
_SIZED_BY_VALUES = ("NonMaxSuppression", "NonZero", "Compress", "Unique")


def frame_tensors(graph: GraphProto) -> set[str]:
    """Return the names of the inputs, and of the tensors that depend on their values."""
    names = {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type not in _READ_ONLY_THE_SHAPE and _reads_any(node, names):
            names.update(filter(None, node.output))
    return names


def find_batch_hazard(graph: GraphProto) -> str | None:
    """Describe a node that may mix frames in a way that a trial on random frames could miss."""
    from_frame = frame_tensors(graph)
    for node in graph.node:
        if not _reads_any(node, from_frame):
            continue
        if node.op_type in _SIZED_BY_VALUES:
            return f"its {node.op_type} puts what it finds in all the frames into one list"
        if node.op_type.startswith("DynamicQuantize"):
            return f"its {node.op_type} would choose one 8-bit scale for all the frames"
        if graphs.bodies(node):
            return f"its {node.op_type} would take one path for all the frames"
    return None


def add_totals(graph: GraphProto) -> dict[str, NodeProto]:
    """Add outputs for the size and the sum of magnitudes of each tensor that holds frames' values.

    If frames are kept apart, a batch's totals are the sums of its frames' totals, whatever the
    tensor's layout. Returns the node that each new output describes.
    """
    from_frame, described, nodes = frame_tensors(graph), {}, []
    for node in list(graph.node):
        nodes.append(node)
        if "Sequence" in node.op_type:  # whose elements are counted once they are taken out
            continue
        for name in from_frame.intersection(node.output):
            size, wide, magnitude, total = (f"evo_total_{step}_{name}" for step in range(4))
            nodes += [
                helper.make_node("Size", [name], [size]),
                helper.make_node("Cast", [name], [wide], to=TensorProto.DOUBLE),
                helper.make_node("Abs", [wide], [magnitude]),
                helper.make_node("ReduceSum", [magnitude], [total], keepdims=0),
            ]
            graph.output.append(helper.make_tensor_value_info(size, TensorProto.INT64, None))
            graph.output.append(helper.make_tensor_value_info(total, TensorProto.DOUBLE, None))
            described[size] = described[total] = graphs.copy(node)
    graphs.replace_nodes(graph, nodes)
    return described


def _reads_any(node: NodeProto, names: set[str]) -> bool:
    return not names.isdisjoint(graphs.input_names(node))

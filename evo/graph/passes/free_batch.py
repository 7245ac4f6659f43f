"""Frees the batch axis of a graph that was exported for one frame at a time.

An exporter writes the batch of 1 into the inputs, and into constants throughout the graph. This
pass rewrites the usual ones. Each rewrite is a guess that changes nothing for a batch of 1, so
compare a larger batch with single runs before using the result.
"""

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo._util.tensors import Array
from evo.graph import graphs
from evo.graph.frame_tensors import frame_tensors

_PREFIX = "evo_batch"
_RESIZE_SIZES = 3  # the position of that input


def free_batch(model: ModelProto) -> None:
    """Let the first axis of every input and output have any size."""
    graph = model.graph
    del graph.value_info[:]
    for value in *graph.input, *graph.output:
        for first in value.type.tensor_type.shape.dim[:1]:
            first.dim_param = _PREFIX

    editor, from_frame = _Editor(graph), frame_tensors(graph)
    for node in list(graph.node):
        if from_frame.intersection(node.input):
            if node.op_type == "Reshape":
                _free_reshape(node, editor)
            elif node.op_type == "Resize":
                _free_resize(node, editor)
            elif node.op_type == "Concat":
                _free_concat(node, editor)
        editor.nodes.append(node)
    graphs.replace_nodes(graph, editor.nodes)


class _Editor:
    """Reads a graph's constants, and collects its new nodes in order."""

    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self.nodes: list[NodeProto] = []
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            value = graphs.attributes(node).get("value") if node.op_type == "Constant" else None
            if isinstance(value, TensorProto):
                self.constants[node.output[0]] = value

    def constant_input(self, node: NodeProto, position: int) -> Array | None:
        """Return a copy of one of a node's inputs, if it is given and constant."""
        tensor = self.constants.get(node.input[position]) if position < len(node.input) else None
        return None if tensor is None else numpy_helper.to_array(tensor).copy()

    def add_integers(self, values: Array | list[int]) -> str:
        name = f"{_PREFIX}_constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    def add_node(self, op_type: str, *inputs: str, axis: int | None = None) -> str:
        name = f"{_PREFIX}_{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, axis=axis))
        return name

    def add_batch_shape(self, other_sizes: Array | list[int]) -> str:
        """Add a shape whose first size is the number of frames."""
        input_shape = self.add_node("Shape", self._graph.input[0].name)
        frames = self.add_node("Gather", input_shape, self.add_integers([0]))
        return self.add_node("Concat", frames, self.add_integers(other_sizes), axis=0)


def _free_reshape(node: NodeProto, editor: _Editor) -> None:
    """Let the first size follow from the others, or if one of those does, from the input."""
    shape = editor.constant_input(node, 1)
    if shape is None or not shape.size or shape[0] < 1:
        return
    if -1 not in shape:
        node.input[1] = editor.add_integers([-1, *shape[1:]])
    elif shape[0] == 1:
        node.input[1] = editor.add_batch_shape(shape[1:])


def _free_resize(node: NodeProto, editor: _Editor) -> None:
    """Keep every frame, where the output's sizes are given in place of scales."""
    sizes = editor.constant_input(node, _RESIZE_SIZES)
    if sizes is not None and sizes[:1].tolist() == [1] and "axes" not in graphs.attributes(node):
        node.input[_RESIZE_SIZES] = editor.add_batch_shape(sizes[1:])


def _free_concat(node: NodeProto, editor: _Editor) -> None:
    """Repeat for each frame a constant that is joined to it, such as a class token."""
    axis = graphs.attributes(node)["axis"]
    for position, name in enumerate(list(node.input)):
        dims = editor.constants[name].dims if name in editor.constants else ()
        if dims and dims[0] == 1 and axis % len(dims):
            shape = editor.add_batch_shape(list(dims[1:]))
            node.input[position] = editor.add_node("Expand", name, shape)

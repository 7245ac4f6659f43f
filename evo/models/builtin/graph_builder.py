"""Writes an ONNX graph node by node, from a model's published weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import ModelProto, TensorProto, helper, numpy_helper

from evo._util.tensors import Array

Shapes = Mapping[str, Sequence[int | str]]


class GraphBuilder:
    """Collects nodes and constants. Adding either returns the name of the tensor that it gives."""

    def __init__(self, name: str, weights: Mapping[str, Array]) -> None:
        self.weights = weights
        # Constants go straight into the model, since each hand-over would copy all of them.
        self._model = helper.make_model(
            helper.make_graph([], name, [], []),
            opset_imports=[helper.make_opsetid("", 17)],
            ir_version=8,
        )

    def add(self, op: str, name: str, *inputs: str, **attributes: Any) -> str:
        """Add a node whose one output has the node's name."""
        self._model.graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        """Add a constant."""
        tensor = numpy_helper.from_array(np.asarray(value, dtype), name)
        self._model.graph.initializer.append(tensor)
        return name

    def weight(self, name: str) -> str:
        """Add a published weight as it is."""
        return self.constant(name, self.weights[name])

    def finish(self, inputs: Shapes, outputs: Shapes, labels: Sequence[str]) -> ModelProto:
        """Declare the float inputs and outputs, store the labels, and return the model."""
        graph = self._model.graph
        for declared, shapes in (graph.input, inputs), (graph.output, outputs):
            for name, shape in shapes.items():
                declared.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        helper.set_model_props(self._model, {"names": repr(dict(enumerate(labels)))})
        return self._model

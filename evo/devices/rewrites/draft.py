"""A graph that rules rewrite, one node at a time."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo.devices.ort_options import Level, cpu_session, session_options
from evo.models import graphs
from evo.tensors import Array

Shape: TypeAlias = list[Any]  # a free dimension is a name or None
Rule: TypeAlias = Callable[[NodeProto], str | None]
"""Adds nodes that compute a node's one output and returns the last, or adds none and gives None."""

_PART = re.compile(r"(.*) \((\w+), part \d+\)")


class Draft:
    def __init__(self, path: Path) -> None:
        self._folder, self.model = path.parent, graphs.read(path)
        graph = self.model.graph
        self.shapes = _float_shapes(self.model, path)
        self.makers = {name: node for node in graph.node for name in node.output}
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._replacing = NodeProto()

    def apply(self, rules: Sequence[Rule]) -> ModelProto | None:
        changed = False
        for node in self.model.graph.node:
            self._replacing = node
            for rule in rules:
                if result := rule(node):
                    assert self._nodes[-1].output == [result]
                    self._nodes[-1].output[0] = node.output[0]
                    changed = True
                    break
            else:
                self._nodes.append(node)
        if not changed:
            return None
        model = graphs.rebuilt(self.model, self._needed(), self._constants)
        graphs.load_external(model, self._folder)
        return model

    def add(self, op: str, *inputs: str | Array | list[int], **settings: Any) -> str:
        """Append a node and give its output. Inputs are names, or else constants."""
        old = self._replacing
        name = f"{old.name or old.output[0]} ({old.op_type}, part {len(self._nodes)})"
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self._nodes.append(helper.make_node(op, names, [name], name, **settings))
        return name

    def array(self, name: str) -> Array:
        return numpy_helper.to_array(graphs.copy(self.weights[name]), str(self._folder))

    def _constant(self, value: Array | list[int]) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self._constants.append(numpy_helper.from_array(array, f"constant ({len(self._constants)})"))
        return self._constants[-1].name

    def _needed(self) -> list[NodeProto]:
        """Rules offer each result in the usual layout too, which the next rule may not read."""
        wanted, kept = {value.name for value in self.model.graph.output}, []
        for node in reversed(self._nodes):
            if not wanted.isdisjoint(node.output):
                wanted.update(graphs.reads(node))
                kept.append(node)
        return kept[::-1]


def origin(name: str, op: str) -> tuple[str, str]:
    """The name and operator of the node that this one is a part of, or else its own."""
    return (found[1], found[2]) if (found := _PART.fullmatch(name)) else (name, op)


def _float_shapes(model: ModelProto, path: Path) -> dict[str, Shape]:
    """As inferred from the inputs alone, since the shapes that a file declares may be stale."""
    exposed = graphs.copy(model)
    del exposed.graph.value_info[:], exposed.graph.output[:]
    names = (name for node in model.graph.node for name in node.output if name)
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    options = session_options(1, Level.ORT_DISABLE_ALL)
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(path.parent)
    )
    try:
        session = cpu_session(exposed.SerializeToString(), options)
    except Exception:  # then nothing is known, and the graph stays as it is
        return {}
    values = *session.get_inputs(), *session.get_outputs()
    return {each.name: each.shape for each in values if each.type == "tensor(float)"}

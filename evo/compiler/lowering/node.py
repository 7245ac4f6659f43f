"""An ONNX node as a lowering rule sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from evo._util.tensors import Array
from evo.compiler.encodings import TENSOR_TYPES, Encoding
from evo.compiler.errors import UnsupportedError, require
from evo.compiler.expressions import Expression, Load, Number
from evo.compiler.lowering.graph_builder import GraphBuilder, constant_view
from evo.compiler.views import FLOAT, View
from evo.graph import graphs

Rule = Callable[[GraphBuilder, "Node"], View | Sequence[View]]
"""Adds the operations for one node, and returns a view of each of its outputs."""


class Node:
    """Gives a node's inputs by position and its attributes by name, or raises UnsupportedError."""

    def __init__(
        self,
        proto: NodeProto,
        values: Mapping[str, View],
        constants: Mapping[str, Array],
        opset: int,
    ) -> None:
        self.op_type, self.opset = proto.op_type, opset
        self.input_count, self.output_count = len(proto.input), len(proto.output)
        self._names, self._values, self._constants = proto.input, values, constants
        self._attributes = graphs.attributes(proto)
        self.unread = set(self._attributes)

    def has(self, position: int) -> bool:
        return position < self.input_count and bool(self._names[position])

    def is_constant(self, position: int) -> bool:
        return self.has(position) and self._names[position] in self._constants

    def constant(self, position: int) -> Array:
        require(
            self.is_constant(position), "its weights or settings are computed as the model runs"
        )
        return self._constants[self._names[position]]

    def weights(self, position: int) -> Array:
        """A constant input of floats."""
        array = self.constant(position)
        require(array.dtype == FLOAT and array.size, "its weights are empty or not float32")
        return array

    def any_view(self, position: int) -> View:
        """An input of any supported type."""
        if self.is_constant(position):
            array = self.constant(position)
            require(array.dtype.name in TENSOR_TYPES, f"it reads a tensor of {array.dtype}")
            require(array.size, "it reads an empty tensor")
            if limits := Encoding(array.dtype).limits:
                fits = limits[0] <= array.min() and array.max() <= limits[1]
                require(fits, "it has an integer that is too large for float32")
            return constant_view(array)
        if self._names[position] not in self._values:
            raise UnsupportedError("the shape of an input is not known before the model runs")
        return self._values[self._names[position]]

    def view(self, position: int = 0) -> View:
        """An input of floats."""
        view = self.any_view(position)
        require(view.tensor.dtype == FLOAT, f"it computes in {view.tensor.dtype}")
        return view

    def term(self, position: int = 0) -> Expression:
        """An input of floats, as part of an element-wise formula."""
        self.view(position)
        return self.any_term(position)

    def any_term(self, position: int) -> Expression:
        view = self.any_view(position)
        if view.rank == 0 and view.tensor.data is not None:
            return Number(float(view.tensor.data.item()))
        return Load(view)

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def numbers(self, name: str, position: int) -> list[Any] | None:
        """A list that is an attribute in older opsets and a constant input in newer ones."""
        value = self.constant(position) if self.has(position) else self.attribute(name)
        return None if value is None else list(np.ravel(value).tolist())


def axis_of(axis: int, rank: int) -> int:
    """Count a negative axis from the end."""
    require(-rank <= axis < rank, "its axis is out of range")
    return axis % rank

"""Tables of many short rows, such as a detector's boxes and scores, are worked on transposed.

onnxruntime slices, joins and normalises one row at a time, at a cost that dwarfs a row of four.
"""

import numpy as np
from onnx import NodeProto

from evo.devices.rewrites.draft import Draft
from evo.models import graphs
from evo.tensors import Array

_MOST_COLUMNS, _LEAST_ROWS = 4, 1024
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Exp", "Sigmoid")


class Narrow:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._turned: dict[str, str] = {}  # tensors' twins, with the last two axes swapped

    def __call__(self, node: NodeProto) -> str | None:
        if node.domain or not all(map(self._is_narrow, (*node.output, *self._variables(node)))):
            return None
        rank = len(self._draft.shapes[node.output[0]])
        if any(len(self._draft.shapes[name]) != rank for name in self._variables(node)):
            return None
        if not (result := self._transposed(node, rank)):
            return None
        self._turned[node.output[0]] = result
        return self._swapped(result, rank)

    def _transposed(self, node: NodeProto, rank: int) -> str | None:
        add, settings, last = self._draft.add, graphs.settings(node), (-1, rank - 1)
        if node.op_type in _ELEMENTWISE and any(name in self._turned for name in node.input):
            return add(node.op_type, *map(self._turn, node.input))
        if node.op_type == "Concat" and settings["axis"] in last and self._slow_to_join(node):
            return add("Concat", *map(self._turn, node.input), axis=rank - 2)
        if node.op_type == "Softmax" and settings.get("axis") in last:
            return self._softmax(node, rank)
        if node.op_type == "Slice" and (columns := self._sliced(node, last)):
            return add("Gather", self._turn(node.input[0]), columns, axis=rank - 2)
        return None

    def _softmax(self, node: NodeProto, rank: int) -> str:
        add, x = self._draft.add, self._turn(node.input[0])
        count = self._draft.shapes[node.output[0]][-1]
        highest = add("Max", *(add("Gather", x, [n], axis=rank - 2) for n in range(count)))
        weights = add("Exp", add("Sub", x, highest))
        return add("Div", weights, add("MatMul", np.ones((1, count)), weights))

    def _slow_to_join(self, node: NodeProto) -> bool:
        """onnxruntime has a quick way with single columns."""
        shapes = self._draft.shapes
        return any(name in self._turned or shapes[name][-1] > 1 for name in self._variables(node))

    def _sliced(self, node: NodeProto, last: tuple[int, int]) -> list[int] | None:
        """The columns that a Slice keeps, if that is all that it does."""
        if self._variables(node) != node.input[:1]:
            return None
        given = zip(("starts", "ends", "axes", "steps"), node.input[1:], strict=False)
        bounds = graphs.settings(node) | {k: self._draft.array(n).tolist() for k, n in given if n}
        if bounds.get("axes") not in ([last[0]], [last[1]]) or bounds.get("steps", [1]) != [1]:
            return None
        columns = list(range(self._draft.shapes[node.input[0]][-1]))
        return columns[bounds["starts"][0] : bounds["ends"][0]]

    def _variables(self, node: NodeProto) -> list[str]:
        return [name for name in node.input if name and name not in self._draft.weights]

    def _is_narrow(self, name: str) -> bool:
        match self._draft.shapes.get(name):
            case [*_, int(rows), int(columns)]:
                return rows >= _LEAST_ROWS and 0 < columns <= _MOST_COLUMNS
        return False

    def _turn(self, name: str) -> str | Array:
        if name in self._draft.weights:
            return np.atleast_2d(self._draft.array(name)).swapaxes(-1, -2)
        if name not in self._turned:
            self._turned[name] = self._swapped(name, len(self._draft.shapes[name]))
        return self._turned[name]

    def _swapped(self, name: str, rank: int) -> str:
        return self._draft.add("Transpose", name, perm=[*range(rank - 2), rank - 1, rank - 2])

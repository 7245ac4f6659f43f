"""Cuts a graph into pieces that run one after another."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnx import GraphProto, ModelProto

from evo._util.options import as_given
from evo._util.text import unknown
from evo.errors import ConfigError
from evo.graph import graphs
from evo.graph.types import infer_types

_CONVERSION_SUFFIXES = ("", "/u8", "/fp16")


@dataclass(frozen=True)
class Piece:
    """A group of a graph's nodes, and the tensors that enter and leave it."""

    nodes: tuple[int, ...]  # indices in the graph; those that make constants may be in several
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]  # what later pieces, or the caller, need
    apart: bool = False  # whether it holds nodes that `around` was told to set apart


def at(graph: GraphProto, tensors: Sequence[str]) -> list[Piece]:
    """Cut a graph after each named tensor. The last piece holds all the remaining nodes."""
    dataflow = _Dataflow(graph)
    piece_of: dict[int, int] = {}
    for number, name in enumerate(tensors):
        # Conversion renames a tensor, or leaves its name to a DequantizeLinear.
        spellings = (name + suffix for suffix in _CONVERSION_SUFFIXES)
        producers = [
            dataflow.producers[spelt] for spelt in spellings if spelt in dataflow.producers
        ]
        producer = producers[0] if producers else None
        if producer is not None and producer not in dataflow.exclusive:
            producer = max(dataflow.sources(producer), default=None)
        if producer is None:
            known = [
                tensor for tensor, node in dataflow.producers.items() if node in dataflow.exclusive
            ]
            raise ConfigError(
                f"{as_given('split_at')} has an {unknown('tensor', name, known)}\n"
                "`evo inspect MODEL --layers` lists them."
            )
        if producer in piece_of:
            raise ConfigError(
                f"{as_given('split_at')} must follow the graph's order, but {name!r} is computed "
                f"by the time {tensors[number - 1]!r} is."
            )
        piece_of = dict.fromkeys(dataflow.ancestors(producer), number) | piece_of
    for node in dataflow.exclusive:
        if graph.node[node].op_type == "QuantizeLinear":  # so that integers cross the link
            sources = dataflow.sources(node)
            piece_of.setdefault(node, max((piece_of[source] for source in sources), default=0))
        piece_of.setdefault(node, len(tensors))
    if len(tensors) not in piece_of.values():
        raise ConfigError(f"No layer comes after {tensors[-1]!r}; split at an earlier tensor.")
    pieces = dataflow.pieces(piece_of)
    if len(pieces) <= len(tensors):
        raise ConfigError(
            f"{as_given('split_at')} makes a group that no output needs; cut on the way to one."
        )
    return pieces


def remap_cuts(before: GraphProto, after: GraphProto, tensors: Sequence[str]) -> tuple[str, ...]:
    """Carry cuts over to a converted graph. One at a tensor that was folded away moves on."""
    made = {name for node in after.node for name in node.output}

    def remap(name: str) -> str:
        if made.isdisjoint(name + ending for ending in _CONVERSION_SUFFIXES):
            for node in before.node:
                if name in node.input:
                    return remap(node.output[0])
        return name

    return tuple(map(remap, tensors))


def around(graph: GraphProto, apart: Collection[int], others: Collection[int]) -> list[Piece]:
    """Cut a graph into the fewest pieces that never mix nodes of `apart` and of `others`.

    The two kinds of piece alternate, so each node goes in the earliest one that can take it, and
    both orders are tried. A node of neither kind stays with its sources.
    """
    dataflow = _Dataflow(graph)

    def cut(apart_first: bool) -> list[Piece]:
        piece_of: dict[int, int] = {}
        for node in dataflow.exclusive:
            number = max((piece_of[source] for source in dataflow.sources(node)), default=0)
            if node in apart or node in others:
                is_apart_piece = (number % 2 == 0) == apart_first
                if is_apart_piece != (node in apart):
                    number += 1
            piece_of[node] = number
        return dataflow.pieces(piece_of, apart)

    def cost(pieces: list[Piece]) -> tuple[int, int]:
        """Prefer fewer pieces, and then fewer visits to the device that runs `others`."""
        return len(pieces), -sum(piece.apart for piece in pieces)

    return min(map(cut, (False, True)), key=cost)


def extract(model: ModelProto, pieces: Sequence[Piece]) -> list[ModelProto]:
    """Build a model of its own from each piece."""
    crossing = {name for piece in pieces for name in (*piece.inputs, *piece.outputs)}
    types = infer_types(model, crossing)
    parts = []
    for piece in pieces:
        signature = [types[name] for name in piece.inputs], [types[name] for name in piece.outputs]
        nodes = [model.graph.node[index] for index in piece.nodes]
        parts.append(graphs.rebuild(model, nodes, (), signature))
    return parts


class _Dataflow:
    """Records which node writes and which nodes read each tensor.

    A node in `exclusive` belongs to one piece. The rest are copied into each piece that needs them:
    those that make constants, and DequantizeLinear, which has to stay in front of its reader.
    """

    def __init__(self, graph: GraphProto) -> None:
        self._inputs = [value.name for value in graph.input]
        self._outputs = [value.name for value in graph.output]
        self._reads = [graphs.input_names(node) for node in graph.node]
        self._writes = [[name for name in node.output if name] for node in graph.node]
        self.producers = {name: node for node, names in enumerate(self._writes) for name in names}
        self.exclusive: dict[int, None] = {}
        varying = set(self._inputs)
        for index, node in enumerate(graph.node):
            if varying.intersection(self._reads[index]) or node.op_type.startswith("Random"):
                varying.update(self._writes[index])
                if node.op_type != "DequantizeLinear":
                    self.exclusive[index] = None

    def sources(self, node: int) -> set[int]:
        """Return the nearest exclusive nodes that a node depends on."""
        names = self._read_by({node, *self._copied_producers(self._reads[node])})
        return {
            self.producers[name] for name in names if self.producers.get(name) in self.exclusive
        }

    def ancestors(self, node: int) -> set[int]:
        """Return a node, and all the exclusive nodes that it depends on."""
        found = {node}
        for candidate in reversed(self.exclusive):
            if candidate in found:
                found |= self.sources(candidate)
        return found

    def pieces(self, piece_of: Mapping[int, int], apart: Collection[int] = ()) -> list[Piece]:
        """Build the pieces, given the number of the piece that each exclusive node is in."""
        groups = [
            {node for node in piece_of if piece_of[node] == number}
            for number in sorted({*piece_of.values()})
        ]
        made = {name for node in self.exclusive for name in self._writes[node]}
        # The last piece also makes the outputs that are constants or dequantised.
        extra = [name for name in self._outputs if name not in (*made, *self._inputs)]
        wanted, pieces = {*self._outputs} - {*extra}, list[Piece]()
        for group in reversed(groups):
            nodes = sorted(group | self._copied_producers({*self._read_by(group), *extra}))
            writes = [name for node in nodes if node in group for name in self._writes[node]]
            inputs = sorted((self._read_by(nodes) - {*writes}) & {*made, *self._inputs})
            outputs = [*(name for name in writes if name in wanted), *extra]
            if outputs:  # otherwise nothing uses what it computes
                is_apart = not group.isdisjoint(apart)
                pieces.insert(0, Piece(tuple(nodes), tuple(inputs), tuple(outputs), is_apart))
                wanted, extra = wanted | {*inputs}, []
        return pieces

    def _read_by(self, nodes: Collection[int]) -> set[str]:
        return {name for node in nodes for name in self._reads[node]}

    def _copied_producers(self, names: Collection[str]) -> set[int]:
        """Return the nodes that must be copied into a piece for it to have these tensors."""
        found, waiting = set(), list(names)
        while waiting:
            node = self.producers.get(waiting.pop())
            if node is not None and node not in self.exclusive and node not in found:
                found.add(node)
                waiting += self._reads[node]
        return found

"""Cutting a graph into pieces that run one after another."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnx import GraphProto, ModelProto

from evo._util.text import unknown
from evo.errors import ConfigError
from evo.graph import graphs
from evo.graph.types import types_of

_SPELLINGS = ("", "/u8", "/fp16")


@dataclass(frozen=True)
class Piece:
    nodes: tuple[int, ...]  # places in the graph; those that make constants may be in several
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]  # what later pieces, or the caller, need
    apart: bool = False  # holds the nodes that were set apart


def at(graph: GraphProto, tensors: Sequence[str]) -> list[Piece]:
    """A piece for each tensor, with what it needs that no earlier one has, and one for the rest."""
    links = _Links(graph)
    places: dict[int, int] = {}
    for place, name in enumerate(tensors):
        # Conversion renames a tensor, or leaves its name to a DequantizeLinear.
        maker = next(
            (links.maker[n] for n in (name + s for s in _SPELLINGS) if n in links.maker), None
        )
        if maker is not None and maker not in links.own:
            maker = max(links.sources(maker), default=None)
        if maker is None:
            known = [each for each, node in links.maker.items() if node in links.own]
            raise ConfigError(
                f"split_at has an {unknown('tensor', name, known)}\n"
                "`evo inspect MODEL --layers` lists them."
            )
        if maker in places:
            raise ConfigError(
                f"split_at must follow the graph's order, but {name!r} is computed by the time "
                f"{tensors[place - 1]!r} is."
            )
        places = dict.fromkeys(links.ancestors(maker), place) | places
    for node in links.own:
        if graph.node[node].op_type == "QuantizeLinear":  # so that integers cross the link
            places.setdefault(node, max((places[n] for n in links.sources(node)), default=0))
        places.setdefault(node, len(tensors))
    if len(tensors) not in places.values():
        raise ConfigError(f"No layer comes after {tensors[-1]!r}; split at an earlier tensor.")
    if len(pieces := links.pieces(places)) <= len(tensors):
        raise ConfigError("split_at makes a group that no output needs; cut on the way to one.")
    return pieces


def remap_cuts(before: GraphProto, after: GraphProto, tensors: Sequence[str]) -> tuple[str, ...]:
    """Conversion folds some layers into the next, so a cut between the two moves past both."""
    made = {name for node in after.node for name in node.output}

    def survivor(name: str) -> str:
        if made.isdisjoint(name + ending for ending in _SPELLINGS):
            for node in before.node:
                if name in node.input:
                    return survivor(node.output[0])
        return name

    return tuple(map(survivor, tensors))


def around(graph: GraphProto, apart: Collection[int], others: Collection[int]) -> list[Piece]:
    """The fewest pieces of which none mixes nodes of `apart` with nodes of `others`.

    Pieces take turns, so putting each node in the first one open to it is best. What remains is
    which kind goes first. A node of neither kind stays with its sources.
    """
    links = _Links(graph)

    def starting(with_apart: bool) -> list[Piece]:
        places: dict[int, int] = {}
        for node in links.own:
            place = max((places[each] for each in links.sources(node)), default=0)
            if node in apart or node in others:
                place += (place + with_apart + (node in apart)) % 2
            places[node] = place
        return links.pieces(places, apart)

    # Of two that are equally short, the one with fewer visits to the device.
    return min(map(starting, (False, True)), key=lambda ps: (len(ps), -sum(p.apart for p in ps)))


def extract(model: ModelProto, pieces: Sequence[Piece]) -> list[ModelProto]:
    """Each piece as a model of its own."""
    types = types_of(model, {name for each in pieces for name in (*each.inputs, *each.outputs)})
    parts = []
    for piece in pieces:
        ends = [types[name] for name in piece.inputs], [types[name] for name in piece.outputs]
        parts.append(graphs.rebuild(model, (model.graph.node[n] for n in piece.nodes), (), ends))
    return parts


class _Links:
    """Who makes and who reads each tensor.

    A node in `own` belongs to one piece. The others are copied into each piece that needs them:
    those that make constants, and DequantizeLinear, which has to stay in front of its reader.
    """

    def __init__(self, graph: GraphProto) -> None:
        self._inputs = [value.name for value in graph.input]
        self._outputs = [value.name for value in graph.output]
        self._reads = [graphs.input_names(node) for node in graph.node]
        self._writes = [[name for name in node.output if name] for node in graph.node]
        self.maker = {name: node for node, names in enumerate(self._writes) for name in names}
        self.own: dict[int, None] = {}
        varying = set(self._inputs)
        for index, node in enumerate(graph.node):
            if varying.intersection(self._reads[index]) or node.op_type.startswith("Random"):
                varying.update(self._writes[index])
                if node.op_type != "DequantizeLinear":
                    self.own[index] = None

    def sources(self, node: int) -> set[int]:
        """The nearest nodes in `own` that it depends on."""
        names = self._read_by({node, *self._copies(self._reads[node])})
        return {self.maker[name] for name in names if self.maker.get(name) in self.own}

    def ancestors(self, node: int) -> set[int]:
        found = {node}
        for each in reversed(self.own):
            if each in found:
                found |= self.sources(each)
        return found

    def pieces(self, places: Mapping[int, int], apart: Collection[int] = ()) -> list[Piece]:
        groups = [{n for n in places if places[n] == p} for p in sorted({*places.values()})]
        made = {name for node in self.own for name in self._writes[node]}
        # The last piece also makes the outputs that are constants or dequantised.
        extra = [name for name in self._outputs if name not in (*made, *self._inputs)]
        wanted, pieces = {*self._outputs} - {*extra}, list[Piece]()
        for group in reversed(groups):
            nodes = sorted(group | self._copies({*self._read_by(group), *extra}))
            writes = [name for node in nodes if node in group for name in self._writes[node]]
            inputs = sorted((self._read_by(nodes) - {*writes}) & {*made, *self._inputs})
            outputs = [*(name for name in writes if name in wanted), *extra]
            if outputs:  # or else nothing uses what it computes
                mixed = not group.isdisjoint(apart)
                pieces.insert(0, Piece(tuple(nodes), tuple(inputs), tuple(outputs), mixed))
                wanted, extra = wanted | {*inputs}, []
        return pieces

    def _read_by(self, nodes: Collection[int]) -> set[str]:
        return {name for node in nodes for name in self._reads[node]}

    def _copies(self, names: Collection[str]) -> set[int]:
        found, waiting = set(), list(names)
        while waiting:
            node = self.maker.get(waiting.pop())
            if node is not None and node not in self.own and node not in found:
                found.add(node)
                waiting += self._reads[node]
        return found

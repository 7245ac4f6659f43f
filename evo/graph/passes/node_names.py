"""Gives a graph's nodes unique names."""

from onnx import GraphProto

from evo.graph import graphs


def name_nodes(graph: GraphProto) -> None:
    """Give each node a unique name, by which a user can pick it."""
    taken: set[str] = set()
    latest: dict[str, str] = {}  # for each wanted name, the last one given in its place
    for node in graphs.nodes(graph):
        wanted = node.name or next(filter(None, node.output), "_")
        name = latest.get(wanted, wanted)
        while name in taken:
            name += "_"
        node.name = latest[wanted] = name
        taken.add(name)

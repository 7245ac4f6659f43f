"""Faster ways to compute parts of a graph that onnxruntime has already optimised for this CPU.

Each is exact on paper, and rounds differently. Which ones apply never depends on a timing, so a
model gives the same outputs each time that it is prepared.
"""

from pathlib import Path

from onnx import ModelProto

from evo.devices.rewrites.blocked import block_size
from evo.devices.rewrites.draft import Draft, Rule
from evo.devices.rewrites.joins import Joins
from evo.devices.rewrites.narrow import Narrow
from evo.devices.rewrites.winograd import Winograd
from evo.models import graphs


def rewritten(path: Path) -> ModelProto | None:
    """The faster graph with all its weights, or None if nothing applies."""
    draft = Draft(path)
    if any(node.op_type == "Loop" for node in graphs.nodes(draft.model.graph)):
        return None  # its trial on noise might never end
    rules: list[Rule] = [Narrow(draft)]
    if block := block_size():
        rules += Winograd(draft, block), Joins(draft, block)
    return draft.apply(rules)

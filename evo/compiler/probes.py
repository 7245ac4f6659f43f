"""Finds the tensors of the ONNX graph that a program still holds in memory, for its checks."""

from collections.abc import Mapping
from dataclasses import replace

from evo.compiler.layout import Buffer, Layout
from evo.compiler.operations import Graph
from evo.compiler.runtime.program import Address, Probe
from evo.compiler.views import Tensor


def find_probes(
    graph: Graph, layout: Layout, addresses: Mapping[Buffer, Address]
) -> tuple[Probe, ...]:
    """Give one for each value that the graph asks for, and each other tensor stored unrounded.

    A tensor is complete, and not yet overwritten, just before the first step that reads it.
    """
    first_read: dict[Tensor, int] = {}
    for step, operation in enumerate(graph.operations):
        for view in operation.reads():
            first_read.setdefault(view.tensor, step)
    readable = (first_read.keys() & layout.keys()) - {*graph.encodings, *graph.inputs.values()}
    probes, seen = [], set[Tensor]()
    for name, view in graph.values.items():
        tensor, is_deciding = view.tensor, name in graph.deciding
        is_wanted = is_deciding or name in graph.watched or tensor not in seen
        if tensor not in readable or not is_wanted:
            continue
        seen.add(tensor)
        place = layout.locate(replace(view, axes=tuple((factor,) for factor in view.factors)))
        (segment, start), width = addresses[place.buffer], tensor.dtype.itemsize
        strides = [stride * width for stride in place.strides]
        where = first_read[tensor], segment, start + place.offset * width, place.shape, strides
        probes.append(Probe(name, view.shape, tensor.dtype.name, *where, is_deciding))
    return tuple(sorted(probes, key=lambda probe: probe.step))

"""Joins a depthwise layer to the dense ones around it, where the tensors between them are large."""

from collections import Counter
from dataclasses import replace

from evo.compiler.layout import Layout
from evo.compiler.operations import (
    Band,
    Convolution,
    Depthwise,
    Graph,
    NarrowConvolution,
    Operation,
    readers_of,
    writers_of,
)
from evo.compiler.target import L2_BYTES

_MIN_TENSOR_BYTES = L2_BYTES  # a smaller one stays in the cache anyway
_MAX_WEIGHT_BYTES = L2_BYTES // 4  # since each row reads them all
_MIN_WIDTH = 24  # pixels, as a tile cannot run on into the next row


def join_bands(graph: Graph, layout: Layout) -> Graph:
    """Return the graph with each such chain as one operation. Its inner tensors need no memory."""
    readers, writers = readers_of(graph.operations), writers_of(graph.operations)
    tenants, kept = Counter(place.buffer for place in layout.values()), graph.kept_tensors

    def is_link(first: Operation, second: Operation) -> bool:
        """Whether one gives the other a large image that nothing else needs."""
        view, tensor = first.output, first.output.tensor
        is_private = readers[tensor] == {second} and writers[tensor] == [first]
        return (
            is_private
            and [x for x in second.reads() if x.tensor is tensor] == [view] == [*second.inputs]
            and tenants[layout[tensor].buffer] == 1
            and tensor not in {*kept, *graph.outputs.values()}
            and layout[tensor].buffer.size >= _MIN_TENSOR_BYTES * view.shape[0]
        )

    result, waiting = list[Operation](), graph.operations[::-1]
    while waiting:
        members = [operation := waiting.pop()]
        if isinstance(operation, Depthwise) and operation.output.shape[3] >= _MIN_WIDTH:
            rows = operation.rows
            reads_each_row = rows.dilation == 1 and rows.stride <= rows.taps
            if (
                reads_each_row
                and result
                and _is_small(result[-1])
                and is_link(result[-1], operation)
            ):
                members.insert(0, result.pop())
            after = waiting[-1] if waiting else None
            is_pointwise = isinstance(after, Convolution) and after.is_pointwise
            if after and is_pointwise and _is_small(after) and is_link(operation, after):
                members.append(waiting.pop())
        result.append(_band(members) if len(members) > 1 else operation)
    return replace(graph, operations=result)


def _is_small(operation: Operation) -> bool:
    """Whether it is a direct convolution whose weights stay in the cache."""
    is_direct = type(operation) in (Convolution, NarrowConvolution)
    return (
        isinstance(operation, Convolution)
        and is_direct
        and operation.weights.nbytes <= _MAX_WEIGHT_BYTES
    )


def _band(members: list[Operation]) -> Band:
    *earlier, last = members
    operands = (view for member in earlier for view in member.epilogue.views())
    return Band(
        source=members[0].source,
        output=last.output,
        inputs=(*members[0].inputs, *operands),
        epilogue=last.epilogue,
        dot=max(members, key=lambda member: member.macs).dot,
        members=tuple(members),
    )

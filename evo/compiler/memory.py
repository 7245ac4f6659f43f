"""Packs the buffers between operations into one arena, reusing each after its last reader."""

import bisect
from collections import defaultdict
from dataclasses import replace

from evo.compiler.errors import require
from evo.compiler.expressions import RESULT
from evo.compiler.layout import Buffer, Layout
from evo.compiler.operations import Graph, Operation
from evo.compiler.target import CACHE_LINE_BYTES

MAX_ARENA_BYTES = 2**31  # for each stream


def require_room(size: int) -> None:
    """Decline a program, or a model, whose working memory of `size` bytes is past the limit."""
    limit = f"{MAX_ARENA_BYTES / 2**30:g} GiB"
    require(size <= MAX_ARENA_BYTES, f"its intermediate tensors need over {limit}")


def aligned(size: int) -> int:
    """Round a number of bytes up to whole cache lines."""
    return -(-size // CACHE_LINE_BYTES) * CACHE_LINE_BYTES


def plan_arena(graph: Graph, layout: Layout) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset in bytes, and the arena's size.

    A buffer takes the lowest gap that fits, which tends to be memory that is still in the cache.
    Better yet, it takes the place of an operand that dies with it, such as a residual.
    """
    external = {layout[x].buffer for x in (*graph.inputs.values(), *graph.outputs.values())}
    last_use: dict[Buffer, int] = {}
    for step, operation in enumerate(graph.operations):
        for view in *operation.reads(), operation.output:
            if view.tensor in layout:
                last_use[layout[view.tensor].buffer] = step

    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int]] = []  # sorted starts and ends
    expiring = defaultdict[int, list[tuple[int, int]]](list)
    for step, operation in enumerate(graph.operations):
        buffer = layout[operation.output.tensor].buffer
        if buffer not in offsets and buffer not in external:
            donors = (x for x in _overwritable(operation, layout) if last_use[x] == step)
            if donor := next((x for x in donors if x in offsets), None):
                span = offsets[donor], offsets[donor] + aligned(donor.size)
                expiring[step].remove(span)
                taken.remove(span)
            offsets[buffer] = start = offsets[donor] if donor else _lowest_gap(taken, buffer.size)
            span = start, start + aligned(buffer.size)
            bisect.insort(taken, span)
            expiring[last_use[buffer]].append(span)
        for span in expiring.pop(step, []):
            taken.remove(span)
    return offsets, max((start + aligned(x.size) for x, start in offsets.items()), default=0)


def _overwritable(operation: Operation, layout: Layout) -> list[Buffer]:
    """The buffers of which the operation reads each element only just before it would write it."""
    output = layout.locate(operation.output)
    operands = [layout.locate(x) for x in operation.epilogue.views() if x.tensor in layout]
    others = {x.buffer for x in operands if x._replace(buffer=output.buffer) != output}
    inputs = replace(operation, epilogue=RESULT).reads()
    others.update(layout[view.tensor].buffer for view in inputs if view.tensor in layout)
    return [
        x.buffer for x in operands if x.buffer not in others and x.buffer.size >= output.buffer.size
    ]


def _lowest_gap(taken: list[tuple[int, int]], size: int) -> int:
    start = 0
    for next_start, next_end in taken:
        if start + size <= next_start:
            break
        start = next_end
    return start

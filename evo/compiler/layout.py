"""Chooses the order of each tensor's axes in memory, and removes the copies that it can.

Kernels give right answers on any layout, so every choice here is about speed alone. Images are kept
channels-last, and other tensors follow their inputs. A tensor that would only be copied into
another, as for a Concat or an output, is placed inside that other one instead.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from evo.compiler.encodings import Encoding
from evo.compiler.expressions import Load
from evo.compiler.operations import (
    CHANNELS,
    Attention,
    Convolution,
    Elementwise,
    Graph,
    GridSample,
    Interleave,
    MatrixProduct,
    NarrowConvolution,
    Operation,
    Windowed,
    readers_of,
    writers_of,
)
from evo.compiler.target import CACHE_LINE_BYTES
from evo.compiler.views import Shape, Tensor, View

_CHANNELS_LAST = (0, 2, 3, CHANNELS)
_MIN_CHANNELS_TO_TRANSPOSE = 16  # a dense convolution reads fewer planes than this where they are
_ALIASING_BYTES = 1024  # rows that are a multiple of this apart compete for a few cache sets


@dataclass(eq=False)
class Buffer:
    """A block of memory that holds one or more tensors."""

    size: int  # in bytes


class Strided(NamedTuple):
    """Where the elements of a tensor or a view lie. The offset and strides count elements."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    encoding: Encoding


class Layout(dict[Tensor, Strided]):
    """The place of every tensor that is not a constant."""

    def locate(self, view: View) -> Strided:
        whole = self[view.tensor]
        offset = sum(start * step for start, step in zip(view.origin, whole.strides, strict=True))
        strides = tuple(
            sum(whole.strides[factor.axis] * factor.step for factor in axis if factor.step)
            for axis in view.axes
        )
        return Strided(whole.buffer, whole.offset + offset, view.shape, strides, whole.encoding)


def choose_layout(graph: Graph) -> tuple[Graph, Layout]:
    """Return the graph with copies added and removed, and where its tensors lie."""
    layout, operations = Layout(), list[Operation]()
    for tensor in *graph.inputs.values(), *graph.outputs.values():
        layout[tensor] = _allocate(tensor, Encoding(tensor.dtype), range(len(tensor.shape)), False)
    writers = writers_of(graph.operations)
    narrow_inputs = {
        x.inputs[0].tensor: x.inputs[0]
        for x in graph.operations
        if isinstance(x, NarrowConvolution)
    }
    for operation in graph.operations:
        tensor = operation.output.tensor
        operations += _with_contiguous_input(operation, layout)
        if tensor not in layout and operation is writers[tensor][-1]:
            largest = max(writers[tensor], key=lambda writer: writer.output.size)
            view, order = largest.output, _preferred_order(largest, layout)
            if tensor in narrow_inputs and isinstance(largest, Elementwise):
                view, order = narrow_inputs[tensor], _CHANNELS_LAST
            layout[tensor] = _allocate_for(view, graph.encoding_of(tensor), order)
    graph = replace(graph, operations=operations)
    return replace(graph, operations=_remove_copies(graph, layout)), layout


def outermost_first(strides: Sequence[int]) -> list[int]:
    """Order axes by their strides. Those of size 1 or that repeat a value have a stride of 0."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis] or math.inf))


def _preferred_order(operation: Operation, layout: Layout) -> Sequence[int]:
    """The axes of an operation's output, outermost first, in the order that suits its kernel."""
    rank = operation.output.rank
    if isinstance(operation, Windowed | GridSample):
        return _CHANNELS_LAST
    variables = [layout.locate(view) for view in operation.reads() if view.tensor in layout]
    if isinstance(operation, Attention | MatrixProduct) or not variables:
        return range(rank)

    def distinct_elements(source: Strided) -> int:
        return math.prod(n for n, step in zip(source.shape, source.strides, strict=True) if step)

    return outermost_first(max(variables, key=distinct_elements).strides[:rank])


def _allocate_for(view: View, encoding: Encoding, order: Sequence[int]) -> Strided:
    """Lay out a view's tensor so that the view's axes lie in the given order."""
    depth = {factor.axis: place for place, axis in enumerate(order) for factor in view.axes[axis]}
    axes = sorted(range(len(view.tensor.shape)), key=lambda axis: depth.get(axis, -1))
    return _allocate(view.tensor, encoding, axes, padded=True)


def _allocate(tensor: Tensor, encoding: Encoding, order: Sequence[int], padded: bool) -> Strided:
    strides, size, width = [0] * len(order), 1, encoding.dtype.itemsize
    for axis in reversed(order):
        strides[axis], is_innermost = size, size == 1
        size *= tensor.shape[axis]
        if padded and is_innermost:
            size = _padded_row_bytes(size * width) // width
    return Strided(Buffer(size * width), 0, tensor.shape, tuple(strides), encoding)


def _padded_row_bytes(size: int) -> int:
    """Start each row on a cache line where that wastes little, and keep rows from aliasing."""
    aligned = math.ceil(size / CACHE_LINE_BYTES) * CACHE_LINE_BYTES
    if aligned % _ALIASING_BYTES == 0:
        aligned += CACHE_LINE_BYTES
    return aligned if aligned <= size * 1.15 else size


def _with_contiguous_input(operation: Operation, layout: Layout) -> list[Operation]:
    """Put a transposing copy before an operation that loads vectors along a scattered axis."""
    if isinstance(operation, MatrixProduct):
        position, order = 1, tuple(range(operation.output.rank))
    elif isinstance(operation, Windowed | GridSample) and not isinstance(operation, Interleave):
        position, order = 0, _CHANNELS_LAST
    else:
        return [operation]
    view = operation.inputs[position]
    least = _MIN_CHANNELS_TO_TRANSPOSE if type(operation) is Convolution else 2
    if view.shape[order[-1]] < least or view.tensor not in layout:
        return [operation]
    if layout.locate(view).strides[order[-1]] == 1:
        return [operation]
    copy = View.of(Tensor(view.shape, view.tensor.dtype))
    layout[copy.tensor] = _allocate_for(copy, layout[view.tensor].encoding, order)
    inputs = (*operation.inputs[:position], copy, *operation.inputs[position + 1 :])
    transposition = Elementwise(source=operation.source, output=copy, epilogue=Load(view))
    return [transposition, replace(operation, inputs=inputs)]


def _remove_copies(graph: Graph, layout: Layout) -> list[Operation]:
    """Move tensors to where they would be copied, and return the operations that remain."""
    readers, writers = readers_of(graph.operations), writers_of(graph.operations)
    movable = layout.keys() - {*graph.inputs.values(), *graph.outputs.values()}
    remaining = []
    for operation in reversed(graph.operations):  # so that each destination has its final place
        if isinstance(operation, Elementwise) and operation.is_copy:
            [view] = operation.reads()
            tensor = view.tensor
            moved = _place_within(view, layout.locate(operation.output))
            if moved and tensor in movable and moved.encoding == layout[tensor].encoding:
                users = {*readers[tensor], *writers[tensor]}
                only_copied = len(readers[tensor]) == 1 and all(
                    isinstance(user, Elementwise) for user in users
                )
                if only_copied or _innermost(moved) == _innermost(layout[tensor]):
                    layout[tensor] = moved
                    movable.remove(tensor)
                    continue
        remaining.append(operation)
    return remaining[::-1]


def _place_within(view: View, destination: Strided) -> Strided | None:
    """The place for a view's tensor that makes the view coincide with `destination`, if any."""
    tensor = view.tensor
    if not view.is_whole:
        return None
    strides: dict[int, int] = {}
    for axis, stride in zip(view.axes, destination.strides, strict=True):
        for factor in axis:
            if strides.setdefault(factor.axis, stride // factor.step) * factor.step != stride:
                return None
    ordered = tuple(strides.get(axis, 0) for axis in range(len(tensor.shape)))
    return destination._replace(shape=tensor.shape, strides=ordered)


def _innermost(place: Strided) -> list[int]:
    axes = enumerate(zip(place.shape, place.strides, strict=True))
    return [axis for axis, (size, stride) in axes if size > 1 and stride == 1]

"""Chooses which tensors are stored in a narrow type.

Only what a narrow convolution reads is narrow. Its producers then round as they store, even through
a Concat or a max pool. Everything else stays in float, depthwise layers' inputs among it.
"""

from dataclasses import replace

from evo.compiler.encodings import Encoding
from evo.compiler.expressions import Apply, Expression, Load, apply
from evo.compiler.fusion import remove_unused
from evo.compiler.operations import (
    CHANNELS,
    ROW_RANGE_BYTES,
    Depthwise,
    Elementwise,
    Graph,
    Interleave,
    NarrowConvolution,
    Operation,
    Pool,
    QuantiseRows,
    RowQuantisedConvolution,
    readers_of,
    writers_of,
)
from evo.compiler.views import FLOAT, Tensor, View


def choose_storage(graph: Graph) -> Graph:
    """Return the graph with its `encodings`, and with the conversions that those need."""
    readers, writers = readers_of(graph.operations), writers_of(graph.operations)
    exact, encodings = {*graph.outputs.values(), *graph.kept_tensors}, dict[Tensor, Encoding]()
    operations = []
    for operation in reversed(graph.operations):  # so that a tensor's readers are settled
        tensor = operation.output.tensor
        is_open = operation is writers[tensor][-1] and tensor not in exact and tensor.dtype == FLOAT
        if is_open and (encoding := _encoding_for(tensor, readers[tensor], encodings)):
            encodings[tensor] = encoding
        if _must_clamp(operation, encodings) and not _follows_sigmoid(operation, writers):
            assert tensor.quantisation
            low, high = tensor.quantisation.limits
            clamped = apply("at_most", apply("at_least", operation.epilogue, low), high)
            operation = replace(operation, epilogue=clamped)
        operations.append(operation)
    # A conversion saturates too, so it can read what a saturating copy would have read.
    unclamped = {x.output: x.reads()[0] for x in graph.operations if _saturates(x)}
    operations = _with_conversions(operations[::-1], encodings, unclamped)
    return remove_unused(replace(graph, operations=operations, encodings=encodings))


def _encoding_for(
    tensor: Tensor, readers: set[Operation], encodings: dict[Tensor, Encoding]
) -> Encoding | None:
    wishes = {_wish(reader, encodings) for reader in readers}
    if len(wishes) == 1:
        return wishes.pop()
    # The other readers, such as a residual connection, convert as they load.
    narrow = {_wish(x, encodings) for x in readers if isinstance(x, NarrowConvolution)}
    if len(narrow) == 1 and not any(isinstance(reader, Depthwise) for reader in readers):
        return narrow.pop()
    return None


def _wish(reader: Operation, encodings: dict[Tensor, Encoding]) -> Encoding | None:
    """The narrow encoding in which an operation would like its input, if any."""
    if isinstance(reader, NarrowConvolution):
        return None if _needs_own_copy(reader) else reader.encoding
    only_selects = (isinstance(reader, Elementwise) and reader.is_copy) or (
        isinstance(reader, Pool) and reader.function == "maximum"
    )
    if only_selects and not _must_clamp(reader, encodings):
        return encodings.get(reader.output.tensor)
    return None


def _saturates(operation: Operation) -> bool:
    return isinstance(operation, Elementwise) and operation.saturates


def _must_clamp(operation: Operation, encodings: dict[Tensor, Encoding]) -> bool:
    """Whether an operation saturates, and its output's encoding does not do that for it."""
    tensor = operation.output.tensor
    stored = encodings[tensor].quantisation if tensor in encodings else None
    return _saturates(operation) and stored != tensor.quantisation


def _follows_sigmoid(operation: Operation, writers: dict[Tensor, list[Operation]]) -> bool:
    """Whether it would only trim the ends of a sigmoid. Not doing so lets SiLU be recognised."""
    [view], quantisation = operation.reads(), operation.output.tensor.quantisation
    assert quantisation
    formulas = [writer.epilogue for writer in writers[view.tensor]]
    is_sigmoid = [isinstance(x, Apply) and x.function == "sigmoid" for x in formulas] == [True]
    return is_sigmoid and quantisation.limits[1] > 0.99


def _needs_padding(convolution: NarrowConvolution) -> bool:
    return convolution.inputs[0].shape[CHANNELS] < convolution.dot.per_lane


def _needs_own_copy(convolution: NarrowConvolution) -> bool:
    """Whether its input has more channels than the tensor that it is made from."""
    return _needs_padding(convolution) or isinstance(convolution, RowQuantisedConvolution)


def _with_conversions(
    operations: list[Operation], encodings: dict[Tensor, Encoding], unclamped: dict[View, View]
) -> list[Operation]:
    """Give a narrow copy of its input to each narrow convolution whose input is not narrow."""
    result, copies = list[Operation](), dict[tuple[View, Encoding], View]()
    for operation in operations:
        if isinstance(operation, NarrowConvolution):
            [view], encoding = operation.inputs, operation.encoding
            if encodings.get(view.tensor) != encoding or _needs_own_copy(operation):
                if (view, encoding) not in copies:
                    saturates = encoding.quantisation and _needs_padding(operation)
                    source = unclamped.get(view, view) if saturates else view
                    result.append(conversion := _conversion(operation, source))
                    copies[view, encoding] = conversion.output
                    encodings[conversion.output.tensor] = encoding
                operation = replace(operation, inputs=(copies[view, encoding],))
        result.append(operation)
    return result


def _conversion(convolution: NarrowConvolution, view: View) -> Operation:
    source = convolution.source
    if isinstance(convolution, RowQuantisedConvolution):
        (batch, depth, *sizes), dot = view.shape, convolution.dot
        channels = depth + -depth % dot.per_lane + ROW_RANGE_BYTES // dot.inputs.itemsize
        rows = View.of(Tensor((batch, channels, *sizes)))
        return QuantiseRows(source=source, output=rows, inputs=(view,))
    if _needs_padding(convolution):
        padded = Tensor((view.shape[0], convolution.dot.per_lane, *view.shape[2:]))
        return Interleave(source=source, output=View.of(padded), inputs=(view,))
    return Elementwise(source=source, output=View.of(Tensor(view.shape)), epilogue=Load(view))


def coarsen(graph: Graph) -> Graph:
    """In a graph with narrow tensors, use cheaper activations, whose error is about 1e-4."""
    if not graph.encodings:
        return graph
    operations = [replace(x, epilogue=_coarse(x.epilogue)) for x in graph.operations]
    return replace(graph, operations=operations)


def _coarse(formula: Expression) -> Expression:
    if not isinstance(formula, Apply):
        return formula
    name = formula.function
    function = f"coarse_{name}" if name in ("gelu", "sigmoid", "silu") else name
    return Apply(function, tuple(map(_coarse, formula.arguments)))

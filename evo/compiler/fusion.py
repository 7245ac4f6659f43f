"""Folds element-wise operations into the operations before them, which saves passes over memory."""

from dataclasses import replace

from evo.compiler.expressions import Load
from evo.compiler.operations import Elementwise, Graph, Operation, readers_of, writers_of
from evo.compiler.views import BOOL, FLOAT, Tensor, View

_MAX_EXPRESSION_SIZE = 120


def fuse(graph: Graph) -> Graph:
    """Return the graph with as few element-wise ones as possible."""
    operations = graph.operations
    readers, writers = readers_of(operations), writers_of(operations)
    # A fused operation runs where its last part did, by when all its inputs are ready.
    order = {operation: place for place, operation in enumerate(operations)}
    outputs, kept = set(graph.outputs.values()), graph.kept_tensors

    def fuse_once(consumer: Operation) -> Operation | None:
        producers = [
            writers[view.tensor][0]
            for view in consumer.reads()
            if readers[view.tensor] == {consumer} and len(writers[view.tensor]) == 1
            if view.tensor not in kept
            # Storing in a narrow type saturates, which must not be lost.
            if graph.encodings.get(view.tensor)
            in (None, graph.encodings.get(consumer.output.tensor))
        ]
        # Element-wise producers first, since fusing any other kind ends the chain. Then the
        # latest, whose inputs are still in the cache.
        producers.sort(key=lambda op: (not isinstance(op, Elementwise), -order[op]))
        for producer in producers:
            if fused := _combine(producer, consumer, outputs):
                order[fused] = order.pop(consumer)
                del order[producer]
                for view in *producer.reads(), *consumer.reads():
                    readers[view.tensor] -= {producer, consumer}
                    readers[view.tensor].add(fused)
                siblings = writers[consumer.output.tensor]
                siblings[siblings.index(consumer)] = fused
                return fused
        return None

    for operation in operations:
        consumer: Operation | None = operation
        while isinstance(consumer, Elementwise):
            consumer = fuse_once(consumer)
    return replace(graph, operations=sorted(order, key=order.__getitem__))


def remove_unused(graph: Graph) -> Graph:
    """Return the graph without the operations that no output depends on."""
    wanted, used = set(graph.outputs.values()), []
    for operation in reversed(graph.operations):
        if operation.output.tensor in wanted:
            wanted.update(view.tensor for view in operation.reads())
            used.append(operation)
    return replace(graph, operations=used[::-1])


def _combine(producer: Operation, consumer: Operation, outputs: set[Tensor]) -> Operation | None:
    """Return one operation that does the work of both, or None if there is none worth having."""
    [view, *others] = (x for x in consumer.reads() if x.tensor is producer.output.tensor)
    if others or not _is_permutation(view, producer.output):
        return None
    dtype, formula = view.tensor.dtype, producer.epilogue
    is_unchanged = isinstance(formula, Load) and formula.view.tensor.dtype == dtype
    if dtype not in (FLOAT, BOOL) and not is_unchanged:
        return None  # storing it rounds a float16, and checks the range of an integer
    if not isinstance(producer, Elementwise):
        # Its output must be free to take the layout that its kernel wants. The layout stage
        # removes a plain copy if that layout allows it.
        destination = consumer.output
        is_free = _is_permutation(destination, View.of(destination.tensor))
        if not is_free or destination.tensor in outputs or consumer.epilogue == Load(view):
            return None

    def in_producer_order(other: View) -> View:
        axes = dict(zip(view.axes, other.axes, strict=True))
        return replace(other, axes=tuple(axis and axes[axis] for axis in producer.output.axes))

    epilogue = consumer.epilogue.change_views(in_producer_order).substitute(
        lambda leaf: producer.epilogue if leaf == Load(producer.output) else leaf
    )
    if epilogue.size > _MAX_EXPRESSION_SIZE:
        return None
    return replace(producer, output=in_producer_order(consumer.output), epilogue=epilogue)


def _is_permutation(view: View, whole: View) -> bool:
    """Whether a view has the same axes as one of a whole tensor, apart from their order."""
    same_axes = sorted(view.factors) == sorted(whole.factors)
    return whole.is_whole and same_axes and view.origin == whole.origin

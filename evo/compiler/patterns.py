"""Finds attention and layer normalisation among the operations that they were exported as.

Exporters differ mostly in how they reshape and transpose. Here those are only views, so one pattern
serves them all: it follows a value back through the operations that made it, and compares views.
"""

from dataclasses import replace
from typing import TypeVar

from evo.compiler.expressions import RESULT, Apply, Expression, Load, Number, apply
from evo.compiler.fusion import remove_unused
from evo.compiler.lowering.attention import attend
from evo.compiler.operations import (
    Elementwise,
    Graph,
    MatrixProduct,
    Normalise,
    Operation,
    Reduce,
    Zeroed,
    readers_of,
    writers_of,
)
from evo.compiler.views import BOOL, FLOAT, Tensor, View

_Kind = TypeVar("_Kind", bound=Operation)
_MIN_QUERIES = 8  # with fewer, most lanes would be idle, and the scores are small anyway
_MAX_SCORE_STEPS = 12  # element-wise operations between the first product and the softmax
_MAX_SCORE_SIZE = 48  # nodes of their formula


class _NoMatchError(Exception):
    """The operations are not the pattern that is being tried."""


def find_patterns(graph: Graph) -> Graph:
    """Return the graph with each pattern as one operation."""
    tracer, operations = _Tracer(graph), []
    for operation in graph.operations:
        tracer.visited = {operation}
        try:
            if isinstance(operation, MatrixProduct):
                operation = _attention(tracer, operation)
            elif isinstance(operation, Elementwise) and not operation.saturates:
                operation = _normalisation(tracer, operation)
        except _NoMatchError:
            pass
        operations.append(operation)
    return remove_unused(replace(graph, operations=operations))


def _must(condition: object) -> None:
    if not condition:
        raise _NoMatchError


class _Tracer:
    """Follows views back through the operations that wrote their tensors."""

    def __init__(self, graph: Graph) -> None:
        self._readers, self._writers = readers_of(graph.operations), writers_of(graph.operations)
        self._outputs, self._kept = set(graph.outputs.values()), graph.kept_tensors
        self.visited: set[Operation] = set()

    def writer(self, x: Expression, kind: type[_Kind]) -> _Kind | None:
        """Return the operation that gives a loaded value, if it is of this kind and exact."""
        if not isinstance(x, Load) or len(writers := self._writers[x.view.tensor]) != 1:
            return None
        [writer], tensor = writers, x.view.tensor
        is_exact = tensor.dtype in (FLOAT, BOOL) and not tensor.quantisation
        is_plain = is_exact and writer.output.is_whole and tensor not in self._kept
        return writer if is_plain and isinstance(writer, kind) else None

    def trace(self, x: Expression, writer: Operation, read: View) -> View:
        """Return what a writer read, of a view of its output's shape, to give a loaded value."""
        assert isinstance(x, Load)
        self.visited.add(writer)
        traced = x.view.through(writer.output, read)
        if traced is None:
            raise _NoMatchError
        return traced

    def formula(self, x: Expression) -> Expression:
        """Return the formula that gives a loaded value, or else `x` itself. Copies are skipped."""
        writer = self.writer(x, Elementwise)
        if writer is None:
            return x
        formula = writer.epilogue.change_views(lambda read: self.trace(x, writer, read))
        return self.formula(formula)

    def arguments(self, x: Expression, function: str) -> tuple[Expression, ...]:
        """Return the arguments of the function that gives a value."""
        formula = self.formula(x)
        if not isinstance(formula, Apply) or formula.function != function:
            raise _NoMatchError
        return formula.arguments

    def is_read_elsewhere(self, tensor: Tensor) -> bool:
        """Whether anything but the visited operations needs a tensor, or what they make of it."""
        return tensor in self._outputs or any(
            reader not in self.visited
            or (
                not isinstance(reader, MatrixProduct)
                and self.is_read_elsewhere(reader.output.tensor)
            )
            for reader in self._readers[tensor]
        )


def _number(x: Expression) -> float | None:
    """Return the value of a number, or of a constant that is the same everywhere."""
    if isinstance(x, Load) and (data := x.view.tensor.data) is not None:
        return float(data.flat[0]) if (data == data.flat[0]).all() else None
    return x.value if isinstance(x, Number) else None


def _normalisation(tracer: _Tracer, operation: Elementwise) -> Normalise:
    """Match a formula that has in it `x / sqrt(mean(x * x) + epsilon)`, where x may be centred."""
    for node in operation.epilogue.nodes():
        if not isinstance(node, Apply) or node.function not in ("divide", "multiply"):
            continue
        for value, other in node.arguments, node.arguments[::-1]:
            try:
                if node.function == "multiply":
                    one, other = tracer.arguments(other, "divide")
                    _must(_number(one) == 1)
                else:
                    _must(value is node.arguments[0])
                return _with_deviation(tracer, operation, node, value, other)
            except _NoMatchError:
                continue
    raise _NoMatchError


def _with_deviation(
    tracer: _Tracer, operation: Elementwise, node: Apply, value: Expression, deviation: Expression
) -> Normalise:
    [radicand] = tracer.arguments(deviation, "sqrt")
    variance, small = sorted(
        tracer.arguments(radicand, "add"), key=lambda x: _number(x) is not None
    )
    epsilon, shape = _number(small), operation.output.shape
    for axis in reversed(range(len(shape))):
        squares = _averaged(tracer, variance, axis)
        if squares is None or epsilon is None:
            continue
        centred = tracer.formula(value)
        _must([*map(tracer.formula, tracer.arguments(squares, "multiply"))] == [centred] * 2)
        function, x = "root_mean_square", value
        if isinstance(centred, Apply) and centred.function == "subtract":
            whole, mean = centred.arguments
            terms = _averaged(tracer, mean, axis)
            if terms and tracer.formula(terms) == tracer.formula(whole):
                function, x = "standardise", whole
        if isinstance(x, Load) and x.view.is_strided:
            epilogue = _replace(operation.epilogue, node, RESULT)
            return Normalise(
                source=operation.source,
                output=operation.output.move_axis(axis, -1),
                inputs=(x.view.move_axis(axis, -1),),
                epilogue=epilogue.change_views(lambda view: view.move_axis(axis, -1)),  # noqa: B023
                function=function,
                epsilon=epsilon,
            )
    raise _NoMatchError


def _averaged(tracer: _Tracer, mean: Expression, axis: int) -> Load | None:
    """Return the values of which this is the mean along an axis, if it is that."""
    formula = tracer.formula(mean)
    if not isinstance(formula, Apply) or formula.function != "divide":
        return None
    total, count = formula.arguments
    reduction = tracer.writer(total, Reduce)
    if not reduction or reduction.function != "add" or not isinstance(total, Load):
        return None
    [terms], size = reduction.inputs, total.view.shape[axis]
    is_along_axis = terms.shape[reduction.output.rank :] == (size,) and total.view.repeats(axis)
    if not is_along_axis or _number(count) != size:
        return None
    firsts = tracer.trace(total, reduction, replace(terms, axes=terms.axes[:-1]))
    return Load(firsts.with_axis(axis, terms.axes[-1]))


def _replace(formula: Expression, old: Expression, new: Expression) -> Expression:
    if formula == old or not isinstance(formula, Apply):
        return new if formula == old else formula
    return Apply(formula.function, tuple(_replace(x, old, new) for x in formula.arguments))


def _attention(tracer: _Tracer, product: MatrixProduct) -> Operation:
    """Match `softmax(formula(queries @ keys.T)) @ values`, with either product transposed."""
    left, right = product.inputs
    try:
        return _attention_from(tracer, product, product.output, left, right)
    except _NoMatchError:
        flipped = (view.move_axis(-1, -2) for view in (product.output, right, left))
        return _attention_from(tracer, product, *flipped)


def _attention_from(
    tracer: _Tracer, product: MatrixProduct, output: View, weights: View, values: View
) -> Operation:
    _must(weights.shape[-2] >= _MIN_QUERIES)
    probabilities, zeroed = _without_nan_guard(tracer, Load(weights))
    softmax = tracer.writer(probabilities, Normalise)
    if not softmax or softmax.function != "softmax" or not isinstance(probabilities, Load):
        raise _NoMatchError
    _must(probabilities.view.axes[-1] == softmax.output.axes[-1])
    scores = _inline(tracer, Load(tracer.trace(probabilities, softmax, softmax.inputs[0])))
    _must(not tracer.is_read_elsewhere(softmax.output.tensor))
    for view in scores.views():
        if first := tracer.writer(Load(view), MatrixProduct):
            queries, keys = _factors_of(tracer, Load(view), first)
            formula = scores.substitute(lambda x: RESULT if x == Load(view) else x)  # noqa: B023
            formula = formula.substitute(lambda x: x if (n := _number(x)) is None else Number(n))
            if attention := attend(product.source, output, queries, keys, values, formula, zeroed):
                return attention
    raise _NoMatchError


def _without_nan_guard(tracer: _Tracer, weights: Expression) -> tuple[Expression, Zeroed]:
    """Look past `Where(IsNaN(p), 0, p)`, with which torch gives zeros for a fully masked row."""
    formula = tracer.formula(weights)
    if isinstance(formula, Load):
        return formula, "none"
    test, zero, kept = tracer.arguments(formula, "where")
    is_nan = apply("equal", apply("equal", kept, kept), 0)
    _must(_number(zero) == 0 and tracer.formula(test) == is_nan)
    return tracer.formula(kept), "nan"


def _inline(tracer: _Tracer, scores: Expression) -> Expression:
    """Write out the formula of each operand that has a value for every query and key."""

    def expand(x: Expression) -> Expression:
        is_square = isinstance(x, Load) and not (x.view.repeats(-1) or x.view.repeats(-2))
        return tracer.formula(x) if is_square else x

    for _ in range(_MAX_SCORE_STEPS):
        longer = scores.substitute(expand)
        if longer == scores or longer.size > _MAX_SCORE_SIZE:
            break
        scores = longer
    return scores


def _factors_of(tracer: _Tracer, scores: Load, product: MatrixProduct) -> tuple[View, View]:
    """Return the queries and the keys whose product is loaded, each with a row for a token."""
    (left, right), shape = product.inputs, product.output.shape
    sides = []
    for matrix, inner in (left, -1), (right, -2):
        firsts = tracer.trace(scores, product, matrix.with_axis(inner, ()).broadcast(shape))
        sides.append((firsts, matrix.axes[inner]))
    for (queries, query_axis), (keys, key_axis) in sides, sides[::-1]:
        if queries.with_axis(-1, ()).broadcast(scores.view.shape) == queries and (
            keys.with_axis(-2, ()).broadcast(scores.view.shape) == keys
        ):
            return queries.with_axis(-1, query_axis), keys.move_axis(-1, -2).with_axis(-1, key_axis)
    raise _NoMatchError

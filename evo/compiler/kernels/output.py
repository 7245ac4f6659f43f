"""Evaluates an operation's epilogue on results that are still in registers, and stores them."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from evo.compiler.codegen.arrays import Position, StridedArray, width_at
from evo.compiler.codegen.indices import Index, Lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import Vector, concatenate
from evo.compiler.expressions import RESULT, Apply, Expression, Load, Number
from evo.compiler.kernels.functions import FUNCTIONS, LONG_FUNCTIONS
from evo.compiler.operations import Operation

_MAX_UNROLLED_SIZE = 16  # nodes of an epilogue
_REGISTERS_PER_CHAIN = 5


class Formula:
    """An expression, with the arrays that it loads. Its constants are laid out `like` another."""

    def __init__(
        self, kernel: Kernel, expression: Expression, like: StridedArray | None = None
    ) -> None:
        self._kernel, self._expression = kernel, expression
        self.operands = {view: kernel.bind(view, like) for view in expression.views()}

    def evaluate(
        self, positions: Sequence[Position], results: Sequence[Vector] = ()
    ) -> list[Vector]:
        """Return its value at each position.

        A long function is one chain of dependent instructions. Evaluating it on several vectors
        joined into one interleaves their chains, which keeps the CPU's pipelines full.
        """
        width = max(map(width_at, positions))

        def join(vectors: Iterable[Vector]) -> Vector:
            return concatenate([vector.resized(width) for vector in vectors])

        known: dict[Expression, Vector] = {RESULT: join(results)} if results else {}

        def value_of(node: Expression) -> Vector:
            if isinstance(node, Number):
                return self._kernel.number(node.value)
            if node not in known:
                if isinstance(node, Load):
                    known[node] = join(self.operands[node.view][at] for at in positions)
                else:
                    assert isinstance(node, Apply)
                    known[node] = FUNCTIONS[node.function](*map(value_of, node.arguments))
            return known[node]

        joined = value_of(self._expression)
        if len(positions) == 1:
            return [joined]
        joined = joined.resized(width * Lanes(0, len(positions)).width)  # if it is one number
        return [joined.pick(range(n * width, (n + 1) * width)) for n in range(len(positions))]


class Output(Formula):
    def __init__(self, kernel: Kernel, operation: Operation) -> None:
        self.destination = kernel.bind(operation.output)
        super().__init__(kernel, operation.epilogue, self.destination)
        functions = {x.function for x in self._expression.nodes() if isinstance(x, Apply)}
        self.is_long = self._expression.size > _MAX_UNROLLED_SIZE or bool(
            functions & LONG_FUNCTIONS
        )
        self.vectors_at_once = (
            kernel.target.registers // _REGISTERS_PER_CHAIN if self.is_long else 1
        )

    @property
    def arrays(self) -> list[StridedArray]:
        """The destination, and the other arrays that are indexed like it."""
        return [self.destination, *self.operands.values()]

    def store(self, positions: Sequence[Position], results: Sequence[Vector] = ()) -> None:
        for position, value in zip(positions, self.evaluate(positions, results), strict=True):
            self.destination[position] = value

    def store_tile(
        self,
        results: Sequence[Vector],
        columns: Sequence[Lanes],
        position: Callable[[Index, Lanes], Position],
    ) -> None:
        """Store a tile of results, given row by row. `position` places a row's vector."""
        rows = len(results) // len(columns)
        cells = list(itertools.product(range(rows), range(len(columns))))
        if not self.is_long or len(results) <= self.vectors_at_once:
            places = [position(row, columns[column]) for row, column in cells]
            for start in range(0, len(places), count := self.vectors_at_once):
                self.store(places[start : start + count], results[start : start + count])
            return
        # A long epilogue is a loop over a copy of the tile, which frees the registers for its
        # constants and keeps the code short.
        copy = self._kernel.scratch(rows, len(columns), self._kernel.target.lanes)
        for (row, column), result in zip(cells, results, strict=True):
            copy[row, column, Lanes(0, columns[column].width)] = result
        for top, count in self._kernel.blocks(rows, max(self.vectors_at_once // len(columns), 1)):
            batch = [(top + row, column) for row, column in cells[: count * len(columns)]]
            self.store(
                [position(row, columns[column]) for row, column in batch],
                [copy[row, column, Lanes(0, columns[column].width)] for row, column in batch],
            )

"""Loops over one row of an array, and its sum, maximum or minimum."""

import functools
from collections.abc import Callable, Iterator, Sequence

from evo.compiler.codegen.arrays import Position, width_at
from evo.compiler.codegen.indices import Index, Lanes, split_lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import Vector
from evo.compiler.kernels.functions import IDENTITIES

_VECTORS_AT_ONCE = 4  # independent sums, so that each addition need not wait for the last

_COMBINE: dict[str, Callable[[Vector, Vector], Vector]] = {
    "add": Vector.__add__,
    # These two skip a NaN, which takes a third of the instructions.
    "maximum": lambda top, x: x.where(">", top, x, top),
    "minimum": lambda low, x: x.where("<", low, x, low),
}


class Row:
    """The last axis of an array, at one place.

    Vectors run along the row, unless the place has lanes. Then each lane is in another row.
    """

    def __init__(self, kernel: Kernel, place: Position, size: int) -> None:
        self.kernel, self.place, self.size = kernel, place, size
        self.is_along = not any(isinstance(index, Lanes) for index in place)
        self.width = min(kernel.target.lanes, Lanes(0, size).width)
        self._chains = min(-(-size // self.width), _VECTORS_AT_ONCE)
        if not self.is_along:
            self.width, self._chains = width_at(place), 1

    def pieces(self, carried: list[Vector] | None = None) -> Iterator[Sequence[Index | Lanes]]:
        """Loop over the row, giving the last coordinates of a few vectors at a time."""
        if self.is_along:
            for run in self.kernel.blocks(self.size, self.width * _VECTORS_AT_ONCE, carried):
                yield split_lanes(*run, self.width)
        else:
            for index in self.kernel.loop(self.size, carried):
                yield [index]

    def reduce(
        self,
        functions: Sequence[str],
        terms: Callable[[Sequence[Index | Lanes]], Sequence[Sequence[Vector]]],
    ) -> list[Vector]:
        """Return the row's total by each function. `terms` gives each one's terms for a piece."""
        totals = self.starts(functions)
        for piece in self.pieces(totals):
            self.accumulate(totals, functions, piece, terms(piece))
        return self.join(totals, functions)

    def starts(self, functions: Sequence[str]) -> list[Vector]:
        """Return the partial totals that a reduction begins with: a few for each function."""
        starts = (self.kernel.number(IDENTITIES[name], self.width) for name in functions)
        return [start for start in starts for _ in range(self._chains)]

    def accumulate(
        self,
        totals: list[Vector],
        functions: Sequence[str],
        piece: Sequence[Index | Lanes],
        terms: Sequence[Sequence[Vector]],
    ) -> None:
        """Combine each function's terms for a piece into its partial totals."""
        for number, (name, vectors) in enumerate(zip(functions, terms, strict=True)):
            for n, (at, x) in enumerate(zip(piece, vectors, strict=True), number * self._chains):
                if isinstance(at, Lanes):
                    x = x.padded(at.count, self.width, IDENTITIES[name])
                totals[n] = _COMBINE[name](totals[n], x)

    def join(self, totals: list[Vector], functions: Sequence[str]) -> list[Vector]:
        """Return one total for each function."""
        return [
            self._join(_COMBINE[name], totals[n * self._chains :][: self._chains])
            for n, name in enumerate(functions)
        ]

    def _join(self, combine: Callable[[Vector, Vector], Vector], totals: list[Vector]) -> Vector:
        total = functools.reduce(combine, totals)
        while self.is_along and total.width > 1:
            total = combine(*total.split(total.width // 2))
        return total

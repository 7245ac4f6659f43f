"""Integers in generated code, with the range that each can take.

Every load and store is checked against these ranges while its kernel is generated, so a mistake in
a kernel's indexing fails the compile and cannot corrupt memory.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from llvmlite import ir

_serials = itertools.count()


@dataclass(eq=False)
class Variable:
    """An integer that is known only at run time, from `low` to `high` inclusive."""

    value: ir.Value
    low: int
    high: int
    serial: int = field(default_factory=lambda: next(_serials))


@dataclass(frozen=True)
class Affine:
    """A constant plus multiples of variables. Arithmetic on it emits no code."""

    terms: tuple[tuple[Variable, int], ...]
    constant: int = 0

    def __add__(self, other: "Index") -> "Affine":
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other)
        factors = dict(self.terms)
        for variable, factor in other.terms:
            factors[variable] = factors.get(variable, 0) + factor
        terms = sorted(factors.items(), key=lambda term: term[0].serial)
        return Affine(tuple(terms), self.constant + other.constant)

    def __mul__(self, times: int) -> "Affine":
        terms = tuple((variable, factor * times) for variable, factor in self.terms if times)
        return Affine(terms, self.constant * times)

    def __sub__(self, other: "Index") -> "Affine":
        return self + other * -1

    __radd__ = __add__
    __rmul__ = __mul__


Index = int | Affine


class Lanes(NamedTuple):
    """`count` consecutive positions of an axis, which are loaded or stored as one vector."""

    start: Index
    count: int  # type: ignore[assignment]  # it hides tuple.count

    @property
    def width(self) -> int:
        """The lanes of the smallest vector that holds them."""
        return 1 << (self.count - 1).bit_length()


def bounded(value: ir.Value, low: int, high: int) -> Index:
    """An index for a run-time value whose range is known."""
    return low if low == high else Affine(((Variable(value, low, high), 1),))


def bounds(index: Index) -> tuple[int, int]:
    """The least and the greatest value that an index can take."""
    if isinstance(index, int):
        return index, index
    low = high = index.constant
    for variable, factor in index.terms:
        low += factor * (variable.low if factor > 0 else variable.high)
        high += factor * (variable.high if factor > 0 else variable.low)
    return low, high


def split_lanes(start: Index, count: int, lanes: int) -> list[Lanes]:
    """Cover `count` positions with vectors, of which only the last may be partial."""
    return [Lanes(start + first, min(lanes, count - first)) for first in range(0, count, lanes)]

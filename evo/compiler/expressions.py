"""Element-wise formulas, which kernels evaluate in registers before they store a result."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from evo.compiler.views import View


class Expression:
    """A tree of functions over loads and numbers. Python's arithmetic operators build one."""

    @property
    def size(self) -> int:
        """The number of nodes in the tree."""
        return 1

    def nodes(self) -> Iterator["Expression"]:
        yield self

    def substitute(self, change: Callable[["Expression"], "Expression"]) -> "Expression":
        """Return the tree with `change` applied to each leaf."""
        return change(self)

    def views(self) -> list[View]:
        """The distinct views that it loads."""
        return list({node.view: None for node in self.nodes() if isinstance(node, Load)})

    def change_views(self, change: Callable[[View], View]) -> "Expression":
        return self.substitute(lambda x: Load(change(x.view)) if isinstance(x, Load) else x)

    def __add__(self, other: "Expression | float") -> "Expression":
        return apply("add", self, other)

    def __sub__(self, other: "Expression | float") -> "Expression":
        return apply("subtract", self, other)

    def __mul__(self, other: "Expression | float") -> "Expression":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Expression | float") -> "Expression":
        return apply("divide", self, other)


@dataclass(frozen=True)
class Load(Expression):
    """The element of a view at the coordinates being computed."""

    view: View


@dataclass(frozen=True)
class Number(Expression):
    value: float


@dataclass(frozen=True)
class Result(Expression):
    """What the operation itself has computed, such as a convolution's sum."""


@dataclass(frozen=True)
class Apply(Expression):
    """`function` is a key of `kernels.functions.FUNCTIONS`."""

    function: str
    arguments: tuple[Expression, ...]

    @cached_property
    def size(self) -> int:
        return 1 + sum(argument.size for argument in self.arguments)

    def nodes(self) -> Iterator[Expression]:
        yield self
        for argument in self.arguments:
            yield from argument.nodes()

    def substitute(self, change: Callable[[Expression], Expression]) -> Expression:
        return apply(self.function, *(argument.substitute(change) for argument in self.arguments))


RESULT = Result()


def apply(function: str, *arguments: Expression | float) -> Expression:
    """Apply a function by name, and recognise the compositions that have a cheaper form."""
    terms = tuple(x if isinstance(x, Expression) else Number(float(x)) for x in arguments)
    if function == "multiply":
        for one, other in terms, terms[::-1]:
            if cheaper := _cheaper_product(one, other):
                return cheaper
    return Apply(function, terms)


def _cheaper_product(one: Expression, other: Expression) -> Expression | None:
    if other == Apply("sigmoid", (one,)):
        return Apply("silu", (one,))
    (x, factor), (gate, gate_factor) = _without_factor(one), _without_factor(other)
    if isinstance(other, Number) and isinstance(x, Apply) and x.function == "gelu":
        factor *= other.value
    elif _is_gelu_gate(gate, x):
        x, factor = Apply("gelu", (x,)), 2 * factor * gate_factor
    else:
        return None
    return x if factor == 1 else Apply("multiply", (x, Number(factor)))


def _without_factor(x: Expression) -> tuple[Expression, float]:
    """Split a formula into a rest and the number that it is multiplied by."""
    match x:
        case Apply("multiply", (rest, Number(value)) | (Number(value), rest)):
            return rest, value
        case Apply("divide", (rest, Number(value))) if value:
            return rest, 1 / value
    return x, 1


def _is_gelu_gate(gate: Expression, x: Expression) -> bool:
    """Whether it is 1 + erf(x / sqrt 2)."""
    match gate:
        case Apply(
            "add", (Apply("erf", (inner,)), Number(1)) | (Number(1), Apply("erf", (inner,)))
        ):
            scaled, factor = _without_factor(inner)
            return scaled == x and math.isclose(factor, math.sqrt(0.5), rel_tol=1e-6)
    return False

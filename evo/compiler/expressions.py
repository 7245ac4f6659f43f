"""Element-wise formulas, which kernels evaluate in registers before they store a result."""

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
        for value, gate in terms, terms[::-1]:
            for sigmoid, silu in ("sigmoid", "silu"), ("coarse_sigmoid", "coarse_silu"):
                if gate == Apply(sigmoid, (value,)):
                    return Apply(silu, (value,))
    return Apply(function, terms)

"""The rule for Einsum, which becomes transpositions, sums and matrix products."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from evo.compiler.errors import require
from evo.compiler.expressions import Load
from evo.compiler.lowering.graph_builder import GraphBuilder
from evo.compiler.lowering.matrices import multiply
from evo.compiler.lowering.node import Node, Rule
from evo.compiler.views import View

_Label = str | int  # a letter, or for an axis under the ellipsis, its place from the end


class _Operand(NamedTuple):
    view: View
    labels: list[_Label]

    @property
    def sizes(self) -> dict[_Label, int]:
        return dict(zip(self.labels, self.view.shape, strict=True))

    def ordered(self, labels: Sequence[_Label]) -> View:
        return self.view.transpose([self.labels.index(label) for label in labels])


def einsum(builder: GraphBuilder, node: Node) -> View:
    terms, arrow, result = node.attribute("equation", "").replace(" ", "").partition("->")
    views = map(node.view, range(node.input_count))
    operands = [
        _Operand(view, _labels(term, view.rank - len(term.replace("...", ""))))
        for view, term in zip(views, terms.split(","), strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(x for x in terms if x.isalpha() and terms.count(x) == 1))
    unnamed = {label for x in operands for label in x.labels if isinstance(label, int)}
    wanted = _labels(result, len(unnamed))

    total, *waiting = operands
    while waiting:
        other = waiting.pop(0)
        needed = {*wanted, *(label for later in waiting for label in later.labels)}
        total = _contract(builder, total, other, needed)
    return _summed(builder, total, wanted).ordered(wanted)


def _labels(term: str, unnamed: int) -> list[_Label]:
    before, dots, after = term.partition("...")
    labels: list[_Label] = [*before, *(range(-unnamed, 0) if dots else ()), *after]
    require(len(set(labels)) == len(labels), "it takes a diagonal")
    return labels


def _summed(builder: GraphBuilder, x: _Operand, kept: Collection[_Label]) -> _Operand:
    """Sum over all the axes but some."""
    axes = [axis for axis, label in enumerate(x.labels) if label not in kept]
    sizes = {label: size for label, size in x.sizes.items() if label in kept}
    view = builder.reduce("add", x.view, axes) if axes else x.view
    return _Operand(builder.reshape(view, list(sizes.values())), list(sizes))


def _contract(
    builder: GraphBuilder, left: _Operand, right: _Operand, needed: Collection[_Label]
) -> _Operand:
    """Multiply two operands, and sum over the axes that nothing else needs."""
    left = _summed(builder, left, {*needed, *right.labels})
    right = _summed(builder, right, {*needed, *left.labels})
    batch = [x for x in left.labels if x in right.labels and x in needed]
    depth = [x for x in left.labels if x not in needed]
    rows = [x for x in left.labels if x not in right.labels]
    columns = [x for x in right.labels if x not in left.labels]

    def matrices(x: _Operand, *groups: list[_Label]) -> View:
        sides = [math.prod(x.sizes[label] for label in group) for group in groups]
        view = x.ordered([*batch, *groups[0], *groups[1]])
        return builder.reshape(view, [*view.shape[: len(batch)], *sides])

    one, other = matrices(left, rows, depth), matrices(right, depth, columns)
    product = multiply(builder, one, other) if depth else builder.compute(Load(one) * Load(other))
    shape = *product.shape[:-2], *(left.sizes[x] for x in rows), *(right.sizes[x] for x in columns)
    return _Operand(builder.reshape(product, shape), [*batch, *rows, *columns])


RULES: dict[str, Rule] = {"Einsum": einsum}

"""Rules for matrix products. One against weights is a 1x1 convolution over the rows."""

import numpy as np

from evo._util.tensors import Array
from evo.compiler.errors import require
from evo.compiler.expressions import Expression, Load
from evo.compiler.lowering.graph_builder import GraphBuilder, new_view
from evo.compiler.lowering.node import Node, Rule
from evo.compiler.operations import Convolution, MatrixProduct
from evo.compiler.views import View


def _times_weights(builder: GraphBuilder, x: View, weights: Array) -> View:
    depth, columns = weights.shape
    require(x.shape[-1] == depth, "its shapes do not fit")
    # The rows keep their factors if they can, so that a flattened image is not copied.
    factors = [factor.size for axis in x.axes[:-1] for factor in axis]
    grid = [1, 1, 1, *factors][-3:] if len(factors) <= 3 else [1, 1, x.size // depth]
    image = builder.reshape(x, (*grid, depth)).transpose((0, 3, 1, 2))
    output = new_view((grid[0], columns, *grid[1:]))
    bias = np.zeros(columns, np.float32)
    builder.add(Convolution, output, image, weights=weights.T[:, :, None, None], bias=bias)
    return builder.reshape(output.transpose((0, 2, 3, 1)), (*x.shape[:-1], columns))


def _product(builder: GraphBuilder, left: View, right: View) -> View:
    require(left.shape[-1] == right.shape[-2], "its shapes do not fit")
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    both = (builder.strided(x).broadcast((*batch, *x.shape[-2:])) for x in (left, right))
    return builder.add(MatrixProduct, new_view((*batch, left.shape[-2], right.shape[-1])), *both)


def multiply(builder: GraphBuilder, left: View, right: View) -> View:
    """Multiply two matrices, or stacks of them, of which either may be a constant."""
    if right.tensor.data is not None and right.rank == 2:
        return _times_weights(builder, left, np.broadcast_to(right.values(), right.shape))
    return _product(builder, left, right)


def matmul(builder: GraphBuilder, node: Node) -> View:
    left, right = node.view(0), node.view(1)
    require(left.rank and right.rank, "its shapes do not fit")
    if right.rank == 1:  # as one column, it would fill a single lane
        require(left.shape[-1] == right.size, "its shapes do not fit")
        products = builder.compute(Load(left) * Load(right))
        return builder.reshape(builder.reduce("add", products, [left.rank - 1]), left.shape[:-1])
    if left.rank == 1:
        row = multiply(builder, builder.reshape(left, (1, left.size)), right)
        return builder.reshape(row, (*right.shape[:-2], right.shape[-1]))
    return multiply(builder, left, right)


def gemm(builder: GraphBuilder, node: Node) -> View:
    left = node.view().transpose((1, 0) if node.attribute("transA") else (0, 1))
    order = (1, 0) if node.attribute("transB") else (0, 1)
    if node.is_constant(1):
        product = _times_weights(builder, left, node.weights(1).transpose(order))
    else:
        product = _product(builder, left, node.view(1).transpose(order))
    total = _scale(Load(product), node.attribute("alpha", 1.0))
    beta = node.attribute("beta", 1.0)
    if node.has(2) and beta:
        total += _scale(Load(node.view(2).broadcast(product.shape)), beta)
    return product if total == Load(product) else builder.compute(total)


def _scale(x: Expression, factor: float) -> Expression:
    return x if factor == 1 else x * factor


RULES: dict[str, Rule] = {"Gemm": gemm, "MatMul": matmul}

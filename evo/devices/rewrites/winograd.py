"""Wide 3x3 convolutions with under half the multiplications: Winograd's F(m, 3), down the rows.

Each tile of m + 2 input rows is mixed into m + 2 other rows. Each of those goes through a 1x3
convolution of its own, and the results are mixed into m output rows. With m = 7, that is 9 row
convolutions in place of 21, for three times the weights.

Only whole rows are mixed, so that is a matrix product which leaves the blocked layout alone. The
usual form mixes columns too, and its shuffling costs all that it saves.
"""

import math

import numpy as np
from onnx import NodeProto

from evo.devices.rewrites import blocked
from evo.devices.rewrites.draft import Draft
from evo.models import graphs
from evo.models.layers import WIDE
from evo.tensors import Array

# With all of these, a layer's relative error is 2e-6, where the direct sum's is 3e-7.
_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, -1 / 4)
_TALLEST_TILE = len(_POINTS) - 1
_LEAST_SIDE = 6  # with fewer pixels, reading the weights takes most of the gain


class Winograd:
    def __init__(self, draft: Draft, block: int) -> None:
        self._draft, self._block = draft, block
        self._by_rows: dict[str, str] = {}  # tensors' twins of shape (N, H, C * W)

    def __call__(self, node: NodeProto) -> str | None:
        if not self._gains(node):
            return None
        add, settings = self._draft.add, graphs.settings(node)
        _, channels, height, width = self._draft.shapes[node.output[0]]
        y = self._convolved(node, settings.get("pads", [0] * 4))
        if residual := blocked.addends(node)[1]:
            y = add("Add", y, self._rows(residual))
        if settings.get("activation") == b"Relu":
            y = add("Relu", y)
        elif "activation" in settings:
            y = add("LeakyRelu", y, alpha=settings["activation_params"][0])
        self._by_rows[node.output[0]] = y
        y = add("Reshape", y, [-1, height, channels // self._block, width * self._block])
        return add("Reshape", add("Transpose", y, perm=[0, 2, 1, 3]), [-1, channels, height, width])

    def _gains(self, node: NodeProto) -> bool:
        if not blocked.is_plain_conv(node):
            return False
        shapes, weights = self._draft.shapes, self._draft.weights
        before, after = (shapes.get(name, [])[1:] for name in (node.input[0], node.output[0]))
        bias, residual = blocked.addends(node)
        return (
            len(before) == len(after) == 3
            and all(isinstance(size, int) for size in (*before, *after))
            and all(name in weights for name in (node.input[1], bias) if name)
            and (not residual or shapes.get(residual, [])[1:] == after)
            and list(weights[node.input[1]].dims) == [after[0], before[0], 3, 3]
            and min(before[0], after[0]) >= WIDE
            and min(after[1:]) >= _LEAST_SIDE
            and graphs.settings(node).get("activation") in (None, b"Relu", b"LeakyRelu")
        )

    def _convolved(self, node: NodeProto, pads: list[int]) -> str:
        draft, add = self._draft, self._draft.add
        _, channels, height, width = draft.shapes[node.input[0]]
        _, filters, rows, columns = draft.shapes[node.output[0]]
        tiles = math.ceil(rows / _TALLEST_TILE)
        m = math.ceil(rows / tiles)
        mix, spread, unmix = _matrices(m)

        places = np.arange(tiles)[:, None] * m + np.arange(m + 2) - pads[0]
        inside = (places >= 0) & (places < height)  # the rest are padding, and get no weight
        x = add("Gather", self._rows(node.input[0]), places.clip(0, height - 1), axis=1)
        x = add("MatMul", mix * inside[:, None, :], x)

        kernel = draft.array(node.input[1]).reshape(-1, 3, 3 * self._block**2)
        bias = np.zeros((m + 2, filters))
        if given := blocked.addends(node)[0]:  # the point 1 goes whole into every output row
            bias[_POINTS.index(1)] = draft.array(given)
        y = add(
            "Conv",
            add("Reshape", x, [-1, (m + 2) * channels, 1, width]),
            (spread @ kernel).swapaxes(0, 1).reshape(-1, channels, 1, 3),
            bias.ravel(),
            domain=blocked.DOMAIN,
            group=m + 2,
            pads=[0, pads[1], 0, pads[3]],
        )

        y = add("MatMul", unmix, add("Reshape", y, [-1, m + 2, filters * columns]))
        y = add("Reshape", y, [-1, tiles * m, filters * columns])
        return y if tiles * m == rows else add("Gather", y, np.arange(rows), axis=1)

    def _rows(self, name: str) -> str:
        if name not in self._by_rows:
            add, (_, channels, height, width) = self._draft.add, self._draft.shapes[name]
            x = add("Reshape", name, [-1, channels // self._block, height, width * self._block])
            x = add("Transpose", x, perm=[0, 2, 1, 3])
            self._by_rows[name] = add("Reshape", x, [-1, height, channels * width])
        return self._by_rows[name]


def _matrices(m: int) -> tuple[Array, Array, Array]:
    """For the inputs, the kernel and the outputs: Toom-Cook multiplication, transposed."""

    def evaluation(terms: int) -> Array:
        """Of a polynomial, at m + 1 points and at infinity."""
        return np.vstack(
            [np.vander(np.array(_POINTS[: m + 1], float), terms, True), np.eye(terms)[-1]]
        )

    return np.linalg.inv(evaluation(m + 2)).T, evaluation(3), evaluation(m).T

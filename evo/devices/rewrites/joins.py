"""A 1x1 convolution of joined tensors is the sum of a convolution of each, with no copy made.

A part that was upsampled is convolved first, on a quarter of the pixels or fewer.
"""

import numpy as np
from onnx import NodeProto

from evo.devices.rewrites import blocked
from evo.devices.rewrites.draft import Draft
from evo.models import graphs


class Joins:
    def __init__(self, draft: Draft, block: int) -> None:
        self._draft, self._block = draft, block

    def __call__(self, node: NodeProto) -> str | None:
        if not (sizes := self._part_sizes(node)):
            return None
        draft, block = self._draft, self._block
        kernel = draft.array(node.input[1]).reshape(-1, sum(sizes), block)
        pieces = np.split(kernel, np.cumsum(sizes[:-1]), axis=1)
        parts = [
            (name, piece.reshape(-1, size, 1, 1))
            for name, piece, size in zip(
                draft.makers[node.input[0]].input, pieces, sizes, strict=True
            )
        ]
        parts.sort(key=lambda part: not self._upsampling(part[0]))
        bias, total = blocked.addends(node)  # the sum starts from the residual
        for name, piece in parts[:-1]:
            if not total and (upsampling := self._upsampling(name)):
                small = draft.add("Conv", upsampling.input[0], piece, domain=blocked.DOMAIN)
                settings = graphs.settings(upsampling)
                total = draft.add("Upsample", small, domain=blocked.DOMAIN, **settings)
            else:
                total = draft.add("Conv", name, piece, "", total, domain=blocked.DOMAIN)
        settings = graphs.settings(node)
        return draft.add("Conv", *parts[-1], bias, total, domain=blocked.DOMAIN, **settings)

    def _part_sizes(self, node: NodeProto) -> list[int] | None:
        """The channels of each part, if this is such a convolution."""
        if not blocked.is_plain_conv(node) or any(graphs.settings(node).get("pads", [])):
            return None
        join, kernel = self._draft.makers.get(node.input[0]), self._draft.weights.get(node.input[1])
        if not (
            join and kernel and join.op_type == "Concat" and graphs.settings(join)["axis"] == 1
        ):
            return None
        sizes = [size for name in join.input for size in self._draft.shapes.get(name, [])[1:2]]
        whole = all(isinstance(size, int) and size and not size % self._block for size in sizes)
        fits = whole and kernel.dims[1:] == [sum(sizes), 1, 1] and len(sizes) == len(join.input)
        # Each further part costs a pass over the result, at about half the price of a copy.
        return sizes if fits and (len(sizes) - 1) * kernel.dims[0] <= 2 * sum(sizes) else None

    def _upsampling(self, name: str) -> NodeProto | None:
        node = self._draft.makers.get(name)
        return (
            node if node and (node.domain, node.op_type) == (blocked.DOMAIN, "Upsample") else None
        )

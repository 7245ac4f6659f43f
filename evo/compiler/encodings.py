"""How values are stored: as floats of 32 or 16 bits, or as integers, scaled or plain."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from evo.graph.quantisation import Quantisation

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

TENSOR_TYPES = ("float32", "float16", "bool", "uint8", "int8", "uint16", "int16", "int32", "int64")
"""The types that a graph's tensors may have. Kernels compute on all of them in float32."""

EXACT_INTEGERS = 2**24 - 1
"""Up to this size, float32 gives exact results for integers. Code gives up on a larger one."""


class Encoding(NamedTuple):
    """A type in memory. With a quantisation, a store rounds and saturates, and a load scales."""

    dtype: np.dtype[Any]
    quantisation: Quantisation | None = None

    @property
    def limits(self) -> tuple[int, int] | None:
        """The least and the greatest value that kernels handle, if these are plain integers."""
        if self.quantisation or self.dtype.kind not in "iu":
            return None
        kind = np.iinfo(self.dtype)
        return max(kind.min, -EXACT_INTEGERS), min(kind.max, EXACT_INTEGERS)

    @property
    def lowest(self) -> int:
        """The stored integer for q = 0. With 16 bits there is room to store zero as 0."""
        assert self.quantisation
        return {"uint8": 0, "int8": -128, "int16": -self.quantisation.zero}[self.dtype.name]

    @property
    def zero(self) -> int:
        """The stored integer for the real value 0."""
        return self.quantisation.zero + self.lowest if self.quantisation else 0

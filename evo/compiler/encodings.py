"""How real values are stored: as floats, as bfloat16, or as scaled integers."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from evo.graph.quantisation import Quantisation

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class Encoding(NamedTuple):
    """A type in memory. With a quantisation, a store rounds and saturates, and a load scales."""

    dtype: np.dtype[Any]
    quantisation: Quantisation | None = None

    @property
    def lowest(self) -> int:
        """The stored integer for q = 0. With 16 bits there is room to store zero as 0."""
        assert self.quantisation
        return {"uint8": 0, "int8": -128, "int16": -self.quantisation.zero}[self.dtype.name]

    @property
    def zero(self) -> int:
        """The stored integer for the real value 0."""
        return self.quantisation.zero + self.lowest if self.quantisation else 0

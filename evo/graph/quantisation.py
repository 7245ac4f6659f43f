"""The parameters of an 8-bit tensor, and the operators that take such tensors."""

from typing import NamedTuple

INTEGER_OPERATORS = "ConvInteger", "MatMulInteger", "QLinear", "QGemm"
"""How the names start of the operators that compute on 8-bit tensors."""

QUANTISED_OPERATORS = "DequantizeLinear", *INTEGER_OPERATORS
"""Likewise for the operators that mark a model as quantised."""


class Quantisation(NamedTuple):
    """The 256 values `(q - zero) * scale`, for q from 0 to 255, that a model rounds a tensor to."""

    scale: float
    zero: int

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest of those values."""
        return -self.zero * self.scale, (255 - self.zero) * self.scale

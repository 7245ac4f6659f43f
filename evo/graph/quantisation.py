"""The parameters of an 8-bit tensor."""

from typing import NamedTuple


class Quantisation(NamedTuple):
    """The 256 values `(q - zero) * scale`, for q from 0 to 255, that a model rounds a tensor to."""

    scale: float
    zero: int

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest of those values."""
        return -self.zero * self.scale, (255 - self.zero) * self.scale

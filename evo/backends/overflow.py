"""Telling the user, once, that FP16 has overflowed."""

import numpy as np

from evo._util.tensors import Tensors
from evo._util.text import listing
from evo.errors import FrameError, warn


class OverflowMonitor:
    def __init__(self, device: str, format: str) -> None:
        self._device = device
        self._watching = format == "FP16"

    def check(self, feed: Tensors, outputs: Tensors) -> None:
        if self._watching and (names := _not_finite(outputs)) and not _not_finite(feed):
            try:
                self.report(f"the output {listing(map(repr, names), 'and')}")
            except Warning as warning:  # the host makes errors of warnings; the device is sound
                self._watching = True
                raise FrameError(str(warning)) from None

    def report(self, where: str) -> None:
        self._watching = False
        warn(
            f"FP16 overflow on {self._device}: infinity or NaN in {where}. "
            "FP16 holds values up to 65,504; use FP32, or scale the model's values down."
        )


def _not_finite(tensors: Tensors) -> list[str]:
    return [
        name
        for name, value in tensors.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if not np.isfinite(value).all()
    ]

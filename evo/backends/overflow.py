"""Warns when FP16 overflows."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from evo._util.tensors import Tensors
from evo._util.text import listing
from evo.errors import FrameError, warn

_is_ignored = ContextVar("is_ignored", default=False)


@contextlib.contextmanager
def ignoring_overflow() -> Iterator[None]:
    """Leave this thread's calls unchecked, while it runs frames that are not the user's."""
    token = _is_ignored.set(True)
    try:
        yield
    finally:
        _is_ignored.reset(token)


class OverflowMonitor:
    """Warns once if a model's values overflow on a device. It does nothing unless in FP16."""

    def __init__(self, device: str, format: str) -> None:
        self._device = device
        self._enabled = format == "FP16"

    def check(self, feed: Tensors, outputs: Tensors) -> None:
        """Warn if finite inputs gave an output that holds infinity or NaN."""
        if not self._enabled or _is_ignored.get():
            return
        names = _non_finite_names(outputs)
        if names and not _non_finite_names(feed):
            try:
                self.report(f"the output {listing(map(repr, names), 'and')}")
            except Warning as warning:  # warnings are errors here, but the device is not at fault
                self._enabled = True
                raise FrameError(str(warning)) from None

    def report(self, where: str) -> None:
        """Warn of an overflow in `where`, and stop checking."""
        self._enabled = False
        warn(
            f"FP16 overflow on {self._device}: infinity or NaN in {where}. "
            "FP16 holds values up to 65,504; use FP32, or scale the model's values down."
        )


def _non_finite_names(tensors: Tensors) -> list[str]:
    """Return the names of the float tensors that hold infinity or NaN."""
    return [
        name
        for name, value in tensors.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if not np.isfinite(value).all()
    ]

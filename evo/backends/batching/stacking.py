"""Runs several frames in one call, by stacking their tensors along the first axis."""

from collections.abc import Sequence

import numpy as np

from evo._util.tensors import Tensors
from evo.backends.protocols import BatchCall, BatchRunner, Call, Runner
from evo.errors import DeviceError


class StackingRunner(BatchRunner):
    """Makes batches for a runner whose model keeps the rows of its first axis apart."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def key(self, feed: Tensors) -> object:
        """Return the feed's shapes. A frame that has several rows is a batch, and runs alone."""
        shapes = {name: array.shape for name, array in feed.items()}
        return shapes if all(shape[:1] == (1,) for shape in shapes.values()) else None

    def call(self, feeds: Sequence[Tensors], units: int, timeout: float) -> BatchCall:
        return _StackedCall(self.runner, feeds, units, timeout)


class _StackedCall(BatchCall):
    def __init__(
        self, runner: Runner, feeds: Sequence[Tensors], units: int, timeout: float
    ) -> None:
        self._runner, self._feeds, self._units, self._timeout = runner, feeds, units, timeout
        self._call: Call | None = None
        self._stopped = False

    def run(self) -> list[Tensors]:
        # This stores the call and then reads the flag, and `stop` does the reverse.
        # So if they race, at least one of them stops the call.
        call = self._call = self._runner.call(stack(self._feeds), self._units, self._timeout)
        if self._stopped:
            call.stop()
        outputs = call.run()
        self.modelled, self.backend = call.modelled, call.backend
        return unstack(outputs, len(self._feeds))

    def stop(self) -> None:
        self._stopped = True
        if call := self._call:
            call.stop()


def stack(feeds: Sequence[Tensors]) -> Tensors:
    """Join feeds of one row each into one feed."""
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def unstack(outputs: Tensors, frames: int) -> list[Tensors]:
    """Return a copy of each frame's row, so that no result keeps the others' memory alive."""
    for name, array in outputs.items():
        if array.shape[:1] != (frames,):
            raise DeviceError(f"{frames} frames gave the output {name!r} the shape {array.shape}")
    return [
        {name: array[row : row + 1].copy() for name, array in outputs.items()}
        for row in range(frames)
    ]

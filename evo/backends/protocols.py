"""The seam between the scheduler and whatever runs a model.

A device has some number of execution units: threads on the CPU, streams elsewhere. The scheduler
decides how many of them each frame gets, and never hands out more than there are.
"""

from typing import Protocol

from evo._util.tensors import Tensors
from evo.models.model import Model


class Call(Protocol):
    """One frame on one device."""

    modelled: float | None
    """After `run`, the seconds that a simulated device's profile predicts. None on hardware."""

    def run(self) -> Tensors:
        """Raises FrameError if the input is at fault; anything else counts against the device.

        One-off work, such as compiling, belongs inside `preparation.preparing`, which is not timed.
        """

    def stop(self) -> None:
        """From another thread, before or during `run`: make it end soon, if that can be done."""


class Runner(Protocol):
    """A model loaded on a device. Any number of threads may use it at once."""

    inline: bool
    """Whether a call may borrow its caller's thread, which requires that `stop` works."""

    self_timed: bool
    """Whether a call enforces its own timeout, so that the wall clock must not."""

    precision: str
    """The arithmetic that it really uses, in words."""

    fallbacks: tuple[str, ...]
    """The nodes that the device leaves to the CPU."""

    notes: tuple[str, ...]
    """Sentences for the user, one for each way in which the model is not run as usual."""

    compiled_share: float
    """The share of the model's multiply-accumulates that Evo's own kernels do."""

    def prepare(self, units: int, streams: int) -> None:
        """Do now the slow work for `streams` calls at once, each on `units`."""

    def call(self, feed: Tensors, units: int, timeout: float) -> Call:
        """Set up a call without running it. The scheduler's lock is held, so be quick."""


class Backend(Protocol):
    """One device."""

    def load(self, model: Model, format: str) -> Runner: ...

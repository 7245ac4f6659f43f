"""The interface between the scheduler and whatever runs a model.

A `Backend` loads a model and returns a `Runner`, which makes one `Call` for each frame.
Subclass `Runner` and `Call` to inherit their defaults: only `call` and `run` are required.

A device has some number of execution units: threads on the CPU, streams elsewhere. The scheduler
decides how many of them each frame gets, and never hands out more than there are.

A call never changes its feed, and returns the outputs in the model's order. On the CPU,
`failures.classify_cpu_error` tells a bad frame from a failed device. An accelerator lets its
driver's exceptions through, and gets an FP16 graph from `export_portable` by passing it
`accelerator_arithmetic(format)`.

A backend needs no code for batches: stacking.py makes a `BatchRunner` from any `Runner`.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol

from evo._util.tensors import Tensors
from evo.models.model import Model


class Call(Protocol):
    """The inference of one frame on one device."""

    modelled: float | None = None
    """After `run`, the seconds that a simulated device's profile predicts. None on hardware."""

    backend: str = ""
    """After `run`, the backend that did the work, if that may not be the device's usual one."""

    @abstractmethod
    def run(self) -> Tensors:
        """Run the model, and return its outputs by name, in arrays that the caller may keep.

        Raises FrameError if the input is at fault. Any other exception counts against the device.
        One-off work, such as compiling, belongs inside `preparation.preparing`, which is not timed.
        """

    def stop(self) -> None:
        """Make `run` end soon, if possible. Another thread calls this, before or during `run`."""
        return


class Runner(Protocol):
    """A model loaded on a device. Any number of threads may use it at once."""

    inline: bool = False
    """Whether a call may run on its caller's thread, which requires that `Call.stop` works."""

    self_timed: bool = False
    """Whether a call enforces its own timeout, so that the scheduler must not."""

    takes_pixels: bool = False
    """Whether a feed may be a `PixelFeed`, which holds 8-bit pixels in place of the float input."""

    precision: str = ""
    """The arithmetic that it really uses, in words. If empty, it is the format asked for."""

    fallbacks: tuple[str, ...] = ()
    """The nodes that the device leaves to the CPU."""

    notes: tuple[str, ...] = ()
    """Sentences for the user, one for each way in which the model is not run as usual."""

    compiled_share: float = 0.0
    """The share of the model's multiply-accumulates that Evo's own kernels do."""

    outage: str = ""
    """After `prepare`, why the device is down. The engine then opens with it set aside."""

    def prepare(self, units: int, streams: int) -> None:
        """Do now the slow set-up for running `streams` calls at once, each on `units` units."""
        return

    def compile_for(self, feed: Tensors) -> None:
        """Make any code that frames with these shapes would otherwise get only later."""
        return

    @abstractmethod
    def call(self, feed: Tensors, units: int, timeout: float) -> Call:
        """Create a call without running it. The scheduler's lock is held, so be quick."""


class BatchCall(Protocol):
    """The inference of several frames at once on one device."""

    modelled: float | None = None
    """After `run`, the seconds that a simulated device's profile predicts for them all."""

    backend: str = ""
    """As for a Call."""

    @abstractmethod
    def run(self) -> list[Tensors]:
        """Return each frame's outputs, in arrays of its own. If it raises, each is tried alone."""

    @abstractmethod
    def stop(self) -> None:
        """Make `run` end soon, if possible. Another thread calls this, before or during `run`."""


class BatchRunner(Protocol):
    """A model loaded on a device, for batches. Both methods run under the scheduler's lock."""

    @abstractmethod
    def key(self, feed: Tensors) -> object:
        """Return a value that is equal for frames that may share a call, or None to run alone."""

    @abstractmethod
    def call(self, feeds: Sequence[Tensors], units: int, timeout: float) -> BatchCall:
        """Create a call without running it. Leave all that may fail to its `run`."""


class Backend(Protocol):
    """Loads models on one device."""

    def load(self, model: Model, format: str) -> Runner:
        """Load a model to run in a format, such as "FP32". Raises ModelError or DeviceError."""

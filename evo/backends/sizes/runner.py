"""The runner that gives each frame to the code for its size, or else to onnxruntime."""

import sys
import threading
import time
import weakref
from collections import deque

from evo._util.tensors import PixelFeed, Tensors
from evo.backends.isolation import Child
from evo.backends.preparation import preparing
from evo.backends.protocols import Call, Runner
from evo.backends.sizes.background import Lend
from evo.backends.sizes.table import CompiledSizes
from evo.backends.sizes.tally import Size
from evo.errors import DeviceError
from evo.models.model import Model

NARROW_FORMATS = ("I8", "BF16")  # whose answers differ by backend
# Sizes keep changing if more than this many would be waited for within this time.
_MAX_WAITS, _WAITS_WINDOW_S = 4, 600.0


def has_free_size(model: Model) -> bool:
    """Whether a model takes several sizes, for each of which code could be made here."""
    is_numeric = all(spec.dtype.kind in "biuf" for spec in model.inputs)
    return is_numeric and not all(spec.static for spec in model.inputs) and sys.platform != "win32"


class SizedRunner(Runner):
    """`usual` was loaded at opening, and takes any size. Other sizes get code as they come."""

    inline = True

    def __init__(self, model: Model, format: str, backend: str, usual: Runner, lend: Lend) -> None:
        self.usual = usual
        self.sizes = CompiledSizes(model, format, backend, lend)
        if shapes := model.expected_shapes():
            self.sizes.add_usual(tuple(shapes.values()), usual if usual.compiled_share else None)
        self.precision, self.compiled_share = usual.precision, usual.compiled_share
        self.notes = usual.notes
        self._waits_for_code = format in NARROW_FORMATS
        self._waited_at = deque[float](maxlen=_MAX_WAITS)
        self._wait_lock = threading.Lock()
        weakref.finalize(self, self.sizes.close)

    @property
    def takes_pixels(self) -> bool:  # type: ignore[override]
        return self.usual.takes_pixels

    def prepare(self, units: int, streams: int) -> None:
        self.usual.prepare(units, streams)

    def compile_for(self, feed: Tensors) -> None:
        self.sizes.compile(self.sizes.size_of(feed))

    def call(self, feed: Tensors, units: int, timeout: float) -> Call:
        if isinstance(feed, PixelFeed):
            return self.usual.call(feed, units, timeout)
        size = self.sizes.size_of(feed)
        if self.sizes.is_settled(size):
            return self.runner_for(feed).call(feed, units, timeout)
        return _UnsettledCall(self, size, feed, units, timeout)

    def runner_for(self, feed: Tensors) -> Runner:
        """Return what would run a frame now."""
        return self.sizes.find(self.sizes.size_of(feed)) or self.usual

    def may_get_code(self, size: Size) -> bool:
        """Whether `get_code` has anything to try."""
        return self.sizes.is_new(size) or (self._waits_for_code and self._may_wait())

    def get_code(self, size: Size, child: Child) -> Runner | None:
        """Return a size's code if the cache has it, or if the format makes it worth a wait."""
        if not self._waits_for_code:
            return self.sizes.look_up(size)
        with self._wait_lock, child:
            if not (self.sizes.look_up(size) or self.sizes.is_settled(size)) and self._may_wait():
                self.sizes.compile(size, stops_at_rows=True)
                self._waited_at.append(time.monotonic())
        return self.sizes.find(size)

    def _may_wait(self) -> bool:
        waits = self._waited_at
        return len(waits) < _MAX_WAITS or time.monotonic() - waits[0] > _WAITS_WINDOW_S


class _UnsettledCall(Call):
    """A frame whose size may yet get code, or better code."""

    def __init__(
        self, runner: SizedRunner, size: Size, feed: Tensors, units: int, timeout: float
    ) -> None:
        self._runner, self._size, self._feed = runner, size, feed
        self._units, self._timeout = units, timeout
        self._child = Child()
        self._call: Call | None = None
        self._is_stopped = False

    def run(self) -> Tensors:
        runner, sizes = self._runner, self._runner.sizes
        code = sizes.find(self._size)
        if code is None and runner.may_get_code(self._size):
            with preparing():
                code = runner.get_code(self._size, self._child)
        # This stores the call and then reads the flag, and `stop` does the reverse.
        call = self._call = (code or runner.usual).call(self._feed, self._units, self._timeout)
        if self._is_stopped:
            raise DeviceError("the call was stopped")
        started = time.perf_counter()
        outputs = call.run()
        self.backend = call.backend
        if not sizes.is_settled(self._size):
            sizes.count(self._size, (time.perf_counter() - started) * self._units)
        return outputs

    def stop(self) -> None:
        self._is_stopped = True
        self._child.cancel()
        if call := self._call:
            call.stop()

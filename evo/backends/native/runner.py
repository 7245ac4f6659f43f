"""Runs a compiled model: each stage as machine code, or on onnxruntime."""

import contextlib
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from evo._util.tensors import PixelFeed, Tensors
from evo.backends.arithmetic import Arithmetic, arithmetic_of, precision_on_cpu
from evo.backends.failures import device_error
from evo.backends.native.compiled import CompiledModel, Stage
from evo.backends.onnxruntime.options import run_options
from evo.backends.onnxruntime.sessions import Sessions, sessions_for
from evo.backends.preparation import preparing
from evo.backends.protocols import Call, Runner
from evo.backends.registry import DEFAULT
from evo.compiler.errors import OutOfRangeError
from evo.compiler.runtime.executable import Executable
from evo.compiler.runtime.program import Flag, Flags
from evo.compiler.runtime.sharing import SharedMemory
from evo.errors import DeviceError, ModelError
from evo.models.model import Model, open_model

if TYPE_CHECKING:
    import onnxruntime as ort

    from evo.backends.native.pixels import PixelConverter


class NativeRunner(Runner):
    """A model as a sequence of stages, each either compiled code or onnxruntime sessions."""

    inline = True

    def __init__(
        self,
        model: Model,
        format: str,
        compiled: CompiledModel,
        shapes: Mapping[str, tuple[int, ...]] | None = None,
        memory: SharedMemory | None = None,
    ) -> None:
        """Pass `shapes` and `memory` for code that is for another size than the model's usual."""
        self.memory = memory or SharedMemory()
        self._model, self._format = model, format
        self.precision = compiled.precision or precision_on_cpu(format)
        self.compiled_share = compiled.share
        self.stages = [_load_stage(stage, self.memory) for stage in compiled.stages]
        is_heavy = (stage.is_heavy for stage in compiled.stages)
        self._is_heavy = dict(zip(self.stages, is_heavy, strict=True))
        self.shapes = list((shapes or model.expected_shapes() or {}).items())
        self.outputs = [spec.name for spec in model.outputs]
        self.notes = compiled.notes
        if not self.stages:
            self.notes += self.fallback_sessions.notes
        elif not shapes and not all(spec.static for spec in model.inputs):
            sizes = ", ".join(f"{name} {shape}" for name, shape in self.shapes)
            self.notes += (f"It is compiled for {sizes}, and for other sizes if they keep coming.",)

    @functools.cached_property
    def fallback_sessions(self) -> Sessions:
        """onnxruntime's sessions for the frames that the compiled code cannot take."""
        return sessions_for(self._model, arithmetic_of(self._format))

    def prepare(self, units: int, streams: int) -> None:
        for stage in self.stages or [self.fallback_sessions]:
            if isinstance(stage, Sessions):
                stage.prepare(self.threads_for(stage, units))

    def stage_outputs(self) -> list[str]:
        """List the tensors that the stages hand on, or return."""
        parts = (x.model if isinstance(x, Sessions) else x.program for x in self.stages)
        return [output.name for part in parts for output in part.outputs]

    def threads_for(self, sessions: Sessions, units: int) -> int:
        """Return the threads for an onnxruntime stage: one if it is light, else all `units`."""
        return units if self._is_heavy.get(sessions, True) else 1

    @functools.cached_property
    def takes_pixels(self) -> bool:  # type: ignore[override]  # lazy, since it may compile
        return self.pixel_converter is not None

    @functools.cached_property
    def pixel_converter(self) -> "PixelConverter | None":
        """The compiled preprocessing, or None if the model has no float image input."""
        image = self._model.image_input
        dtypes = {spec.name: spec.dtype for spec in self._model.inputs}
        if not self.stages or image is None or dtypes.get(image.name) != np.float32:
            return None
        from evo.backends.native.pixels import PixelConverter

        try:
            return PixelConverter(image)
        except (DeviceError, OSError):  # then numpy does the same, more slowly
            return None

    def call(self, feed: Tensors, units: int, timeout: float) -> "NativeCall":
        return NativeCall(self, feed, units)


def _load_stage(stage: Stage, memory: SharedMemory) -> "Executable | Sessions":
    """Map a stage's compiled code, or open onnxruntime sessions for its graph."""
    if stage.is_compiled:
        return Executable(stage.path, memory)
    return sessions_for(open_model(stage.path), Arithmetic())


class NativeCall(Call):
    backend = "native"

    def __init__(self, runner: NativeRunner, feed: Tensors, threads: int) -> None:
        self._runner, self._feed, self._threads = runner, feed, threads
        self._flags = Flags()
        self._options: ort.RunOptions | None = None  # slow to make, and seldom needed

    def run(self) -> Tensors:
        try:
            return self._run()
        except (MemoryError, OSError) as error:  # an output array, or a workspace's mapping
            raise device_error("The native backend", error) from None

    def stop(self) -> None:
        self._flags[Flag.STOP] = 1
        if options := self._options:
            options.terminate = True

    def _run(self) -> Tensors:
        """Run the compiled stages, or where they cannot take the frame, onnxruntime."""
        if isinstance(self._feed, PixelFeed):
            name, pixels = next(iter(self._feed.items()))
            convert = self._runner.pixel_converter
            assert convert
            self._feed = {**self._feed, name: convert(pixels)}
        # A stage's file is gone if the cache was cleared, and is needed for a new thread count.
        # If the code gives up on a value, onnxruntime gives its own answer or error.
        with contextlib.suppress(ModelError, OutOfRangeError):
            tensors = self.run_stages()
            if tensors is not None:
                return {name: tensors[name] for name in self._runner.outputs}
        self.backend = DEFAULT
        with preparing():
            sessions = self._runner.fallback_sessions
        return self._run_on_onnxruntime(sessions, self._feed)

    def run_stages(self) -> Tensors | None:
        """Return every stage's outputs, or None if the code is for other shapes than these."""
        runner, flags = self._runner, self._flags
        tensors = dict(self._feed)
        if not runner.stages or any(tensors[name].shape != shape for name, shape in runner.shapes):
            return None
        for stage in runner.stages:
            if isinstance(stage, Sessions):
                feed = {spec.name: tensors[spec.name] for spec in stage.model.inputs}
                tensors |= self._run_on_onnxruntime(stage, feed)
                continue
            if not stage.accepts(tensors):
                return None
            tensors |= stage.run(tensors, self._threads, flags)
            if flags[Flag.STOP]:
                raise DeviceError("the call was stopped")
        return tensors

    def _run_on_onnxruntime(self, sessions: Sessions, feed: Tensors) -> Tensors:
        # This stores the options and then reads the flag, and `stop` does the reverse.
        # So if they race, at least one of them sets `terminate`.
        options = self._options = self._options or run_options()
        if self._flags[Flag.STOP]:
            options.terminate = True
        return sessions.run(feed, self._runner.threads_for(sessions, self._threads), options)

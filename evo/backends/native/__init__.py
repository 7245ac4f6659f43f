"""The CPU, through Evo's own kernels. onnxruntime runs whatever they do not."""

import contextlib
import functools
from typing import TYPE_CHECKING

import numpy as np

from evo._util.tensors import PixelFeed, Tensors
from evo.backends.arithmetic import Arithmetic, arithmetic_of, precision_on_cpu
from evo.backends.native import store
from evo.backends.onnxruntime.options import run_options
from evo.backends.onnxruntime.sessions import Sessions, sessions_for
from evo.backends.preparation import preparing
from evo.backends.protocols import Call, Runner
from evo.compiler.runtime.program import Flag, Flags
from evo.errors import DeviceError, ModelError
from evo.models.model import Model, open_model

if TYPE_CHECKING:
    import onnxruntime as ort

    from evo.backends.native.pixels import PixelConverter
    from evo.compiler.runtime.executable import Executable


class NativeBackend:
    def load(self, model: Model, format: str) -> "NativeRunner":
        try:
            return NativeRunner(model, format, store.compile_cached(model, format))
        except DeviceError as error:
            note = str(error)
        except OSError as error:
            note = f"Nothing is compiled, because its code cannot be loaded: {error}."
        return NativeRunner(model, format, store.CompiledModel(notes=(note,)))


def cpu_backend() -> NativeBackend:
    return NativeBackend()


class NativeRunner(Runner):
    inline = True

    def __init__(self, model: Model, format: str, compiled: store.CompiledModel) -> None:
        self._model, self._format = model, format
        self.precision = compiled.precision or precision_on_cpu(format)
        self.compiled_share = compiled.share
        self.stages = list(map(_load, compiled.stages))
        self._is_heavy = dict(zip(self.stages, (x.is_heavy for x in compiled.stages), strict=True))
        self.shapes = list((model.expected_shapes() or {}).items())
        self.outputs = [spec.name for spec in model.outputs]
        self.notes = compiled.notes if self.stages else (*compiled.notes, *self.whole_model.notes)
        if self.stages and not all(spec.static for spec in model.inputs):
            sizes = ", ".join(f"{name} {shape}" for name, shape in self.shapes)
            self.notes += (f"The model is compiled for {sizes}, and onnxruntime runs other sizes.",)

    @functools.cached_property
    def whole_model(self) -> Sessions:
        """onnxruntime's sessions for the frames that the compiled code cannot take."""
        return sessions_for(self._model, arithmetic_of(self._format))

    def prepare(self, units: int, streams: int) -> None:
        for stage in self.stages or [self.whole_model]:
            if isinstance(stage, Sessions):
                stage.prepare(self.threads_for(stage, units))

    def threads_for(self, sessions: Sessions, units: int) -> int:
        return units if self._is_heavy.get(sessions, True) else 1

    @functools.cached_property
    def takes_pixels(self) -> bool:  # type: ignore[override]  # lazy, since it may compile
        return self.pixel_converter is not None

    @functools.cached_property
    def pixel_converter(self) -> "PixelConverter | None":
        """If there is one, a feed may hold 8-bit pixels in place of the model's float input."""
        image = self._model.image_input
        if not self.stages or image is None or self._model.inputs[0].dtype != np.float32:
            return None
        from evo.backends.native.pixels import PixelConverter

        try:
            return PixelConverter(image)
        except (DeviceError, OSError):  # then numpy does the same, more slowly
            return None

    def call(self, feed: Tensors, units: int, timeout: float) -> "NativeCall":
        return NativeCall(self, feed, units)


def _load(stage: store.Stage) -> "Executable | Sessions":
    if stage.is_compiled:
        from evo.compiler.runtime.executable import Executable  # it needs a POSIX system

        return Executable(stage.path)
    return sessions_for(open_model(stage.path), Arithmetic())


class NativeCall(Call):
    def __init__(self, runner: NativeRunner, feed: Tensors, threads: int) -> None:
        self._runner, self._feed, self._threads = runner, feed, threads
        self._flags = Flags()
        self._options: ort.RunOptions | None = None  # slow to make, and seldom needed

    def run(self) -> Tensors:
        if isinstance(self._feed, PixelFeed):
            convert, [(name, pixels)] = self._runner.pixel_converter, self._feed.items()
            assert convert
            self._feed = {name: convert(pixels)}
        # A stage's file is gone if the cache was cleared, and is needed for a new thread count.
        with contextlib.suppress(ModelError):
            if (outputs := self._run_stages()) is not None:
                return outputs
        with preparing():
            sessions = self._runner.whole_model
        return self._run_on_onnxruntime(sessions, self._feed)

    def stop(self) -> None:
        self._flags[Flag.STOP] = 1
        if options := self._options:
            options.terminate = True

    def _run_stages(self) -> Tensors | None:
        """Return the outputs, or None if the compiled code is not right for this frame."""
        runner, known, flags = self._runner, dict(self._feed), self._flags
        if not runner.stages or any(known[name].shape != shape for name, shape in runner.shapes):
            return None
        for stage in runner.stages:
            if isinstance(stage, Sessions):
                feed = {spec.name: known[spec.name] for spec in stage.model.inputs}
                known |= self._run_on_onnxruntime(stage, feed)
                continue
            if not stage.accepts(known):
                return None
            known |= stage.run(known, self._threads, flags)
            if flags[Flag.STOP]:
                raise DeviceError("the call was stopped")
            if flags[Flag.OUT_OF_RANGE]:
                return None
        return {name: known[name] for name in runner.outputs}

    def _run_on_onnxruntime(self, sessions: Sessions, feed: Tensors) -> Tensors:
        # The options are published before the flag is read, and `stop` does the reverse.
        options = self._options = self._options or run_options()
        if self._flags[Flag.STOP]:
            options.terminate = True
        return sessions.run(feed, self._runner.threads_for(sessions, self._threads), options)

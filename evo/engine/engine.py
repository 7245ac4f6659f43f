"""The Engine: a cheap handle that runs one model on a runtime's devices."""

import asyncio
import os
import weakref
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, Self

from evo._util import checks
from evo._util.signals import is_interrupt
from evo._util.tensors import TensorSpec
from evo.descriptors import DeviceDescriptor, RunMode
from evo.engine.core import EngineCore
from evo.engine.map_iterator import MapIterator, ThreadedMapIterator
from evo.engine.plan import Plan
from evo.engine.result import Result
from evo.engine.runtime import Runtime, chosen_runtime, runtime_core, runtime_spec
from evo.engine.spec import MAX_TIMEOUT_S, EngineSpec
from evo.errors import FrameError
from evo.frames.recipe import Preprocess
from evo.frames.sources import Source
from evo.models.processors import Input
from evo.models.resolve import ResolvedModel, resolve
from evo.models.spec import ModelReference
from evo.scheduling.admission import closed_error
from evo.scheduling.bindings import Request
from evo.scheduling.reentrancy import check_not_interrupting
from evo.scheduling.reply import FutureReply
from evo.scheduling.state import cancellation
from evo.scheduling.stats import Stats
from evo.tasks.task import Postprocess

if TYPE_CHECKING:
    from evo.precision.samples import Frames


class Engine:
    """Runs a model on frames. Every method may be called from any thread.

        with evo.Engine("resnet18", run_mode="throughput", postprocess="auto") as engine:
            print(engine.infer("cat.png").value)
            for result in engine.map(["a.jpg", "b.jpg"]):
                print(result.index, result.value)

    A frame is a picture (a path, encoded bytes, a PIL image or a Frame), or else tensors (an array,
    or a dict of them by input name). A model's first opening takes some seconds, to compile it.
    `print(engine.plan)` shows how it runs.

    model: an .onnx path, a built-in name or hf://owner/repo/file.onnx.
    devices: the number format (FP32, FP16, BF16 or I8) and the devices that share the frames, as
        in "FP16:GPU,CPU". By default "FP32:CPU", or "I8:CPU" for a model that is quantised.
    run_mode: "latency" gives one frame all the cores. "throughput" runs frames side by side, and
        suits `map` and `submit`. Either may cap the threads: "throughput:cpu_threads(4)".
    preprocess: a Preprocess, which says how a picture becomes the model's input. It overrides the
        model's own recipe, field by field.
    postprocess: a task such as Classify(), or any callable of (outputs, context), whose value
        becomes `Result.value`. "auto" is the task that the model's own files state.
    pixel_format: makes a bare array a picture in this format, such as "bgr" for OpenCV's.
    calibration: typical frames, with which I8 quantises a float model; other formats ignore it.
        A model that is mostly matrix products can do without, and is then not checked.
    dispatch: how frames are shared among devices: round-robin, priority or earliest-finish.
    simulate: which devices to simulate: missing, never or always. With "never", a missing device
        raises DeviceError.
    backend: what runs the CPU device: native, onnxruntime, openvino, or by default auto,
        which is the fastest of them for this model.
    split_at: tensors that cut the model into one group of layers for each device, in order.
    device_timeout: the seconds after which a device counts as hung.
    max_pending: how many frames `submit`, or one `map`, may have under way. Large frames
        are held to fewer, so that they take about 256 MiB.
    tiles: for a task that finds objects, also runs a larger picture as overlapping squares of this
        many pixels, and merges what is found.
    runtime: a Runtime whose thread budget and devices to use, in place of the process's.
    """

    def __init__(
        self,
        model: ModelReference,
        devices: str | DeviceDescriptor | None = None,
        run_mode: str | RunMode = "latency",
        *,
        preprocess: Preprocess | None = None,
        postprocess: Postprocess | Literal["auto"] | None = None,
        pixel_format: str | None = None,
        calibration: "Frames | None" = None,
        dispatch: str = "round-robin",
        simulate: str = "missing",
        backend: str | None = None,
        split_at: Sequence[str] | None = None,
        device_timeout: float = 30.0,
        max_pending: int | None = None,
        tiles: int | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        runtime = chosen_runtime(runtime)
        spec = EngineSpec(model).overridden(
            runtime_spec(runtime),
            devices=devices,
            run_mode=run_mode,
            preprocess=preprocess,
            postprocess=postprocess,
            pixel_format=pixel_format,
            calibration=calibration,
            dispatch=dispatch,
            simulate=simulate,
            backend=backend,
            split_at=split_at,
            device_timeout=device_timeout,
            max_pending=max_pending,
            tiles=tiles,
        )
        self._open(spec, runtime)

    def _open(self, spec: EngineSpec, runtime: Runtime, model: ResolvedModel | None = None) -> None:
        check_not_interrupting()
        shared = runtime_core(runtime)
        if spec.devices:
            shared.plan(spec)  # to refuse a missing device before any download
        model = model or resolve(spec)
        spec = spec.for_model(model.model)
        try:
            self._core = EngineCore(spec, model, shared)
            weakref.finalize(self, self._core.admission.close).atexit = False
        except BaseException:  # such as Ctrl-C, which must not cost the other engines their budget
            shared.unregister(spec)
            raise

    def __repr__(self) -> str:
        spec = self._core.spec
        return f"Engine({os.fspath(spec.model)!r}, '{spec.devices}', '{spec.run_mode}')"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(timeout=0 if is_interrupt(kind) else None)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, shape and type of each of the model's inputs."""
        return self._core.model.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, shape and type of each of the model's outputs."""
        return self._core.model.outputs

    @property
    def plan(self) -> Plan:
        """The plan now in force. It follows the budget as other engines open and close."""
        self._core.check_process()
        return self._core.current_plan()

    def stats(self) -> Stats:
        """Return the counts of frames so far, and each device's times."""
        self._core.check_process()
        return self._core.stats.snapshot()

    def prepare(self, x: Input) -> None:
        """Compile for this input's size now, and wait. `x` is anything that `infer` takes.

        Without this, a size that was not known at opening runs on onnxruntime until it has come
        often enough to be compiled in the background. `plan` says what came of it.
        """
        self._core.check_caller()
        self._core.compile_for(x)

    def infer(self, x: Input) -> Result:
        """Run one frame and wait for it. A bad frame raises FrameError, and the engine goes on."""
        self._core.check_caller()
        return self._core.executor.run(x)

    def submit(self, x: Input) -> Future[Result]:
        """Start one frame, first waiting while `max_pending` are under way.

        `x` may be overwritten as soon as this returns. A bad frame's error is in its future, which
        can be cancelled until a device starts the frame.
        """
        # A callback must not wait for room, which its own frame may be taking up.
        window = None if self._core.check_caller() else self._core.submit_window
        return self._core.executor.submit(x, window)

    def map(
        self, xs: Iterable[Input], ordered: bool = True, errors: str = "raise"
    ) -> Iterator[Result]:
        """Run many frames, reading `xs` at most `max_pending` ahead.

        With errors="yield", a failed frame gives a Result with an `error`, and the rest go on.
        If you stop iterating, the queued frames are cancelled.

        The items of a list or a tuple are not copied, so change none before its result has come.
        Any other iterable may refill one buffer. It is read on another thread, so make a list of
        one that is bound to its own, such as an SQLite cursor.
        """
        checks.choice("errors", errors, ("raise", "yield"))
        if isinstance(xs, str | bytes | Mapping) or not hasattr(xs, "__iter__"):
            raise FrameError(f"map takes many inputs, not one {type(xs).__name__}; use infer.")
        core, executor = self._core, self._core.executor
        core.check_process()
        if core.admission.closed:
            raise closed_error()
        # Any other kind of source may refill one buffer for each frame.
        is_stable = isinstance(xs, list | tuple | Source)
        stage = executor.borrow if is_stable else executor.processors.detach
        kind = MapIterator if type(xs) in (list, tuple) else ThreadedMapIterator
        iterator = kind(executor, iter(xs), stage, core.new_window(), ordered)
        core.maps[id(iterator)] = iterator
        # The lambda keeps this engine open for as long as its results are being read.
        return iterator.results(errors == "raise", lambda: self._core.check_caller())

    def infer_async(self, x: Input) -> Coroutine[Any, Any, Result]:
        """`await` one frame without blocking the event loop. `x` is copied at once."""
        self._core.check_caller()
        executor = self._core.executor
        future = FutureReply(executor.on_cancel)
        request = executor.new_request(future, None)
        executor.stage(request, x, executor.processors.snapshot)
        return self._await(request, future)

    async def _await(self, request: Request, future: Future[Result]) -> Result:
        request.window = window = self._core.window_of_running_loop()
        try:
            await window.await_room(request)
            self._core.executor.start(request)
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise cancellation() from None
        finally:
            window.release(request)

    def close(self, cancel: bool = False, timeout: float | None = None) -> None:
        """Take no more frames, and wait for those accepted. Closing twice is harmless.

        `cancel` cancels the frames that no device has started. After `timeout` seconds, all that
        remain are cancelled or fail with EngineClosedError. It does not wait if a frame is waiting
        for its caller: in a postprocess, a done-callback, or a signal handler that has interrupted
        one of Evo's calls. An engine that is dropped also finishes its frames, and then closes.
        """
        if timeout is not None:
            checks.number("timeout", timeout, 0, MAX_TIMEOUT_S)
        self._core.close(cancel, timeout)


def resolved_model(engine: Engine) -> ResolvedModel:
    """Return the model, the recipe and the task of an engine that a user has passed to Evo."""
    return engine_core(engine).resolved


def engine_core(engine: Engine) -> EngineCore:
    """Return the part of an engine that Evo's own modules use."""
    return engine._core  # noqa: SLF001 (a public attribute would have to be kept for ever)

"""The Engine: a cheap handle that runs one model on a runtime's devices."""

import asyncio
import os
import weakref
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from evo._util import checks
from evo._util.signals import is_interrupt
from evo._util.tensors import TensorSpec
from evo.backends.catalogue import SIMULATE
from evo.backends.registry import BACKEND_CHOICES
from evo.descriptors import DeviceDescriptor, RunMode, parse_run_mode
from evo.engine.core import EngineCore
from evo.engine.map_iterator import MapIterator, ThreadedMapIterator
from evo.engine.options import EngineOptions
from evo.engine.plan import Plan
from evo.engine.processors import Input, Processors
from evo.engine.result import Result
from evo.engine.runtime import Runtime, chosen_runtime, runtime_core
from evo.errors import FrameError, ModelError
from evo.frames.recipe import Preprocess
from evo.frames.sources import Source
from evo.models.auto_task import AutoTask, resolve_auto
from evo.models.lookup import ModelReference, find_model
from evo.models.model import Model
from evo.models.quantisation_warning import warn_if_badly_quantised
from evo.scheduling.admission import closed_error
from evo.scheduling.dispatch import POLICIES
from evo.scheduling.reentrancy import check_not_interrupting
from evo.scheduling.reply import FutureReply
from evo.scheduling.request import Request
from evo.scheduling.state import cancellation
from evo.scheduling.stats import Stats
from evo.tasks.task import Postprocess

if TYPE_CHECKING:
    from evo.precision.samples import Frames

_MAX_TIMEOUT_S = 1e6


class _DefaultDevices(str):
    """Tells devices that were left out, which follow the model, from an explicit "FP32:CPU"."""

    __slots__ = ()


_DEFAULT_DEVICES = _DefaultDevices("FP32:CPU")


class Engine:
    """Runs a model on frames. Every method may be called from any thread.

    model: an .onnx path, a built-in name or hf://owner/repo/file.onnx.
    devices, run_mode: the two descriptors, such as "FP16:GPU,CPU" and "throughput". Without
        `devices`, a model that is already quantised runs as "I8:CPU".
    preprocess: how to turn images into the model's input; it overrides a built-in recipe by field.
    postprocess: a callable of (outputs, context), whose value becomes `Result.value`. "auto"
        takes the task, the labels and the recipe from the model's own files.
    pixel_format: makes a bare array an image in this format, rather than a tensor.
    calibration: typical frames, with which I8 quantises a float model; other formats ignore it.
    dispatch: round-robin, priority or earliest-finish.
    simulate: which devices to simulate: missing, never or always.
    backend: what runs the CPU device: native, onnxruntime, openvino, or by default auto,
        which is the fastest of them for this model.
    split_at: tensors that cut the model into one group of layers for each device, in order.
    device_timeout: the seconds after which a device counts as hung.
    max_pending: how many frames `submit`, or one `map`, may have under way. Large frames
        are held to fewer, so that they take about 256 MiB.
    """

    def __init__(
        self,
        model: ModelReference,
        devices: str | DeviceDescriptor = _DEFAULT_DEVICES,
        run_mode: str | RunMode = "latency",
        *,
        preprocess: Preprocess | None = None,
        postprocess: Postprocess | AutoTask | Literal["auto"] | None = None,
        pixel_format: str | None = None,
        calibration: "Frames | None" = None,
        dispatch: str = "round-robin",
        simulate: str = "missing",
        backend: str | None = None,
        split_at: Sequence[str] | None = None,
        device_timeout: float = 30.0,
        max_pending: int | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        check_not_interrupting()
        shared = runtime_core(chosen_runtime(runtime))
        opened = None
        if isinstance(devices, _DefaultDevices):
            opened = find_model(model)
            devices = opened[0].default_devices
        descriptor = shared.parse_devices(devices)
        options = EngineOptions(
            descriptor,
            parse_run_mode(str(run_mode) if isinstance(run_mode, RunMode) else run_mode),
            checks.choice("dispatch", dispatch, POLICIES),
            checks.choice("simulate", simulate, SIMULATE),
            checks.positive("device_timeout", device_timeout, _MAX_TIMEOUT_S),
            None
            if max_pending is None
            else checks.whole_number("max_pending", max_pending, least=1),
            None if backend is None else checks.choice("backend", backend, BACKEND_CHOICES),
            checks.split_tensors(split_at, descriptor.devices),
        )
        plan = shared.plan(options)
        found, recipe = opened or find_model(model)
        self._name = os.fspath(model)
        recipe, task = resolve_auto(model, found, recipe, preprocess, postprocess)
        processors = Processors(found, recipe, preprocess, task, pixel_format)
        if plan.format == "I8" and not found.quantised:
            found, plan = _quantise(model, found, processors, calibration, plan)
        found.check_allowed(self._name, plan.format)
        warn_if_badly_quantised(found)
        if processors.preprocessor:
            found = replace(found, image_input=processors.preprocessor.image_input)

        try:
            self._core = EngineCore(found, processors, options, plan, shared)
            weakref.finalize(self, self._core.admission.close).atexit = False
        except BaseException:  # such as Ctrl-C, which must not cost the other engines their budget
            shared.unregister(options)
            raise

    def __repr__(self) -> str:
        options = self._core.options
        return f"Engine({self._name!r}, '{options.devices}', '{options.run_mode}')"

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

    def infer(self, x: Input) -> Result:
        """Run one frame and wait for it."""
        self._core.check_caller()
        return self._core.executor.run(x)

    def submit(self, x: Input) -> Future[Result]:
        """Start one frame, first waiting while `max_pending` are under way.

        `x` may be overwritten as soon as this returns. A bad frame's error is in its future.
        """
        # A callback must not wait for room, which its own frame may be taking up.
        window = None if self._core.check_caller() else self._core.submit_window
        return self._core.executor.submit(x, window)

    def map(
        self, xs: Iterable[Input], ordered: bool = True, errors: str = "raise"
    ) -> Iterator[Result]:
        """Run many frames, reading `xs` at most `max_pending` ahead.

        Unless it is a list or a tuple, it is read on another thread.
        With errors="yield", a failed frame gives a Result with an `error`, and the rest go on.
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
        one of Evo's calls.
        """
        if timeout is not None:
            checks.number("timeout", timeout, 0, _MAX_TIMEOUT_S)
        self._core.close(cancel, timeout)


def engine_core(engine: Engine) -> EngineCore:
    """Return the part of an engine that Evo's own modules use."""
    return engine._core  # noqa: SLF001 (a public attribute would have to be kept for ever)


def _quantise(
    reference: ModelReference,
    model: Model,
    processors: Processors,
    calibration: "Frames | None",
    plan: Plan,
) -> tuple[Model, Plan]:
    """Return the I8 form of a float model, and the plan with its cuts moved to the new graph."""
    if calibration is None:
        raise ModelError(
            f"I8 needs a quantised model, and {os.fspath(reference)} is not one. Give calibration= "
            "a folder or a video of around 100 typical frames, or make one with `evo convert`."
        )
    from evo.graph.split import remap_cuts
    from evo.precision.convert import quantise_for_engine

    # Other devices round every tensor that the file quantises, as onnxruntime does.
    only_cpu = [device.name for device in plan.devices] == ["CPU"]
    backend = plan.devices[0].backend if only_cpu else "onnxruntime"
    quantised = quantise_for_engine(
        reference, model, processors, calibration, plan.cpu_threads, backend
    )
    if plan.split_at:
        cuts = remap_cuts(model.load_graph().graph, quantised.load_graph().graph, plan.split_at)
        plan = replace(plan, split_at=cuts)
    return quantised, plan

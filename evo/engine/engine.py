"""The Engine: a cheap handle that runs one model on a runtime's devices."""

import asyncio
import os
import threading
import weakref
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from evo._util import checks
from evo._util.tensors import TensorSpec
from evo.backends.catalogue import SIMULATE
from evo.backends.native import NativeRunner
from evo.backends.registry import BACKEND_CHOICES
from evo.descriptors import DeviceDescriptor, RunMode, parse_run_mode
from evo.engine import shutdown
from evo.engine.executor import Flights, in_callback
from evo.engine.map_iterator import ThreadedWindow, Window
from evo.engine.plan import Plan
from evo.engine.processors import Input, Prepared, Processors
from evo.engine.result import Result
from evo.engine.runtime import EngineOptions, Runtime, chosen_runtime, runtime_core
from evo.errors import EngineClosedError, FrameError, ModelError
from evo.frames.recipe import Preprocess
from evo.frames.sources import Source
from evo.models.lookup import ModelReference, find_model
from evo.models.quantisation_warning import warn_if_badly_quantised
from evo.scheduling import host_pools
from evo.scheduling.board import cancellation
from evo.scheduling.dispatch import POLICIES
from evo.scheduling.ledger import Ledger
from evo.scheduling.state import Lane
from evo.scheduling.stats import Stats
from evo.scheduling.workers import Workers, join
from evo.tasks.task import Postprocess

if TYPE_CHECKING:
    from evo.precision.samples import Frames

_GRACE = 1.0  # seconds for stopped calls and idle threads to end
_LONGEST_TIMEOUT = 1e6


class Engine:
    """Runs a model on frames. Every method may be called from any thread.

    model: an .onnx path, a built-in name or hf://owner/repo/file.onnx.
    devices, run_mode: the two descriptors, such as "FP16:GPU,CPU" and "throughput".
    preprocess: how to turn images into the model's input; it overrides a built-in recipe by field.
    postprocess: a callable of (outputs, context), whose value becomes `Result.value`.
    pixel_format: makes a bare array an image in this format, rather than a tensor.
    calibration: typical frames, with which I8 quantises a float model; other formats ignore it.
    dispatch: round-robin, priority or earliest-finish.
    simulate: which devices to simulate: missing, never or always.
    backend: what runs the CPU device: native, onnxruntime, openvino, or by default auto,
        which is the fastest of them for this model.
    split_at: tensors that cut the model into one group of layers for each device, in order.
    device_timeout: the seconds after which a device counts as hung.
    max_pending: how many frames `submit`, or one `map`, may have under way.
    """

    def __init__(
        self,
        model: ModelReference,
        devices: str | DeviceDescriptor = "FP32:CPU",
        run_mode: str | RunMode = "latency",
        *,
        preprocess: Preprocess | None = None,
        postprocess: Postprocess | None = None,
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
        self._runtime = runtime = chosen_runtime(runtime)
        descriptor = runtime._parse(devices)
        request = EngineOptions(
            descriptor,
            parse_run_mode(str(run_mode) if isinstance(run_mode, RunMode) else run_mode),
            checks.choice("dispatch", dispatch, POLICIES),
            checks.choice("simulate", simulate, SIMULATE),
            checks.positive("device_timeout", device_timeout, _LONGEST_TIMEOUT),
            None if max_pending is None else checks.whole("max_pending", max_pending, least=1),
            None if backend is None else checks.choice("backend", backend, BACKEND_CHOICES),
            checks.cuts(split_at, descriptor.devices),
        )
        self._plan = runtime._plan(request)
        self._model, recipe = find_model(model)
        self._name = os.fspath(model)
        self._stages = Processors(self._model, recipe, preprocess, postprocess, pixel_format)
        if self._plan.format == "I8" and not self._model.quantised:
            self._quantise(model, calibration, request)
        self._model.check_allowed(self._name, self._plan.format)
        warn_if_badly_quantised(self._model)
        if preprocessor := self._stages.preprocessor:
            self._model = replace(self._model, image_input=preprocessor.image_input)

        try:
            self._open(runtime, request)
        except BaseException:  # such as Ctrl-C, which must not cost the other engines their budget
            runtime._close(request)
            raise

    def _quantise(
        self, model: ModelReference, calibration: "Frames | None", request: EngineOptions
    ) -> None:
        if calibration is None:
            raise ModelError(
                f"I8 needs a quantised model, and {self._name} is not one. Give calibration= a "
                "folder or a video of around 100 typical frames, or make one with `evo convert`."
            )
        from evo.precision.convert import quantise_for_engine

        source, threads = self._model, self._plan.cpu_threads
        # Other devices round every tensor that the file quantises, as onnxruntime does.
        only_cpu = request.devices.devices == ("CPU",)
        backend = self._plan.devices[0].backend if only_cpu else "onnxruntime"
        self._model = quantise_for_engine(
            model, source, self._stages, calibration, threads, backend
        )
        if request.split_at:
            from evo.graph.split import remap_cuts

            cuts = remap_cuts(
                source.load_graph().graph, self._model.load_graph().graph, request.split_at
            )
            self._plan = replace(self._plan, split_at=cuts)

    def _open(self, runtime: Runtime, request: EngineOptions) -> None:
        self._lease = lease = runtime._open(self._model, request, self._plan)
        self._plan = replace(self._plan, devices=lease.devices)
        ending: list[threading.Thread] = []
        self._ending = ending  # the threads that end when this engine has drained
        decoders = Workers("evo-decoder", limit=runtime._machine.threads)
        self._ledger = Ledger(
            self._plan.max_pending,
            lease.scheduler.watchdog.post,
            lambda: ending.extend(decoders.stop() + runtime._close(request)),
        )
        first, *others = (lane.runner for lane in lease.client.lanes)
        takes_pixels = not others and isinstance(first, NativeRunner) and first.pixel_converter
        stages = self._stages.feeding_pixels() if takes_pixels else self._stages
        self._flights = Flights(stages, self._ledger, lease.scheduler, lease.client, decoders)
        self._windows = weakref.WeakValueDictionary[int, Window]()
        self._gates = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()
        self._pid = shutdown.pid
        # The collector may run on a thread that holds any lock, so it only posts a note.
        weakref.finalize(self, lease.scheduler.watchdog.post, self._ledger.close).atexit = False
        shutdown.stop_at_exit(self._ledger, lease)

    def __repr__(self) -> str:
        request = self._lease.request
        return f"Engine({self._name!r}, '{request.devices}', '{request.run_mode}')"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        interrupted = kind is not None and issubclass(kind, KeyboardInterrupt | SystemExit)
        self.close(timeout=0 if interrupted else None)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._model.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._model.outputs

    @property
    def plan(self) -> Plan:
        """The plan now in force. It follows the budget as other engines open and close."""
        self._check_process()
        lanes = zip(self._plan.devices, self._lease.client.lanes, strict=True)
        devices = tuple(replace(device, units=lane.widths) for device, lane in lanes)
        budget = self._plan.cpu_threads if self._ledger.closed else self._runtime.cpu_threads
        return replace(self._plan, cpu_threads=budget, devices=devices)

    def stats(self) -> Stats:
        self._check_process()
        return Stats(*self._ledger.totals(), self._lease.scheduler.stats(self._lease.client))

    def infer(self, x: Input) -> Result:
        """Run one frame and wait for it."""
        self._check_process()
        return self._flights.run(x)

    def submit(self, x: Input) -> Future[Result]:
        """Start one frame, first waiting while `max_pending` are under way.

        `x` may be overwritten as soon as this returns. A bad frame's error is in its future.
        """
        self._check_process()
        return self._flights.start(x, limited=True)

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
        self._check_process()
        self._ledger.check_open()
        # Any other source may refill one buffer for each frame.
        lent = isinstance(xs, list | tuple | Source)
        kind = Window if type(xs) in (list, tuple) else ThreadedWindow
        # The lambda keeps this engine alive for as long as its results are being read.
        window = kind(
            lambda x, index: (self._flights.start_lent if lent else self._flights.start)(x, index),
            iter(xs),
            self._plan.max_pending,
            ordered,
            self._check_process,
        )
        self._windows[id(window)] = window
        return window.results(raising=errors == "raise")

    def infer_async(self, x: Input) -> Coroutine[Any, Any, Result]:
        """`await` one frame without blocking the event loop. `x` is copied at once."""
        self._check_process()
        return self._awaited(self._stages.snapshot(x))

    async def _awaited(self, x: Input | Prepared | FrameError) -> Result:
        room = asyncio.Semaphore(self._plan.max_pending)
        async with self._gates.setdefault(asyncio.get_running_loop(), room):
            future = self._flights.start_detached(x)
            try:
                return await asyncio.wrap_future(future)
            except asyncio.CancelledError:
                task = asyncio.current_task()
                if task and task.cancelling():
                    raise
                raise cancellation() from None

    def close(self, cancel: bool = False, timeout: float | None = None) -> None:
        """Take no more frames, and wait for those accepted. Closing twice is harmless.

        `cancel` cancels the frames that no device has started. After `timeout` seconds, all that
        remain are cancelled or fail with EngineClosedError. Called from a postprocess or a
        done-callback, this does not wait, since the wait would include the caller.
        """
        if timeout is not None:
            checks.number("timeout", timeout, 0, _LONGEST_TIMEOUT)
        if shutdown.pid != self._pid:
            return
        scheduler, client = self._lease.scheduler, self._lease.client
        self._ledger.close()
        if cancel:
            scheduler.cancel(client, running=False)
        if in_callback():
            return
        if not self._ledger.drained.wait(timeout):
            scheduler.cancel(client, running=True)
            self._ledger.drained.wait(_GRACE)
        for reference in self._windows.valuerefs():
            if window := reference():
                window.wake()
        join(self._ending, _GRACE)
        host_pools.restore_this_thread()

    def _least_precise(self) -> Lane:
        """The CPU computes FP16 in FP32, so any other device shows more of the format's error."""
        return min(self._lease.client.lanes, key=lambda lane: lane.name == "CPU")

    def _check_process(self) -> None:
        if shutdown.pid != self._pid:
            raise EngineClosedError(
                "This engine belongs to the parent process, whose threads do not survive a fork. "
                "Open a new engine in the child."
            )


class EngineCore:
    def __init__(self, engine: Engine) -> None:
        self.model, self.processors = engine._model, engine._stages
        self.options, self.bindings = engine._lease.request, engine._lease.client.lanes
        self.runtime = runtime_core(engine._runtime)
        self.least_precise_device = engine._least_precise()
        self._flights = engine._flights

    def run_raw(self, feed: Input) -> Result:
        return self._flights.run(feed, self.least_precise_device)


def engine_core(engine: Engine) -> EngineCore:
    """Return the part of an engine that Evo's own modules use."""
    return EngineCore(engine)

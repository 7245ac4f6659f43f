"""An open engine's parts, and how they are put together and shut down."""

import asyncio
import contextlib
import copy
import threading
import weakref
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from evo._util.tensors import Tensors
from evo.backends import isolation
from evo.backends.sizes.runner import SizedRunner
from evo.engine import shutdown
from evo.engine.batches import frames_to_fill
from evo.engine.executor import Executor
from evo.engine.map_iterator import MapIterator
from evo.engine.plan import Plan, with_outcomes
from evo.engine.result import Result
from evo.engine.runtime import RuntimeCore
from evo.engine.spec import EngineSpec
from evo.engine.tiles.executor import FullSizeProcessors, TiledExecutor, tile_of_each_size
from evo.errors import EngineClosedError
from evo.models.model import Model
from evo.models.processors import Input, Processors
from evo.models.quantisation_warning import warn_if_badly_quantised
from evo.models.resolve import ResolvedModel
from evo.scheduling import host_pools
from evo.scheduling.admission import Admission, closed_error
from evo.scheduling.bindings import DeviceBinding, EngineQueue, Observer
from evo.scheduling.observer import ObserverGroup
from evo.scheduling.reentrancy import (
    Holding,
    check_not_interrupting,
    held_by_this_thread,
    holds_lock,
    holds_request,
)
from evo.scheduling.stats_collector import StatsCollector
from evo.scheduling.thread_pool import join
from evo.scheduling.window import Window
from evo.tasks.task import Postprocess

_STOP_TIMEOUT_S = 1.0  # for stopped calls and idle threads to end


class EngineCore:
    """The part of an Engine that Evo's own modules use. It outlives an Engine that is dropped."""

    def __init__(self, spec: EngineSpec, resolved: ResolvedModel, runtime: RuntimeCore) -> None:
        """Load the model and register with the runtime. After an error, call `unregister` there."""
        plan, model = runtime.plan(spec), resolved.model
        self.processors = (FullSizeProcessors if spec.tiles else Processors)(resolved)
        if plan.format == "I8" and not model.quantised:
            model, plan = _quantise(spec, resolved, plan)
        warn_if_badly_quantised(model)
        self.spec = spec
        self.resolved = resolved
        self.model = model  # as it runs
        self.runtime = runtime
        with isolation.one_child():
            self.bindings, self._plan = runtime.load(model, spec, plan)
            first, *others = self.bindings
            self._feeds_pixels = not others and first.runner.takes_pixels and not first.batch_runner
        runners = [binding.runner for binding in self.bindings]
        self._sizes = [x.sizes if isinstance(x, SizedRunner) else None for x in runners]
        self.stats = StatsCollector(self.bindings)
        self._observers: list[Observer] = [self.stats]
        self.queue = EngineQueue(
            self.bindings, plan.dispatch, spec.device_timeout, bool(plan.split_at), self.stats
        )
        runtime.register(spec, self.queue)

        self._pid = shutdown.pid
        self._scheduler = scheduler = runtime.scheduler
        self._watchdog, self._workers = scheduler.watchdog, scheduler.workers
        self._ending_threads: list[threading.Thread] = []
        self.admission = Admission(self._watchdog, self._unregister)
        self.executor = self.executor_for(resolved.postprocess)
        self.submit_window = self.new_window()
        self.maps = weakref.WeakValueDictionary[int, MapIterator]()
        self._loop_windows = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, Window]()
        shutdown.stop_at_exit(self.admission, scheduler, self.queue)
        self._report_outages()

    @property
    def least_precise_device(self) -> DeviceBinding:
        """The device that shows most of the format's error. The CPU computes FP16 in FP32."""
        return min(self.bindings, key=lambda binding: binding.name == "CPU")

    @property
    def max_pending(self) -> int:
        """How many frames one caller may have under way."""
        return self._plan.max_pending

    def executor_for(self, postprocess: Postprocess | None) -> Executor:
        """Return a way to run the engine's frames with its own task, or with another."""
        processors = copy.copy(self.processors)  # the original still gives float tensors
        processors.feeds_pixels, processors.postprocess = self._feeds_pixels, postprocess
        parts = processors, self.admission, self._scheduler, self.queue
        if self.spec.tiles is None:
            return Executor(*parts)
        return TiledExecutor(*parts, self.spec.tiles, 2 * frames_to_fill(self._plan.devices) + 1)

    def run_raw(self, feed: Tensors) -> Result:
        """Run tensors on the least precise device, without postprocessing."""
        return self.executor.run(feed, self.least_precise_device)

    @holds_lock  # the cache's
    def compile_for(self, x: Input) -> None:
        """Make the code for an input's size on each device, and wait for it."""
        runners = [vars(binding).get("runner") for binding in self.bindings]
        if self.admission.closed:
            raise closed_error()
        prepared = self.processors.prepare(x)
        feeds = [prepared.feed]
        if self.spec.tiles and prepared.frame:
            tiles = tile_of_each_size(prepared.frame, self.spec.tiles)
            feeds += [self.processors.prepare(tile).feed for tile in tiles]
        for feed in feeds:
            for runner in filter(None, runners):
                runner.compile_for(feed)
                if self.queue.is_split and runner is not runners[-1]:  # for the next group's shapes
                    feed = runner.call(feed, 1, self.spec.device_timeout).run()

    def current_plan(self) -> Plan:
        """Return the plan with the budget, the streams and the compiled sizes that it has now."""
        devices = tuple(
            with_outcomes(replace(device, units=binding.widths), sizes.outcomes if sizes else {})
            for device, binding, sizes in zip(
                self._plan.devices, self.bindings, self._sizes, strict=True
            )
        )
        budget = self._plan.cpu_threads if self.admission.closed else self.runtime.budget()
        return replace(self._plan, cpu_threads=budget, devices=devices)

    def add_observer(self, observer: Observer) -> None:
        """Tell an observer what the engine does from now on."""
        self._observers.append(observer)
        self.queue.observer = ObserverGroup(list(self._observers))

    @contextlib.contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """Tell an observer what the engine does, for as long as the block lasts."""
        self.add_observer(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)
            self.queue.observer = ObserverGroup(list(self._observers))

    def new_window(self) -> Window:
        """Return a bound that always has room to fill every stream's call, and one frame more."""
        return Window(self._plan.max_pending, min_frames=frames_to_fill(self._plan.devices) + 1)

    def window_of_running_loop(self) -> Window:
        loop = asyncio.get_running_loop()
        return self._loop_windows.get(loop) or self._loop_windows.setdefault(
            loop, self.new_window()
        )

    def check_process(self) -> None:
        """Raise in a forked child."""
        if shutdown.pid != self._pid:
            raise EngineClosedError(
                "This engine belongs to the parent process, whose threads do not survive a fork. "
                "Open a new engine in the child."
            )

    def check_caller(self) -> Holding:
        """Raise if this thread cannot run a frame. Otherwise return what it holds."""
        held = held_by_this_thread()
        if held or shutdown.pid != self._pid:
            self.check_process()
            check_not_interrupting()
        return held

    def close(self, cancel: bool, timeout: float | None) -> None:
        """Refuse new requests, and wait for the others unless they are waiting for this thread."""
        if shutdown.pid != self._pid:
            return
        self.admission.close()
        held = held_by_this_thread()
        if held is Holding.LOCK:
            self._watchdog.post(lambda: self._stop_admitted(cancel))
        else:
            self._stop_admitted(cancel)
        if held < Holding.REQUEST and not self._holds_a_futures_lock():
            self._wait_until_closed(timeout)
        elif timeout is not None:
            self._watchdog.post(lambda: self._workers.spawn(lambda: self._drain(timeout)))

    def _report_outages(self) -> None:
        """Report the devices that are down. With no size for a probe, the first frame does."""
        shapes = self.model.expected_shapes()
        if not shapes or self.queue.is_split:
            return
        for binding in self.bindings:
            binding.probe_feed = feed = {
                spec.name: np.zeros(shapes[spec.name], spec.dtype) for spec in self.model.inputs
            }
            if binding.runner.outage:
                self._scheduler.report_outage(self.queue, binding, binding.runner.outage, feed)

    def _stop_admitted(self, cancel: bool) -> None:
        self.submit_window.remove_bound()
        if cancel:
            self._scheduler.cancel(self.queue, running=False)

    def _holds_a_futures_lock(self) -> bool:
        replies = [request.reply for request in list(self.admission.in_flight)]
        return any(reply and reply.locked_by_this_thread() for reply in replies)

    @holds_request  # a second signal must not wait on the same event, whose lock this may hold
    def _wait_until_closed(self, timeout: float | None) -> None:
        self._drain(timeout)
        for reference in self.maps.valuerefs():
            if iterator := reference():
                iterator.stop_reader()
        join(self._ending_threads, _STOP_TIMEOUT_S)
        host_pools.restore_this_thread()

    def _drain(self, timeout: float | None) -> None:
        """Wait for every request to finish, and cancel those that are left after `timeout`."""
        if not self.admission.drained.wait(timeout):
            self._scheduler.cancel(self.queue, running=True)
            self.admission.drained.wait(_STOP_TIMEOUT_S)

    def _unregister(self) -> None:
        self.stats.stop_clock()
        self._ending_threads += self.runtime.unregister(self.spec)


def _quantise(spec: EngineSpec, resolved: ResolvedModel, plan: Plan) -> tuple[Model, Plan]:
    """Return the I8 form of a float model, and the plan with its cuts moved to the new graph."""
    from evo.graph.split import remap_cuts
    from evo.precision.convert import quantise_for_engine

    # Other devices round every tensor that the file quantises, as onnxruntime does.
    only_cpu = [device.name for device in plan.devices] == ["CPU"]
    backend = plan.devices[0].backend if only_cpu else "onnxruntime"
    model = quantise_for_engine(spec, resolved, spec.calibration, plan.cpu_threads, backend)
    if plan.split_at:
        graphs = resolved.model.load_graph().graph, model.load_graph().graph
        plan = replace(plan, split_at=remap_cuts(*graphs, plan.split_at))
    return replace(model, image_input=resolved.model.image_input), plan

"""Takes a request through preprocessing, the scheduler and postprocessing.

There are two routes: `run` does it all on the caller's thread, and `start` does it on workers.
Either way a request is admitted in `_admit`, and finishes in `_finish`.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from time import perf_counter

from evo.engine.result import Result, Timing, create_quickly
from evo.errors import EngineClosedError
from evo.models.processors import Input, Prepared, Processors, as_encoded_image, size_in_bytes
from evo.scheduling.admission import Admission
from evo.scheduling.bindings import DeviceBinding, EngineQueue, Request
from evo.scheduling.reentrancy import holds_request, holds_room
from evo.scheduling.reply import FutureReply, Reply
from evo.scheduling.scheduler import Scheduler
from evo.scheduling.window import Window

Staging = Callable[[Input], Input | Prepared]
"""What is done to an input on the caller's thread, before a worker takes it over."""


class Executor:
    """Runs one engine's requests."""

    def __init__(
        self, processors: Processors, admission: Admission, scheduler: Scheduler, queue: EngineQueue
    ) -> None:
        self.processors = processors
        self._admission = admission
        self._scheduler = scheduler
        self._queue = queue
        # Through the watchdog, since the garbage collector cancels the futures of an abandoned
        # map, and may do so on a thread that holds the scheduler's lock.
        self.on_cancel = partial(
            scheduler.watchdog.post, partial(scheduler.remove_cancelled, queue)
        )
        cpus = [binding for binding in queue.bindings if binding.name == "CPU"]
        self._cpu = cpus[0] if cpus and not queue.is_split else None
        # A worker that kept its frame up to the call would leave none waiting to form a batch.
        self._may_keep_frames = len(cpus) == len(queue.bindings) and not cpus[0].batch_runner

    @holds_request
    def run(self, x: Input, raw_on: DeviceBinding | None = None) -> Result:
        """Run a frame on this thread, with no hand-off and no copy of `x`.

        `raw_on` picks the device, and leaves out postprocessing.
        """
        request = Request(self._queue)
        request.received_at, request.pinned = perf_counter(), raw_on
        try:
            self._admit(request)
            request.input = self.processors.prepare(x)
            request.feed = request.input.feed
            request.preprocess_seconds = perf_counter() - request.received_at
            self._scheduler.run(request)
            result = self._make_result(request, postprocess=raw_on is None)
            self._finish(request, result)
            return result
        except BaseException as error:  # not `finally`, which Ctrl-C could cut short
            self._finish(request, error)
            raise

    @holds_room
    def submit(self, x: Input, window: Window | None) -> Future[Result]:
        """Wait for room in the window, if there is one, then stage a frame and start it."""
        future = FutureReply(self.on_cancel)
        request = self.new_request(future, window)
        request.frees_room = True
        try:
            if window:
                window.wait_for_room(request)
            self.stage(request, x, self.processors.detach)
            self.start(request)
            return future
        except BaseException:
            if window:
                window.release(request)
            raise

    def new_request(self, reply: Reply, window: Window | None, index: int | None = None) -> Request:
        """Create a request for `stage` and `start`. An `index` marks it as part of a map."""
        return Request(self._queue, reply, window, index)

    def stage(self, request: Request, x: Input, how: Staging) -> None:
        """Give a request its input. If that is bad, the error is kept for its reply."""
        request.received_at = perf_counter()
        try:
            request.input = how(x)
        except Exception as error:
            request.error = error
        request.preprocess_seconds = perf_counter() - request.received_at

    @holds_request
    def start(self, request: Request) -> None:
        """Hand a staged request to the workers."""
        try:
            self._admit(request)
            if request.error:
                self._finish(request, request.error)
                return
            _record_size(request, request.input)
            saturated = self._every_core_has_a_stream()
            has_user_callbacks = request.index is None and not request.has_own_callbacks
            calls_user_code = has_user_callbacks or self.processors.calls_user_code
            request.on_end = self._complete
            request.completes_in_place = saturated and not calls_user_code
            if isinstance(request.input, Prepared):
                request.feed = request.input.feed
                self._schedule(request, inline=False)
            else:
                self._queue_preprocessing(request, inline=saturated and self._may_keep_frames)
        except BaseException as error:  # the engine is closed, or Ctrl-C
            self._finish(request, error)
            raise

    def borrow(self, x: Input) -> Input | Prepared:
        """Stage an input that nobody will overwrite. Tensors need no preprocessing thread."""
        if self._may_keep_frames and self._every_core_has_a_stream():
            return x
        return self.processors.prepare(x) if self.processors.is_tensors(x) else x

    def _every_core_has_a_stream(self) -> bool:
        """If so, no stage can overlap another, and handing a frame to another thread only costs."""
        return self._cpu is not None and len(self._cpu.widths) >= self._scheduler.per_core_pool.size

    def _schedule(self, request: Request, inline: bool) -> None:
        """Queue a request that has its tensors or its error, and have `_complete` called after."""
        self._scheduler.submit(request, inline)

    def _queue_preprocessing(self, request: Request, inline: bool) -> None:
        pool = self._scheduler.per_core_pool if inline else self._scheduler.preprocess_pool
        pool.add(self._queue, partial(self._preprocess, request, inline))

    def _reserve_pixels(self, request: Request, inline: bool) -> bool:
        """Read an encoded image, and take room to decode it.

        If there is none, return False. The request is queued again once it has been given some.
        """
        if request.is_encoded or not request.window:  # the first has had its wait
            return True
        if not (image := as_encoded_image(request.input)):
            return True
        request.input, request.is_encoded = image, True
        resume = partial(self._queue_preprocessing, request, inline)
        on_room = partial(self._scheduler.watchdog.post, resume)
        size = self.processors.decoded_bytes(image)
        return request.window.decoded.reserve(request, on_room, size)

    @holds_request
    def _preprocess(self, request: Request, inline: bool) -> None:
        """Preprocess on a pool's thread, and queue the request.

        One that fails is queued too, with its error, so that its done-callbacks run on a worker
        and cannot block one of the pool's few threads.
        """
        try:
            if not (request.cancelled or self._queue.cancelling):
                started = perf_counter()
                if not self._reserve_pixels(request, inline):
                    return
                request.input = self.processors.prepare(request.input)
                request.feed = request.input.feed
                request.preprocess_seconds += perf_counter() - started
                _record_size(request, request.input)
        except BaseException as error:
            request.error = error
        try:
            if request.status is None:  # Ctrl-C in `start` finishes it
                self._schedule(request, inline)
        except BaseException as error:
            self._finish(request, error)

    @holds_request
    def _complete(self, request: Request) -> None:
        """Postprocess on a worker, once the scheduler has ended the request."""
        outcome: Result | BaseException
        try:
            outcome = self._make_result(request)
            if request.index is not None:  # a map holds the outputs until they are read
                _record_size(request, request.input, outcome.outputs)
        except (StopIteration, CancelledError, asyncio.CancelledError) as error:
            # A future cannot carry these: its reader would hang, or take it for cancelled.
            outcome = RuntimeError(f"postprocess raised {type(error).__name__}")
            outcome.__cause__ = error
        except BaseException as error:
            outcome = error
        self._finish(request, outcome)

    def _make_result(self, request: Request, postprocess: bool = True) -> Result:
        """Postprocess a request that the scheduler has ended, or raise its error."""
        if request.error:
            raise request.error
        outputs, binding = request.outputs, request.answered_by
        assert outputs is not None and binding is not None
        for name in self.processors.echoed_inputs:  # or it would still be the caller's own array
            outputs[name] = outputs[name].copy()
        outputs = self.processors.drop_filler(outputs, request.input)
        started = perf_counter()
        value = self.processors.value(outputs, request.input) if postprocess else None
        preprocess, inference = request.preprocess_seconds, request.inference_seconds
        timing = create_quickly(
            Timing,
            queued=max(0.0, started - request.received_at - preprocess - inference),
            preprocess=preprocess,
            inference=inference,
            postprocess=perf_counter() - started,
            modelled=request.modelled_seconds,
        )
        device, simulated = binding.name, binding.simulated
        if self._queue.is_split:
            device = ",".join(binding.name for binding in self._queue.bindings)
            simulated = any(binding.simulated for binding in self._queue.bindings)
        return create_quickly(
            Result,
            outputs=outputs,
            value=value,
            device=device,
            simulated=simulated,
            index=request.index,
            timing=timing,
            error=None,
            backend=request.backend,
        )

    def _admit(self, request: Request) -> None:
        self._admission.admit(request)
        request.admitted = True
        self._queue.observer.request_admitted(request)

    def _finish(self, request: Request, outcome: Result | BaseException) -> None:
        """Count a request, tell its caller and let go of it. After Ctrl-C this may run twice.

        In this order, the stats never lag behind a result, and `close` returns only when every
        future is done.
        """
        reply = request.reply
        was_closed = outcome is request.error and isinstance(outcome, EngineClosedError)
        try:
            if request.admitted:
                if request.status is None and (was_closed or (reply and not reply.start())):
                    request.status = "cancelled"
                elif request.status is None:
                    request.status = "completed" if isinstance(outcome, Result) else "failed"
                self._queue.observer.request_finished(request)
        finally:
            try:
                if request.window and request.is_encoded:
                    request.window.decoded.release(request)  # a callback may wait for a later frame
                if reply and request.admitted:
                    reply.publish(outcome, cancel=was_closed)
            finally:
                request.input = request.outputs = request.error = None
                if request.window and request.frees_room:
                    request.window.release(request)
                self._admission.release(request)


def _record_size(request: Request, *held: object) -> None:
    """Tell the request's window how many bytes it holds, unless it is still only a file."""
    size = sum(map(size_in_bytes, held))
    if size and request.window:
        request.window.resize(request, size)

"""Runs a frame as several passes: one over the whole picture, and one for each tile.

The frame's own request is admitted and finished as any other, but only its passes reach the
scheduler. They share its reply, so cancelling it cancels them, and they take turns in the order of
their frames, a few more at a time than there are streams. Every pass goes through the scheduler,
even one that is not to run, so it ends once and on a worker. The last to end finishes the frame.
Nothing waits for a pass but the caller of `infer`.
"""

import itertools
import queue
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter

from evo.engine.executor import Executor
from evo.engine.result import Result, Timing
from evo.engine.tiles.cutting import Area, cut_tiles
from evo.engine.tiles.merging import merge_passes
from evo.frames.frame import Frame
from evo.models.processors import Input, Prepared, Processors
from evo.models.resolve import ResolvedModel
from evo.scheduling.admission import Admission
from evo.scheduling.bindings import DeviceBinding, EngineQueue, Request
from evo.scheduling.reentrancy import holds_request
from evo.scheduling.reply import Reply
from evo.scheduling.scheduler import Scheduler
from evo.scheduling.window import Room
from evo.tasks.boxes import require_boxes


class FullSizeProcessors(Processors):
    """Keeps all of a picture's pixels, which are otherwise shrunk as early as they can be."""

    def __init__(self, resolved: ResolvedModel) -> None:
        require_boxes("Tiles", resolved.postprocess)
        resolved.require_recipe()
        super().__init__(resolved)
        self._max_reduction, self._reads_pixels = None, True


def tile_of_each_size(frame: Frame, size: int) -> list[Frame]:
    areas = cut_tiles(frame.width, frame.height, size)
    by_size = {(x2 - x1, y2 - y1): (x1, y1, x2, y2) for x1, y1, x2, y2 in areas}
    return [frame.crop(area) for area in by_size.values()]


@dataclass(slots=True)
class _Passes(Prepared):
    """A frame's input while its passes run. The first is the whole picture's."""

    areas: list[Area] = field(default_factory=list)
    began_at: float = 0.0  # when the first had its turn
    results: dict[int, Result] = field(default_factory=dict)
    errors: list[BaseException] = field(default_factory=list)
    ended: Iterator[int] = field(default_factory=partial(itertools.count, 1))  # `next` is atomic


class TiledExecutor(Executor):
    """Runs one engine's requests, and cuts each picture that is larger than `size` into tiles.

    `passes_at_once` bounds the passes that hold an input tensor, over all frames.
    """

    def __init__(
        self,
        processors: Processors,
        admission: Admission,
        scheduler: Scheduler,
        queue: EngineQueue,
        size: int,
        passes_at_once: int,
    ) -> None:
        super().__init__(processors, admission, scheduler, queue)
        self._size, self._turns = size, Room(passes_at_once, passes_at_once)

    @holds_request
    def run(self, x: Input, raw_on: DeviceBinding | None = None) -> Result:
        """Run a picture on the workers, where Ctrl-C cannot lose a pass, and wait for it."""
        if self.processors.is_tensors(x):
            return super().run(x, raw_on)
        reply = _WaitedReply(self)
        request = self.new_request(reply, None)
        self.stage(request, x, lambda x: x)
        try:
            self.start(request)
            outcome = reply.outcomes.get()
        except BaseException as error:
            if not reply.cancel() and isinstance(passes := request.input, _Passes):
                passes.errors.append(error)
            raise
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _schedule(self, request: Request, inline: bool) -> None:
        whole, tiles = request.input, []
        if isinstance(whole, Prepared) and whole.frame and not request.error:
            try:
                tiles = cut_tiles(whole.frame.width, whole.frame.height, self._size)
            except Exception as error:
                request.error = error
        if not tiles:
            super()._schedule(request, inline)
            return
        areas = [(0, 0, whole.frame.width, whole.frame.height), *tiles]
        request.input = passes = _Passes(whole.feed, whole.frame, whole.placement, areas=areas)
        request.feed = {}
        for position in range(len(areas)):
            part = Request(self._queue, request.reply, is_pass=True)
            part.on_end = partial(self._end_pass, request, passes, position)
            start = partial(self._start_pass, passes, position, part)
            queue_pass = partial(self._scheduler.preprocess_pool.add, self._queue, start)
            if self._turns.reserve(part, partial(self._scheduler.watchdog.post, queue_pass)):
                queue_pass()

    @holds_request
    def _start_pass(self, passes: _Passes, position: int, part: Request) -> None:
        """Preprocess a tile on a pool's thread, and queue it."""
        part.received_at = perf_counter()
        passes.began_at = passes.began_at or part.received_at
        try:
            if passes.errors:
                part.error = passes.errors[0]
            elif not (part.cancelled or self._queue.cancels(part)):
                assert passes.frame
                crop = passes.frame.crop(passes.areas[position]) if position else None
                part.input = self.processors.prepare(crop) if crop else passes
                part.feed = part.input.feed
                part.preprocess_seconds = perf_counter() - part.received_at
        except BaseException as error:
            part.error = error
        try:
            self._scheduler.submit(part, inline=False)
        except BaseException as error:
            part.error = error
            part.call_on_end()

    @holds_request
    def _end_pass(self, request: Request, passes: _Passes, position: int, part: Request) -> None:
        """Postprocess a pass on a worker and, if it is the last, finish its frame."""
        self._turns.release(part)  # first, since a user's postprocess may wait for another frame
        try:
            result = super()._make_result(part)
            passes.results[position] = replace(result, outputs={}) if position else result
        except BaseException as error:
            passes.errors.append(error)
        part.input = part.outputs = part.error = None
        if next(passes.ended) == len(passes.areas):
            request.error = passes.errors[0] if passes.errors else None
            passes.errors.clear()  # whose tracebacks refer to the frame
            self._complete(request)

    def _make_result(self, request: Request, postprocess: bool = True) -> Result:
        passes = request.input
        if request.error or not isinstance(passes, _Passes):
            return super()._make_result(request, postprocess)
        started = perf_counter()
        results = [passes.results[position] for position in range(len(passes.areas))]
        value = merge_passes([result.value for result in results], passes.areas)
        # The passes overlap, so their own times would add up to more than the frame took.
        prepared_at = request.received_at + request.preprocess_seconds
        modelled = [result.timing.modelled for result in results if result.timing.modelled]
        timing = Timing(
            queued=max(passes.began_at - prepared_at, 0),
            preprocess=request.preprocess_seconds,
            inference=started - passes.began_at,
            postprocess=perf_counter() - started,
            modelled=sum(modelled) if modelled else None,
        )
        ran_on = sorted({(result.device or "", result.backend or "") for result in results})
        return replace(
            results[0],
            value=value,
            device=",".join(device for device, _ in ran_on),
            backend=",".join(backend for _, backend in ran_on),
            simulated=any(result.simulated for result in results),
            index=request.index,
            timing=timing,
        )


class _WaitedReply(Reply):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor.on_cancel)
        self.outcomes = queue.SimpleQueue[Result | BaseException]()

    def _deliver(self, outcome: object) -> None:
        assert isinstance(outcome, Result | BaseException)
        self.outcomes.put(outcome)

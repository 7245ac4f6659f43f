"""The engine that Evo's own commands, cameras and server work with."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import TypeVar

from evo.engine.engine import Engine
from evo.engine.runtime import Runtime
from evo.engine.spec import EngineSpec
from evo.models.model import Model
from evo.models.processors import Prepared, Processors
from evo.models.resolve import ResolvedModel
from evo.scheduling.bindings import DeviceBinding, Observer
from evo.scheduling.reply import FutureReply

T = TypeVar("T")


class HostedEngine(Engine):
    """An engine that is opened from a spec, and tells its host how it was made and how it fares.

    Pass `model` if the spec has been resolved already.
    """

    def __init__(
        self, spec: EngineSpec, runtime: Runtime, model: ResolvedModel | None = None
    ) -> None:
        self._open(spec, runtime, model)

    @property
    def spec(self) -> EngineSpec:
        """Its settings, with the devices stated."""
        return self._core.spec

    @property
    def resolved(self) -> ResolvedModel:
        """Its model as the user gave it, with the recipe and the task."""
        return self._core.resolved

    @property
    def model(self) -> Model:
        """Its model as it runs, which under I8 may be a quantised copy."""
        return self._core.model

    @property
    def processors(self) -> Processors:
        """What it does to a frame before and after its device."""
        return self._core.processors

    @property
    def devices(self) -> Sequence[DeviceBinding]:
        """Its devices, with what it has seen of their health."""
        return self._core.bindings

    @property
    def max_pending(self) -> int:
        """How many frames one caller may have under way."""
        return self._core.max_pending

    @property
    def is_closed(self) -> bool:
        return self._core.admission.closed

    @property
    def is_ready(self) -> bool:
        """Whether a frame would find a device that works."""
        return not self._core.queue.is_failing

    def count_queued(self) -> int:
        """Return how many frames are waiting for a device."""
        queue = self._core.queue
        return len(queue.queue) + sum(not retry.is_probe for retry in list(queue.retry_queue))

    def add_observer(self, observer: Observer) -> None:
        """Tell an observer what the engine does from now on."""
        self._core.add_observer(observer)

    def observed_by(self, observer: Observer) -> AbstractContextManager[None]:
        """Tell an observer what the engine does, for as long as the block lasts."""
        return self._core.observed_by(observer)

    def new_reply(self) -> FutureReply:
        """Return a future for `run_into`. It can be cancelled, and given callbacks, at once."""
        return FutureReply(self._core.executor.on_cancel)

    async def run_into(self, reply: FutureReply, x: bytes | Prepared, done: Future[T]) -> T:
        """Run a frame that nobody else holds, and keep its room until `done` has its value.

        The reply's callbacks must be Evo's own, since they may run on a stream's worker.
        """
        executor, window = self._core.executor, self._core.window_of_running_loop()
        request = executor.new_request(reply, window)
        request.has_own_callbacks = True
        executor.stage(request, b"", lambda _: x)
        try:
            await window.await_room(request)
            executor.start(request)
            return await asyncio.wrap_future(done)
        finally:
            window.release(request)

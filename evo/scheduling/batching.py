"""Decides which waiting requests share a call. The scheduler's lock is held.

A batch forms only as a stream falls free, from the requests that are waiting then. The request
whose turn it is leads, and others ride with it. A ride costs an engine no turn, so engines get
their calls in the same order as without batches.

Each request of a batch has an Attempt of its own, with its own engine's deadline. One of these
holds the stream's units, and the others hold none. If any is not abandoned, the holder is not.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from evo._util.tensors import Tensors
from evo.backends.protocols import BatchCall, BatchRunner, Call
from evo.scheduling import dispatch
from evo.scheduling.bindings import Attempt, DeviceBinding, EngineQueue, Request

Member = tuple[Request, DeviceBinding]
"""A request of a batch, and its own engine's binding to the batch's device."""


@dataclass(eq=False, slots=True)
class Batch(Call):
    """One call for several requests. It is the `call` of each one's attempt."""

    call: BatchCall
    attempts: list[Attempt] = field(default_factory=list)
    outputs: Sequence[Tensors] = ()  # for each attempt, after `run`
    modelled: float | None = None
    backend: str = ""

    def run(self) -> Tensors:
        """Make the call, and keep each frame's outputs in `outputs`."""
        self.outputs = self.call.run()
        self.modelled, self.backend = self.call.modelled, self.call.backend
        return {}

    def take_results(self) -> tuple[list[Attempt], Sequence[Tensors]]:
        """Return the attempts and their outputs, and let go of both.

        Each attempt refers to the batch, and that cycle would keep the frames in memory.
        """
        results = self.attempts, self.outputs
        self.attempts, self.outputs = [], ()
        return results

    def stop(self) -> None:
        """Stop the call if every attempt is abandoned. If not, let one that is not hold the stream.

        So the call goes on for the other frames, and is not taken for one that is stuck.
        """
        heir = next((attempt for attempt in self.attempts if not attempt.abandoned_at), None)
        if heir is None:
            self.call.stop()
            return
        heir.units = max(attempt.units for attempt in self.attempts)
        for attempt in self.attempts:
            if attempt is not heir:
                attempt.units = 0


def take_riders(
    leader: Request, binding: DeviceBinding, engines: Iterable[EngineQueue]
) -> list[Member]:
    """Remove from these engines' queues the requests that are to share the leader's call.

    The engines give one request each in turn. The batch stays within the limit of every engine
    that has a request in it.
    """
    runner, limit = binding.batch_runner, binding.max_batch
    if runner is None or leader.runs_alone or leader.pinned:
        return []
    key = runner.key(leader.feed)
    if key is None:
        return []
    sources = [
        (own, _requests_like(key, runner, engine, own))
        for engine in engines
        for own in engine.bindings
        if own.batch_runner is runner and own.device is binding.device and not own.set_aside
    ]
    riders: list[Member] = []
    while sources and len(riders) + 1 < limit:
        own, requests = sources.pop(0)
        size = len(riders) + 2
        request = next(requests, None) if size <= own.max_batch else None
        if request and _gains_by_riding(request.engine, own, size):
            request.engine.queue.remove(request)
            riders.append((request, own))
            limit = min(limit, own.max_batch)
            sources.append((own, requests))
    return riders


def create_batch(members: Sequence[Member], units: int, now: float) -> Batch:
    """Create the call and its attempts, which share the stream's time equally."""
    first = members[0][1]
    assert first.batch_runner
    feeds = [request.feed for request, _ in members]
    shortest_timeout = min(request.engine.timeout for request, _ in members)
    batch = Batch(first.batch_runner.call(feeds, units, shortest_timeout))
    share = units / first.device.units / len(members)
    held_units = itertools.chain([units], itertools.repeat(0))
    for (request, binding), held in zip(members, held_units, strict=False):
        deadline = math.inf if binding.runner.self_timed else now + request.engine.timeout
        attempt = Attempt(request, binding, batch, held, share, now, deadline, inline=False)
        attempt.batch_size = len(members)
        batch.attempts.append(attempt)
    return batch


def _requests_like(
    key: object, runner: BatchRunner, engine: EngineQueue, binding: DeviceBinding
) -> Iterator[Request]:
    """Yield an engine's oldest requests that have this key, however the queue changes meanwhile.

    It looks only a few batches deep, so that a call's cost does not grow with the queue.
    """
    for request in list(itertools.islice(engine.queue, 4 * binding.max_batch)):
        if runner.key(request.feed) == key:
            yield request


def _gains_by_riding(engine: EngineQueue, binding: DeviceBinding, size: int) -> bool:
    """Whether the engine's policy lets one of its frames make a batch of this size here.

    earliest-finish does not, if its other devices would finish all that is waiting sooner.
    """
    if engine.policy != "earliest-finish" or len(engine.bindings) == 1:
        return True
    if binding.service_time is None:
        return False
    now = perf_counter()
    here = dispatch.Outlook(binding.service_time * size, [0.0])
    outlooks = [
        here if other is binding else other.outlook(bool(other.free_width()), now)
        for other in engine.bindings
    ]
    choice = dispatch.earliest_finish(outlooks, len(engine.queue))
    return choice is not None and engine.bindings[choice[1]] is binding

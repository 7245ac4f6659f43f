"""Requests, devices, engines' queues and the bindings between them, which all refer to each other.

The scheduler's lock guards them all, except a request that one thread owns.
"""

import math
import queue
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from evo._util.tensors import Tensors
from evo._util.text import labelled
from evo.backends.protocols import BatchRunner, Call, Runner
from evo.scheduling.dispatch import Outlook
from evo.scheduling.reply import Reply
from evo.scheduling.stream_layout import stream_widths
from evo.scheduling.window import Window

Status = Literal["completed", "failed", "cancelled"]


@dataclass(eq=False, slots=True)
class Request:
    """One frame. One thread owns it at a time, and the scheduler's lock does while it is queued."""

    engine: "EngineQueue"

    # Set by the executor.
    reply: Reply | None = None  # None on the caller's thread
    window: Window | None = None  # the bound that it counts against
    index: int | None = None  # within its map
    has_own_callbacks: bool = False  # only Evo adds done-callbacks to its future
    frees_room: bool = False  # whether finishing frees its room, or only being read does
    input: Any = None  # as far as preprocessing has got with it
    is_pass: bool = False  # one of a tiled frame's, which share its reply
    is_encoded: bool = False  # whether it came as a file, and has asked for room to be decoded
    received_at: float = 0.0
    preprocess_seconds: float = 0.0
    admitted: bool = False
    status: Status | None = None  # once it has finished

    # How the scheduler says that it has ended: by waking a caller, or by a call on a worker.
    waiter: "queue.SimpleQueue[None] | None" = None
    on_end: Callable[["Request"], None] | None = None
    completes_in_place: bool = False  # the CPU's worker calls `on_end` before its next call

    # Set by the scheduler. When it has ended, there are `outputs` or an `error`.
    feed: Tensors = field(default_factory=dict)
    pinned: "DeviceBinding | None" = None  # the only device that may run it next
    is_probe: bool = False
    runs_alone: bool = False  # since a batch that held it has failed
    failures: dict["DeviceBinding", str] = field(default_factory=dict)
    queued_at: float = 0.0
    outputs: Tensors | None = None
    error: BaseException | None = None
    answered_by: "DeviceBinding | None" = None
    backend: str = ""  # that answered it, or each that did for a split model
    inference_seconds: float = 0.0
    modelled_seconds: float | None = None

    @property
    def cancelled(self) -> bool:
        """Whether its reply was cancelled before a device started it."""
        return self.reply is not None and self.reply.cancel_requested

    def may_use(self, binding: "DeviceBinding") -> bool:
        if self.is_probe:
            return binding is self.pinned
        usable = not binding.set_aside and binding not in self.failures
        return usable and self.pinned in (None, binding)

    def call_on_end(self) -> None:
        """Call `on_end`, only once however often this is asked."""
        on_end, self.on_end = self.on_end, None
        if on_end:
            on_end(self)


@dataclass(eq=False)
class Device:
    """A device's execution units and who is using them, shared by all engines."""

    units: int
    running: set["Attempt"] = field(default_factory=set)
    waiting: set["EngineQueue"] = field(default_factory=set)  # that have a request for it
    lent: int = 0  # the units that no frame may have for now; see lending.py

    def is_full(self) -> bool:
        return sum([attempt.units for attempt in self.running]) >= self.units - self.lent


class DeviceBinding:
    """One engine's streams on one device, and what it has seen of the device's speed and health.

    Health is kept here so that one engine's short timeout takes no device from another.
    """

    def __init__(
        self, name: str, device: Device, runner: Runner, mode: str, streams: int, simulated: bool
    ) -> None:
        self.name = name
        self.device = device
        self.runner = runner
        self.simulated = simulated
        self.backend = ""  # the usual one
        self._mode = mode
        self._streams = streams
        self.update_widths()

        # Bindings that have the same batch runner may share a call.
        self.batch_runner: BatchRunner | None = None
        self.max_batch = 1
        self.has_failed_a_batch = False

        self.failing = False  # from a failure until its next answer
        self.set_aside = False
        self.probe_feed: Tensors = {}  # of the usual size, or else like a frame that failed
        self.probe_at = math.inf
        self.probe_delay = 0.0
        self.probing = False
        self.service_time: float | None = None  # a moving average of the seconds for a frame
        self.measured_at = -math.inf

    def __str__(self) -> str:
        return labelled(self.name, self.simulated)

    def update_widths(self) -> None:
        """Divide the device's units into this engine's streams."""
        units = self.device.units - self.device.lent
        self.widths = stream_widths(self._mode, max(1, units), self._streams)

    def free_width(self) -> int:
        """Return the width of a stream that could start now, or 0 if none could."""
        spare_units = self.device.units - self.device.lent
        if not self.device.running:
            return self.widths[0] if spare_units else 0
        idle_widths = list(self.widths)
        for attempt in self.device.running:
            spare_units -= attempt.units
            if attempt.binding is self and attempt.units and idle_widths:
                # The stream may date from before a change of budget, and have another width.
                idle_widths.remove(
                    attempt.units if attempt.units in idle_widths else idle_widths[0]
                )
        return next((width for width in idle_widths if width <= spare_units), 0)

    def outlook(self, is_free: bool, now: float) -> Outlook | None:
        """Predict when a frame would be done here, after the other engines have had their turns."""
        if self.set_aside or self.service_time is None:
            return None
        if is_free:
            return Outlook(self.service_time, [0.0])
        # A call that is overdue is expected to take as long again as it is late.
        waits = sorted(
            abs(attempt.expected_end(self.service_time) - now) + 1e-9
            for attempt in self.device.running
            if attempt.units
        )
        turns = max(1, len(self.device.waiting))
        return Outlook(self.service_time * turns, waits[: len(self.widths)])

    def measure(self, seconds: float, now: float, reset: bool = False) -> None:
        """Add a call's time to the moving average, or with `reset` start again from it."""
        if reset or not self.service_time:
            self.service_time = seconds
        else:
            self.service_time = 0.7 * self.service_time + 0.3 * seconds
        self.measured_at = now


class EngineQueue:
    """One engine's requests, and the devices that they may use.

    If the engine `is_split`, each request goes through all its bindings in order.
    """

    def __init__(
        self,
        bindings: Sequence[DeviceBinding],
        policy: str,
        timeout: float,
        is_split: bool,
        observer: "Observer",
    ) -> None:
        self.bindings = bindings
        self.devices = tuple(binding.device for binding in bindings)
        self.policy = policy
        self.timeout = timeout
        self.is_split = is_split
        self.observer = observer
        self.live: dict[Request, None] = {}  # every request that has not ended, wherever it is
        self.queue = deque[Request]()
        self.retry_queue: list[Request] = []  # also probes, and a split model's later groups
        self.cancelling = False  # whether frames that no device has started are cancelled
        self.cancelling_all = False  # whether the others are too

    def cancels(self, request: Request) -> bool:
        """Whether a request that waits, or that arrives now, is cancelled as its engine closes."""
        if not self.cancelling or self.cancelling_all:
            return self.cancelling
        is_started_pass = request.is_pass and request.reply and request.reply.has_started
        return not (request.answered_by or is_started_pass)

    @property
    def is_failing(self) -> bool:
        """Whether a frame would find no device that works."""
        return (any if self.is_split else all)(binding.failing for binding in self.bindings)

    def attempts(self) -> list["Attempt"]:
        return [
            attempt
            for binding in self.bindings
            for attempt in binding.device.running
            if attempt.binding is binding
        ]

    def waits_for(self, binding: DeviceBinding, probes: bool = True) -> bool:
        """Whether any queued request may use this binding."""
        if self.queue and self.queue[0].pinned in (None, binding):  # the others are like the first
            return True
        return bool(self.retry_queue) and any(
            request.may_use(binding) and (probes or not request.is_probe)
            for request in self.retry_queue
        )


@dataclass(eq=False, slots=True)
class Attempt:
    """One request on one device. It holds a stream from `started` until its call returns.

    The attempts of a batch share one stream, as batching.py describes.
    """

    request: Request
    binding: DeviceBinding
    call: Call
    units: int
    share: float  # of the device
    started: float
    deadline: float
    inline: bool  # whether the thread that queued the request makes the call
    called_at: float | None = None  # plus the time spent preparing
    paused_at: float | None = None  # while it is preparing, which is not timed
    abandoned_at: float | None = None
    succeeded: bool = False
    batch_size: int = 1  # how many frames its call takes

    @property
    def backend(self) -> str:
        """What made the call, once it has returned."""
        return self.call.backend or self.binding.backend

    def expected_end(self, default_service_time: float) -> float:
        """Predict when its call returns, from its engine's seconds for a frame if it has any."""
        return self.started + (self.binding.service_time or default_service_time) * self.batch_size


class Observer:
    """The one hook through which statistics and traces learn what an engine does.

    Override the events of interest. They come from any thread, so be quick and never block.
    """

    def request_admitted(self, request: Request) -> None:
        """The engine has accepted a frame."""

    def request_finished(self, request: Request) -> None:
        """The request has its `status`, and its caller is about to be told."""

    def call_ended(self, attempt: Attempt, now: float) -> None:
        """A call has given its stream back. The scheduler's lock is held."""

    def device_failed(self, binding: DeviceBinding) -> None:
        """A device has failed or timed out. The scheduler's lock is held."""

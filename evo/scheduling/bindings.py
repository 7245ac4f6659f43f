"""Devices, engines' queues, and the bindings between them. The scheduler's lock guards them all."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from evo._util.tensors import Tensors
from evo._util.text import labelled
from evo.backends.protocols import BatchRunner, Call, Runner
from evo.scheduling.dispatch import Outlook
from evo.scheduling.observer import Observer
from evo.scheduling.request import Request
from evo.scheduling.stream_layout import stream_widths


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
        observer: Observer,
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
        self.cancelling = False  # whether requests that arrive are cancelled at once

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

"""What the scheduler keeps track of. All of it is guarded by the scheduler's lock.

A Client is an engine. It reaches each of its Devices by a Lane, and queues Jobs, which are its
frames. An Attempt is one job running on one lane.
"""

import math
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import attrgetter
from time import perf_counter
from typing import Any, TypeVar

from evo._util.tensors import Tensors
from evo.backends.protocols import Call, Runner
from evo.scheduling.dispatch import Outlook
from evo.scheduling.stats import DeviceStats, Histogram
from evo.scheduling.stream_layout import stream_widths

T = TypeVar("T")
Span = tuple["Lane", float, float]  # from and until when a stream was held


class _Condition(threading.Condition):
    """Its parent takes the lock in Python, where Ctrl-C can strike and leave it held for good."""

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))


class Promise(Future[T]):
    """A future that can be cancelled until it is first claimed."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()
        self._claimed = False

    def claim(self) -> bool:
        """Whether the work should go ahead. Only whoever holds the frame may ask."""
        if not self._claimed:
            self._claimed = True
            self.set_running_or_notify_cancel()
        return not self.cancelled()


@dataclass(eq=False)
class Device:
    """Occupancy, shared by all clients."""

    units: int
    running: set["Attempt"] = field(default_factory=set)


class Lane:
    """One client's streams on a device, and what it has seen of the device's speed and health.

    Health is kept here so that one engine's short timeout takes no device from another.
    """

    def __init__(
        self, name: str, device: Device, runner: Runner, mode: str, streams: int, simulated: bool
    ) -> None:
        self.name = name
        self.device = device
        self.runner = runner
        self.simulated = simulated
        self._mode, self._streams = mode, streams
        self.replan()

        self.set_aside = False
        self.probe_at = math.inf
        self.probe_delay = 0.0
        self.probing = False
        self.service: float | None = None  # recent seconds a frame
        self.measured_at = -math.inf

        self.frames = self.errors = 0
        self.busy = 0.0  # seconds of the whole device
        self.waiting, self.work, self.modelled = Histogram(), Histogram(), Histogram()

    def replan(self) -> None:
        self.widths = stream_widths(self._mode, self.device.units, self._streams)

    def vacancy(self) -> int:
        """The width of a stream that could start now, or else 0."""
        if not self.device.running:
            return self.widths[0]
        spare, idle = self.device.units, list(self.widths)
        for attempt in self.device.running:
            spare -= attempt.units
            if attempt.lane is self and idle:
                idle.remove(attempt.units if attempt.units in idle else idle[0])
        return next((width for width in idle if width <= spare), 0)

    def outlook(self, free: bool, now: float, rivals: int) -> Outlook | None:
        """When a frame would be done here, if `rivals` other clients take their turns too."""
        if self.set_aside or self.service is None:
            return None
        if free:
            return Outlook(self.service, [0.0])
        # A call that is overdue is expected to take as long again as it is late.
        waits = sorted(
            abs(attempt.started + (attempt.lane.service or self.service) - now) + 1e-9
            for attempt in self.device.running
        )
        return Outlook(self.service * (1 + rivals), waits[: len(self.widths)])

    def measure(self, seconds: float, now: float, probe: bool) -> None:
        self.service = seconds if probe or not self.service else 0.7 * self.service + 0.3 * seconds
        self.measured_at = now

    def stats(self, elapsed: float, now: float) -> DeviceStats:
        running = (each for each in self.device.running if each.lane is self)
        busy = self.busy + sum(each.share * (now - each.started) for each in running)
        return DeviceStats(
            self.simulated,
            self.set_aside,
            self.frames,
            self.errors,
            min(1.0, busy / elapsed),
            self.waiting.percentiles(),
            self.work.percentiles(),
            self.modelled.percentiles() if self.simulated else None,
        )


class Client:
    """The frames of a chained client go through all its lanes in order, not through one."""

    def __init__(
        self, lanes: Sequence[Lane], policy: str, timeout: float, chained: bool = False
    ) -> None:
        self.lanes = lanes
        self.chained = chained
        self.devices = tuple(lane.device for lane in lanes)
        self.policy = policy
        self.timeout = timeout
        self.live: dict[Job, None] = {}  # every frame that has not ended, wherever it is
        self.fresh = deque["Job"]()
        self.urgent: list[Job] = []  # jobs that not every lane may run
        self.blank: Tensors = {}  # a dummy frame to probe with
        self.spans: deque[Span] | None = None  # every attempt, while a trace is wanted
        self.refusing = False
        self.opened = perf_counter()
        self.closed: float | None = None

    def attempts(self) -> list["Attempt"]:
        return [each for lane in self.lanes for each in lane.device.running if each.lane is lane]


@dataclass(eq=False, slots=True)
class Job:
    """A frame's way through the devices. When it has ended, it has `outputs` or an `error`."""

    client: Client
    feed: Tensors
    promise: Promise[Any] | None = None
    then: Callable[["Job"], None] | None = None
    brief: bool = False  # whether `then` is quick, and runs no user's code
    probe: Lane | None = None
    waiter: "queue.SimpleQueue[None] | None" = None  # of a caller that sleeps until the end
    only: Lane | None = None  # the one lane that may run it next
    queued: float = field(default_factory=perf_counter)
    failures: dict[Lane, str] = field(default_factory=dict)
    error: BaseException | None = None
    outputs: Tensors | None = None
    lane: Lane | None = None  # the last that answered
    waited: float = 0.0
    worked: float = 0.0
    modelled: float | None = None

    @property
    def cancelled(self) -> bool:
        return self.promise is not None and self.promise.cancelled()

    def record(self, lane: Lane, started: float, now: float, modelled: float | None) -> None:
        """Count a call that succeeded, for both the frame and the lane."""
        waited, worked = started - self.queued, now - started
        self.queued, self.waited, self.worked = now, self.waited + waited, self.worked + worked
        lane.measure(worked, now, probe=False)
        lane.frames += 1
        lane.waiting.add(waited)
        lane.work.add(worked)
        if modelled is not None:
            self.modelled = (self.modelled or 0) + modelled
            lane.modelled.add(modelled)

    def report(self) -> None:
        """Call `then`, once however often this is asked."""
        then, self.then = self.then, None
        if then:
            then(self)

    def may_use(self, lane: Lane) -> bool:
        if self.probe:
            return lane is self.probe
        return self.only in (None, lane) and not lane.set_aside and lane not in self.failures


@dataclass(eq=False, slots=True)
class Attempt:
    job: Job
    lane: Lane
    call: Call
    units: int
    share: float  # of the device
    started: float
    deadline: float
    borrowed: bool  # runs on the thread of the job's caller
    begun: bool = False
    paused: float | None = None  # since when it has been preparing, which is not timed
    preparation: float = 0.0  # the seconds of its pauses that have ended
    abandoned: float | None = None  # since when; it holds its units until the call returns

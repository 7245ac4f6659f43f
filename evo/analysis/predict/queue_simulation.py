"""Simulates cameras, queues and devices in virtual time, with the scheduler's own policies."""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from evo.scheduling import dispatch
from evo.scheduling.dispatch import Outlook
from evo.scheduling.stats import Histogram

QueuedFrame = tuple[int, float]  # a frame: its camera, and when it was taken


class Device(NamedTuple):
    """How long a device's calls take."""

    streams: Sequence[Callable[[int], float]]  # each gives the seconds for a number of frames
    batch: int  # the most frames in a call

    @property
    def max_fps(self) -> float:
        """The frames a second with every stream busy and every batch full."""
        return sum(self.batch / seconds(self.batch) for seconds in self.streams)


class DevicePool:
    """Devices that share one queue of frames."""

    def __init__(self, devices: Sequence[Device], policy: str) -> None:
        streams = [[seconds(1) for seconds in device.streams] for device in devices]
        self.queue = deque[QueuedFrame]()
        self.frames = [0] * len(streams)
        self.busy = [0.0] * len(streams)  # seconds, over all of a device's streams
        self._devices = devices
        self._policy = policy
        self._idle = [list(reversed(range(len(times)))) for times in streams]
        self._free = [len(times) for times in streams]
        self._total_free = sum(self._free)
        self._cursor = 0
        self._free_at = [[0.0] * len(times) for times in streams]
        self._by_speed = sorted(range(len(streams)), key=lambda device: streams[device][0])
        self._outlooks = [
            Outlook(streams[device][0], self._free_at[device]) for device in self._by_speed
        ]

    def start(self, now: float, end: float) -> tuple[float, int, int, list[QueuedFrame]] | None:
        """Start a call if possible, and return (finish time, device, stream, frames).

        Frames that are already waiting join the call, up to the device's batch.
        """
        if not self.queue or not self._total_free:
            return None
        choice = self._choose(now)
        if choice is None:
            return None
        position, device = choice
        frames = [self.queue[position]]
        del self.queue[position]
        streams, batch = self._devices[device]
        while self.queue and len(frames) < batch and self._may_join(device, len(frames) + 1, now):
            frames.append(self.queue.popleft())
        stream = self._idle[device].pop()
        self._free[device] -= 1
        self._total_free -= 1
        self._free_at[device][stream] = done = now + streams[stream](len(frames))
        self.busy[device] += max(0, min(done, end) - now)
        return done, device, stream, frames

    def finish(self, device: int, stream: int, frames: int) -> None:
        """Free the stream of a finished call."""
        self._idle[device].append(stream)
        self._free[device] += 1
        self._total_free += 1
        self.frames[device] += frames

    def _may_join(self, device: int, size: int, now: float) -> bool:
        """Whether the policy lets a waiting frame make a batch of this size on a device.

        earliest-finish does not, if the other devices would finish all that is waiting sooner.
        """
        if self._policy != "earliest-finish" or len(self._devices) == 1:
            return True
        rank, outlooks = self._by_speed.index(device), list(self._outlooks)
        outlooks[rank] = Outlook(self._devices[device].streams[0](size), [now])
        choice = dispatch.earliest_finish(outlooks, len(self.queue), now)
        return choice is not None and choice[1] == rank

    def _choose(self, now: float) -> tuple[int, int] | None:
        """Return the queue position and the device that the policy picks, or None to wait."""
        if self._policy != "earliest-finish":
            device = dispatch.next_free(self._free, self._cursor)
            assert device is not None
            self._cursor = device + 1 if self._policy == "round-robin" else 0
            return 0, device
        # Only the fastest free device, and those faster still, can change the answer.
        rank = next(rank for rank, device in enumerate(self._by_speed) if self._free[device])
        service = self._outlooks[rank].service
        faster = [outlook for outlook in self._outlooks[:rank] if outlook.service < service]
        choice = dispatch.earliest_finish([*faster, self._outlooks[rank]], len(self.queue), now)
        return choice and (choice[0], self._by_speed[rank])


class QueueSimulation:
    """A discrete-event simulation in which each frame passes through every pool in order.

    As in a Pipeline, a camera has `in_flight` frames under way, and beyond those keeps only its
    newest. The cameras' frames are spread evenly in time.
    """

    def __init__(self, pools: Sequence[DevicePool], cameras: int, in_flight: int) -> None:
        self.latency = Histogram()
        self.produced = self.delivered = self.dropped = 0
        self._pools = pools
        self._free_slots = [in_flight] * cameras
        self._newest: list[float | None] = [None] * cameras
        self._running: list[tuple[float, int, int, int, list[QueuedFrame]]] = []
        self._end = 0.0

    def run(self, fps: float, seconds: float) -> None:
        """Simulate `seconds` of every camera producing `fps` frames per second."""
        cameras = len(self._free_slots)
        self._end = seconds
        self.produced = max(1, round(cameras * fps * seconds))
        for number in range(self.produced):
            now = number / (cameras * fps)
            self._finish_until(now)
            self._arrive(number % cameras, now)
        self._finish_until(seconds)

    def _arrive(self, camera: int, now: float) -> None:
        """Queue a camera's new frame or, if it has too many under way, keep it as the newest."""
        if self._free_slots[camera]:
            self._free_slots[camera] -= 1
            self._pools[0].queue.append((camera, now))
            self._start_frames(0, now)
        else:
            if self._newest[camera] is not None:
                self.dropped += 1
            self._newest[camera] = now

    def _finish_until(self, limit: float) -> None:
        """Finish the frames that are due by `limit`, and pass each on to the next pool."""
        while self._running and self._running[0][0] <= limit:
            now, stage, device, stream, frames = heapq.heappop(self._running)
            self._pools[stage].finish(device, stream, len(frames))
            self._start_frames(stage, now)
            if stage + 1 < len(self._pools):
                self._pools[stage + 1].queue.extend(frames)
                self._start_frames(stage + 1, now)
            else:
                for camera, taken in frames:
                    self._deliver(camera, taken, now)

    def _deliver(self, camera: int, taken: float, now: float) -> None:
        """Record a finished frame, and give its slot to the camera's newest."""
        self.delivered += 1
        self.latency.add(now - taken)
        newest = self._newest[camera]
        if newest is None:
            self._free_slots[camera] += 1
        else:
            self._newest[camera] = None
            self._pools[0].queue.append((camera, newest))
            self._start_frames(0, now)

    def _start_frames(self, stage: int, now: float) -> None:
        while started := self._pools[stage].start(now, self._end):
            done, device, stream, frames = started
            heapq.heappush(self._running, (done, stage, device, stream, frames))

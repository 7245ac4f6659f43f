"""Simulates cameras, queues and devices in virtual time, with the scheduler's own policies."""

import heapq
from collections import deque
from collections.abc import Sequence

from evo.scheduling import dispatch
from evo.scheduling.dispatch import Outlook
from evo.scheduling.stats import Histogram

QueuedFrame = tuple[int, float]  # a frame: its camera, and when it was taken


class DevicePool:
    """Devices that share one queue of frames."""

    def __init__(self, streams: Sequence[Sequence[float]], policy: str) -> None:
        """`streams` has, for each device, the seconds that each of its streams takes a frame."""
        self.queue = deque[QueuedFrame]()
        self.frames = [0] * len(streams)
        self.busy = [0.0] * len(streams)  # seconds, over all of a device's streams
        self._seconds = streams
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

    def start(self, now: float, end: float) -> tuple[float, int, int, QueuedFrame] | None:
        """Start a queued frame if possible, and return (finish time, device, stream, frame)."""
        if not self.queue or not self._total_free:
            return None
        choice = self._choose(now)
        if choice is None:
            return None
        position, device = choice
        frame = self.queue[position]
        del self.queue[position]
        stream = self._idle[device].pop()
        self._free[device] -= 1
        self._total_free -= 1
        self._free_at[device][stream] = done = now + self._seconds[device][stream]
        self.busy[device] += max(0, min(done, end) - now)
        return done, device, stream, frame

    def finish(self, device: int, stream: int) -> None:
        """Free the stream of a finished frame."""
        self._idle[device].append(stream)
        self._free[device] += 1
        self._total_free += 1
        self.frames[device] += 1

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
        self._running: list[tuple[float, int, int, int, QueuedFrame]] = []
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
            now, stage, device, stream, frame = heapq.heappop(self._running)
            self._pools[stage].finish(device, stream)
            self._start_frames(stage, now)
            if stage + 1 < len(self._pools):
                self._pools[stage + 1].queue.append(frame)
                self._start_frames(stage + 1, now)
            else:
                self._deliver(*frame, now)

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
            done, device, stream, frame = started
            heapq.heappush(self._running, (done, stage, device, stream, frame))

"""Cameras, queues and devices in virtual time. The dispatch policies are the scheduler's own."""

import heapq
from collections import deque
from collections.abc import Sequence

from evo.scheduling import dispatch
from evo.scheduling.dispatch import Outlook
from evo.scheduling.stats import Histogram

Waiting = tuple[int, float]  # a frame: its camera, and when it was taken


class Pool:
    """Devices that any frame in one queue may go to."""

    def __init__(self, streams: Sequence[Sequence[float]], policy: str) -> None:
        """`streams` has, for each device, the seconds that each of its streams takes a frame."""
        self.queue = deque[Waiting]()
        self.frames = [0] * len(streams)
        self.busy = [0.0] * len(streams)  # seconds, over all of a device's streams
        self._seconds = streams
        self._policy = policy
        self._idle = [list(reversed(range(len(each)))) for each in streams]
        self._free = [len(each) for each in streams]
        self._spare = sum(self._free)
        self._cursor = 0
        self._free_at = [[0.0] * len(each) for each in streams]
        self._by_speed = sorted(range(len(streams)), key=lambda device: streams[device][0])
        self._outlooks = [Outlook(streams[n][0], self._free_at[n]) for n in self._by_speed]

    def start(self, now: float, end: float) -> tuple[float, int, int, Waiting] | None:
        """Bind a frame if one can start now. Gives when it will be done, and where."""
        if not (self.queue and self._spare and (choice := self._choose(now))):
            return None
        position, device = choice
        frame = self.queue[position]
        del self.queue[position]
        stream = self._idle[device].pop()
        self._free[device] -= 1
        self._spare -= 1
        self._free_at[device][stream] = done = now + self._seconds[device][stream]
        self.busy[device] += max(0, min(done, end) - now)
        return done, device, stream, frame

    def finish(self, device: int, stream: int) -> None:
        self._idle[device].append(stream)
        self._free[device] += 1
        self._spare += 1
        self.frames[device] += 1

    def _choose(self, now: float) -> tuple[int, int] | None:
        if self._policy != "earliest-finish":
            device = dispatch.next_free(self._free, self._cursor)
            assert device is not None
            self._cursor = device + 1 if self._policy == "round-robin" else 0
            return 0, device
        # Only the fastest free device, and those faster still, can change the answer.
        rank = next(rank for rank, device in enumerate(self._by_speed) if self._free[device])
        service = self._outlooks[rank].service
        faster = [each for each in self._outlooks[:rank] if each.service < service]
        choice = dispatch.earliest_finish([*faster, self._outlooks[rank]], len(self.queue), now)
        return choice and (choice[0], self._by_speed[rank])


class Rehearsal:
    """Each frame passes through every pool in order.

    As in a Pipeline, a camera has `in_flight` frames under way, and beyond those keeps only its
    newest. The cameras' frames are spread evenly in time.
    """

    def __init__(self, pools: Sequence[Pool], cameras: int, in_flight: int) -> None:
        self.latency = Histogram()
        self.produced = self.delivered = self.dropped = 0
        self._pools = pools
        self._places = [in_flight] * cameras
        self._held: list[float | None] = [None] * cameras
        self._running: list[tuple[float, int, int, int, Waiting]] = []
        self._end = 0.0

    def run(self, fps: float, seconds: float) -> None:
        cameras, self._end = len(self._places), seconds
        self.produced = max(1, round(cameras * fps * seconds))
        for number in range(self.produced):
            now = number / (cameras * fps)
            self._finish_until(now)
            self._arrive(number % cameras, now)
        self._finish_until(seconds)

    def _arrive(self, camera: int, now: float) -> None:
        if self._places[camera]:
            self._places[camera] -= 1
            self._pools[0].queue.append((camera, now))
            self._advance(0, now)
        else:
            self.dropped += self._held[camera] is not None
            self._held[camera] = now

    def _finish_until(self, limit: float) -> None:
        while self._running and self._running[0][0] <= limit:
            now, stage, device, stream, frame = heapq.heappop(self._running)
            self._pools[stage].finish(device, stream)
            self._advance(stage, now)
            if stage + 1 < len(self._pools):
                self._pools[stage + 1].queue.append(frame)
                self._advance(stage + 1, now)
            else:
                self._deliver(*frame, now)

    def _deliver(self, camera: int, taken: float, now: float) -> None:
        self.delivered += 1
        self.latency.add(now - taken)
        if (held := self._held[camera]) is None:
            self._places[camera] += 1
        else:
            self._held[camera] = None
            self._pools[0].queue.append((camera, held))
            self._advance(0, now)

    def _advance(self, stage: int, now: float) -> None:
        while started := self._pools[stage].start(now, self._end):
            heapq.heappush(self._running, (started[0], stage, *started[1:]))

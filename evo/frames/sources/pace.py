"""The telling of a recording from a camera, by the pace at which its packets arrive.

A camera may open with a burst, or catch up after a stall, but it soon keeps to its own clock. A
download stays ahead. So packets that arrive early are held, undecoded, until it is clear which
this is, and a recording loses none of them.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

import av

from evo.errors import FrameError

_MAX_BURST_S = 30.0  # no camera gets further ahead at once
_MAX_FINAL_BURST_S = 10.0  # nor further than this, only to hang up
_MAX_HELD_BYTES = 128 << 20
_MAX_STEP_S = 5.0  # a longer step between frames is a jump of the clock
_JITTER_S = 0.25
_WINDOW_S = 0.4
_MAX_SPEED = 1.25
_CALM_WINDOWS = 2  # in a row, since one may be a pause in a download


class PaceCheck(Iterator[Any]):
    """Passes on a stream's packets, and finds out meanwhile whether it is a recording."""

    def __init__(
        self,
        packets: Iterator[Any],
        started: float,
        seconds_of: Callable[[Any], float | None],
        is_sent_again: Callable[[Iterable[Any]], bool],
    ) -> None:
        """Prepare to read the packets of a connection that was made at `started`.

        seconds_of: gives a packet's time on the stream's clock, or None.
        is_sent_again: says whether the server repeats these packets when it is asked again.
        """
        self.is_recording = False
        self._packets, self._seconds_of, self._is_sent_again = packets, seconds_of, is_sent_again
        self._started = self._checked = started
        self._held = deque[Any]()
        self._error: Exception | None = None
        self._last: float | None = None
        self._played = 0.0  # the seconds of video so far
        self._usual_lead: float | None = None  # the highest, while it kept to its clock
        self._highest_lead = float("-inf")

    def __next__(self) -> Any:
        if self._usual_lead is None:
            self.judge()
        if self._held:
            return self._held.popleft()
        if self._error:
            raise self._error
        packet = next(self._packets)
        if not self.is_recording and self._advance(packet):
            assert self._usual_lead is not None
            previous, self._checked = self._checked, perf_counter()
            drifted = self._usual_lead + (_MAX_SPEED - 1) * (self._checked - previous)
            self._usual_lead = max(self._usual_lead, min(self._lead(), drifted))
            if self._lead() > self._usual_lead + _JITTER_S:
                self.judge()
        return packet

    def judge(self) -> None:
        """Hold packets until the stream keeps to its clock, gets far ahead of it, or ends."""
        is_start, first_lead = self._usual_lead is None, self._lead()
        try:
            has_ended = self._hold(first_lead)
        except (FrameError, av.FFmpegError, OSError) as error:
            self._error, has_ended = error, True
        self._usual_lead, self._checked = max(self._highest_lead, first_lead), perf_counter()
        if has_ended:
            is_far_ahead = self._lead() - first_lead > _MAX_FINAL_BURST_S
            was_quick = self._played > _MAX_SPEED * (self._checked - self._started)
            is_whole = is_start and was_quick and not self._error
            self.is_recording = is_far_ahead or (is_whole and self._is_sent_again(self._held))

    def _hold(self, first_lead: float) -> bool:
        """Read ahead, and return whether the stream ended."""
        size = calm = 0
        opened, played = perf_counter(), self._played
        for packet in self._packets:
            self._held.append(packet)
            size += packet.size
            is_timed = self._advance(packet)
            if self._lead() - first_lead > _MAX_BURST_S or size > _MAX_HELD_BYTES:
                self.is_recording = True
                return False
            elapsed = perf_counter() - opened
            if packet.size and elapsed >= _WINDOW_S and (is_timed or elapsed > _MAX_STEP_S):
                calm = calm + 1 if self._played - played < _MAX_SPEED * elapsed else 0
                if calm == _CALM_WINDOWS:
                    return False
                opened, played = opened + elapsed, self._played
        return True

    def _advance(self, packet: Any) -> bool:
        """Move the stream's clock on to a packet, and return whether that has a time."""
        seconds = self._seconds_of(packet)
        if seconds is None:
            return False
        if self._last is not None:
            self._played += min(max(seconds - self._last, 0), _MAX_STEP_S)
        self._last = seconds
        self._highest_lead = max(self._highest_lead, self._lead())
        return True

    def _lead(self) -> float:
        """Return how far the stream's clock is ahead of ours, give or take a constant."""
        return self._played - perf_counter()

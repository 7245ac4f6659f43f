"""The detection of lost HLS segments, which FFmpeg skips without an error."""

from collections import defaultdict
from dataclasses import dataclass

import av

_MIN_GAP_S = 0.4
_MIN_GAP_STEPS = 2  # times the longest ordinary step between packets


@dataclass
class _StreamProgress:
    last: float | None = None
    longest_step: float = 0.0
    seconds: float = 0.0


class SegmentCheck:
    """Finds gaps in the packets' timestamps, and adds up the time that did arrive."""

    def __init__(self) -> None:
        self._streams = defaultdict[int, _StreamProgress](_StreamProgress)

    @property
    def seconds_received(self) -> float:
        """The length of the longest stream, without its gaps."""
        return max((stream.seconds for stream in self._streams.values()), default=0.0)

    def add(self, packet: "av.Packet[av.stream.Stream]") -> float:
        """Count a packet, and return the seconds that are missing before it."""
        if packet.dts is None:
            return 0.0
        stream = self._streams[packet.stream_index]
        time = float(packet.dts * packet.time_base)
        duration = float((packet.duration or 0) * packet.time_base)
        previous, stream.last = stream.last, time
        if previous is None or time < previous:
            stream.seconds += duration
            return 0.0
        step = time - previous
        usual = max(stream.longest_step, duration)
        # A segment starts with a key frame. Any other long step is a variable frame rate.
        if packet.is_keyframe and usual and step > _MIN_GAP_S + _MIN_GAP_STEPS * usual:
            stream.seconds += duration
            return step - duration
        stream.longest_step = max(stream.longest_step, step)
        stream.seconds += step
        return 0.0

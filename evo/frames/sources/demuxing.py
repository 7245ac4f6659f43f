"""The packets of an open video, and what they show of its end, its gaps and its stalls."""

import contextlib
import itertools
import threading
import weakref
import zlib
from collections.abc import Iterator
from time import perf_counter, sleep
from typing import Any

import av

from evo.errors import FrameError
from evo.frames.sources.connection import Connector
from evo.frames.sources.decoding import VideoPacket
from evo.frames.sources.hls import SegmentCheck

_FORMATS_WITH_DURATION = ("mov", "matroska", "avi")
_DURATION_TOLERANCE_S = 0.5  # seconds by which a whole file may end before its stated length
_WEBCAM_POLL_S = 0.005
_NO_TIMESTAMPS: Any = av.format.Flags.no_timestamps.value


class Demuxer:
    """Connects, and reads the packets of the best video stream."""

    def __init__(self, connector: Connector) -> None:
        self._name, self._is_webcam = connector.name, connector.is_webcam
        self._connector, self._opened_at = connector, perf_counter()
        self._connection = connector.connect()
        # A source that is closed before its first read never reaches `close`.
        weakref.finalize(self, self._connection.resources.close).atexit = False
        self._container = container = self._connection.container
        stream = container.streams.best("video")
        assert isinstance(stream, av.VideoStream)
        self.stream = stream
        self.timeout = self._connection.timeout
        self.format = container.format.name
        self.is_hls = self.format == "hls"
        self.is_pictures = self.format.endswith(("_pipe", "mjpeg", "image2", "image2pipe"))
        # Where a format has no timestamps, FFmpeg makes some up at 25 frames a second.
        is_unstamped = container.format.flags & _NO_TIMESTAMPS
        self.has_timestamps = not self.is_pictures and not is_unstamped
        self.is_finite = self.timeout is None or self._states_its_end()
        self.closed = threading.Event()  # ends the packets when it is set
        self.errors: list[FrameError] = []  # losses and damage after which the stream goes on
        self.stamped_packets = 0
        self._read_ahead: list[VideoPacket] = []
        self._reached = 0.0
        self._segments = SegmentCheck()
        self._packet_count = self._checksum = 0

    def close(self) -> None:
        self._connection.resources.close()

    def holds_one_picture(self) -> bool:
        """Return whether this is a single image, for which it may have to read ahead."""
        if not self.is_pictures:
            return False
        try:
            self._read_ahead.extend(itertools.islice(self._read_packets(), 2))
        except (av.FFmpegError, OSError):
            return False
        return [bool(packet.size) for packet in self._read_ahead] == [True, False]

    def has_proved_a_file(self, fps: float) -> bool:
        """Return whether a stream that states no end, and has just ended, was a file after all.

        Its end proves nothing, because a camera's connection ends too. But no camera outruns the
        clock and then, asked again, sends the very same video up to the very same end.
        """
        seconds = perf_counter() - self._opened_at
        was_quick = seconds < self._packet_count / fps / 2
        if self.closed.is_set() or not was_quick or self.is_hls or self.format == "mpjpeg":
            return False
        checksum = 0
        try:
            with contextlib.closing(Demuxer(self._connector)) as again:
                again.closed = self.closed
                for packet in itertools.islice(again.packets(), self._packet_count + 1):
                    if not packet.size:
                        return checksum == self._checksum
                    checksum = zlib.crc32(bytes(packet), checksum)
        except (FrameError, av.FFmpegError, OSError):
            return False
        return False

    def packets(self) -> Iterator[VideoPacket]:
        """Yield the video's packets, and at their end an empty one."""
        while self._read_ahead:
            packet = self._read_ahead.pop(0)
            yield packet
            if not packet.size:
                return
        yield from self._read_packets()

    def check_length(self) -> None:
        """Raise if less was read than the file or playlist states."""
        stated = (self._container.duration or 0) / av.time_base
        missing = stated - self._segments.seconds_received
        if self.is_hls and missing > _DURATION_TOLERANCE_S:
            raise FrameError(
                f"{self._name} lacks {missing:.1f} s of {stated:.1f}: a segment could not be "
                "fetched."
            )
        if self.format == "avi":  # FFmpeg scales its duration to the file's size
            stated = float(self.stream.frames * (self.stream.time_base or 0))
        is_reliable = self.format.startswith(_FORMATS_WITH_DURATION)
        if is_reliable and self._reached + _DURATION_TOLERANCE_S < stated:
            raise FrameError(f"{self._name} is truncated at {self._reached:.1f} s of {stated:.1f}.")

    def _states_its_end(self) -> bool:
        """Return whether there is a duration or a size, as a file has and a live stream has not."""
        if self.format in ("mpjpeg", "rtsp") or self._is_webcam:  # some state a made-up length
            return False
        has_size = not self.is_hls and (self._container.size or 0) > 0
        return has_size or (bool(self._container.duration) and not self.is_pictures)

    def _read_packets(self) -> Iterator[VideoPacket]:
        """Yield the video's packets, and raise if they stop while other streams go on."""
        timeout = None if self.is_finite else self.timeout
        waiting_since = perf_counter()
        for packet in self._demux():
            if self.closed.is_set():
                return
            if packet is not None:
                self._note_progress(packet)
            if packet is not None and packet.stream is self.stream:
                yield _copy_packet(packet) if self._is_webcam and packet.size else packet
                waiting_since = perf_counter()
            elif timeout and perf_counter() - waiting_since > timeout:
                raise FrameError(f"{self._name} has sent no video for {timeout:g} s.")

    def _demux(self) -> Iterator[Any]:
        """Yield every stream's packets, and None whenever a webcam has none ready."""
        while True:
            try:
                yield from self._container.demux()
            except av.BlockingIOError:  # avfoundation does not wait for its next frame
                if not self._is_webcam:
                    raise
                sleep(_WEBCAM_POLL_S)
                yield None
            except (av.FFmpegError, OSError) as error:
                if not self._connector.is_end_of_response(self._container, error):
                    raise
                end: Any = av.Packet()  # which makes the decoder give its last frames
                end.stream = self.stream
                yield end
                return
            else:
                return

    def _note_progress(self, packet: Any) -> None:
        """Record how far the packets reach, and report a gap in live HLS."""
        is_video = packet.stream is self.stream
        if is_video and packet.size and not self.is_finite:
            self._packet_count += 1
            self._checksum = zlib.crc32(packet, self._checksum)
        if packet.pts is not None and packet.time_base:
            end = (packet.pts + (packet.duration or 0)) * packet.time_base
            self._reached = max(self._reached, float(end))
            self.stamped_packets += is_video
        missing = self._segments.add(packet) if self.is_hls else 0
        if missing and is_video and not self._container.duration:
            self.errors.append(
                FrameError(f"{self._name} skips {missing:.1f} s: a segment could not be fetched.")
            )


def _copy_packet(packet: VideoPacket) -> VideoPacket:
    """Copy a packet out of a webcam driver's buffers, which are few and go when it is closed."""
    copy: VideoPacket = av.Packet(packet.size)  # type: ignore[assignment]
    copy.update(bytes(packet))
    copy.pts, copy.dts, copy.time_base = packet.pts, packet.dts, packet.time_base
    return copy

"""The packets of an open video, and what they show of its end, its gaps and its stalls."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from time import perf_counter, sleep
from typing import Any

import av

from evo.errors import FrameError
from evo.frames.sources.connection import Connector
from evo.frames.sources.decoding import VideoPacket
from evo.frames.sources.hls import SegmentCheck
from evo.frames.sources.http_body import HttpBody
from evo.frames.sources.pace import PaceCheck
from evo.frames.sources.sound import find_sound

_FORMATS_WITH_DURATION = ("mov", "matroska", "avi")
_DURATION_TOLERANCE_S = 0.5  # seconds by which a whole file may end before its stated length
_WEBCAM_POLL_S = 0.005
_FASTEST_CAMERA_FPS = 240
_NO_TIMESTAMPS: Any = av.format.Flags.no_timestamps.value


class Demuxer:
    """Connects, and reads the packets of the best video stream."""

    def __init__(self, connector: Connector, is_second_try: bool = False) -> None:
        self._name, self._is_webcam = connector.name, connector.is_webcam
        self._connector, started = connector, perf_counter()
        self._connection = connector.connect()
        # A source that is dropped before its first read never reaches `close`.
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
        self.sound = find_sound(container, connector, self.is_finite)
        self._unstamped = itertools.count()
        self.all_packets = self._read_packets()  # as they arrive, the sound's included
        # Multipart JPEG and a playlist without an end are live by definition.
        is_live = self._is_webcam or self.is_hls or self.format == "mpjpeg"
        self._pace = None
        if connector.settings.live is None and not is_live and not self.is_finite:
            confirm = (lambda _: True) if is_second_try else self._is_sent_again
            self._pace = PaceCheck(self.all_packets, started, self._seconds_of, confirm)

    def close(self) -> None:
        self._connection.resources.close()

    @property
    def is_recording(self) -> bool:
        """Whether the stream is known to be no camera, by its stated end or by its pace."""
        return self._pace.is_recording if self._pace else self.is_finite

    def proves_to_be_a_file(self) -> bool:
        """Return whether this is a recording or a single image, reading ahead to find out."""
        if self.is_finite:
            return True
        if self.is_pictures:
            try:
                self._read_ahead.extend(itertools.islice(self.all_packets, 2))
            except (av.FFmpegError, OSError):
                return False
            if [bool(packet.size) for packet in self._read_ahead] == [True, False]:
                return True
        if self._pace:
            self._pace.judge()
        return self.is_recording

    def packets(self) -> Iterator[VideoPacket]:
        """Yield the video's packets, and at their end an empty one."""
        for packet in itertools.chain(self._read_ahead, self._pace or self.all_packets):
            if packet.stream is self.stream:
                yield _copy_packet(packet) if self._is_webcam and packet.size else packet
            elif self.sound:
                self.sound.remember(packet)

    def check_length(self) -> None:
        """Raise if less was read than the file or playlist states, or its server meant to send."""
        if body := self._connection.body:
            self._report(body.problem)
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
        has_size = not self.is_hls and ((self._connection.body or self._container).size or 0) > 0
        return has_size or (bool(self._container.duration) and not self.is_pictures)

    def _seconds_of(self, packet: Any) -> float | None:
        """Return a video packet's place on the stream's own clock, and None for any other."""
        if packet.stream is not self.stream or not packet.size:
            return None
        if not self.has_timestamps:
            return next(self._unstamped) / _FASTEST_CAMERA_FPS
        return None if packet.dts is None else float(packet.dts * packet.time_base)

    def _is_sent_again(self, packets: Iterable[Any]) -> bool:
        """Return whether the server, asked again, sends this very video as a recording.

        Either download may have been cut short, even within a packet.
        """
        if self.closed.is_set():
            return False
        sent = itertools.chain(self._read_ahead, packets)
        video = (packet for packet in sent if packet.stream is self.stream and packet.size)
        try:
            with contextlib.closing(Demuxer(self._connector, is_second_try=True)) as again:
                again.closed = self.closed
                if not again.proves_to_be_a_file():
                    return False
                copy = (packet for packet in again.packets() if packet.size)
                pairs = zip(map(bytes, video), map(bytes, copy), strict=False)
                alike = [one.startswith(other) or other.startswith(one) for one, other in pairs]
                return bool(alike) and all(alike)
        except (FrameError, av.FFmpegError, OSError):
            return False

    def _read_packets(self) -> Iterator[Any]:
        """Yield the packets of the video and its sound, and raise if only other streams go on."""
        timeout = None if self.is_finite else self.timeout
        audio = self.sound and self.sound.stream
        waiting_since = perf_counter()
        for packet in self._demux():
            if self.closed.is_set():
                return
            if playlist := self._connection.playlist:
                self._report(playlist.refusal)
            is_video = packet is not None and packet.stream is self.stream
            if not is_video and timeout and perf_counter() - waiting_since > timeout:
                raise FrameError(f"{self._name} has sent no video for {timeout:g} s.")
            if packet is None:
                continue
            self._note_progress(packet)
            if is_video or packet.stream is audio:
                handed_over = perf_counter()
                yield packet
                now = perf_counter()  # the time that the consumer took is no silence
                waiting_since = now if is_video else waiting_since + now - handed_over

    def _report(self, problem: str | None) -> None:
        if problem:
            raise FrameError(f"Cannot read {self._name}: {problem}.") from None

    def _demux(self) -> Iterator[Any]:
        """Yield every stream's packets, and None whenever a webcam has none ready."""
        body = self._connection.body
        while True:
            try:
                yield from self._demux_body(body) if body else self._container.demux()
            except av.BlockingIOError:  # avfoundation does not wait for its next frame
                if not self._is_webcam:
                    raise
                sleep(_WEBCAM_POLL_S)
                yield None
            except (av.FFmpegError, OSError):
                if playlist := self._connection.playlist:
                    self._report(playlist.refusal or playlist.problem)
                if body:
                    self._report(body.problem)
                raise
            else:
                return

    def _demux_body(self, body: HttpBody) -> Iterator[Any]:
        """Yield a download's packets, each within the timeout. A cut is left to `check_length`."""
        timeout = self._connector.settings.timeout
        body.deadline = perf_counter() + timeout
        for packet in self._container.demux():
            if not packet.size and not body.is_cut:
                self._report(body.problem)
            yield packet
            body.deadline = perf_counter() + timeout

    def _note_progress(self, packet: Any) -> None:
        """Record how far the packets reach, and report a gap in live HLS."""
        is_video = packet.stream is self.stream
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

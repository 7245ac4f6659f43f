"""Decoding of video files, network streams and webcams with PyAV.

FFmpeg's errors quote the URL, password and all. So each is turned into a FrameError that holds
only its reason, and that is raised outside the handler, where it has no link to the original.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from evo._util import limits
from evo._util.text import redacted
from evo.errors import ConfigError, FrameError
from evo.frames.images import check_size
from evo.frames.sources.source import DamagedFrameError, FrameGenerator

try:
    import av
except ImportError:
    raise ConfigError(
        "Video needs PyAV: install Evo's `video` extra, or `pip install av`."
    ) from None

from evo.frames.sources import av_frames

_WEBCAM_DRIVERS = {"linux": "v4l2", "darwin": "avfoundation", "win32": "dshow"}
_FORMATS_WITH_DURATION = ("mov", "matroska", "avi")
# PyAV 18 fails on tags that are not UTF-8 unless told. Later versions have no such argument.
_IGNORE_BAD_METADATA: dict[str, Any] = (
    {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
)
_DURATION_TOLERANCE_S = 0.5  # seconds by which a whole file may end before its stated length


@dataclass(frozen=True)
class VideoSettings:
    """The arguments of `open_source` that apply to decoded video."""

    timeout: float
    fps: float  # for a stream without timestamps
    color_space: str | None
    color_range: str | None
    max_fps: float | None = None


class _Timeline:
    """Turns timestamps into seconds since the first frame, which never go backwards."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._last = -interval
        self._origin: float | None = None

    def advance(self, timestamp: float | None) -> float:
        """Return the next frame's time: one interval on, if its timestamp is missing or early."""
        if (
            timestamp is not None
            and self._origin is not None
            and timestamp - self._origin > self._last
        ):
            self._last = timestamp - self._origin
        else:
            self._last += self._interval
            self._origin = self._origin if timestamp is None else timestamp - self._last
        return self._last


class VideoReader:
    """Decodes one open video file or connection."""

    def __init__(self, address: str, settings: VideoSettings, webcam: bool = False) -> None:
        self._name = redacted(address)
        self._settings = settings
        options = {"rtsp_transport": "tcp"} if address.lower().startswith("rtsp") else {}
        driver = _WEBCAM_DRIVERS.get(sys.platform) if webcam else None
        # Without its prefix, a file with a colon in its name would be taken for a protocol.
        remote = webcam or "://" in address
        started = perf_counter()
        try:
            self._container = av.open(
                address if remote else f"file:{address}",
                format=driver,
                container_options=options,
                timeout=settings.timeout if remote else None,
                **_IGNORE_BAD_METADATA,
            )
        except (av.FFmpegError, OSError, ValueError) as error:
            # RTSP reports a timeout as bad data.
            problem = self._describe_error(
                error, remote and perf_counter() - started >= settings.timeout
            )
        else:
            refusal = av_frames.refusal_reason(self._container)
            if refusal is None:
                return
            self._container.close()
            problem = refusal
        raise FrameError(f"Cannot open {self._name}: {problem}.")

    @property
    def has_duration(self) -> bool:
        """Whether the video states its length, as a file does and a live stream does not."""
        return bool(self._container.duration)

    def read(self) -> FrameGenerator:
        """Yield each frame, or an error for a damaged one. Raise if the stream itself breaks."""
        stream = self._container.streams.best("video")
        assert isinstance(stream, av.VideoStream)
        settings, orientation, index = self._settings, None, 0
        timeline = _Timeline(1 / float(stream.guessed_rate or settings.fps))
        avi = self._container.format.name == "avi"  # which stamps frames in decoding order alone
        try:
            for picture in self._decode(stream):
                if picture is None or picture.is_corrupt:
                    yield DamagedFrameError(f"{self._name} is damaged at frame {index}.")
                else:
                    orientation = av_frames.read_orientation(picture, stream, orientation)
                    frame = av_frames.to_frame(
                        picture, orientation, settings.color_space, settings.color_range, self._name
                    )
                    timestamp = picture.dts if avi else picture.pts
                    time = None if timestamp is None else float(timestamp * (stream.time_base or 0))
                    frame.index, frame.time = index, timeline.advance(time)
                    yield frame
                index += 1
        except (av.FFmpegError, OSError) as error:
            problem = (
                f"Cannot read {self._name} after frame {index}: {self._describe_error(error)}."
            )
        else:
            if index:
                return
            problem = f"{self._name} holds no frame."
        finally:
            self._container.close()
        raise FrameError(problem)

    def _decode(self, stream: av.VideoStream) -> Iterator[av.VideoFrame | None]:
        """Yield the decoded pictures, and None for each packet that cannot be decoded."""
        if stream.codec_context is None:
            raise FrameError(f"There is no decoder for the video in {self._name}.")
        check_size(stream.codec_context.width, stream.codec_context.height, self._name)
        stream.codec_context.options["max_pixels"] = str(limits.PIXELS)  # the size may change
        stream.codec_context.thread_count = 1  # frames are already spread over the cores
        reached = 0.0
        for packet in self._container.demux():
            if packet.pts is not None and packet.time_base:
                end = (packet.pts + (packet.duration or 0)) * packet.time_base
                reached = max(reached, float(end))
            if packet.stream is stream:
                try:
                    yield from stream.decode(packet)
                except av.FFmpegError:
                    yield None
        stated = (self._container.duration or 0) / av.time_base
        if self._container.format.name == "avi":  # FFmpeg scales its duration to the file's size
            stated = float(stream.frames * (stream.time_base or 0))
        reliable = self._container.format.name.startswith(_FORMATS_WITH_DURATION)
        if reliable and reached + _DURATION_TOLERANCE_S < stated:
            raise FrameError(f"{self._name} is truncated at {reached:.1f} s of {stated:.1f}.")

    def _describe_error(self, error: Exception, timed_out: bool = False) -> str:
        """Return the reason for an FFmpeg error, without the URL that its message quotes."""
        if timed_out or isinstance(error, av.ExitError):
            return f"no answer for {self._settings.timeout:g} s"
        if isinstance(error, av.InvalidDataError):
            return "it is truncated, damaged or not a video"
        return getattr(error, "strerror", None) or type(error).__name__

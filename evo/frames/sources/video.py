"""Video files, network streams and webcams, through PyAV.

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
from evo.frames.sources.source import Readings

try:
    import av
except ImportError:
    raise ConfigError(
        "Video needs PyAV: install Evo's `video` extra, or `pip install av`."
    ) from None

from evo.frames.sources import pictures

_WEBCAM_DRIVERS = {"linux": "v4l2", "darwin": "avfoundation", "win32": "dshow"}
_STATE_THEIR_LENGTH = ("mov", "matroska", "avi")
# PyAV 18 fails on tags that are not UTF-8 unless told. Later versions have no such argument.
_LENIENT: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
_SHORTFALL = 0.5  # seconds by which a whole file may end before its stated length


@dataclass(frozen=True)
class Settings:
    timeout: float
    fps: float  # for a stream without timestamps
    color_space: str | None
    color_range: str | None


class _Clock:
    """Seconds from the first frame, which go forward even where the timestamps do not."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._last = -interval
        self._origin: float | None = None

    def next(self, stamp: float | None) -> float:
        if stamp is not None and self._origin is not None and stamp - self._origin > self._last:
            self._last = stamp - self._origin
        else:
            self._last += self._interval
            self._origin = self._origin if stamp is None else stamp - self._last
        return self._last


class Video:
    """One open file or connection."""

    def __init__(self, address: str, settings: Settings, webcam: bool = False) -> None:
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
                **_LENIENT,
            )
        except (av.FFmpegError, OSError, ValueError) as error:
            # RTSP reports a timeout as bad data.
            problem = self._reason(error, remote and perf_counter() - started >= settings.timeout)
        else:
            if self._container.streams.video:
                return
            self._container.close()
            problem = "it holds no video"
        raise FrameError(f"Cannot open {self._name}: {problem}.")

    @property
    def finite(self) -> bool:
        return bool(self._container.duration)

    def read(self) -> Readings:
        """Damage to one frame is yielded, and reading goes on. A broken stream raises."""
        stream = self._container.streams.best("video")
        assert isinstance(stream, av.VideoStream)
        settings, orientation, index = self._settings, None, 0
        clock = _Clock(1 / float(stream.guessed_rate or settings.fps))
        avi = self._container.format.name == "avi"  # which stamps frames in decoding order alone
        try:
            for picture in self._pictures(stream):
                if picture is None or picture.is_corrupt:
                    yield FrameError(f"{self._name} is damaged at frame {index}.")
                else:
                    orientation = orientation or pictures.orientation_of(picture)
                    frame = pictures.to_frame(
                        picture, orientation, settings.color_space, settings.color_range
                    )
                    stamp = picture.dts if avi else picture.pts
                    time = None if stamp is None else float(stamp * (stream.time_base or 0))
                    frame.index, frame.time = index, clock.next(time)
                    yield frame
                index += 1
        except (av.FFmpegError, OSError) as error:
            problem = f"Cannot read {self._name} after frame {index}: {self._reason(error)}."
        else:
            if index:
                return
            problem = f"{self._name} holds no frame."
        finally:
            self._container.close()
        raise FrameError(problem)

    def _pictures(self, stream: av.VideoStream) -> Iterator[av.VideoFrame | None]:
        """None stands for a packet that cannot be decoded."""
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
        reliable = self._container.format.name.startswith(_STATE_THEIR_LENGTH)
        if reliable and reached + _SHORTFALL < stated:
            raise FrameError(f"{self._name} is truncated at {reached:.1f} s of {stated:.1f}.")

    def _reason(self, error: Exception, late: bool = False) -> str:
        if late or isinstance(error, av.ExitError):
            return f"no answer for {self._settings.timeout:g} s"
        if isinstance(error, av.InvalidDataError):
            return "it is truncated, damaged or not a video"
        return getattr(error, "strerror", None) or type(error).__name__

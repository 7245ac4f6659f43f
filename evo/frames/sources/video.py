"""The reading of frames from an open video file, network stream or webcam."""

import logging
import threading
from functools import partial
from time import perf_counter

from evo._util import limits
from evo._util.requirements import extra_advice
from evo.errors import ConfigError, FrameError
from evo.frames.frame import Frame
from evo.frames.images import check_size
from evo.frames.sources.rate_limit import RateLimit
from evo.frames.sources.settings import DEFAULT_FPS
from evo.frames.sources.source import DamagedFrameError, FrameGenerator, LazyFrame
from evo.frames.sources.timeline import Timeline

try:
    import av
except ImportError:
    raise ConfigError(f"Video needs PyAV: {extra_advice('video')}.") from None

from evo.frames.sources import av_frames, decoding, sound
from evo.frames.sources.connection import Connector, PhotoError, describe_error
from evo.frames.sources.decoding import DamagedReference, LeftOut, VideoPacket
from evo.frames.sources.demuxing import Demuxer

__all__ = ["Connector", "PhotoError", "VideoReader"]

log = logging.getLogger("evo")


class VideoReader:
    """Decodes one video file or connection."""

    def __init__(self, connector: Connector) -> None:
        self._name, self._settings = connector.name, connector.settings
        self._is_webcam = connector.is_webcam
        self.demuxer = Demuxer(connector)
        self._stream = self.demuxer.stream
        self._time_base = self._stream.time_base or 0
        self._orientation: av_frames.Orientation | None = None
        self._index = 0
        self.fps = self._frame_rate()
        interval = 1 / self.fps
        self._timeline = Timeline(interval)
        max_fps = self._settings.max_fps
        self._limit = RateLimit(max_fps, interval) if max_fps else None

    def read(self, closed: threading.Event | None = None) -> FrameGenerator:
        """Yield each frame, or an error for a damaged one. Raise if the stream itself breaks.

        A live stream is given `closed`, the event that stops it.
        """
        demuxer = self.demuxer
        demuxer.closed = closed or demuxer.closed
        try:
            for content in self._read_frames(is_live=closed is not None):
                while demuxer.errors:
                    yield demuxer.errors.pop(0)
                yield content
                self._index += 1
            yield from demuxer.errors
            demuxer.check_length()
        except FrameError:
            raise
        except (av.FFmpegError, OSError) as error:
            reason = describe_error(error, demuxer.timeout or 0)
            problem = f"Cannot read {self._name} after frame {self._index}: {reason}."
        else:
            if self._index:
                return
            problem = f"{self._name} holds no frame."
        finally:
            demuxer.close()
        raise FrameError(problem)

    def _frame_rate(self) -> float:
        """Return the pace of frames that have no usable timestamp."""
        if self.demuxer.has_timestamps:
            return float(self._stream.guessed_rate or self._settings.fps or DEFAULT_FPS)
        stated = None if self.demuxer.is_pictures else self._stream.guessed_rate
        return float(self._settings.fps or stated or DEFAULT_FPS)

    def _read_frames(self, is_live: bool) -> FrameGenerator:
        """Yield one thing for each frame, decoding no more than is needed."""
        codec = self._stream.codec_context
        if codec is None:
            raise FrameError(f"There is no decoder for the video in {self._name}.")
        check_size(codec.width, codec.height, self._name)
        codec.options["max_pixels"] = str(limits.PIXELS)  # the size may change
        codec.thread_count = 1  # threads add CPU time and delay, and frames share the cores anyway
        may_drop = is_live or self._settings.live or self._limit
        if may_drop and codec.codec.intra_only and not codec.codec.delay:
            yield from self._read_independent_frames(codec, is_live)
            return
        is_avi = self.demuxer.format == "avi"  # which stamps frames in decoding order alone
        if self._limit and self.demuxer.has_timestamps and not is_avi and decoding.can_skip(codec):
            pictures = decoding.SkippingDecoder(codec, self._period_of).decode(
                self.demuxer.packets()
            )
        else:
            pictures = decoding.decode_all(codec, self.demuxer.packets())
        for picture in pictures:
            if isinstance(picture, LeftOut):
                yield LazyFrame(self._index, self._time_of(picture.pts, is_live))
            elif isinstance(picture, DamagedReference):
                self.demuxer.errors.append(self._damaged(self._index))
            elif picture is None or picture.is_corrupt:
                yield self._damaged(self._index)
            else:
                time = self._time_of(picture.dts if is_avi else picture.pts, is_live)
                orientation, timestamp = self._orient(picture), self._timeline.timestamp
                load = partial(self._to_frame, picture, orientation, self._index, timestamp)
                yield LazyFrame(self._index, time, load if self._admit(time) else None)

    def _read_independent_frames(
        self, codec: av.VideoCodecContext, is_live: bool
    ) -> FrameGenerator:
        """Yield frames that are decoded only if they are delivered, as Motion JPEG's can be."""
        for packet in self.demuxer.packets():
            if not packet.size:
                continue
            frame = LazyFrame(self._index, self._time_of(packet.pts, is_live))
            if self._admit(frame.time):
                frame.load = partial(
                    self._decode_alone, codec, packet, frame.index, self._timeline.timestamp
                )
            # The first picture needs the container, which may be closed by the time of delivery.
            yield frame.to_frame() if frame.load and self._orientation is None else frame

    def _decode_alone(
        self, codec: av.VideoCodecContext, packet: VideoPacket, index: int, timestamp: float
    ) -> Frame:
        picture = next(decoding.decode_all(codec, [packet]), None)
        if not isinstance(picture, av.VideoFrame) or picture.is_corrupt:
            raise self._damaged(index)
        return self._to_frame(picture, self._orient(picture), index, timestamp)

    def _orient(self, picture: av.VideoFrame) -> av_frames.Orientation:
        if self._orientation is None and self._is_webcam:
            self._warn_of_other_size(picture)
        self._orientation = av_frames.read_orientation(picture, self._stream, self._orientation)
        return self._orientation

    def _warn_of_other_size(self, picture: av.VideoFrame) -> None:
        wanted = self._settings.width, self._settings.height
        if all(wanted) and wanted != (picture.width, picture.height):
            log.warning(
                "%s gives %dx%d, not %dx%d.", self._name, picture.width, picture.height, *wanted
            )

    def _to_frame(
        self,
        picture: av.VideoFrame,
        orientation: av_frames.Orientation,
        index: int,
        timestamp: float,
    ) -> Frame:
        space, range = self._settings.color_space, self._settings.color_range
        try:
            frame = av_frames.to_frame(picture, orientation, space, range, self._name)
        except av.FFmpegError as error:
            raise FrameError(
                f"Cannot convert frame {index} of {self._name}: {error.strerror}."
            ) from None
        if self.demuxer.sound:
            sound.attach(frame, sound.Cue(self.demuxer.sound, timestamp, 1 / self.fps))
        return frame

    def _damaged(self, index: int) -> DamagedFrameError:
        return DamagedFrameError(f"{self._name} is damaged at frame {index}.")

    def _time_of(self, timestamp: int | None, is_live: bool) -> float:
        """Return the next frame's time. Without timestamps, a live stream goes by arrival."""
        if not self.demuxer.has_timestamps:
            return self._timeline.advance(perf_counter() if is_live else None)
        if timestamp is None:
            is_unstamped = is_live and self.demuxer.stamped_packets <= 1
            return self._timeline.advance(perf_counter() if is_unstamped else None)
        return self._timeline.advance(float(timestamp * self._time_base))

    def _admit(self, time: float) -> bool:
        return self._limit is None or self._limit.admit(time)

    def _period_of(self, pts: int) -> int | None:
        origin = self._timeline.origin
        if self._limit is None or origin is None:
            return None
        return self._limit.period_of(float(pts * self._time_base) - origin)

"""`open_source`, which chooses the reader for a path, a URL or a webcam."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evo._util import checks
from evo._util.text import redacted
from evo.errors import ConfigError, FrameError
from evo.frames import color, files, images
from evo.frames.sources import raw_video
from evo.frames.sources.live import LiveSource, pace_frames, read_with_reconnects
from evo.frames.sources.rate_limit import limit_rate
from evo.frames.sources.source import FrameGenerator, OnDemandSource, Source

if TYPE_CHECKING:
    from evo.frames.sources.video import VideoSettings


def open_source(
    path_or_url: str | os.PathLike[str] | int,
    live: bool | None = None,
    *,
    timeout: float = 5.0,
    pixel_format: str | None = None,
    width: int | None = None,
    height: int | None = None,
    fps: float = 30.0,
    color_space: str | None = None,
    color_range: str | None = None,
    max_fps: float | None = None,
    verify: bool | str | os.PathLike[str] | None = None,
) -> Source:
    """Open a video, a stream's URL, a webcam's number, an image, a folder or a glob as Frames.

    live: keep only the newest frame. By default, cameras do and files do not. True paces a file
        like a camera; False makes a camera drop nothing, and end with its connection.
    timeout: the seconds of silence after which a camera is reconnected.
    pixel_format, width, height: of a raw nv12 or i420 file, unless its name says them.
    fps: the pace of frames that have no timestamps.
    color_space, color_range: override a video's own tags.
    max_fps: deliver at most this many frames for each second of video, and drop the rest.
    verify: True, or a file of CA certificates, refuses an https or rtsps server that is not
        trusted. False checks nothing. By default such a server is read, with one warning.
    """
    if isinstance(path_or_url, bool) or not isinstance(path_or_url, str | os.PathLike | int):
        raise ConfigError(
            f"A source is a path, a URL or a number, not {type(path_or_url).__name__}"
        )
    checks.positive("timeout", timeout)
    checks.positive("fps", fps)
    if max_fps is not None:
        checks.positive("max_fps", max_fps)
    checks.choice("color_space", color_space or "bt601", color.LUMA_WEIGHTS)
    checks.choice("color_range", color_range or "limited", color.RANGES)
    address = (
        _webcam_address(path_or_url) if isinstance(path_or_url, int) else os.fspath(path_or_url)
    )
    name, path = redacted(address), Path(address)

    def video_settings() -> "VideoSettings":
        from evo.frames.sources.video import VideoSettings

        return VideoSettings(timeout, fps, color_space, color_range, max_fps)

    if isinstance(path_or_url, int) or is_camera(address):
        return _open_camera(address, live, video_settings())
    paths = files.expand(address)
    if not os.path.exists(paths[0]):  # noqa: PTH110  (Path.exists raises on some names)
        raise FrameError(f"The source {name} does not exist.")
    suffix = path.suffix.lower()
    raw = pixel_format and suffix not in files.VIDEO_SUFFIXES | images.SUFFIXES
    if paths == [path] and (raw or suffix in raw_video.RAW_SUFFIXES):
        layout = raw_video.raw_layout(path, pixel_format, width, height)
        tags = color_space or "bt601", color_range or "limited"
        frames = raw_video.read_raw(path, *layout, fps, *tags)
    elif paths == [path] and is_video(path):
        settings = video_settings()
        from evo.frames.sources.video import VideoReader

        frames = _yield_final_error(VideoReader(address, settings).read())
    elif any(file.suffix.lower() in files.VIDEO_SUFFIXES for file in paths):
        raise ConfigError(f"{name} holds videos; open each, or give them all to a Pipeline.")
    else:
        frames = _read_images(paths)
    frames = limit_rate(frames, max_fps, fps)
    return (
        LiveSource(name, partial(pace_frames, frames, fps))
        if live
        else OnDemandSource(name, frames)
    )


@dataclass(frozen=True, repr=False)
class UnopenedSource:
    """The arguments of `open_source`, for a pipeline to open on the source's own thread.

    Opening a URL waits for its server, and a dead one must not hold up the other sources.
    """

    path_or_url: str | os.PathLike[str] | int
    settings: Mapping[str, Any]

    def open(self) -> Source:
        return open_source(self.path_or_url, **self.settings)


def is_camera(address: str) -> bool:
    """Return whether the address is a URL, or a webcam's name on Linux or Windows."""
    return bool(re.match(r"[A-Za-z][\w+.-]+://|/dev/(video|v4l/)|video=", address))


def is_video(path: Path) -> bool:
    """Return whether to read a file as video: true unless its name or content is an image's."""
    if path.suffix.lower() in (*raw_video.RAW_SUFFIXES, ".mjpeg", ".mjpg"):
        return True
    return path.suffix.lower() not in images.SUFFIXES and not images.is_image(path)


def _read_images(paths: list[Path]) -> FrameGenerator:
    """Yield a frame for each image file, or the error that reading it gave."""
    for index, path in enumerate(paths):
        try:
            frame = images.read_image(path)
        except FrameError as error:
            yield error
        else:
            frame.index = index
            yield frame


def _webcam_address(number: int) -> str:
    if sys.platform == "win32":
        raise ConfigError("On Windows, give a webcam by its name: 'video=Integrated Camera'.")
    return f"/dev/video{number}" if sys.platform == "linux" else str(number)


def _open_camera(address: str, live: bool | None, settings: "VideoSettings") -> Source:
    """Open a URL or webcam: as a file if it has a duration, or else as a live stream."""
    from evo.frames.sources.video import VideoReader

    name = redacted(address)
    connect = partial(VideoReader, address, settings, webcam="://" not in address)
    reader = None
    if live is False or re.match(r"(?i)(https?|file)://", address):  # these may serve a file
        try:
            reader = connect()
        except FrameError:
            names_a_file = Path(address.partition("?")[0]).suffix.lower() in files.VIDEO_SUFFIXES
            if live is False or names_a_file:
                raise
    if reader and (live is False or reader.has_duration):
        frames = limit_rate(_yield_final_error(reader.read()), settings.max_fps, settings.fps)
        if live:
            return LiveSource(name, partial(pace_frames, frames, settings.fps))
        return OnDemandSource(name, frames)

    def read_connection() -> FrameGenerator:
        nonlocal reader
        connection, reader = reader or connect(), None  # the one opened above is used first
        return limit_rate(connection.read(), settings.max_fps, settings.fps)

    return LiveSource(name, partial(read_with_reconnects, name, read_connection))


def _yield_final_error(frames: FrameGenerator) -> FrameGenerator:
    """Yield the frames, then the error that ended them, if any, instead of raising it."""
    try:
        yield from frames
    except FrameError as error:
        yield error

"""`open_source`, which chooses the reader for a path, a URL or a webcam."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evo._util import checks, limits
from evo._util.text import redacted
from evo.errors import ConfigError, FrameError
from evo.frames import color, files, images
from evo.frames.frame import Frame
from evo.frames.sources import raw_video
from evo.frames.sources.certificates import check_verify
from evo.frames.sources.live import LiveSource, SourceEndedError, pace_frames, read_with_reconnects
from evo.frames.sources.rate_limit import limit_rate
from evo.frames.sources.settings import DEFAULT_FPS, VideoSettings
from evo.frames.sources.source import FrameGenerator, LazyFrame, OnDemandSource, Source

if TYPE_CHECKING:
    from evo.frames.sources.demuxing import Demuxer


def open_source(
    path_or_url: str | os.PathLike[str] | int,
    live: bool | None = None,
    *,
    timeout: float = 5.0,
    pixel_format: str | None = None,
    width: int | None = None,
    height: int | None = None,
    fps: float | None = None,
    color_space: str | None = None,
    color_range: str | None = None,
    max_fps: float | None = None,
    verify: bool | str | os.PathLike[str] = True,
) -> Source:
    """Open a video, a stream's URL, a webcam's number, an image, a folder or a glob as Frames.

    live: keep only the newest frame. By default, cameras do and files do not. True paces a file
        like a camera; False makes a camera drop nothing, and end with its connection.
    timeout: the seconds of silence after which a camera is reconnected.
    pixel_format, width, height: of a raw nv12 or i420 file, unless its name says them.
        A webcam is asked for this width and height.
    fps: the pace of a file's frames that have no timestamps (30), or the rate to ask of a webcam.
    color_space, color_range: override a video's own tags.
    max_fps: deliver at most this many frames for each second of video, and drop the rest.
    verify: refuse an https or rtsps server that is not trusted. A PEM file gives the certificates
        to trust, such as a self-signed camera's own. False checks nothing.
    """
    if isinstance(path_or_url, bool) or not isinstance(path_or_url, str | os.PathLike | int):
        raise ConfigError(
            f"A source is a path, a URL or a number, not {type(path_or_url).__name__}"
        )
    checks.positive("timeout", timeout)
    for option, rate in ("fps", fps), ("max_fps", max_fps):
        if rate is not None:
            checks.positive(option, rate)
    checks.choice("color_space", color_space or "bt601", color.LUMA_WEIGHTS)
    checks.choice("color_range", color_range or "limited", color.RANGES)
    address = (
        _webcam_address(path_or_url) if isinstance(path_or_url, int) else os.fspath(path_or_url)
    )
    name, path = redacted(address), Path(address)

    settings = VideoSettings(
        timeout=timeout,
        live=live,
        fps=fps,
        width=width,
        height=height,
        color_space=color_space,
        color_range=color_range,
        max_fps=max_fps,
        verify=check_verify(verify),
    )
    if isinstance(path_or_url, int) or is_camera(address):
        return _open_camera(address, settings)
    paths, fps = files.expand(address), fps or DEFAULT_FPS
    if paths == [path] and not os.path.exists(path):  # noqa: PTH110  (Path's raises on some names)
        raise FrameError(f"The source {name} does not exist.")
    suffix = path.suffix.lower()
    raw = pixel_format and suffix not in files.VIDEO_SUFFIXES | images.SUFFIXES
    if paths == [path] and (raw or suffix in raw_video.RAW_SUFFIXES):
        layout = raw_video.raw_layout(path, pixel_format, width, height)
        tags = color_space or "bt601", color_range or "limited"
        frames = raw_video.read_raw(path, *layout, fps, *tags)
    elif paths == [path] and is_video(path):
        from evo.frames.sources.video import Connector, VideoReader

        reader = VideoReader(Connector(address, settings))
        return _as_source(name, _yield_final_error(reader.read()), live, fps, reader.demuxer.close)
    elif any(file.suffix.lower() in files.VIDEO_SUFFIXES for file in paths):
        raise ConfigError(f"{name} holds videos; open each, or give them all to a Pipeline.")
    else:
        frames = _read_images(paths)
    return _as_source(name, limit_rate(frames, max_fps, fps), live, fps)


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


def has_frames(path: Path) -> bool:
    """Return whether a file gives numbered frames, as a video or a multi-page image does."""
    return is_video(path) or images.has_pages(path)


def is_video(path: Path) -> bool:
    """Return whether to read a file as video: true unless its name or content is an image's."""
    if path.suffix.lower() in (*raw_video.RAW_SUFFIXES, ".mjpeg", ".mjpg"):
        return True
    return path.suffix.lower() not in images.SUFFIXES and not images.is_image(path)


def _read_images(paths: list[Path]) -> FrameGenerator:
    """Yield a frame for each picture in the files, or the error that reading it gave."""
    pictures = (page for path in paths for page in images.read_pages(path, str(path)))
    for index, content in enumerate(pictures):
        if isinstance(content, Frame):
            content.index = index
            content.time = content.time if len(paths) == 1 else None  # each file has its own clock
        yield content


def _read_photo(name: str, download: Callable[[], bytes]) -> FrameGenerator:
    """Yield the pictures of the photo at a URL, or the error that reading one gave."""
    try:
        data = download()
    except FrameError as error:
        yield error
        return
    for content in images.read_pages(data, name):
        if isinstance(content, Frame) and content.index is None:
            content.index, content.time = 0, 0.0
        yield content


def _webcam_address(number: int) -> str:
    if sys.platform == "win32":
        raise ConfigError("On Windows, give a webcam by its name: 'video=Integrated Camera'.")
    return f"/dev/video{number}" if sys.platform == "linux" else str(number)


def _open_camera(address: str, settings: VideoSettings) -> Source:
    """Open a URL or webcam: as a file if it has an end, or else as a live stream."""
    from evo.frames.sources.video import Connector, PhotoError, VideoReader

    is_webcam = "://" not in address
    if is_webcam and (settings.width is not None or settings.height is not None):
        if settings.width is None or settings.height is None:
            raise ConfigError("Give a webcam both its width and its height, or neither.")
        checks.whole_number("width", settings.width, 1, limits.SIDE)
        checks.whole_number("height", settings.height, 1, limits.SIDE)
    connector = Connector(address, settings, is_webcam)
    name, live, fps = connector.name, settings.live, settings.fps or DEFAULT_FPS
    reader = None
    may_be_a_file = re.match(r"(?i)(https?|file)://", address)
    if live is False or may_be_a_file:
        try:
            reader = VideoReader(connector)
        except PhotoError:
            return _as_source(name, _read_photo(name, connector.download), live, fps)
        except FrameError:
            suffix = Path(address.partition("?")[0]).suffix.lower()
            names_an_image = suffix in images.SUFFIXES and not live
            if live is False or names_an_image or suffix in files.VIDEO_SUFFIXES:
                raise
    if reader and (live is False or reader.demuxer.proves_to_be_a_file()):
        return _as_source(name, _yield_final_error(reader.read()), live, fps, reader.demuxer.close)

    def read_connection(closed: threading.Event) -> FrameGenerator:
        nonlocal reader
        try:
            connection, reader = reader or VideoReader(connector), None  # the one above comes first
        except PhotoError:
            yield from _read_photo(name, connector.download)
            raise SourceEndedError from None
        demuxer = connection.demuxer
        if may_be_a_file and demuxer.is_finite:  # whose server was down at first
            frames = _yield_final_error(connection.read())
            yield from pace_frames(frames, fps, closed) if live else _as_recorded(frames, demuxer)
            raise SourceEndedError
        if demuxer.is_hls:  # its frames arrive a segment at a time
            yield from pace_frames(connection.read(closed), fps, closed, demuxer.timeout)
            return
        try:
            yield from _as_recorded(connection.read(closed), demuxer)
        except FrameError as error:
            if not demuxer.is_recording:
                raise
            yield error
        if demuxer.is_recording:
            raise SourceEndedError

    return LiveSource(name, partial(read_with_reconnects, name, read_connection))


def _as_recorded(frames: FrameGenerator, demuxer: "Demuxer") -> FrameGenerator:
    """Yield a live source's frames, marked not to be dropped once they prove to be a recording."""
    with contextlib.closing(frames):
        for content in frames:
            if isinstance(content, LazyFrame):
                content.is_recorded = demuxer.is_recording
            yield content


def _as_source(
    name: str,
    frames: FrameGenerator,
    live: bool | None,
    fps: float,
    release: Callable[[], None] | None = None,
) -> Source:
    """Return a file's frames as a source, paced like a camera if it is to be live."""
    if live:
        return LiveSource(name, partial(pace_frames, frames, fps))
    return OnDemandSource(name, frames, release)


def _yield_final_error(frames: FrameGenerator) -> FrameGenerator:
    """Yield the frames, then the error that ended them, if any, instead of raising it."""
    try:
        yield from frames
    except FrameError as error:
        yield error

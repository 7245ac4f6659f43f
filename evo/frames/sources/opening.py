"""Choosing the reader for a path or an address."""

import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from evo._util import checks
from evo._util.text import redacted
from evo.errors import ConfigError, FrameError
from evo.frames import color, files, images
from evo.frames.sources import stills
from evo.frames.sources.live import Live, paced, reconnecting
from evo.frames.sources.source import Readings, Recording, Source

if TYPE_CHECKING:
    from evo.frames.sources.video import Settings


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
) -> Source:
    """The Frames of a video, a stream's URL, a webcam's number, an image, a folder or a glob.

    live: keep only the newest frame. By default, cameras do and files do not. True paces a file
        like a camera; False makes a camera drop nothing, and end with its connection.
    timeout: the seconds of silence after which a camera is reconnected.
    pixel_format, width, height: of a raw nv12 or i420 file, unless its name says them.
    fps: the pace of frames that have no timestamps.
    color_space, color_range: override a video's own tags.
    """
    if isinstance(path_or_url, bool) or not isinstance(path_or_url, str | os.PathLike | int):
        raise ConfigError(
            f"A source is a path, a URL or a number, not {type(path_or_url).__name__}"
        )
    checks.positive("timeout", timeout)
    checks.positive("fps", fps)
    checks.choice("color_space", color_space or "bt601", color.LUMA_WEIGHTS)
    checks.choice("color_range", color_range or "limited", color.RANGES)
    address = _webcam(path_or_url) if isinstance(path_or_url, int) else os.fspath(path_or_url)
    name, path = redacted(address), Path(address)

    def video_settings() -> "Settings":
        from evo.frames.sources.video import Settings

        return Settings(timeout, fps, color_space, color_range)

    if isinstance(path_or_url, int) or is_camera(address):
        return _open_camera(address, live, video_settings())
    paths = files.expand(address)
    if not os.path.exists(paths[0]):  # noqa: PTH110  (Path.exists raises on some names)
        raise FrameError(f"The source {name} does not exist.")
    suffix = path.suffix.lower()
    raw = pixel_format and suffix not in files.VIDEO_SUFFIXES | images.SUFFIXES
    if paths == [path] and (raw or suffix in stills.RAW_SUFFIXES):
        layout = stills.raw_layout(path, pixel_format, width, height)
        tags = color_space or "bt601", color_range or "limited"
        readings = stills.read_raw(path, *layout, fps, *tags)
    elif paths == [path] and is_video(path):
        settings = video_settings()
        from evo.frames.sources.video import Video

        readings = _to_the_end(Video(address, settings).read())
    elif any(each.suffix.lower() in files.VIDEO_SUFFIXES for each in paths):
        raise ConfigError(f"{name} holds videos; open each, or give them all to a Pipeline.")
    else:
        readings = stills.read_images(paths)
    return Live(name, partial(paced, readings, fps)) if live else Recording(name, readings)


def is_camera(address: str) -> bool:
    """A URL, or a webcam by its name on Linux or Windows."""
    return bool(re.match(r"[A-Za-z][\w+.-]+://|/dev/(video|v4l/)|video=", address))


def is_video(path: Path) -> bool:
    """By content where the name leaves a doubt. What is neither is left to the video decoder."""
    if path.suffix.lower() in (*stills.RAW_SUFFIXES, ".mjpeg", ".mjpg"):
        return True
    return path.suffix.lower() not in images.SUFFIXES and not images.is_image(path)


def _webcam(number: int) -> str:
    if sys.platform == "win32":
        raise ConfigError("On Windows, give a webcam by its name: 'video=Integrated Camera'.")
    return f"/dev/video{number}" if sys.platform == "linux" else str(number)


def _open_camera(address: str, live: bool | None, settings: "Settings") -> Source:
    from evo.frames.sources.video import Video

    name = redacted(address)
    connect = partial(Video, address, settings, webcam="://" not in address)
    opened = []
    if live is False or re.match(r"(?i)(https?|file)://", address):  # these may serve a file
        try:
            opened.append(connect())
        except FrameError:
            if (
                live is False
                or Path(address.partition("?")[0]).suffix.lower() in files.VIDEO_SUFFIXES
            ):
                raise
    if opened and (live is False or opened[0].finite):
        readings = _to_the_end(opened[0].read())
        if live:
            return Live(name, partial(paced, readings, settings.fps))
        return Recording(name, readings)
    return Live(
        name, partial(reconnecting, name, lambda: (opened.pop() if opened else connect()).read())
    )


def _to_the_end(readings: Readings) -> Readings:
    """The error that ends a recording is one more reading."""
    try:
        yield from readings
    except FrameError as error:
        yield error

"""Copies of the inputs, with the results drawn on them."""

import colorsys
import contextlib
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import cv2

from evo._util.atomic import replacing
from evo._util.tensors import Array
from evo.errors import ConfigError
from evo.frames.images import SUFFIXES
from evo.output.records import Record
from evo.output.writers import Names, caption
from evo.tasks.detect import Detection

_VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov")
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_TICK = Fraction(1, 90_000)


class Annotator:
    """Writes an image for each image and a video for each other source."""

    def __init__(self, target: Path, files: Sequence[Path], images: int, videos: int) -> None:
        """`target` is a folder or, for one input, a file. None of `files` is overwritten."""
        suffix = target.suffix.lower()
        self._file = target if suffix in (*SUFFIXES, *_VIDEO_SUFFIXES) else None
        if self._file and (images, videos) != ((1, 0) if suffix in SUFFIXES else (0, 1)):
            kind = "image" if suffix in SUFFIXES else "video"
            raise ConfigError(f"--annotate {target} needs one {kind} as input; name a folder.")
        if self._file and target.resolve() in map(Path.resolve, files):
            raise ConfigError(f"--annotate {target} would overwrite the input.")
        self._names = Names(target.parent if self._file else target, files)
        self._videos: dict[str, _Video] = {}
        self._closing = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: Any) -> None:
        self._closing.__exit__(*details)

    def write(self, record: Record) -> None:
        if record.frame is None or record.result is None:
            return
        picture = draw(record.frame.to_array("bgr"), record.result.value or [])
        if record.index is None:
            suffix = ".png" if record.source.lower().endswith(".png") else ".jpg"
            target = self._file or self._names.new(record.source, suffix)
            kind = target.suffix.lower().replace(".jfif", ".jpg")
            with replacing(target) as path:
                path.write_bytes(cv2.imencode(kind, picture)[1].tobytes())
            return
        if record.source not in self._videos:
            target = self._file or self._names.new(record.source, ".mp4")
            path = self._closing.enter_context(replacing(target, even_if_interrupted=True))
            video = _Video(path, picture)
            self._videos[record.source] = self._closing.enter_context(contextlib.closing(video))
        self._videos[record.source].write(picture, record.frame.time or 0)


class _Video:
    """H.264 at the first frame's size and with the source's timestamps, so drops keep time."""

    def __init__(self, path: Path, first: Array) -> None:
        try:
            import av
        except ImportError:
            raise ConfigError("Writing video needs PyAV: `pip install av`.") from None
        self._to_picture = av.VideoFrame.from_ndarray
        self._container = av.open(f"file:{path}", "w")
        self._stream = self._container.add_stream("h264", options={"preset": "veryfast"})
        codec = self._stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in first.shape[:2])
        codec.pix_fmt, codec.time_base = "yuv420p", _TICK
        codec.colorspace = 6  # BT.601, which the conversion uses
        self._last = -1

    def write(self, pixels: Array, time: float) -> None:
        picture = self._to_picture(pixels, format="bgr24")
        self._last = max(self._last + 1, round(time / _TICK))
        picture.pts, picture.time_base = self._last, _TICK
        self._container.mux(self._stream.encode(picture))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode(None))


def draw(picture: Array, records: Sequence[Any]) -> Array:
    """Boxes with their captions, the best on top; or a list of classes in the corner."""
    scale = max(0.4, max(picture.shape) / 1600)
    line = cv2.getTextSize("Ag", _FONT, scale, 1)[0][1] + 6
    for rank, record in reversed(list(enumerate(records))):
        hue = record.class_id * 0.618 % 1  # the golden ratio keeps neighbouring classes apart
        colour = [255 * part for part in colorsys.hsv_to_rgb(hue, 0.7, 1)]
        text = caption(record.label, record.score)
        width = cv2.getTextSize(text, _FONT, scale, 1)[0][0] + 4
        x, y = 0, rank * line
        if isinstance(record, Detection):
            x1, y1, x2, y2 = map(round, record.box)
            cv2.rectangle(picture, (x1, y1), (x2, y2), colour, max(1, round(3 * scale)))
            x, y = max(0, min(x1, picture.shape[1] - width)), max(0, y1 - line)
            if x2 - x1 < width / 2:  # in a crowd, captions would hide what they name
                continue
        cv2.rectangle(picture, (x, y), (x + width, y + line), colour, cv2.FILLED)
        cv2.putText(picture, text, (x + 2, y + line - 4), _FONT, scale, (0, 0, 0), 1, cv2.LINE_AA)
    return picture

"""Output of copies of the inputs, with the results drawn on them."""

import contextlib
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import cv2

from evo._util.atomic import replacing
from evo._util.requirements import extra_advice
from evo._util.tensors import Array
from evo.errors import ConfigError
from evo.frames.images import SUFFIXES
from evo.output.draw import draw
from evo.output.names import OutputNamer
from evo.output.records import Record
from evo.output.writer import Writer
from evo.tasks.task import Task

_VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov")
_TIME_BASE = Fraction(1, 90_000)


class AnnotationWriter(Writer):
    """Writes an image for each image and a video for each other source."""

    def __init__(
        self, target: Path, inputs: Sequence[Path], images: int, videos: int, task: Task
    ) -> None:
        """Prepare to write to `target`: a folder or, for one input, a file."""
        self._task = task
        suffix = target.suffix.lower()
        self._file = target if suffix in (*SUFFIXES, *_VIDEO_SUFFIXES) else None
        if self._file and (images, videos) != ((1, 0) if suffix in SUFFIXES else (0, 1)):
            kind = "image" if suffix in SUFFIXES else "video"
            raise ConfigError(f"--annotate {target} needs one {kind} as input; name a folder.")
        if self._file and target.resolve() in map(Path.resolve, inputs):
            raise ConfigError(f"--annotate {target} would overwrite the input.")
        self._namer = OutputNamer(target.parent if self._file else target, inputs)
        # By source: its encoder, and the stack that closes it and puts its file in place.
        self._videos: dict[str, tuple[_VideoEncoder, contextlib.ExitStack]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: Any) -> None:
        unfinished = contextlib.ExitStack()
        for _, cleanup in self._videos.values():
            unfinished.push(cleanup)
        unfinished.__exit__(*details)

    def write(self, record: Record) -> None:
        if record.frame is None or record.result is None:
            return
        value = [*record.regions, *record.result.value] if record.regions else record.result.value
        [picture] = draw(record.frame, value, task=record.task or self._task).planes
        if record.index is None:
            self._write_image(record.source, picture)
            return
        if record.source not in self._videos:
            self._open_video(record.source, picture)
        encoder, _ = self._videos[record.source]
        encoder.write(picture, record.frame.time or 0)

    def end_source(self, source: str) -> None:
        """Finish the source's video, and free its encoder."""
        if source in self._videos:
            _, cleanup = self._videos.pop(source)
            cleanup.close()

    def _write_image(self, source: str, picture: Array) -> None:
        suffix = ".png" if source.lower().endswith(".png") else ".jpg"
        target = self._file or self._namer.new_path(source, suffix)
        encoding = target.suffix.lower().replace(".jfif", ".jpg")
        with replacing(target) as path:
            path.write_bytes(cv2.imencode(encoding, picture)[1].tobytes())

    def _open_video(self, source: str, first: Array) -> None:
        target = self._file or self._namer.new_path(source, ".mp4")
        with contextlib.ExitStack() as cleanup:
            path = cleanup.enter_context(replacing(target, even_if_interrupted=True))
            encoder = cleanup.enter_context(contextlib.closing(_VideoEncoder(path, first)))
            self._videos[source] = encoder, cleanup.pop_all()


class _VideoEncoder:
    """Encodes H.264 at the first frame's size, with the source's timestamps so drops keep time."""

    def __init__(self, path: Path, first: Array) -> None:
        try:
            import av
        except ImportError:
            raise ConfigError(f"Writing video needs PyAV: {extra_advice('video')}.") from None
        self._to_av_frame = av.VideoFrame.from_ndarray
        self._container = av.open(f"file:{path}", "w")
        self._stream = self._container.add_stream("h264", options={"preset": "veryfast"})
        codec = self._stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in first.shape[:2])
        codec.pix_fmt, codec.time_base = "yuv420p", _TIME_BASE
        codec.colorspace = 6  # BT.601, which the conversion uses
        self._last_pts = -1

    def write(self, pixels: Array, time: float) -> None:
        picture = self._to_av_frame(pixels, format="bgr24")
        self._last_pts = max(self._last_pts + 1, round(time / _TIME_BASE))
        picture.pts, picture.time_base = self._last_pts, _TIME_BASE
        self._container.mux(self._stream.encode(picture))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode(None))

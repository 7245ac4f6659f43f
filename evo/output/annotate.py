"""Output of copies of the inputs, with the results drawn on them."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import cv2

from evo._util.atomic import replacing
from evo._util.requirements import extra_advice
from evo._util.tensors import Array
from evo.errors import ConfigError
from evo.frames.frame import Frame
from evo.frames.images import SUFFIXES
from evo.output.draw import draw
from evo.output.names import OutputNamer
from evo.output.records import Record
from evo.output.writer import Writer
from evo.tasks.task import Task

if TYPE_CHECKING:
    from evo.output.video_encoder import VideoEncoder

_VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov")


class AnnotationWriter(Writer):
    """Writes an image for each image or page, and a video for each other source."""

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
        self._videos: dict[str, tuple[VideoEncoder, contextlib.ExitStack]] = {}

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
        is_page = record.frame.time is None and not self._file
        if record.index is None or is_page:
            self._write_image(record.source, record.index, picture)
            return
        if record.source not in self._videos:
            self._open_video(record.source, picture, record.frame)
        encoder, _ = self._videos[record.source]
        encoder.write(picture, record.frame)

    def end_source(self, source: str) -> None:
        """Finish the source's video, and free its encoder."""
        if source in self._videos:
            encoder, cleanup = self._videos.pop(source)
            encoder.is_whole = True
            cleanup.close()

    def _write_image(self, source: str, page: int | None, picture: Array) -> None:
        suffix = ".png" if source.lower().endswith(".png") else ".jpg"
        if page is not None:
            suffix = f".{page:06}{suffix}"
        target = self._file or self._namer.new_path(source, suffix)
        encoding = target.suffix.lower().replace(".jfif", ".jpg")
        with replacing(target) as path:
            path.write_bytes(cv2.imencode(encoding, picture)[1].tobytes())

    def _open_video(self, source: str, picture: Array, frame: Frame) -> None:
        try:
            from evo.output.video_encoder import VideoEncoder
        except ImportError:
            raise ConfigError(f"Writing video needs PyAV: {extra_advice('video')}.") from None
        target = self._file or self._namer.new_path(source, ".mp4")
        with contextlib.ExitStack() as cleanup:
            path = cleanup.enter_context(replacing(target, even_if_interrupted=True))
            encoder = cleanup.enter_context(contextlib.closing(VideoEncoder(path, picture, frame)))
            self._videos[source] = encoder, cleanup.pop_all()

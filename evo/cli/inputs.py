"""The inputs named on the command line, and the running of an engine over them."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

from evo._util.text import redacted
from evo.analysis.measure.trace import Trace
from evo.engine.batches import frames_to_read_ahead
from evo.engine.hosted import HostedEngine
from evo.engine.result import Result
from evo.errors import FrameError
from evo.frames.files import expand
from evo.frames.frame import Frame
from evo.frames.images import read_image
from evo.frames.sources import Source
from evo.frames.sources.opening import UnopenedSource, has_frames, is_camera, open_source
from evo.output.records import Record
from evo.pipeline import Pipeline
from evo.pipeline.items import Item, PipelineStats
from evo.pipeline.source_worker import Step

MAX_OPEN_VIDEOS = 8
_MAX_OPENING_THREADS = 32
_IMAGES_SOURCE = ""  # the name of the one source that all still images make up


class _NotifyingPipeline(Pipeline):
    """A pipeline that yields its errors, and reports the end of each source to a callback."""

    def __init__(
        self, sources: dict[str, Any], step: Step, in_flight: int, callback: Callable[[str], None]
    ) -> None:
        super().__init__(sources, step, in_flight, errors="yield")
        self._callback = callback

    def _on_source_end(self, name: str) -> None:
        self._callback(name)


class Inputs:
    """The command line's inputs, sorted into images, videos, cameras and unmatched patterns."""

    def __init__(self, patterns: Sequence[str], settings: dict[str, Any]) -> None:
        """Expand the patterns. `settings` are keyword arguments for `open_source`."""
        self._settings = settings
        self.images: list[Path] = []
        self.videos: dict[str, Path] = {}
        self.cameras: dict[str, str | int] = {}
        self.unmatched: list[Record] = []
        self.stats = PipelineStats()
        self._name_counts = Counter[str]()
        for pattern in patterns:
            if is_camera(pattern):
                self.cameras[self._unique_name(redacted(pattern))] = pattern
            elif pattern.isdecimal() and not os.path.exists(pattern):  # noqa: PTH110
                self.cameras[self._unique_name(f"webcam {pattern}")] = int(pattern)
            else:
                self._add_files(pattern)

    def run(
        self, engine: HostedEngine, trace: Trace | None, on_source_end: Callable[[str], None]
    ) -> Generator[Record, None, None]:
        """Run the engine on every input, and yield a record for each frame or error.

        `on_source_end` is called with a source's name after its last record has been taken.
        """
        yield from self.unmatched
        videos = list(self.videos.items())
        groups: list[dict[str, Any]] = [
            dict(videos[start : start + MAX_OPEN_VIDEOS])
            for start in range(0, len(videos) or 1, MAX_OPEN_VIDEOS)
        ]
        groups[-1] |= self.cameras  # they never end, so nothing can come after them
        for group in groups:
            images = self.images if group is groups[0] else []
            yield from self._run_group(engine, trace, group, images, on_source_end)

    def sample(self, limit: int) -> tuple[list[Frame], float]:
        """Return the first frames, from the sources in turn, and the mean seconds to read one."""
        for record in self.unmatched:
            raise FrameError(str(record.error))
        with contextlib.ExitStack() as stack:
            origins = (*self.videos.values(), *self.cameras.values())
            sources: list[Iterator[Frame]] = [map(read_image, self.images)]
            sources += self._open_together(origins[:limit], stack)
            interleaved = (
                frame
                for row in itertools.zip_longest(*sources)
                for frame in row
                if frame is not None
            )
            began = perf_counter()
            frames = list(itertools.islice(interleaved, limit))
            # A camera's frames come at its own pace, which says nothing of their cost.
            return frames, 0 if self.cameras else (perf_counter() - began) / max(len(frames), 1)

    def _open_together(
        self, origins: Sequence[Path | str | int], stack: contextlib.ExitStack
    ) -> list[Source]:
        """Open the sources at once, since each URL waits for its server. `stack` closes them."""
        with ThreadPoolExecutor(_MAX_OPENING_THREADS) as pool:
            futures = [pool.submit(open_source, origin, **self._settings) for origin in origins]
        for future in futures:
            if future.exception() is None:
                stack.enter_context(future.result())
        return [future.result() for future in futures]

    def _run_group(
        self,
        engine: HostedEngine,
        trace: Trace | None,
        group: dict[str, Any],
        images: list[Path],
        on_source_end: Callable[[str], None],
    ) -> Iterator[Record]:
        """Run one pipeline over some videos or cameras, and the images."""

        def step(item: Frame | Path) -> tuple[Frame, Result]:
            began = perf_counter()
            frame = engine.processors.read_image(item) if isinstance(item, Path) else item
            decoded = began if frame is item else perf_counter()
            result = engine.infer(frame)
            if trace:
                name = item.name if isinstance(item, Path) else f"frame {item.index}"
                trace.frame(name, began, decoded, result.timing)
            return frame, result

        sources: dict[str, Any] = {_IMAGES_SOURCE: images}
        sources |= {name: UnopenedSource(origin, self._settings) for name, origin in group.items()}
        # Files keep a frame ready for each stream. For a camera, that would only add lag.
        live = self._settings.get("live")
        if live is None:
            live = any(name in self.cameras for name in group)
        streams = sum(device.streams for device in engine.plan.devices)
        in_flight = streams if live else frames_to_read_ahead(engine.plan.devices)
        with _NotifyingPipeline(sources, step, min(in_flight, 1024), on_source_end) as items:
            try:
                yield from map(_to_record, items)
            finally:
                self.stats |= items.stats()
                del self.stats[_IMAGES_SOURCE]

    def _add_files(self, pattern: str) -> None:
        try:
            paths = expand(pattern)
        except FrameError as error:
            self.unmatched.append(Record(redacted(pattern), error=error))
            return
        for path in paths:
            if has_frames(path):
                self.videos[self._unique_name(redacted(str(path)))] = path
            else:
                self.images.append(path)

    def _unique_name(self, wanted: str) -> str:
        """Return `wanted`, with a number added if another source already has that name."""
        name = wanted
        while name in self.videos or name in self.cameras:
            self._name_counts[wanted] += 1
            name = f"{wanted} ({self._name_counts[wanted] + 1})"
        return name


def _to_record(item: Item) -> Record:
    source = redacted(str(item.frame)) if item.source == _IMAGES_SOURCE else item.source
    frame, result = item.value or (item.frame if isinstance(item.frame, Frame) else None, None)
    return Record(source, result, item.error, frame, item.dropped)

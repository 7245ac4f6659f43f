"""The command line's inputs, through an engine, as records."""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from evo._util.text import redacted
from evo.analysis.measure.trace import Trace
from evo.engine.engine import Engine, engine_core
from evo.engine.result import Result
from evo.errors import EvoError, FrameError
from evo.frames.files import expand
from evo.frames.frame import Frame
from evo.frames.images import read_image
from evo.frames.sources.opening import is_camera, is_video, open_source
from evo.output.records import Record
from evo.pipeline import Pipeline
from evo.pipeline.items import Item, PipelineStats

_FILES_AT_ONCE = 8
_IMAGES = ""  # the name of the one source that all still images make up


class Inputs:
    def __init__(self, patterns: Sequence[str], settings: dict[str, Any]) -> None:
        """`settings` are for `open_source`."""
        self._settings = settings
        self.images: list[Path] = []
        self.videos: dict[str, Path] = {}
        self.cameras: dict[str, str | int] = {}
        self.unmatched: list[Record] = []
        self.stats = PipelineStats()
        for pattern in patterns:
            if is_camera(pattern):
                self.cameras[self._new_name(redacted(pattern))] = pattern
            elif pattern.isdecimal() and not os.path.exists(pattern):  # noqa: PTH110
                self.cameras[self._new_name(f"webcam {pattern}")] = int(pattern)
            else:
                self._add_files(pattern)

    def records(self, engine: Engine, trace: Trace | None) -> Generator[Record, None, None]:
        yield from self.unmatched
        videos = list(self.videos.items())
        groups: list[dict[str, Any]] = [
            dict(videos[n : n + _FILES_AT_ONCE]) for n in range(0, len(videos) or 1, _FILES_AT_ONCE)
        ]
        groups[-1] |= self.cameras  # they never end, so nothing can come after them
        for group in groups:
            yield from self._run(engine, trace, group, self.images if group is groups[0] else [])

    def sample(self, most: int) -> tuple[list[Frame], float]:
        """The first frames, taken from the sources in turn, and the mean seconds to read one."""
        for record in self.unmatched:
            raise FrameError(str(record.error))
        with contextlib.ExitStack() as stack:
            origins = (*self.videos.values(), *self.cameras.values())
            sources: list[Iterator[Frame]] = [map(read_image, self.images)]
            sources += [
                stack.enter_context(open_source(x, **self._settings)) for x in origins[:most]
            ]
            turns = (x for row in itertools.zip_longest(*sources) for x in row if x is not None)
            began = perf_counter()
            frames = list(itertools.islice(turns, most))
            # A camera's frames come at its own pace, which says nothing of their cost.
            return frames, 0 if self.cameras else (perf_counter() - began) / max(len(frames), 1)

    def _run(
        self, engine: Engine, trace: Trace | None, group: dict[str, Any], images: list[Path]
    ) -> Iterator[Record]:
        def step(x: Frame | Path) -> tuple[Frame, Result]:
            began = perf_counter()
            frame = engine_core(engine).processors.read_image(x) if isinstance(x, Path) else x
            decoded = began if frame is x else perf_counter()
            result = engine.infer(frame)
            if trace:
                name = x.name if isinstance(x, Path) else f"frame {x.index}"
                trace.frame(name, began, decoded, result.timing)
            return frame, result

        with contextlib.ExitStack() as stack:
            sources: dict[str, Any] = {_IMAGES: images}
            for name, origin in group.items():
                try:
                    sources[name] = stack.enter_context(open_source(origin, **self._settings))
                except EvoError as error:
                    yield Record(name, error=error)
            # Files keep a frame ready for each stream. For a camera, that would only add lag.
            live = any(getattr(source, "live", False) for source in sources.values())
            in_flight = sum(device.streams for device in engine.plan.devices) * (1 if live else 2)
            with Pipeline(sources, step, min(in_flight, 1024), errors="yield") as items:
                try:
                    yield from map(_record, items)
                finally:
                    self.stats |= {n: each for n, each in items.stats().items() if n != _IMAGES}

    def _add_files(self, pattern: str) -> None:
        try:
            paths = expand(pattern)
        except FrameError as error:
            self.unmatched.append(Record(pattern, error=error))
            return
        for path in paths:
            if is_video(path):
                self.videos[self._new_name(str(path))] = path
            else:
                self.images.append(path)

    def _new_name(self, wanted: str) -> str:
        name, copy = wanted, 1
        while name in self.videos or name in self.cameras:
            copy += 1
            name = f"{wanted} ({copy})"
        return name


def _record(item: Item) -> Record:
    source = str(item.frame) if item.source == _IMAGES else item.source
    frame, result = item.value or (item.frame if isinstance(item.frame, Frame) else None, None)
    return Record(source, result, item.error, frame, item.dropped)

"""Several sources through one step function, at once."""

import queue
import threading
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np

from evo._util import checks
from evo._util.text import redacted
from evo.errors import ConfigError
from evo.pipeline.items import Item, PipelineStats
from evo.pipeline.source_worker import Origin, Place, Step, Track
from evo.scheduling.workers import join

_PARTING = 1.0  # seconds to wait for a reader that may be blocked in its source


class Pipeline(Iterator[Item]):
    """Runs `step(frame)` on each frame of each source, and yields Items, in order within a source.

    sources: by name, each what `open_source` takes or returns, or any iterable.
    in_flight: the frames of one source under way at once; 1 makes a stateful step safe.
    errors: "raise" ends the pipeline at the first error; "yield" gives it as an Item and goes on.
    """

    def __init__(
        self, sources: Mapping[str, Origin], step: Step, in_flight: int = 2, errors: str = "raise"
    ) -> None:
        if not isinstance(sources, Mapping):
            raise ConfigError("sources must map names to sources, as in {'door': 'clip.mp4'}")
        for name, each in sources.items():
            if _is_picture(each):
                raise ConfigError(f"The source {name!r} is one picture; put it in a list.")
        shared = [id(each) for each in sources.values() if isinstance(each, Iterator)]
        if len(set(shared)) < len(shared):
            raise ConfigError("Two names have the same iterator; open a source for each.")
        if not callable(step):
            raise ConfigError(f"step must be a function of one frame, not {type(step).__name__}")
        checks.whole("in_flight", in_flight, 1, 1024)
        self._raising = checks.choice("errors", errors, ("raise", "yield")) == "raise"
        self._done = queue.SimpleQueue[tuple[Track, Place | None] | None]()
        self._tracks = [
            Track(name, origin, step, in_flight, self._done.put) for name, origin in sources.items()
        ]
        self._unfinished = len(self._tracks)
        self._started = self._closed = False

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        interrupted = kind is not None and issubclass(kind, KeyboardInterrupt | SystemExit)
        self._close(_PARTING / 4 if interrupted else None)

    def __next__(self) -> Item:
        self._start()
        while self._unfinished and not self._closed and (done := self._done.get()):
            track, place = done
            if place is None:
                self._unfinished -= 1
                continue
            item = track.deliver(place)
            if item.error and self._raising:
                self.close()
                item.error.add_note(f"In the pipeline's source {redacted(str(item.source))!r}.")
                raise item.error
            return item
        self.close()
        raise StopIteration

    def __del__(self) -> None:
        for track in getattr(self, "_tracks", ()):
            track.stop()

    def stats(self) -> PipelineStats:
        return PipelineStats({track.name: track.stats() for track in self._tracks})

    def close(self) -> None:
        """Stop reading, and wait for the steps that are running. Their items are not delivered."""
        self._close(None)

    def _close(self, patience: float | None) -> None:
        self._closed = True
        self._done.put(None)
        for track in self._tracks:
            track.stop()
        steppers = [thread for track in self._tracks for thread in track.release()]
        join([track.reader for track in self._tracks if track.reader.ident], patience or _PARTING)
        if threading.current_thread() not in steppers:  # two steps must not wait for each other
            join(steppers, patience or threading.TIMEOUT_MAX)

    def _start(self) -> None:
        if not self._started and not self._closed:
            self._started = True
            for track in self._tracks:
                track.reader.start()


def _is_picture(source: object) -> bool:
    """As an iterable, it would pass for a series of rows."""
    if not isinstance(source, np.ndarray) or source.dtype != np.uint8:
        return False
    return source.ndim > 1 and source.shape[2:] in ((), (1,), (3,), (4,))

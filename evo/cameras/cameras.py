"""Running any number of cameras at once, each on its own engine."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from evo.cameras.camera import Camera, CameraUpdate
from evo.frames.sources import Source
from evo.pipeline import Pipeline
from evo.pipeline.items import Item, PipelineStats
from evo.pipeline.source_worker import Finish, SourceWorker, Stages, Step


class Cameras(Iterator[CameraUpdate]):
    """Runs cameras, and yields an update for each frame and each error, in order within a camera.

    Each camera's last update has `ended` set, and a `leave` for everyone still in a zone. That
    holds after `close` too: iteration then gives those updates alone, and ends.

    One thread iterates, and does the tracking. Any thread may call `close` and `stats`, and read a
    Camera's `outage`. To start and stop cameras singly, give each a Cameras of its own.
    """

    def __init__(self, cameras: Iterable[Camera]) -> None:
        self._unfinished = {camera.name: camera for camera in cameras}
        self._pipeline = _CameraPipeline(dict(self._unfinished))

    def __enter__(self) -> Self:
        self._pipeline.__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        self._pipeline.__exit__(*details)

    def __next__(self) -> CameraUpdate:
        while self._unfinished:
            item = self._pipeline.next_item_or_end()
            if not isinstance(item, Item):
                name = next(iter(self._unfinished)) if item is None else item.name
                return self._unfinished.pop(name).finish()
            camera = self._unfinished[item.source]
            if not camera.has_failed:
                update = camera.update(item, self._pipeline.source_of(camera.name))
                if camera.has_failed:
                    self._pipeline.stop_source(camera.name)
                return update
        self.close()
        raise StopIteration

    def stats(self) -> PipelineStats:
        """Return each camera's counts of frames, its frame rate and its lag so far."""
        return self._pipeline.stats()

    def close(self) -> None:
        """Stop reading, and wait for the frames that are being inferred. The engines stay open."""
        self._pipeline.close()


class _CameraPipeline(Pipeline):
    """A pipeline in which each source has its own stages, and can be stopped alone."""

    def __init__(self, cameras: dict[str, Camera]) -> None:
        self._cameras = cameras
        sources = {name: camera.unopened_source() for name, camera in cameras.items()}
        super().__init__(sources, step=lambda frame: frame, errors="yield")
        self._workers_by_name = {worker.name: worker for worker in self._workers}

    def next_item_or_end(self) -> Item | SourceWorker | None:
        """Wait for an item, or for the worker of a source that has ended. None follows the last."""
        return None if self._closed else self._take()

    def source_of(self, name: str) -> Source | None:
        return self._workers_by_name[name].source

    def stop_source(self, name: str) -> None:
        self._workers_by_name[name].stop()

    def _stages_for(self, name: str, step: Step, then: Callable[[str], Finish] | None) -> Stages:
        return self._cameras[name].stages()

    def _in_flight_for(self, name: str, in_flight: int) -> int:
        return self._cameras[name].frames_in_flight()

"""One camera's state, which turns each of its frames into tracks and events."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from time import perf_counter

from evo._util.text import redacted
from evo.cameras.motion import MotionGate
from evo.cameras.settings import CameraSettings
from evo.cameras.tracking.bounds import place_in_picture
from evo.cameras.tracking.clock import SHORT_OUTAGE_S
from evo.cameras.tracking.events import Event
from evo.cameras.tracking.track import Track
from evo.cameras.tracking.tracked_task import TrackedTask
from evo.cameras.tracking.tracker import forget_objects
from evo.engine.batches import frames_to_read_ahead
from evo.engine.hosted import HostedEngine
from evo.engine.result import Result, Timing
from evo.errors import ConfigError, EvoError, FrameError
from evo.frames.frame import Frame
from evo.frames.sources.credentials import password_advice
from evo.frames.sources.opening import UnopenedSource
from evo.frames.sources.settings import DEFAULT_FPS
from evo.frames.sources.source import Source, utc_of
from evo.pipeline.items import Item
from evo.pipeline.source_worker import Stages
from evo.tasks.task import as_task


@dataclass(frozen=True, eq=False)
class CameraUpdate:
    """One frame of a camera, an error, or, if `ended`, the camera's last events.

    result: the engine's. A skipped frame has an earlier one's, with no time spent.
    tracks: None if the camera is not tracked, or there is no result.
    counts: by the name of each zone and line, its number of each kind of event so far.
    dropped: the frames that the source dropped since the last update.
    """

    source: str
    frame: Frame | None = None
    result: Result | None = None
    tracks: list[Track] | None = None
    events: list[Event] = field(default_factory=list)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    skipped: bool = False
    dropped: int = 0
    error: BaseException | None = None
    ended: bool = False


class Camera:
    """A source, its engine, and its tracker, zones and lines. `Cameras` runs it, once.

    task: stores and draws the tracks or, if there are none, the result's value.
    regions: the zones and lines, which `evo.draw` takes.
    outage: why no frames are coming, or None while they are.
    outages: how many times they have stopped coming.
    has_failed: whether it was stopped because its settings do not fit its frames.
    has_changed_size: whether its pictures have come in more than one size.
    """

    def __init__(self, name: str, settings: CameraSettings, engine: HostedEngine) -> None:
        """Check that the engine suits the settings. The source is not opened."""
        self.name, self.settings, self.engine = name, settings, engine
        postprocess = engine.processors.postprocess
        self.task = TrackedTask(postprocess) if settings.is_tracked else as_task(postprocess)
        self.regions = settings.create_regions()
        self.outage: str | None = None
        self.outages = 0
        self.has_failed = False
        self.has_changed_size = False
        self._size: tuple[int, int] | None = None
        self._has_placed_regions = False
        self._options = dict(settings.source_options)
        self._tracker = settings.create_tracker() if settings.is_tracked else None
        self._gate = MotionGate(self._options.get("fps", DEFAULT_FPS)) if settings.motion else None
        self._last_result: Result | None = None
        self._last_frame_at = perf_counter()

    def unopened_source(self) -> UnopenedSource:
        return UnopenedSource(self.settings.source, self._options)

    def stages(self) -> Stages:
        if self._gate is None:
            return Stages(self.engine.infer)
        return Stages(
            self.engine.infer, partial(self._reuse_result, self._gate), self._gate.can_skip
        )

    def frames_in_flight(self) -> int:
        """Return how many of its frames should be under way at once."""
        streams = min(sum(device.streams for device in self.engine.plan.devices), 512)
        if self.settings.is_live:
            return streams  # more would only add lag
        # What is skipped depends on the results so far, and a file must give the same every time.
        return 1 if self._gate else frames_to_read_ahead(self.engine.plan.devices)

    def counts(self) -> dict[str, dict[str, int]]:
        """Return each zone's and line's number of each kind of event, by its name."""
        return {region.name: dict(region.counts) for region in self.regions}

    def update(self, item: Item, source: Source | None) -> CameraUpdate:
        """Take the camera's next item, and return it with its tracks and events."""
        result, skipped = item.value if self._gate and item.value else (item.value, False)
        error, tracks, events = item.error, None, []
        if item.frame is None:
            error = self._hide_source(error)
            events = self._note_outage(error, source)
        else:
            self.outage, self._last_frame_at = None, perf_counter()
            size = item.frame.width, item.frame.height
            self.has_changed_size |= self._size not in (None, size)
            self._size = size
        if result and self._tracker:
            try:
                time = self._time_of(item.frame)
                self._place_regions(item.frame)
                tracks = self._tracker.update(result.value, time, item.frame)
            except EvoError as problem:
                error, result = problem, None
                self.outage, self.has_failed = str(problem), True
            else:
                events = [event for region in self.regions for event in region.update(tracks, time)]
        return CameraUpdate(
            self.name,
            item.frame,
            result,
            tracks,
            self._stamp(events, source),
            self.counts(),
            skipped,
            item.dropped,
            error,
        )

    def finish(self, source: Source | None) -> CameraUpdate:
        """Return the camera's last update, in which everyone who was in a zone leaves it."""
        events = self._stamp(self._lose_objects(), source)
        self._gate = self._last_result = None  # they hold tensors, and a run may have many videos
        return CameraUpdate(self.name, events=events, counts=self.counts(), ended=True)

    def _reuse_result(self, gate: MotionGate, item: Item) -> tuple[Result, bool]:
        """Return a frame's own result or an earlier one, and whether the frame was skipped."""
        if item.value is not None:
            self._last_result = item.value
            gate.remember(item.value.value)
            return item.value, False
        assert self._last_result
        value = gate.still_value()
        return dataclasses.replace(self._last_result, value=value, timing=Timing()), True

    def _time_of(self, frame: Frame) -> float:
        if frame.time is not None:
            return frame.time
        if "fps" not in self._options:
            raise ConfigError("Still images have no times to track by; give the camera's fps.")
        return float((frame.index or 0) / self._options["fps"])

    def _place_regions(self, frame: Frame) -> None:
        if not self._has_placed_regions:
            self._has_placed_regions = True
            for region in self.regions:
                place_in_picture(region, self.name, frame.width, frame.height)

    def _note_outage(self, error: BaseException | None, source: Source | None) -> list[Event]:
        """Record the source's own error, and end the visits if it has been silent for long."""
        self.outages += self.outage is None
        self.outage = str(error)
        if source is not None and not source.live:  # a file's events must not depend on the clock
            return []
        patience = max([SHORT_OUTAGE_S, *(region.patience for region in self.regions)])
        return self._lose_objects() if perf_counter() - self._last_frame_at > patience else []

    def _lose_objects(self) -> list[Event]:
        if self._tracker:
            forget_objects(self._tracker)
        return [event for region in self.regions for event in region.finish()]

    def _stamp(self, events: Iterable[Event], source: Source | None) -> list[Event]:
        """Return the events in order of time, with the camera's name and, if it is live, UTC."""
        return [
            event._replace(source=self.name, utc=_utc_text(source, event.time))
            for event in sorted(events, key=lambda event: event.time)
        ]

    def _hide_source(self, error: BaseException | None) -> BaseException | None:
        """Return a source's error without the values of the variables in its address."""
        if not self.settings.has_variables or not isinstance(error, EvoError):
            return error
        address = str(self.settings.source)
        # A variable is encoded as it is expanded, so encoding it by hand would spoil it.
        message = str(error).replace(password_advice(address), "")
        return FrameError(message.replace(redacted(address), self.settings.shown_source))


def _utc_text(source: Source | None, time: float) -> str | None:
    unix_time = None if source is None else utc_of(source, time)
    if unix_time is None:
        return None
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds")

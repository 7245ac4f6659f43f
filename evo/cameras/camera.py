"""One camera's state, which turns each of its frames into tracks and events."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from evo._util.text import redacted
from evo.cameras.motion import MotionGate
from evo.cameras.scene import Report, Scene
from evo.cameras.settings import CameraSettings
from evo.cameras.tracking.clock import SHORT_OUTAGE_S
from evo.cameras.tracking.events import Event
from evo.cameras.tracking.track import Track
from evo.cameras.tracking.tracked_task import TrackedTask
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
from evo.tasks.boxes import require_boxes
from evo.tasks.task import as_task


@dataclass(frozen=True, eq=False)
class CameraUpdate:
    """One frame of a camera, an error, or, if `ended`, the camera's last events.

    result: the engine's. A skipped frame has an earlier one's, with no time spent.
    tracks: None if the camera is not tracked, or there is no result.
    counts: by the name of each zone and line, its number of each kind of event so far.
    dropped: the frames that the source dropped since the last update.
    event_frames: by id, the frame that an event's box is in, which may be an earlier one.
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
    event_frames: Mapping[int, Frame] = field(default_factory=dict)

    @property
    def occupancy(self) -> dict[str, int]:
        """The number of objects in each zone."""
        zones = ((name, kinds) for name, kinds in self.counts.items() if "enter" in kinds)
        return {name: kinds["enter"] - kinds["leave"] for name, kinds in zones}

    def frame_of(self, event: Event) -> Frame | None:
        """Return the frame that shows the object of one of its events, at the event's box."""
        return self.event_frames.get(event.id)


class Camera:
    """A source, its engine, and its tracker, zones and lines. `Cameras` runs it, once.

    task: stores and draws the tracks or, if there are none, the result's value.
    regions: the zones and lines, which `evo.draw` takes.
    outage: why no frames are coming, or None while they are.
    outages: how many times they have stopped coming.
    has_failed: whether it was stopped because its settings do not fit its frames.
    engines: all that it uses, by name.
    """

    def __init__(
        self,
        name: str,
        settings: CameraSettings,
        engine: HostedEngine,
        engines: Mapping[str, HostedEngine] | None = None,
    ) -> None:
        """Check that the engines suit the settings. The source is not opened.

        `engines` must have those that the settings name for the tracker.
        """
        self.name, self.settings, self.engine = name, settings, engine
        known = {**(engines or {}), settings.engine: engine}
        if missing := [each for each in settings.engine_names if each not in known]:
            raise ConfigError(f"its tracker needs the engine {missing[0]!r}, which is not open")
        self.engines = {name: known[name] for name in settings.engine_names}
        postprocess = engine.processors.postprocess
        if settings.ignore:
            require_boxes("Ignored areas", postprocess)
        self.task = as_task(postprocess)
        if settings.is_tracked:
            tasks = {name: known[each].processors.postprocess for name, each in settings.attributes}
            self.task = TrackedTask(postprocess, tasks)
        self._scene = Scene(name, settings, self.engines)
        self.regions = self._scene.regions
        self.outage: str | None = None
        self.outages = 0
        self.has_failed = False
        self._options = dict(settings.source_options)
        self._gate = MotionGate(self._options.get("fps", DEFAULT_FPS)) if settings.motion else None
        self._last_result: Result | None = None

    @property
    def has_changed_size(self) -> bool:
        """Whether its pictures have come in more than one size."""
        return self._scene.has_changed_size

    def take_over(self, previous: Self) -> None:
        """Keep whatever has not changed of the camera that this one replaces in a reload.

        Call this before stopping that one, and start this one once it has stopped. A zone or line
        with the same name, points and anchor keeps its counts. If the live source is the same, it
        keeps its visits too, tracks keep their ids, and time runs on. A file is read again, and
        they count only what they have not yet seen of it.
        """
        self._scene.take_over(previous._scene)

    def number_after(self, id: int) -> None:
        """Give new objects only ids above this one. Call it before the first frame."""
        self._scene.number_after(id)

    def open_visits(self) -> list[Event]:
        """Return the `leave` that each open visit would have if it ended at its last sighting."""
        return self._scene.open_visits()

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
        error, frame, tracks, report = item.error, item.frame, None, Report([], {})
        if frame is None:
            error = self._hide_source(error)
            report = self._note_outage(error, source)
        else:
            self.outage = None
            try:
                self._scene.meet(frame)
                if result and self.settings.ignore:
                    kept = self._scene.without_ignored(result.value, frame)
                    result = dataclasses.replace(result, value=kept)
                if result and self.settings.is_tracked:
                    time, epoch = self._time_of(frame), utc_of(source, 0) if source else None
                    tracks, report = self._scene.update(result.value, time, frame, epoch)
            except EvoError as problem:
                error, result = problem, None
                self.outage, self.has_failed = str(problem), True
        return CameraUpdate(
            self.name,
            frame,
            result,
            tracks,
            report.events,
            self.counts(),
            skipped,
            item.dropped,
            error,
            event_frames=report.frames,
        )

    def finish(self) -> CameraUpdate:
        """Return the camera's last update, in which every visit ends that is not taken over."""
        events, frames = self._scene.finish()
        self._gate = self._last_result = None  # they hold tensors, and a run may have many videos
        counts = self.counts()
        return CameraUpdate(
            self.name, events=events, counts=counts, ended=True, event_frames=frames
        )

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

    def _note_outage(self, error: BaseException | None, source: Source | None) -> Report:
        """Record the source's own error, and end the visits if it has been silent for long."""
        self.outages += self.outage is None
        self.outage = str(error)
        is_file = source is not None and not source.live  # whose events must not go by the clock
        patience = max([SHORT_OUTAGE_S, *(region.patience for region in self.regions)])
        if is_file or self._scene.seconds_without_frames() <= patience:
            return Report([], {})
        return self._scene.lose_objects()

    def _hide_source(self, error: BaseException | None) -> BaseException | None:
        """Return a source's error without the values of the variables in its address."""
        if not self.settings.has_variables or not isinstance(error, EvoError):
            return error
        address = str(self.settings.source)
        # A variable is encoded as it is expanded, so encoding it by hand would spoil it.
        message = str(error).replace(password_advice(address), "")
        return FrameError(message.replace(redacted(address), self.settings.shown_source))

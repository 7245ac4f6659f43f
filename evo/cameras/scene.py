"""What one camera has seen: its tracks, its zones and lines, and their events."""

import math
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from time import perf_counter
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from evo.cameras.settings import CameraSettings
from evo.cameras.tracking.bounds import place_in_picture
from evo.cameras.tracking.events import (
    Event,
    continue_region,
    followed_ids,
    pending_events,
    position_of,
    shape_of,
)
from evo.cameras.tracking.line import Line
from evo.cameras.tracking.track import Size, Track, provenance_of
from evo.cameras.tracking.tracker import (
    checked_detections,
    continue_tracker,
    forget_objects,
    last_id,
    number_after,
    waiting_tracks,
)
from evo.cameras.tracking.zone import Zone
from evo.engine.engine import Engine
from evo.frames.frame import Frame

Region = Zone | Line


class Report(NamedTuple):
    """Events in order of time and, by id, the frame that each one's box is in."""

    events: list[Event]
    frames: dict[int, Frame]


class Scene:
    """Follows a camera's objects through its zones and lines, on one thread.

    first_size: the width and height of its first picture, once there has been one.
    has_changed_size: whether a later one has had another size.
    """

    def __init__(self, name: str, settings: CameraSettings, engines: Mapping[str, Engine]) -> None:
        self._name, self._settings = name, settings
        self.regions = settings.create_regions()
        self.first_size: Size | None = None
        self.has_changed_size = False
        self._seen_at = perf_counter()  # when it last tracked a frame
        self._ignored = settings.create_ignored_areas()
        self._unplaced = [*map(shape_of, self.regions), *self._ignored]
        self._tracker = settings.create_tracker(engines) if settings.is_tracked else None
        self._last_id = 0  # that an earlier scene gave, which one without a tracker passes on
        self._frames: dict[int, Frame] = {}  # that last showed each object that a region follows
        self._time: float | None = None  # of the last frame
        self._offset: float | None = None  # from its source's time, which a reload starts again
        self._epoch: float | None = None  # the Unix time at its own time 0
        self._counted_until: dict[str, float] = {}  # in a file that is read again, by region
        self._previous: Self | None = None  # until that one has finished, and its state is taken
        self._handed_over: list[Region] | None = None  # with the tracks, to the next scene

    def number_after(self, id: int) -> None:
        """Give new objects only ids above this one."""
        self._last_id = max(self._last_id, id)
        if self._tracker:
            number_after(self._tracker, id)

    def take_over(self, previous: Self) -> None:
        """Go on from a scene that may still be running, but will finish before this one starts."""
        self._previous, unchanged = previous, self._unchanged_regions(previous)
        both = self._settings, previous._settings
        can_go_on = all(settings.is_live and settings.is_tracked for settings in both)
        if can_go_on and self._settings.source == previous._settings.source:
            previous._handed_over = [old for _, old in unchanged]
        for region, old in unchanged:
            for kind in region.counts:
                old.counts.setdefault(kind, 0)
            region.counts = old.counts

    def meet(self, frame: Frame) -> None:
        """Take note of a frame's size. At the first, raise ConfigError if a shape is outside it."""
        self._resume()
        size = frame.width, frame.height
        self.first_size = self.first_size or size
        self.has_changed_size |= size != self.first_size
        while self._unplaced:
            place_in_picture(self._unplaced.pop(0), self._name, *self.first_size)

    def without_ignored(self, detections: Any, frame: Frame) -> list[Any]:
        """Return the detections that stand in no ignored area."""
        size, anchor = (frame.width, frame.height), self._settings.anchor
        areas = [np.array(area.in_picture(*size), np.float32) for area in self._ignored]

        def is_ignored(record: Any) -> bool:
            position = position_of(record.box, anchor)
            return any(cv2.pointPolygonTest(area, position, False) >= 0 for area in areas)

        return [record for record in checked_detections(detections)[0] if not is_ignored(record)]

    def update(
        self, detections: Any, time: float, frame: Frame, epoch: float | None
    ) -> tuple[list[Track], Report]:
        """Return the tracks of a frame that it has met, and the events now certain.

        `epoch` is the Unix time at the source's time 0, if it is live.
        """
        assert self._tracker
        if self._offset is None:  # after a reload, time runs on from the last frame's
            waited = perf_counter() - self._seen_at
            self._offset = 0.0 if self._time is None else self._time + waited - time
        self._time, self._seen_at = time + self._offset, perf_counter()
        self._epoch = None if epoch is None else epoch - self._offset
        tracks = self._tracker.update(detections, self._time, frame)
        return tracks, self._report(self._count(tracks, frame))

    def seconds_without_frames(self) -> float:
        self._resume()
        return perf_counter() - self._seen_at

    def lose_objects(self) -> Report:
        """End every visit."""
        report = self._end_visits(self.regions)
        if self._tracker:
            forget_objects(self._tracker)
        return report

    def finish(self) -> Report:
        """Do as `lose_objects` does, but leave alone whatever another scene will take over."""
        self._resume()
        if self._handed_over is None:
            return self.lose_objects()
        return self._end_visits(each for each in self.regions if each not in self._handed_over)

    def open_visits(self) -> list[Event]:
        """Return the `leave` that each open visit would have if it ended at its last sighting."""
        self._resume()
        return self._stamp(event for region in self.regions for event in pending_events(region))

    def _count(self, tracks: list[Track], frame: Frame | None) -> list[Event]:
        """Give the regions the tracks as of the last frame's time, and return their events."""
        assert self._time is not None
        for track in tracks:
            if shown_in := provenance_of(track).last_frame or frame:
                self._frames[track.id] = shown_in
        events = []
        for region in self.regions:
            if self._time > self._counted_until.get(region.name, -math.inf):
                events += region.update(tracks, self._time)
        return events

    def _end_visits(self, regions: Iterable[Region]) -> Report:
        waiting = waiting_tracks(self._tracker) if self._tracker else []
        events = self._count(waiting, None) if waiting else []
        return self._report(events + [event for region in regions for event in region.finish()])

    def _resume(self) -> None:
        """Take what is to be kept from the previous scene, which has finished by now."""
        previous, self._previous = self._previous, None
        if previous:
            self._take_state(previous)

    def _take_state(self, old: Self) -> None:
        old._resume()  # in case it never ran
        self.number_after(max(old._last_id, last_id(old._tracker) if old._tracker else 0))
        if self._tracker and old._tracker and old._handed_over is not None:
            continue_tracker(self._tracker, old._tracker)
            for region, old_region in self._unchanged_regions(old):
                continue_region(region, old_region)
            self.first_size, self._seen_at, self._frames = old.first_size, old._seen_at, old._frames
            self._time, self._epoch = old._time, old._epoch
            self.has_changed_size = old.has_changed_size
        elif self._settings.source == old._settings.source and not self._settings.is_live:
            reached = -math.inf if old._time is None else old._time
            for region, _ in self._unchanged_regions(old):
                earlier = old._counted_until.get(region.name, reached)
                self._counted_until[region.name] = max(earlier, reached)

    def _unchanged_regions(self, old: Self) -> list[tuple[Region, Region]]:
        """Return each of its regions that another scene has too, with that scene's."""

        def key(region: Region) -> object:
            return type(region), region.name, shape_of(region).points, region.anchor

        theirs = {key(region): region for region in old.regions}
        return [(region, theirs[key(region)]) for region in self.regions if key(region) in theirs]

    def _report(self, events: list[Event]) -> Report:
        frames = {event.id: self._frames[event.id] for event in events}
        followed = {id for region in self.regions for id in followed_ids(region)}
        self._frames = {id: self._frames[id] for id in followed}
        return Report(self._stamp(events), frames)

    def _stamp(self, events: Iterable[Event]) -> list[Event]:
        """Return the events in order of time, with the camera's name and, if it is live, UTC."""
        return [
            event._replace(source=self._name, utc=self._utc_text(event.time))
            for event in sorted(events, key=lambda event: event.time)
        ]

    def _utc_text(self, time: float) -> str | None:
        if self._epoch is None:
            return None
        return datetime.fromtimestamp(self._epoch + time, UTC).isoformat(timespec="milliseconds")

"""What a user says about one camera, as a value that can be compared."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evo._util import checks
from evo.cameras.tracking.events import ANCHORS
from evo.cameras.tracking.line import Line
from evo.cameras.tracking.shape import Point, Shape, polygon
from evo.cameras.tracking.tracker import Tracker
from evo.cameras.tracking.zone import Zone
from evo.engine.engine import Engine
from evo.errors import ConfigError
from evo.frames.sources.opening import is_camera

Outlines = tuple[tuple[str, tuple[Point, ...]], ...]
Keywords = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class CameraSettings:
    """One camera's source, and what to do with its frames. Equal settings behave the same.

    source: what `open_source` takes. It may hold a password, so it is never shown.
    shown_source: the source as messages give it.
    engine: the name of the engine that runs its frames.
    source_options: keyword arguments for `open_source`, such as `max_fps`, in order of name.
    track: whether to follow objects even without a zone or a line.
    tracker_options: keyword arguments for `Tracker`, besides its engines.
    zones, lines: the name and the points of each.
    dwells: the name of each zone that gives dwell events, and after how many seconds.
    has_variables: whether parts of the source came from environment variables.
    ignore: the points of each area whose objects are left out.
    appearance: the name of the engine by which the tracker recognises objects.
    attributes: the name of each of the tracker's, and of its engine.
    """

    source: str | int = field(repr=False)
    shown_source: str
    engine: str
    source_options: Keywords = ()
    motion: bool = False
    track: bool = False
    tracker_options: Keywords = ()
    zones: Outlines = ()
    lines: Outlines = ()
    anchor: str = "bottom"
    has_variables: bool = False
    dwells: tuple[tuple[str, float], ...] = ()
    ignore: tuple[tuple[Point, ...], ...] = ()
    appearance: str | None = None
    attributes: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        checks.choice("anchor", self.anchor, ANCHORS)
        Tracker(**dict(self.tracker_options))
        self.create_ignored_areas()
        names = set()
        for region in self.create_regions():
            if region.name in names:
                raise ConfigError(f"Two zones or lines are named {region.name!r}; rename one.")
            names.add(region.name)

    @property
    def is_tracked(self) -> bool:
        """Whether objects are followed from frame to frame."""
        return bool(self.track or self.zones or self.lines)

    @property
    def engine_names(self) -> tuple[str, ...]:
        """The engine that runs its frames, and then those that its tracker runs on crops."""
        names = self.engine, self.appearance, *(engine for _, engine in self.attributes)
        return tuple(name for name in names if name is not None)

    @property
    def file(self) -> Path | None:
        """The source's path, or None for a URL or a webcam."""
        return None if isinstance(self.source, int) or is_camera(self.source) else Path(self.source)

    @property
    def is_live(self) -> bool:
        """Whether the source should be live. A URL may yet prove to serve a file."""
        return bool(dict(self.source_options).get("live", self.file is None))

    def create_tracker(self, engines: Mapping[str, Engine]) -> Tracker:
        attributes = {name: engines[engine] for name, engine in self.attributes}
        appearance = None if self.appearance is None else engines[self.appearance]
        return Tracker(**dict(self.tracker_options), appearance=appearance, attributes=attributes)

    def create_ignored_areas(self) -> list[Shape]:
        return [polygon(ignored_area(index), points) for index, points in enumerate(self.ignore)]

    def create_regions(self) -> tuple[Zone | Line, ...]:
        """Return new zones and lines, which wait for an object longer than the tracker does."""
        patience = min(max(dict(self.tracker_options).get("patience", 0) + 1.0, 2.0), 3600)
        dwells = dict(self.dwells)
        regions: list[Zone | Line] = [
            Zone(name, points, anchor=self.anchor, patience=patience, dwell=dwells.get(name))
            for name, points in self.zones
        ]
        for name, points in self.lines:
            if len(points) != 2:
                raise ConfigError(f"The line {name!r} needs two points, not {len(points)}.")
            regions.append(Line(name, points[0], points[1], anchor=self.anchor, patience=patience))
        return tuple(regions)


def ignored_area(index: int) -> str:
    """Return how a message names one of the areas in `ignore`."""
    return f"The ignored area {index + 1}"

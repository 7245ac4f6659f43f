"""The Track record, and what it tells zones and lines besides its fields."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from evo.frames.frame import Frame
from evo.tasks import drawing
from evo.tasks.context import Box
from evo.tasks.detect import Detection
from evo.tasks.extended_detect import ExtendedDetection

Size = tuple[int, int]


class Provenance(NamedTuple):
    """Where a track comes from. Tracks, zones and lines meet in the first picture's pixels.

    first_size: the width and height of the source's first picture, if the tracker is given frames.
    scale: what takes an x and a y from this frame's pixels to that picture's.
    earlier: for a new id, the time and the box of each sighting before it, in those pixels.
    last_frame: for an object that went before it had its id, the frame that last showed it. All
        its sightings are then in `earlier`.
    """

    first_size: Size | None = None
    scale: tuple[float, float] = (1.0, 1.0)
    earlier: Sequence[tuple[float, Box]] = ()
    last_frame: Frame | None = None

    def scaled(self, box: Box) -> Box:
        """Return a box of this frame in the first picture's pixels."""
        (x1, y1, x2, y2), (x_scale, y_scale) = box, self.scale
        return x1 * x_scale, y1 * y_scale, x2 * x_scale, y2 * y_scale


class _Fields(NamedTuple):
    id: int
    box: Box
    score: float
    class_id: int
    label: str
    detection: Any


class Track(_Fields):
    """One object in one frame. `detection` is the record that it was matched to, mask and all.

    Its class is the one that it has mostly had, so a detector's flicker does not show.
    `attributes` has what the tracker's other engines say of it.
    """

    # These are not fields, so they are neither unpacked nor compared.
    attributes: Mapping[str, Any] = MappingProxyType({})
    _provenance: Provenance

    def draw(self, canvas: drawing.Canvas) -> None:
        """Draw the box with its id, and any mask or keypoints, in a colour of the id's own."""
        texts = (value for value in self.attributes.values() if isinstance(value, str))
        label = ", ".join([f"#{self.id} {self.label}", *texts])
        if isinstance(self.detection, ExtendedDetection):
            drawing.draw_record(canvas, replace(self.detection, class_id=self.id, label=label))
        elif isinstance(self.detection, Detection):  # which may be a face, with its landmarks
            self.detection._replace(class_id=self.id, label=label).draw(canvas)
        else:
            canvas.draw_box(self.box, drawing.caption(label, self.score), self.id)


def with_provenance(track: Track, provenance: Provenance) -> Track:
    track._provenance = provenance  # noqa: SLF001 (so that it is no public name)
    return track


def renamed(track: Track, id: int, provenance: Provenance) -> Track:
    """Return a copy of a track with another id."""
    copy = track._replace(id=id)
    copy.attributes = track.attributes
    return with_provenance(copy, provenance)


def provenance_of(track: Any) -> Provenance:
    """Return a track's provenance, which is empty for one that no Tracker made."""
    return getattr(track, "_provenance", None) or Provenance()

"""Gives an object that comes back, or out from behind something, the id that it had.

The first crops of a newcomer are poor, since it is only partly in view. So while it could be
someone who has gone, it waits under a provisional id, which is negative and never reported. Zones
and lines get its sightings afterwards, with their own times.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from evo._util.tensors import Array
from evo.cameras.tracking import crops
from evo.cameras.tracking.track import Track, provenance_of, renamed
from evo.errors import ConfigError
from evo.frames.frame import Frame
from evo.tasks.context import Box
from evo.tasks.embed import Embed

_MAX_WAIT_S = 2.5  # from a newcomer's first sighting, after which it is someone new
_MAX_UNSEEN_S = 0.5  # while it waits, after which it has gone
_CLEAR_MARGIN = 0.1  # under `similarity`; a steady look that is so unlike everyone is someone new
_FIRST_CROPS, _FIRST_INTERVAL_S, _LATER_INTERVAL_S = 12, 0.3, 5.0


@dataclass(slots=True)
class _Look:
    """How an object looks, and when it was last seen."""

    class_id: int = 0
    seen_at: float = 0.0
    cropped_at: float = -math.inf
    vectors: int = 0
    total: Array | None = None  # of its crops' unit vectors
    recent: list[Array] = field(default_factory=list)  # the last two

    def is_due(self, now: float) -> bool:
        interval = _FIRST_INTERVAL_S if self.vectors < _FIRST_CROPS else _LATER_INTERVAL_S
        return now - self.cropped_at >= interval - 1e-9

    def add(self, vector: Array) -> None:
        self.total = vector if self.total is None else self.total + vector
        self.recent, self.vectors = [*self.recent[-1:], vector], self.vectors + 1


@dataclass(slots=True)
class _Newcomer:
    """An object that waits for its id, with its last track and that track's frame."""

    track: Track
    frame: Frame
    look: _Look = field(default_factory=_Look)
    sightings: list[tuple[float, Box]] = field(default_factory=list)


class Appearance:
    """Remembers how the objects of one source look, by an engine's embeddings of their crops.

    `give_id(provisional, earlier)` makes a provisional id the earlier one or, for None, a new one,
    and returns that.
    """

    def __init__(
        self,
        engine: object,
        similarity: float,
        remember: float,
        give_id: Callable[[int, int | None], int],
    ) -> None:
        self.engine = crops.checked_engine("appearance", engine)
        if not isinstance(task := crops.task_of(self.engine), Embed):
            raise ConfigError(
                f"The engine for appearance needs the task embed, not {type(task).__name__}."
            )
        self._similarity, self._remember, self._give_id = similarity, remember, give_id
        self.looks = OrderedDict[int, _Look]()  # by id, the longest unseen first
        self._newcomers: dict[int, _Newcomer] = {}

    def identify(
        self, tracks: Mapping[int, Track], boxes: Array, frame: Frame, now: float
    ) -> list[Track]:
        """Return the tracks whose ids are settled. Each is given by its row of `boxes`."""
        looks = {row: self._see(track, frame, now) for row, track in tracks.items()}
        while self.looks and now - next(iter(self.looks.values())).seen_at > self._remember:
            self.looks.popitem(last=False)
        due = [row for row in looks if looks[row].is_due(now) and _shows_one(row, boxes, frame)]
        for row in due:
            looks[row].cropped_at = now
        for at, vector in crops.run_on_crops("appearance", self.engine, frame, boxes[due]).items():
            looks[due[at]].add(_unit(vector))
        settled = [self._settle(id, now) for id in list(self._newcomers)]
        return [track for track in (*tracks.values(), *settled) if track and track.id > 0]

    def release(self) -> list[Track]:
        """Give every newcomer an id, because no more frames will come."""
        settled = [self._settle(id, math.inf) for id in list(self._newcomers)]
        return [track for track in settled if track]

    def _see(self, track: Track, frame: Frame, now: float) -> _Look:
        if track.id > 0:
            look = self.looks.setdefault(track.id, _Look())
            self.looks.move_to_end(track.id)
        else:
            newcomer = self._newcomers.setdefault(track.id, _Newcomer(track, frame))
            newcomer.track, newcomer.frame, look = track, frame, newcomer.look
            provenance = provenance_of(track)
            newcomer.sightings += [*provenance.earlier, (now, provenance.scaled(track.box))]
        look.class_id, look.seen_at = track.class_id, now
        return look

    def _settle(self, provisional: int, now: float) -> Track | None:
        """Return a newcomer's track under its lasting id, or None if it must wait longer."""
        newcomer = self._newcomers[provisional]
        look, came_at = newcomer.look, newcomer.sightings[0][0]
        absent = {  # whoever has been in view together with it is someone else
            id: other.total
            for id, other in self.looks.items()
            if other.seen_at < came_at and other.class_id == look.class_id
            if other.total is not None
        }
        earlier, can_wait = None, bool(absent)
        if absent and look.cropped_at == now:
            earlier, can_wait = self._recognise(look, absent)
        if can_wait and now - came_at < _MAX_WAIT_S and now - look.seen_at <= _MAX_UNSEEN_S:
            return None

        del self._newcomers[provisional]
        id = self._give_id(provisional, earlier)
        if earlier:  # what is remembered outweighs the newcomer's first crops
            look.total = absent[earlier] + sum(look.recent)
        self.looks[id] = look
        self.looks.move_to_end(id)
        provenance = provenance_of(newcomer.track)._replace(earlier=newcomer.sightings[:-1])
        if look.seen_at < now:
            provenance = provenance._replace(earlier=newcomer.sightings, last_frame=newcomer.frame)
        return renamed(newcomer.track, id, provenance)

    def _recognise(self, look: _Look, absent: Mapping[int, Array]) -> tuple[int | None, bool]:
        """Return the id that a newcomer's last crops match, if any, and whether more could help."""
        if not look.recent:
            return None, True
        similarities = _unit(np.stack(list(absent.values()))) @ _unit(np.sum(look.recent, axis=0))
        if similarities.max() >= self._similarity:
            return list(absent)[similarities.argmax()], False
        is_steady = len(look.recent) > 1 and look.recent[0] @ look.recent[1] >= self._similarity
        return None, not is_steady or similarities.max() > self._similarity - _CLEAR_MARGIN


def _shows_one(row: int, boxes: Array, frame: Frame) -> bool:
    return crops.has_pixels(boxes[row], frame) and not crops.is_covered(row, boxes)


def _unit(vectors: Array) -> Array:
    scaled: Array = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
    return scaled

"""What a tracker remembers of one object, besides its filter."""

import sys
from dataclasses import dataclass, field
from typing import Any

from evo.cameras.tracking.attributes import Answers
from evo.cameras.tracking.track import Provenance, Track, with_provenance
from evo.tasks.context import Box

_VOTE_DECAY = 0.95  # for each sighting, so that a class which has really changed wins in the end


@dataclass(slots=True)
class KnownObject:
    """An object, which may have no id yet. The first four fields are of its last sighting."""

    box: Box = (0, 0, 0, 0)
    score: float = 0.0
    seen_at: float = 0.0
    watched: float = 0.0  # by the Clock
    id: int | None = None
    sightings: int = 0
    misses: int = 0  # frames since it was seen
    unreported: list[tuple[float, Box]] = field(default_factory=list)  # sightings before its id
    votes: dict[tuple[int, str], float] = field(default_factory=dict)  # by class and label
    answers: Answers = field(default_factory=Answers)

    @property
    def is_stray(self) -> bool:
        """Whether it may yet prove to be a quick object, which other frames saw elsewhere."""
        return self.sightings == 1 or bool(self.unreported)

    def was_sure(self, score: float) -> bool:
        """Return whether it was in the last frame, with this score or more."""
        return self.sightings > 0 and not self.misses and self.score >= score

    def see(self, detection: Any, box: Box, now: float, watched: float) -> None:
        self.box, self.score, self.seen_at, self.watched = box, detection.score, now, watched
        self.sightings, self.misses = self.sightings + 1, 0
        if self.id is None:
            self.unreported.append((now, box))
        seen = detection.class_id, detection.label
        self.votes = {kind: v * _VOTE_DECAY for kind, v in self.votes.items() if v > 0.01}
        self.votes[seen] = self.votes.get(seen, 0) + detection.score

    def report(self, detection: Any, provenance: Provenance) -> Track:
        """Return the track of the detection that it was just seen as, in the class that leads."""
        assert self.id
        kind = max(self.votes, key=self.votes.__getitem__)
        if self.unreported:
            provenance, self.unreported = provenance._replace(earlier=self.unreported), []
        track = Track(self.id, detection.box, detection.score, *kind, detection)
        track.attributes = self.answers.values
        return with_provenance(track, provenance)

    def retire(self) -> None:
        """Give it up, because its sighting proved to be another object's."""
        self.id, self.sightings, self.misses, self.unreported = None, 0, sys.maxsize, []

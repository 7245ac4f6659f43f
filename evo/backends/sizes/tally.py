"""How much time each input size has cost without code of its own. It outlives the process."""

import contextlib
import json
from typing import NamedTuple

from evo import cache

Size = tuple[tuple[int, ...], ...]
"""The shape of each of a model's inputs."""

_MAX_SIZES = 256
_SAVE_AFTER_S = 1.0
_MIN_FRAMES = 3
_MAX_DOUBLINGS = 6  # so that a program that runs for long is never kept waiting for long


class Cost(NamedTuple):
    seconds: float = 0.0  # of CPU time
    frames: int = 0
    attempts: int = 0  # at compiling, which were cut short or failed

    def has_paid_for(self, seconds: float, frames: int) -> bool:
        """Whether this is as much as some work that takes so many seconds, and so many frames."""
        if self.frames < _MIN_FRAMES:
            return False
        price = seconds + frames * self.seconds / self.frames
        return self.seconds >= price * (1 << min(self.attempts, _MAX_DOUBLINGS))


class Tally:
    """The costs of the sizes that came last. It takes no lock: a race loses a frame's cost."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._costs = self._read()
        self._unsaved: dict[Size, Cost] = {}
        self._unsaved_seconds = 0.0

    def add(self, size: Size, seconds: float) -> Cost:
        """Count one frame, and return its size's total."""
        _add(self._unsaved, size, Cost(seconds, 1))
        total = _add(self._costs, size, Cost(seconds, 1))
        self._unsaved_seconds += seconds
        if self._unsaved_seconds > _SAVE_AFTER_S:
            self.save()
        return total

    def save(self) -> None:
        """Add this process's new costs to the stored ones."""
        if self._unsaved:
            self._write({})

    def restart(self, size: Size, attempts: int) -> None:
        """Set a size's time back to nothing, for all processes."""
        self._costs[size] = Cost(attempts=attempts)
        self._write({size: Cost(attempts=attempts)})

    def _write(self, replacements: dict[Size, Cost]) -> None:
        unsaved, self._unsaved, self._unsaved_seconds = self._unsaved, {}, 0.0
        costs = self._read()
        for size, cost in unsaved.copy().items():
            _add(costs, size, cost)
        cache.write_record(self._key, json.dumps(list((costs | replacements).items())))

    def _read(self) -> dict[Size, Cost]:
        try:
            rows = json.loads(cache.read_record(self._key) or "[]")
            return {
                tuple(map(tuple, size)): Cost(float(seconds), int(frames), int(attempts))
                for size, (seconds, frames, attempts) in rows
            }
        except (ValueError, TypeError):  # it is damaged
            return {}


def _add(costs: dict[Size, Cost], size: Size, cost: Cost) -> Cost:
    """Add to a size's cost, and drop the size that has been away longest if there are too many."""
    before = costs.pop(size, Cost())
    seconds, frames = before.seconds + cost.seconds, before.frames + cost.frames
    total = costs[size] = Cost(seconds, frames, before.attempts)
    if len(costs) > _MAX_SIZES:
        with contextlib.suppress(RuntimeError, KeyError):  # another thread is doing the same
            del costs[next(iter(costs))]
    return total

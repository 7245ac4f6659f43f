"""How much time each input size has cost without code of its own. It outlives the process."""

import contextlib
import json
from typing import NamedTuple

from evo import cache

Size = tuple[tuple[int, ...], ...]
"""The shape of each of a model's inputs."""

_MAX_SIZES = 256
_SAVE_AFTER_S = 1.0


class Cost(NamedTuple):
    seconds: float = 0.0  # of CPU time
    frames: int = 0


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

    def save(self, forget: Size | None = None) -> None:
        """Add this process's new costs to the stored ones. A size to `forget` starts again."""
        unsaved, self._unsaved, self._unsaved_seconds = self._unsaved, {}, 0.0
        if not unsaved and forget is None:
            return
        costs = self._read()
        for size, cost in unsaved.copy().items():
            _add(costs, size, cost)
        if forget is not None:
            costs.pop(forget, None)
            self._costs.pop(forget, None)
        cache.write_record(self._key, json.dumps(list(costs.items())))

    def _read(self) -> dict[Size, Cost]:
        try:
            return {
                tuple(map(tuple, size)): Cost(float(seconds), int(frames))
                for size, (seconds, frames) in json.loads(cache.read_record(self._key) or "[]")
            }
        except (ValueError, TypeError):  # it is damaged
            return {}


def _add(costs: dict[Size, Cost], size: Size, cost: Cost) -> Cost:
    """Add to a size's cost, and drop the size that has been away longest if there are too many."""
    before = costs.pop(size, Cost())
    total = costs[size] = Cost(before.seconds + cost.seconds, before.frames + cost.frames)
    if len(costs) > _MAX_SIZES:
        with contextlib.suppress(RuntimeError, KeyError):  # another thread is doing the same
            del costs[next(iter(costs))]
    return total

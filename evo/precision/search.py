"""Finds the sensitive layers: the few that must stay in float for a model to be accurate."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

from evo.precision.accuracy import AccuracyChecker, CheckResult, Runnable
from evo.precision.progress import tracked

Build = Callable[[Collection[str]], Runnable]
"""Converts the given layers, and leaves the others in float."""

# Added to each layer's cost, as a share of the mean, so that free layers do not always rank first.
_BASE_COST = 0.2
# A model that uses more than this share of the tolerance gets a safety margin...
_MAX_TOLERANCE_USED = 0.6
# ...for which this share of its work may stay in float.
_MARGIN_COST = 0.15
# Each layer is ranked on the most of these frames, or on fewer if all that would take more work.
_RANKING_FRAMES, _RANKING_MACS = range(3, 9), 1.7e12

Layers = tuple[str, ...]


def find_sensitive_layers(
    layers: Sequence[str],
    emulate: Build,
    checker: AccuracyChecker,
    load: Build | None = None,
    costs: Mapping[str, float] | None = None,
) -> tuple[list[str], CheckResult]:
    """Return the layers to keep in float, and the result of the accuracy check with them kept.

    Each layer is converted alone to measure its error. The worst are then kept in float, as few as
    will pass, and never more than half: beyond that, little would be gained. Given the `costs` of
    keeping each, layers are also ranked by error per cost, and the cheaper result wins.

    `emulate` must be quick. `load` uses the real backend and may be slow: it checks the search's
    result, and more layers are kept until it passes.
    """
    search = _Search(layers, emulate, checker, costs or {})
    kept: Layers = ()
    if not search.is_finished(emulate, kept):
        kept = search.needed_margin() or search.shortest_prefix(search.best_ranking())
    if costs and search.check(emulate, kept).tolerance_used > _MAX_TOLERANCE_USED:
        kept = search.add_margin(kept)
    while load and not search.is_finished(load, kept):
        count = min(len(kept) * 5 // 4 + 2, search.max_kept)
        kept = search.best_ranking()[:count]
    return list(kept), search.check(load or emulate, kept)


class _Search:
    """The steps of the search, which share their accuracy checks and rankings."""

    def __init__(
        self,
        layers: Sequence[str],
        emulate: Build,
        checker: AccuracyChecker,
        costs: Mapping[str, float],
    ) -> None:
        self.max_kept = len(layers) // 2
        self._layers = layers
        self._emulate = emulate
        self._checker = checker
        self._costs = costs
        self._checks: dict[tuple[Build, Layers], CheckResult] = {}

    def check(self, build: Build, kept: Layers) -> CheckResult:
        """Check the model with all its layers converted but `kept`."""
        if (build, kept) not in self._checks:
            converted = build([name for name in self._layers if name not in kept])
            self._checks[build, kept] = self._checker.check(converted)
        return self._checks[build, kept]

    def is_finished(self, build: Build, kept: Layers) -> bool:
        """Return whether the model passes, cannot be checked, or may keep no more layers."""
        result = self.check(build, kept)
        return result.passed or result.agreement is None or len(kept) == self.max_kept

    def best_ranking(self) -> Layers:
        """Return the ranking that passes at the lowest cost, or the first if none passes."""

        def cost(ranking: Layers) -> float:
            kept = self.shortest_prefix(ranking)
            if not self._passes(kept):
                return math.inf
            return sum(self._costs.get(name, 0) for name in kept)

        return min(self._rankings, key=cost)

    def shortest_prefix(self, ranking: Layers) -> Layers:
        """Find how few of the first layers must be kept, by doubling and then bisecting."""
        failing, count = 0, 1
        while not self.is_finished(self._emulate, ranking[:count]):
            failing, count = count, min(2 * count, self.max_kept)
        while count - failing > 1 and self._passes(ranking[:count]):
            middle = (failing + count) // 2
            if self._passes(ranking[:middle]):
                count = middle
            else:
                failing = middle
        return ranking[:count]

    def add_margin(self, kept: Layers) -> Layers:
        """Keep some more cheap layers, as a model that only just passes may fail elsewhere."""
        return (
            self._margin if set(self._margin) > set(kept) and self._passes(self._margin) else kept
        )

    def needed_margin(self) -> Layers:
        """Return the margin's layers if the model only just passes even with them, or else none.

        With fewer it would get the margin anyway, so there is no need to find out how few will do.
        """
        if not any(self._costs.values()) or not self._passes(self._margin):
            return ()
        is_close = self.check(self._emulate, self._margin).tolerance_used > _MAX_TOLERANCE_USED
        return self._margin if is_close else ()

    @functools.cached_property
    def _margin(self) -> Layers:
        ranking = self._rankings[-1][: self.max_kept]
        budget = _MARGIN_COST * sum(self._costs.values())
        totals = itertools.accumulate(self._costs[name] for name in ranking)
        return ranking[: sum(total <= budget for total in totals)]

    def _passes(self, kept: Layers) -> bool:
        return self.check(self._emulate, kept).passed

    @functools.cached_property
    def _rankings(self) -> list[Layers]:
        """The layers, worst first: by error and, if there are costs, by error per cost."""
        affordable = round(_RANKING_MACS / max(sum(self._costs.values()) * len(self._layers), 1))
        frames = min(max(affordable, _RANKING_FRAMES[0]), _RANKING_FRAMES[-1])
        errors = {
            name: self._checker.measure_error(self._emulate([name]), frames)
            for name in tracked(self._layers, "Finding sensitive layers")
        }
        scores = [errors]
        if any(self._costs.values()):
            base = _BASE_COST * statistics.fmean(self._costs.values())
            scores.append({name: errors[name] / (self._costs[name] + base) for name in errors})
        return [tuple(sorted(errors, key=score.__getitem__, reverse=True)) for score in scores]

"""Finding the few layers that have to stay in float."""

import functools
import itertools
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

from evo._util.progress import tracked
from evo.precision.judge import Judge, Runnable, Verdict

Build = Callable[[Collection[str]], Runnable]
"""Converts the given layers, and leaves the others in float."""

_LEAST_COST = 0.2  # of the mean layer's, so that a layer that costs nothing is not kept for nothing
_COMFORTABLE = 0.6  # of the tolerance
_SPARE_WORK = 0.15  # of the model's, that may be kept in float for a margin


def fewest_floats(
    layers: Sequence[str],
    build: Build,
    judge: Judge,
    deploy: Build | None = None,
    costs: Mapping[str, float] | None = None,
) -> tuple[list[str], Verdict]:
    """The layers to keep in float, and the verdict then.

    Each layer is converted alone to see what harm it does. The most harmful are then kept, as
    few as will pass, and never more than half: beyond that, little would be gained. With the
    `costs` of keeping each, they are also ranked by harm for its cost, and the cheaper result wins.
    A model that only just passes may fail on other frames, so it keeps some cheap ones more.

    `build` must be quick. `deploy` may be slow, and has the last word: it is tried on the search's
    result, and then with more layers kept until it passes.
    """
    most = len(layers) // 2

    @functools.cache
    def verdict(builder: Build, kept: tuple[str, ...]) -> Verdict:
        return judge.verdict(builder([name for name in layers if name not in kept]))

    def is_settled(builder: Build, kept: tuple[str, ...]) -> bool:
        found = verdict(builder, kept)
        return found.passed or found.agreement is None or len(kept) == most

    @functools.cache
    def rankings() -> list[tuple[str, ...]]:
        names = tracked(layers, "Finding sensitive layers")
        merits = [harm := {name: judge.harm(build([name])) for name in names}]
        if costs and (least := _LEAST_COST * statistics.fmean(costs.values())):
            merits.append({name: harm[name] / (costs[name] + least) for name in layers})
        return [tuple(sorted(layers, key=merit.__getitem__, reverse=True)) for merit in merits]

    def shortest_start(ranking: tuple[str, ...]) -> tuple[str, ...]:
        failing, count = 0, 1
        while not is_settled(build, ranking[:count]):
            failing, count = count, min(2 * count, most)
        while count - failing > 1 and verdict(build, ranking[:count]).passed:
            middle = (failing + count) // 2
            passes = verdict(build, ranking[:middle]).passed
            failing, count = (failing, middle) if passes else (middle, count)
        return ranking[:count]

    def expense(ranking: tuple[str, ...]) -> tuple[bool, float]:
        kept = shortest_start(ranking)
        passes = verdict(build, kept).passed
        return not passes, sum(costs[name] for name in kept) if costs and passes else 0

    kept = () if is_settled(build, ()) else shortest_start(min(rankings(), key=expense))
    if costs and verdict(build, kept).tolerance_used > _COMFORTABLE:
        spent = itertools.accumulate(costs[name] for name in rankings()[-1][:most])
        affordable = sum(total <= _SPARE_WORK * sum(costs.values()) for total in spent)
        safer = rankings()[-1][:affordable]
        if {*safer} > {*kept} and verdict(build, safer).passed:
            kept = safer
    while deploy and not is_settled(deploy, kept):
        kept = min(rankings(), key=expense)[: min(len(kept) * 5 // 4 + 2, most)]
    return list(kept), verdict(deploy or build, kept)

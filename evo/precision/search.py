"""Finding the few layers that have to stay in float."""

import functools
from collections.abc import Callable, Collection, Sequence

from evo.precision.judge import Judge, Runnable, Verdict
from evo.progress import tracked

Build = Callable[[Collection[str]], Runnable]
"""Converts the given layers, and leaves the others in float."""


def fewest_floats(
    layers: Sequence[str], build: Build, judge: Judge, deploy: Build | None = None
) -> tuple[list[str], Verdict]:
    """The layers to keep in float, and the verdict then.

    Each layer is converted alone to see what harm it does. The most harmful are then kept, as
    few as will pass, and never more than half: beyond that, little would be gained.

    `build` must be quick. `deploy` may be slow, and has the last word: it is tried on the search's
    result, and then with more layers kept until it passes.
    """
    most = len(layers) // 2

    @functools.cache
    def ranked() -> list[str]:
        names = tracked(layers, "Finding sensitive layers")
        harm = {name: judge.harm(build([name])) for name in names}
        return sorted(layers, key=harm.__getitem__, reverse=True)

    @functools.cache
    def verdict(builder: Build, kept: int) -> Verdict:
        return judge.verdict(builder(ranked()[kept:] if kept else layers))

    def is_settled(builder: Build, kept: int) -> bool:
        found = verdict(builder, kept)
        return found.passed or found.agreement is None or kept == most

    failing, kept = -1, 0
    while not is_settled(build, kept):
        failing, kept = kept, min(max(2 * kept, 1), most)
    while kept - failing > 1 and verdict(build, kept).passed:
        middle = (failing + kept) // 2
        failing, kept = (failing, middle) if verdict(build, middle).passed else (middle, kept)
    while deploy and not is_settled(deploy, kept):
        kept = min(kept + kept // 2 + 2, most)
    return ranked()[:kept] if kept else [], verdict(deploy or build, kept)

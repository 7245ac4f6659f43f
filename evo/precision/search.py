"""Finding the few layers that have to stay in float."""

from collections.abc import Callable, Collection, Sequence

from evo.precision.judge import Judge, Verdict
from evo.precision.probe import Probe
from evo.progress import tracked


def fewest_floats(
    layers: Sequence[str], build: Callable[[Collection[str]], Probe], judge: Judge
) -> tuple[list[str], Verdict]:
    """The layers to keep in float, and the verdict then. `build` converts the layers given.

    Each layer is converted alone to see what harm it does. The most harmful are then kept, as
    few as will pass, and never more than half: beyond that, little would be gained.
    """
    verdicts = {0: judge.verdict(build(layers))}
    most = len(layers) // 2
    if verdicts[0].passed or verdicts[0].agreement is None or not most:
        return [], verdicts[0]

    harm = {name: judge.harm(build([name])) for name in tracked(layers, "Finding sensitive layers")}
    ranked = sorted(layers, key=harm.__getitem__, reverse=True)

    def passes(kept: int) -> bool:
        verdicts[kept] = judge.verdict(build(ranked[kept:]))
        return verdicts[kept].passed

    failing, enough = 0, 1
    while not passes(enough):
        if enough == most:
            return ranked[:most], verdicts[most]
        failing, enough = enough, min(2 * enough, most)
    while enough - failing > 1:
        middle = (failing + enough) // 2
        failing, enough = (failing, middle) if passes(middle) else (middle, enough)
    return ranked[:enough], verdicts[enough]

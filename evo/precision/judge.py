"""Holding a converted graph to the original's answers on the sample frames."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evo.errors import FrameError
from evo.precision.agreement import Agreement, matches, measure_of
from evo.precision.metrics import Difference, comparable
from evo.precision.probe import Probe
from evo.precision.samples import Samples, spread
from evo.progress import tracked
from evo.stages import Prepared, Stages
from evo.tasks.detect import Detect
from evo.tensors import Tensors

_FEW = 8  # frames, for ranking layers
BY_DISTANCE = "1 - relative distance"


@dataclass(frozen=True)
class Verdict:
    agreement: float | None  # on the held-out frames; None if there is nothing to judge by
    passed: bool


class Judge:
    def __init__(self, original: Probe, stages: Stages, samples: Samples, tolerance: float) -> None:
        self._original = original
        self._stages = stages
        self._tolerance = tolerance
        self._used, self._held = samples.split()
        self.measure = measure_of(stages.postprocess) or BY_DISTANCE
        self._answers: dict[Samples, list[Any]] = {}
        if self.measure != BY_DISTANCE:
            for part in self._used, self._held:
                feeds = tracked(part, "Running the original")
                self._answers[part] = [self._answer(original, feed) for feed in feeds]

    def verdict(self, tested: Probe) -> Verdict:
        """The tolerance must hold over all frames, and on the held-out ones alone.

        Those are few, so there the number of misses allowed is rounded up.
        """
        if self.measure == BY_DISTANCE:
            held = self._distance(tested, self._held)
            passed = held <= self._tolerance >= self._distance(tested, self._used)
            return Verdict(max(0, 1 - held), passed)
        if not any(self._answers[self._held]):
            return Verdict(None, False)
        count = Agreement()
        try:
            self._count(count, tested, self._held)
            agreement = count.matched / count.total
            if count.total - count.matched > math.ceil(self._tolerance * count.total):
                return Verdict(agreement, False)
            self._count(count, tested, self._used)
        except FrameError:  # its outputs are NaN, or no longer fit the task
            return Verdict(0.0, False)
        misses = count.total - count.matched
        return Verdict(agreement, misses <= self._tolerance * count.total + 1e-9)

    def harm(self, tested: Probe) -> float:
        """A smooth measure of damage on a few calibration frames, for ranking layers."""
        if not isinstance(self._stages.postprocess, Detect):
            return self._distance(tested, spread(self._used, _FEW))
        # A detector's output is nearly all background, whose error says little about its boxes.
        answers, harm = self._answers[self._used], 0.0
        for index in sorted(range(len(answers)), key=lambda n: -len(answers[n]))[:_FEW]:
            try:
                pairs = matches(self._answer(tested, self._used[index]), answers[index])
            except FrameError:
                return math.inf
            harm += sum(min(abs(found.score - wanted.score), 0.1) for found, wanted in pairs)
            harm += 0.1 * (len(answers[index]) - len(pairs))
        return harm

    def _answer(self, model: Probe, feed: Tensors) -> Any:
        return self._stages.value(model(feed), Prepared(feed, None, None, 0))

    def _count(self, count: Agreement, tested: Probe, part: Samples) -> None:
        for feed, expected in zip(tracked(part, "Checking"), self._answers[part], strict=True):
            count.add(self._answer(tested, feed), expected)

    def _distance(self, tested: Probe, feeds: Sequence[Tensors]) -> float:
        """That of the worst output."""
        differences = defaultdict[str, Difference](Difference)
        for feed in feeds:
            found = tested(feed)
            for name, expected in self._original(feed).items():
                if isinstance(expected, np.ndarray) and expected.dtype.kind in "biuf":
                    if not comparable(found[name], expected):
                        return math.inf
                    differences[name].add(found[name], expected)
        each = (math.inf if d.mismatched else d.distance for d in differences.values())
        return max(each, default=math.inf)

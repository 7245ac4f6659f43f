"""Holding a converted graph to the original's answers on the sample frames."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evo._util.progress import tracked
from evo._util.tensors import Tensors
from evo.engine.processors import Prepared, Processors
from evo.errors import ConfigError, FrameError
from evo.precision.agreement import Agreement, matches, measure_of
from evo.precision.metrics import Difference, comparable
from evo.precision.samples import Samples, spread
from evo.tasks.classify import Classify
from evo.tasks.detect import Detect

Runnable = Callable[[Tensors], Tensors]

_FEW = 8  # frames, for ranking layers
BY_DISTANCE = "1 - relative distance"


@dataclass(frozen=True)
class Verdict:
    agreement: float | None  # on the held-out frames; None if there is nothing to judge by
    failure: str | None = None
    tolerance_used: float = 0.0  # by a model that passed, as a share, over all the frames

    @property
    def passed(self) -> bool:
        return self.failure is None


class Judge:
    def __init__(
        self, original: Runnable, stages: Processors, samples: Samples, tolerance: float
    ) -> None:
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
        # A model that always gave that one class would agree perfectly.
        answers = (answer for part in self._answers.values() for answer in part)
        self.one_class = (
            isinstance(stages.postprocess, Classify)
            and len({answer[0].class_id for answer in answers}) == 1
        )
        if self.one_class:
            self.measure = BY_DISTANCE
        self._blind = None
        if len(set(samples.checksums())) == 1:
            self._blind = "all the frames are the same"
        elif self.measure != BY_DISTANCE and not any(self._answers[self._held]):
            self._blind = f"the original detects nothing in the {len(self._held)} held-out frames"

    def verdict(self, tested: Runnable) -> Verdict:
        """The tolerance must hold over all frames, and on the held-out ones alone.

        Those are few, so there the number of misses allowed is rounded up.
        """
        if self._blind:
            return Verdict(None, f"there is nothing to judge by, as {self._blind}")
        if self.measure == BY_DISTANCE:
            held = max(0, 1 - self._distance(tested, self._held))
            if 1 - held > self._tolerance:
                return self._missed(held, held, "the held-out frames")
            rest = max(0, 1 - self._distance(tested, self._used))
            failed = 1 - rest > self._tolerance
            return self._missed(held, rest, "the other frames") if failed else self._met(held, rest)
        count = Agreement()
        try:
            self._count(count, tested, self._held)
            held = count.matched / count.total
            if count.total - count.matched > math.ceil(self._tolerance * count.total):
                return self._missed(held, held, "the held-out frames")
            self._count(count, tested, self._used)
        except FrameError:
            return Verdict(0.0, "its outputs are not finite, or no longer fit the task")
        if count.total - count.matched > self._tolerance * count.total + 1e-9:
            return self._missed(held, count.matched / count.total, "all the frames")
        return self._met(held, count.matched / count.total)

    def _met(self, held: float, reached: float) -> Verdict:
        return Verdict(held, None, (1 - reached) / self._tolerance if self._tolerance else 0.0)

    def _missed(self, held: float, reached: float, where: str) -> Verdict:
        return Verdict(
            held,
            f"it misses the tolerance of {self._tolerance:.1%}, reaching {reached:.1%} "
            f"({self.measure}) on {where}",
        )

    def harm(self, tested: Runnable) -> float:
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

    def _answer(self, model: Runnable, feed: Tensors) -> Any:
        outputs = model(feed)
        try:
            return self._stages.value(outputs, Prepared(feed, None, None, 0))
        except AttributeError as error:
            raise ConfigError(
                f"The decoder failed: {error}. A conversion keeps tensors, not pictures, so "
                "context.frame is None there; use context.input_size."
            ) from error

    def _count(self, count: Agreement, tested: Runnable, part: Samples) -> None:
        for feed, expected in zip(tracked(part, "Checking"), self._answers[part], strict=True):
            count.add(self._answer(tested, feed), expected)

    def _distance(self, tested: Runnable, feeds: Sequence[Tensors]) -> float:
        """That of the worst output."""
        differences: dict[str, Difference] = {}
        whole_numbers = set()
        for feed in feeds:
            found = tested(feed)
            for name, expected in self._original(feed).items():
                if isinstance(expected, np.ndarray) and expected.dtype.kind in "biuf":
                    if not comparable(found[name], expected):
                        return math.inf
                    differences.setdefault(name, Difference()).add(found[name], expected)
                    whole_numbers.update([name] * (expected.dtype.kind != "f"))
        judged = {name: each for name, each in differences.items() if each.elements}
        if not judged or not all(each.sound for each in judged.values()):
            return math.inf
        # An index or a count is right or wrong, never nearly right.
        return max(
            1 - d.within if name in whole_numbers else d.distance for name, d in judged.items()
        )

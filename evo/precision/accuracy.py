"""Checks a converted model's accuracy against the original's, on the sample frames."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evo._util.tensors import Tensors
from evo.errors import ConfigError, FrameError
from evo.models.processors import Prepared, Processors
from evo.precision.agreement import Agreement
from evo.precision.metrics import Difference, comparable
from evo.precision.progress import tracked
from evo.precision.samples import Samples, evenly_spaced
from evo.tasks.task import Matches, as_task

Runnable = Callable[[Tensors], Tensors]

_MAX_KEPT_BYTES = 2**28  # of the original's outputs, which every check needs again
BY_DISTANCE = "1 - relative distance"


@dataclass(frozen=True)
class CheckResult:
    """The result of an accuracy check. `failure` says why it failed, if it did."""

    agreement: float | None  # on the held-out frames; None if the frames cannot test the model
    failure: str | None = None
    tolerance_used: float = 0.0  # the share of the tolerance that a passing model used up

    @property
    def passed(self) -> bool:
        return self.failure is None


class AccuracyChecker:
    """Compares converted models with the original: by their answers, or else by raw outputs."""

    def __init__(
        self, original: Runnable, processors: Processors, samples: Samples, tolerance: float
    ) -> None:
        self._original = original
        self._processors = processors
        self._tolerance = tolerance
        self._calibration, self._held_out = samples.split()
        self._task = as_task(processors.postprocess)
        self._outputs: dict[tuple[Samples, int], Tensors] = {}
        self._kept_bytes = 0
        self.measure = BY_DISTANCE
        self.has_one_class = False
        self._answers: dict[Samples, list[Any]] = {}
        # Each of the original's answers matched with itself, which counts what it holds.
        self._counts: dict[Samples, list[Matches]] = {}
        if self._task.agreement_measure and self._read_original_answers():
            self.has_one_class = self._is_constant()
            if not self.has_one_class:
                self.measure = self._task.agreement_measure
        self._unusable_because = None
        if len(set(samples.checksums())) == 1:
            self._unusable_because = "all the frames are the same"
        elif self.measure != BY_DISTANCE and not any(
            count.expected for count in self._counts[self._held_out]
        ):
            self._unusable_because = (
                f"the original detects nothing in the {len(self._held_out)} held-out frames"
            )

    def _read_original_answers(self) -> bool:
        """Run the original on every sample, and return whether the task can match its answers."""
        for part in self._calibration, self._held_out:
            self._answers[part], self._counts[part] = [], []
            for feed in tracked(part, "Running the original"):
                answer = self._predict(self._original, feed)
                count = Matches(0, 0, 0, 0) if answer is None else self._task.match(answer, answer)
                if count is None:
                    return False
                self._answers[part].append(answer)
                self._counts[part].append(count)
        return True

    def _is_constant(self) -> bool:
        """Return whether the original gives all frames the same right-or-wrong answer.

        A broken model that always gave that answer would agree perfectly.
        """
        answers = [answer for part in self._answers.values() for answer in part]
        if self._has_smooth_error() or any(answer is None for answer in answers):
            return False
        agreement = Agreement(self._task)
        for answer in answers:
            agreement.add(answer, answers[0])
        return agreement.matched == agreement.total > 0

    def _has_smooth_error(self) -> bool:
        return all(count.error is not None for count in self._counts[self._calibration])

    def check(self, tested: Runnable) -> CheckResult:
        """Check that `tested` is within the tolerance on all frames, and on the held-out ones.

        The held-out frames are few, so the number of misses allowed on them is rounded up.
        """
        if self._unusable_because:
            return CheckResult(None, f"there is nothing to judge by, as {self._unusable_because}")
        if self.measure == BY_DISTANCE:
            return self._check_outputs(tested)
        return self._check_answers(tested)

    def _check_outputs(self, tested: Runnable) -> CheckResult:
        """Check the relative distance between the raw outputs."""
        held_out = max(0, 1 - self._worst_distance(tested, self._held_out))
        if 1 - held_out > self._tolerance:
            return self._failed(held_out, held_out, "the held-out frames")
        calibration = max(0, 1 - self._worst_distance(tested, self._calibration))
        if 1 - calibration > self._tolerance:
            return self._failed(held_out, calibration, "the other frames")
        return self._passed(held_out, calibration)

    def _check_answers(self, tested: Runnable) -> CheckResult:
        """Check the share of the original's answers that `tested` also gives."""
        count = Agreement(self._task)
        try:
            self._count_matches(count, tested, self._held_out)
            held_out = count.matched / count.total
            if count.total - count.matched > math.ceil(self._tolerance * count.total):
                return self._failed(held_out, held_out, "the held-out frames")
            self._count_matches(count, tested, self._calibration)
        except FrameError:
            return CheckResult(0.0, "its outputs are not finite, or no longer fit the task")
        if count.total - count.matched > self._tolerance * count.total + 1e-9:
            return self._failed(held_out, count.matched / count.total, "all the frames")
        return self._passed(held_out, count.matched / count.total)

    def _passed(self, held_out: float, reached: float) -> CheckResult:
        used = (1 - reached) / self._tolerance if self._tolerance else 0.0
        return CheckResult(held_out, tolerance_used=used)

    def _failed(self, held_out: float, reached: float, where: str) -> CheckResult:
        return CheckResult(
            held_out,
            f"it misses the tolerance of {self._tolerance:.1%}, reaching {reached:.1%} "
            f"({self.measure}) on {where}",
        )

    def measure_error(self, tested: Runnable, frames: int) -> float:
        """Return a continuous measure of error on a few calibration frames, for ranking layers."""
        if self.measure == BY_DISTANCE or not self._has_smooth_error():
            places = evenly_spaced(range(len(self._calibration)), frames)
            return self._worst_distance(tested, self._calibration, places)
        answers, counts = self._answers[self._calibration], self._counts[self._calibration]
        answered = (index for index, answer in enumerate(answers) if answer is not None)
        busiest_first = sorted(answered, key=lambda index: -counts[index].expected)
        error = 0.0
        for index in busiest_first[:frames]:
            try:
                answer = self._predict(tested, self._calibration[index])
            except FrameError:
                return math.inf
            matches = None if answer is None else self._task.match(answer, answers[index])
            if matches is None or matches.error is None:
                return math.inf
            error += matches.error
        return error

    def _predict(self, model: Runnable, feed: Tensors) -> Any:
        """Run `model` on one sample, and return the postprocessed answer."""
        prepared = Prepared(feed)
        outputs = self._processors.drop_filler(model(feed), prepared)
        try:
            return self._processors.value(outputs, prepared)
        except AttributeError as error:
            raise ConfigError(
                f"The decoder failed: {error}. A conversion keeps tensors, not pictures, so "
                "context.frame is None there; use context.input_size."
            ) from error

    def _count_matches(self, count: Agreement, tested: Runnable, part: Samples) -> None:
        for feed, expected in zip(tracked(part, "Checking"), self._answers[part], strict=True):
            count.add(self._predict(tested, feed), expected)
        if not count.is_measurable:
            raise FrameError("The task cannot match the converted model's answers.")

    def _original_outputs(self, part: Samples, index: int) -> Tensors:
        if outputs := self._outputs.get((part, index)):
            return outputs
        outputs = self._original(part[index])
        self._kept_bytes += sum(getattr(values, "nbytes", 0) for values in outputs.values())
        if self._kept_bytes <= _MAX_KEPT_BYTES:
            self._outputs[part, index] = outputs
        return outputs

    def _worst_distance(self, tested: Runnable, part: Samples, places: Sequence[int] = ()) -> float:
        """Return the largest relative distance of any output from the original's.

        It goes by the samples at some `places`, or else by all.
        """
        differences: dict[str, Difference] = {}
        integer_outputs = set()
        for index in places or tracked(range(len(part)), "Checking"):
            found = tested(part[index])
            for name, expected in self._original_outputs(part, index).items():
                if isinstance(expected, np.ndarray) and expected.dtype.kind in "biuf":
                    if not comparable(found[name], expected):
                        return math.inf
                    differences.setdefault(name, Difference()).add_distance(found[name], expected)
                    if expected.dtype.kind != "f":
                        integer_outputs.add(name)
        distances = []
        for name, difference in differences.items():
            if not difference.elements:
                continue
            if not difference.is_valid:
                return math.inf
            # An index or a count is right or wrong, never nearly right.
            is_integer = name in integer_outputs
            distances.append(1 - difference.within if is_integer else difference.distance)
        return max(distances, default=math.inf)

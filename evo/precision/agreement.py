"""Counting how many of their answers two models share, as their task defines an answer."""

from typing import Any

from evo.tasks.task import Matches, Task


class Agreement:
    """Adds up a task's matches between a tested model and a reference, frame by frame."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.matched = self.found = self.expected = 0
        self.is_measurable = True  # until the task meets values that it cannot match

    def add(self, value: Any, reference: Any) -> None:
        """Count one frame. None stands for a model that gave no value."""
        matches: Matches | None
        if value is None or reference is None:
            matches = Matches(0, self._count_answers(value), self._count_answers(reference))
        else:
            matches = self._task.match(value, reference)
        if matches is None:
            self.is_measurable = False
            return
        self.matched += matches.matched
        self.found += matches.found
        self.expected += matches.expected

    @property
    def total(self) -> int:
        """The larger side's count, so that invented answers cost as much as lost ones."""
        return max(self.expected, self.found)

    def _count_answers(self, value: Any) -> int:
        matches = None if value is None else self._task.match(value, value)
        return matches.expected if matches else 0

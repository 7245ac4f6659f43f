"""Whether two models give the same answers, judged on the task itself."""

from collections.abc import Sequence
from typing import Any

from evo.tasks.classify import Classify
from evo.tasks.detect import Detect, Detection

_SAME_OBJECT = 0.5  # IoU


def measure_of(task: object) -> str | None:
    """What agreement means for this postprocess. None if Evo cannot read its values."""
    if isinstance(task, Classify):
        return "top-1 agreement"
    return "matched boxes" if isinstance(task, Detect) else None


class Agreement:
    """Counts frames with the same top class, or boxes that both sides found."""

    def __init__(self) -> None:
        self.matched = self.expected = self._found = 0

    def add(self, tested: Sequence[Any], reference: Sequence[Any]) -> None:
        if any(isinstance(each, Detection) for each in (*tested[:1], *reference[:1])):
            self.matched += len(matches(tested, reference))
        else:
            tested, reference = tested[:1], reference[:1]
            self.matched += sum(a.class_id == b.class_id for a in tested for b in reference)
        self.expected += len(reference)
        self._found += len(tested)

    @property
    def total(self) -> int:
        """The larger side's count, so that invented boxes cost as much as lost ones."""
        return max(self.expected, self._found)


def matches(
    tested: Sequence[Detection], reference: Sequence[Detection]
) -> list[tuple[Detection, Detection]]:
    """Pairs of the same class that overlap, each box in at most one, the best references first."""
    free, pairs = list(tested), []
    for wanted in reference:
        rivals = [(_iou(a.box, wanted.box), a) for a in free if a.class_id == wanted.class_id]
        if rivals and (best := max(rivals))[0] >= _SAME_OBJECT:
            free.remove(best[1])
            pairs.append((best[1], wanted))
    return pairs


def _iou(a: Sequence[float], b: Sequence[float]) -> float:
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    shared = max(width, 0) * max(height, 0)
    return shared / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - shared)

"""A tally of what a folder or glob holds but does not give, and its summary for a warning."""

from collections import Counter
from pathlib import PurePath

_MAX_REASONS = 8


class LeftOut:
    """Counts left-out files and folders by reason, and keeps one example of each reason."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._examples: dict[str, str] = {}
        self._advice: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, path: str, reason: str, advice: str = "") -> None:
        """Count a path. `reason` is a noun in the singular, such as "hidden file"."""
        self._counts[reason] += 1
        self._examples[reason] = min(path, self._examples.get(reason, path))
        if advice:
            self._advice[reason] = advice

    def summary(self) -> str:
        """Describe the reasons in a few sentences, first those that may hide pictures."""
        reasons = sorted(
            self._counts,
            key=lambda reason: (reason not in self._advice, -self._counts[reason], reason),
        )
        listed = max(_MAX_REASONS, len(self._advice))
        parts = [self._describe(reason) for reason in reasons[:listed]]
        others = sum(self._counts[reason] for reason in reasons[listed:])
        if others:
            parts.append(f"{others:,} of other kinds")
        advice = dict.fromkeys(self._advice[reason] for reason in reasons[: len(self._advice)])
        return " ".join([", ".join(parts) + ".", *advice])

    def _describe(self, reason: str) -> str:
        count, example = self._counts[reason], PurePath(self._examples[reason]).name
        if count == 1:
            return f"1 {reason} ({example})"
        return f"{count:,} {reason}s (such as {example})"

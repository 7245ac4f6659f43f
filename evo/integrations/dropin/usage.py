"""Counts how each model's calls ran, for the lines that `evo accelerate` ends with."""

from dataclasses import dataclass, field

from evo._util.text import counted, escape_unprintable


@dataclass
class FasterCalls:
    """The calls that ran in one of Evo's ways."""

    count: int = 0
    seconds: float = 0.0  # of those whose way was timed against onnxruntime
    plain_seconds: float = 0.0  # what they would have taken there, going by that timing

    def add(self, seconds: float, speedup: float | None) -> None:
        self.count += 1
        if speedup:
            self.seconds += seconds
            self.plain_seconds += seconds * speedup

    def gain(self) -> str:
        if not self.seconds:
            return ""
        return f", timed at {self.plain_seconds / self.seconds:.1f}x the speed"


@dataclass
class Usage:
    """The calls of all the sessions of one model."""

    calls: int = 0
    compiled: FasterCalls = field(default_factory=FasterCalls)
    by_rows: FasterCalls = field(default_factory=FasterCalls)
    precision: str = "FP32"
    reason: str = ""  # why the last call that had no code had none

    def __str__(self) -> str:
        if not self.calls:
            return "its `run` was never called."
        compiled, by_rows = self.compiled, self.by_rows
        precision = "" if self.precision == "FP32" else f" ({self.precision})"
        count = f"{compiled.count:,} of {counted(self.calls, 'call')}"
        sentences = [f"{count} ran compiled{precision}{compiled.gain()}."]
        if not compiled.count:
            sentences.append(self.reason)
        if by_rows.count:
            sentences.append(f"{by_rows.count:,} ran row by row on onnxruntime{by_rows.gain()}.")
        return " ".join(sentences)


_by_model: dict[tuple[str, str], Usage] | None = None


def start_counting() -> None:
    """Keep the usage of each model that is opened from now on."""
    global _by_model
    _by_model = {}


def usage_of(name: str, identity: str) -> Usage:
    """Return a model's counters. `identity` tells apart models that have the same name."""
    return Usage() if _by_model is None else _by_model.setdefault((name, identity), Usage())


def summary() -> list[str]:
    """Return a line for each model."""
    models = (_by_model or {}).copy().items()
    return [escape_unprintable(f"{name}: {usage}") for (name, _), usage in models]

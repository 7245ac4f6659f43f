"""Counts how each model's calls ran, for the lines that `evo accelerate` ends with."""

from dataclasses import dataclass

from evo._util.text import counted, escape_unprintable


@dataclass
class Usage:
    """The calls of all the sessions of one model."""

    calls: int = 0
    compiled_calls: int = 0
    timed_seconds: float = 0.0  # of the compiled calls whose code was timed against onnxruntime
    plain_seconds: float = 0.0  # what those would have taken there, going by that timing
    precision: str = "FP32"
    reason: str = ""  # why the last call on onnxruntime was not compiled

    def add_compiled(self, seconds: float, speedup: float | None, precision: str) -> None:
        self.compiled_calls += 1
        self.precision = precision or self.precision
        if speedup:
            self.timed_seconds += seconds
            self.plain_seconds += seconds * speedup

    def __str__(self) -> str:
        if not self.calls:
            return "its `run` was never called."
        text = f"{self.compiled_calls:,} of {counted(self.calls, 'call')} ran compiled"
        if not self.compiled_calls:
            return f"{text}. {self.reason}"
        if self.timed_seconds:
            speedup = self.plain_seconds / self.timed_seconds
            text += f", with code that measured {speedup:.1f}x as fast as onnxruntime"
        return f"{text}." if self.precision == "FP32" else f"{text} ({self.precision})."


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

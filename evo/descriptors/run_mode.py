"""Parsing the run mode, MODE[:parameter(value)[,parameter(value)...]]."""

import re
import unicodedata
from dataclasses import dataclass

from evo._util import limits
from evo._util.text import closest
from evo.descriptors import grammar
from evo.errors import DescriptorError

# The parameters that only throughput takes, and what latency does in their place.
_NOT_IN_LATENCY = {"streams": "always runs one stream", "batch": "always runs one frame at a time"}
_OTHER_NAMES = {"threads": "cpu_threads", "batch_size": "batch", "max_batch_size": "batch"}


@dataclass(frozen=True)
class RunMode:
    """Latency or throughput, with its thread count, stream count and largest batch.

    A count of 0 lets Evo choose.
    """

    mode: str
    cpu_threads: int = 0
    streams: int = 0
    batch: int = 0

    def __str__(self) -> str:
        values = {name: getattr(self, name) for name in grammar.PARAMETERS}
        settings = ",".join(f"{name}({value})" for name, value in values.items() if value)
        return f"{self.mode}:{settings}" if settings else self.mode


def parse_run_mode(text: str) -> RunMode:
    """Parse a string such as 'throughput:cpu_threads(10)'."""
    return grammar.parse(text, _read, _suggest)


def _read(text: str) -> RunMode:
    """Parse a run mode, and check that its parameters are unique and belong to the mode."""
    mode, items = grammar.tokenize(grammar.RUN_MODE, text)
    values: dict[str, int] = {}
    for name, value in items:
        if name.text in values:
            raise DescriptorError(f"{name.text} is given twice.", text, name.position)
        if mode.text == "latency" and name.text in _NOT_IN_LATENCY:
            cause = f"latency {_NOT_IN_LATENCY[name.text]}; {name.text} belongs to throughput."
            raise DescriptorError(cause, text, name.position)
        if name.text == "batch" and int(value.text) > limits.BATCH_FRAMES:
            cause = f"A batch holds at most {limits.BATCH_FRAMES:,} frames."
            raise DescriptorError(cause, text, value.position)
        values[name.text] = int(value.text)
    return RunMode(mode.text, **values)


def _suggest(text: str) -> str:
    """Guess what was meant: correct the spelling, and drop parameters without a usable value."""
    normalized = unicodedata.normalize("NFKC", text)[: limits.DESCRIPTOR_LENGTH]
    words = re.findall(r"([A-Za-z_]+)(?:[\s(=:]*([0-9]+))?", normalized)
    mode = closest(words[0][0], grammar.MODES) if words else None
    values: dict[str, int] = {}
    for word, value in words[1:]:
        name = _OTHER_NAMES.get(word) or closest(word, grammar.PARAMETERS)
        if name and value and not (mode == "latency" and name in _NOT_IN_LATENCY):
            values.setdefault(name, int(value))
    return str(RunMode(mode or "", **values))

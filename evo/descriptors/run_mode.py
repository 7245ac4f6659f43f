"""Parsing the run mode, MODE[:parameter(value)[,parameter(value)...]]."""

import re
import unicodedata
from dataclasses import dataclass

from evo._util import limits
from evo._util.text import closest
from evo.descriptors import grammar
from evo.errors import DescriptorError


@dataclass(frozen=True)
class RunMode:
    """Latency or throughput, with its thread and stream counts. A count of 0 lets Evo choose."""

    mode: str
    cpu_threads: int = 0
    streams: int = 0

    def __str__(self) -> str:
        values = {"cpu_threads": self.cpu_threads, "streams": self.streams}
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
        if name.text == "streams" and mode.text == "latency":
            cause = "latency always runs one stream; streams belongs to throughput."
            raise DescriptorError(cause, text, name.position)
        values[name.text] = int(value.text)
    return RunMode(mode.text, **values)


def _suggest(text: str) -> str:
    """Guess what was meant: correct the spelling, and drop parameters without a usable value."""
    normalized = unicodedata.normalize("NFKC", text)[: limits.DESCRIPTOR_LENGTH]
    words = re.findall(r"([A-Za-z_]+)(?:[\s(=:]*([0-9]+))?", normalized)
    mode = closest(words[0][0], grammar.MODES) if words else None
    values: dict[str, int] = {}
    for word, value in words[1:]:
        name = "cpu_threads" if word == "threads" else closest(word, grammar.PARAMETERS)
        if name and value and (mode, name) != ("latency", "streams"):
            values.setdefault(name, int(value))
    return str(RunMode(mode or "", **values))

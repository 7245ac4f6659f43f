"""What the compiler makes of a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Stage(NamedTuple):
    """A region of the graph: a folder with a compiled program, or an .onnx file."""

    path: Path
    is_compiled: bool
    is_heavy: bool  # whether it has enough work for onnxruntime to get several threads


@dataclass(frozen=True)
class CompiledModel:
    """A model as stages that run in order. With none, `notes` say why nothing is compiled."""

    stages: tuple[Stage, ...] = ()
    share: float = 0.0  # of the multiply-accumulates that are compiled
    notes: tuple[str, ...] = ()
    precision: str | None = None  # in words, if the format's name does not say it all

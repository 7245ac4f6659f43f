"""Compiled models in the cache."""

import functools
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from evo.backends.host_cpu import cpu_identity
from evo.errors import DeviceError
from evo.models import cache
from evo.models.model import Model

UNKNOWN_SIZE = (
    "Nothing is compiled, because the input's size is not known at opening. "
    "Give width and height in preprocess=, or export the model with a fixed size."
)
_MANIFEST = "compiled.json"
_SOURCES = ("compiler", "graph", "backends/native")


class Stage(NamedTuple):
    """A region of the graph: a folder with a compiled program, or an .onnx file."""

    path: Path
    is_compiled: bool
    is_heavy: bool  # enough for onnxruntime to be given a pool of threads for it


@dataclass(frozen=True)
class CompiledModel:
    """A model as stages that run in order. With none, `notes` say why nothing is compiled."""

    stages: tuple[Stage, ...] = ()
    share: float = 0.0  # of the multiply-accumulates that are compiled
    notes: tuple[str, ...] = ()
    precision: str | None = None  # in words, if the format's name does not say it all


def key_for(model: Model, format: str) -> str:
    shapes = model.expected_shapes()
    return cache.key_of(model.fingerprint, format, shapes, cpu_identity(), compiler_checksum())


def compile_cached(model: Model, format: str) -> CompiledModel:
    """Compile a model unless the cache has it. Raises DeviceError if the compiler fails."""
    if model.expected_shapes() is None:
        return CompiledModel(notes=(UNKNOWN_SIZE,))
    if sys.platform == "win32":
        return CompiledModel(
            notes=("Nothing is compiled, because the compiler does not run on Windows.",)
        )

    def build(folder: Path) -> None:
        from evo.backends.isolation import ChildFailedError, run_isolated

        try:
            result = run_isolated(f"Compiling {model.path.name}", _compile, model, format, folder)
        except ChildFailedError as error:
            raise DeviceError(
                f"Nothing is compiled, because the compiler failed: {error}"
            ) from None
        stages = [(stage.path.name, *stage[1:]) for stage in result.stages]
        (folder / _MANIFEST).write_text(json.dumps(vars(result) | {"stages": stages}))

    folder = cache.private_entry("native", key_for(model, format), build, model.lease)
    facts = json.loads((folder / _MANIFEST).read_bytes())
    stages = tuple(Stage(folder / name, *rest) for name, *rest in facts["stages"])
    return CompiledModel(stages, facts["share"], tuple(facts["notes"]), facts["precision"])


def _compile(*arguments: object) -> CompiledModel:
    """Import LLVM only in the process that uses it."""
    from evo.backends.native.build import compile_model

    return compile_model(*arguments)  # type: ignore[arg-type]


@functools.cache
def compiler_checksum() -> str:
    root = Path(__file__).parents[2]
    files = (file for name in _SOURCES for file in (root / name).rglob("*.*"))
    return cache.key_of([cache.checksum(x) for x in sorted(files) if x.suffix in (".py", ".ll")])

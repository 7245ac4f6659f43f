"""Compiles models into the cache, and reads them back."""

import contextlib
import json
import sys
from pathlib import Path

from evo import cache
from evo.backends import isolation
from evo.backends.host_cpu import cpu_identity
from evo.backends.native.compiled import CompiledModel, Stage
from evo.models.model import Model

UNKNOWN_SIZE = (
    "The input's size is not known at opening. onnxruntime runs each size until it has come often "
    "enough to be compiled, in the background."
)
_ON_WINDOWS = "Nothing is compiled, because the compiler does not run on Windows."
_MANIFEST = "compiled.json"


def key_for(model: Model, format: str) -> str:
    """Return the cache key of a model's code for this format, input size and CPU."""
    return cache.key_of(model.fingerprint, format, model.expected_shapes(), cpu_identity())


def compile_cached(model: Model, format: str) -> CompiledModel:
    """Compile a model unless the cache has it. Raises DeviceError if the compiler fails."""
    if model.expected_shapes() is None:
        return CompiledModel(notes=(UNKNOWN_SIZE,))
    if sys.platform == "win32":
        return CompiledModel(notes=(_ON_WINDOWS,))

    def build(folder: Path) -> None:
        title = f"Compiling {model.path.name}"
        result = isolation.run_isolated(title, _compile, model, format, folder)
        stages = [(stage.path.name, *stage[1:]) for stage in result.stages]
        (folder / _MANIFEST).write_text(json.dumps(vars(result) | {"stages": stages}))

    folder = cache.private_entry("native", key_for(model, format), build, model.lease)
    manifest = json.loads((folder / _MANIFEST).read_bytes())
    stages = tuple(Stage(folder / name, *rest) for name, *rest in manifest["stages"])
    return CompiledModel(stages, manifest["share"], tuple(manifest["notes"]), manifest["precision"])


def _compile(
    model: Model, format: str, folder: Path, progress: isolation.Progress
) -> CompiledModel:
    """Call `compile_model`, importing it here so that only the child process loads LLVM."""
    from evo.backends.native.build import compile_model
    from evo.compiler.workers import on_every_core

    with on_every_core() if isolation.is_foreground_child() else contextlib.nullcontext():
        return compile_model(model, format, folder, progress)

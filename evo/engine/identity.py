"""Tells whether opening an engine again would give the same engine."""

import os
from pathlib import Path
from typing import Any

from evo.backends.selection.catalogue import Catalogue
from evo.engine.spec import EngineSpec
from evo.models.resolve import ResolvedModel
from evo.tasks.task import Task


def engine_identity(
    spec: EngineSpec, resolved: ResolvedModel, catalogue: Catalogue
) -> dict[str, Any]:
    """Return a value that is equal for two engines if they behave the same.

    It covers the content of the files that their settings name, as it is now.
    """
    model, task = resolved.model, resolved.postprocess
    return {
        **vars(spec),
        "model": (model.path, model.fingerprint),
        "preprocess": resolved.recipe,
        "postprocess": _task_identity(task) if isinstance(task, Task) else task,
        "calibration": _files_identity(spec.calibration),
        "runtime": [catalogue.definition(name) for name in spec.descriptor.devices],
    }


def _task_identity(task: Task) -> object:
    """Return all of a task's state. Its own `cache_key` may leave out what changes no score."""
    files = [_files_identity(value) for value in vars(task).values() if isinstance(value, Path)]
    return type(task), Task.cache_key(task), files


def _files_identity(path: object) -> object:
    """Return the sizes and times of a file, or of a folder's files, which may be gigabytes."""
    if not isinstance(path, str | os.PathLike):
        return path
    path = Path(path).absolute()
    files = [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
    found = [file for file in sorted(files) or [path] if os.path.isfile(file)]  # noqa: PTH113
    return path, [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in found]

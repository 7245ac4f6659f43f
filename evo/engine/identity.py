"""Tells whether opening an engine again would give the same engine."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evo.engine.runtime import chosen_runtime, runtime_core
from evo.models.auto_task import resolve_auto
from evo.models.lookup import find_model
from evo.tasks.task import Task


def engine_identity(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a value that is equal for two sets of Engine's arguments if they behave the same.

    It covers the content of the files that they name, as it is now.
    """
    runtime = runtime_core(chosen_runtime(arguments.get("runtime")))
    model, recipe = find_model(arguments["model"])
    recipe, task = resolve_auto(
        arguments["model"], model, recipe, arguments.get("preprocess"), arguments.get("postprocess")
    )
    descriptor = runtime.parse_devices(arguments.get("devices", model.default_devices))
    return {
        **arguments,
        "model": (model.path, model.fingerprint, recipe),
        "postprocess": _task_identity(task) if isinstance(task, Task) else task,
        "calibration": _files_identity(arguments.get("calibration")),
        "runtime": [runtime.catalogue.definition(name) for name in descriptor.devices],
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

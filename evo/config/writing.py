"""Writes an engine's settings as a config."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any, cast

import tomli_w

from evo.engine.spec import EngineSpec, RuntimeSpec
from evo.errors import warn
from evo.frames.recipe import given_fields
from evo.models.lookup import is_file_reference
from evo.models.resolve import resolve
from evo.models.spec import TaskSpec
from evo.tasks.registry import task_name
from evo.tasks.task import Task


def config_text(spec: EngineSpec, runtime: RuntimeSpec, folder: Path | None, name: str) -> str:
    """Return a TOML config for one engine, with paths relative to `folder` or else absolute."""
    keys = {
        field.name: getattr(spec, field.name)
        for field in dataclasses.fields(spec)
        if getattr(spec, field.name) not in (field.default, TaskSpec())
    }
    keys |= {"devices": str(spec.descriptor), "run_mode": str(spec.run_mode)}
    if is_file_reference(spec.model):
        keys["model"] = _path_text(spec.model, folder)
    if "calibration" in keys:
        keys["calibration"] = _path_text(keys["calibration"], folder)
    if spec.preprocess:
        keys["preprocess"] = given_fields(spec.preprocess)
    if "postprocess" in keys:
        keys["postprocess"] = _task_table(spec, folder)
    tables: dict[str, Any] = {"engines": {name: keys}}
    if remotes := _remote_tables(spec, runtime):
        tables["runtime"] = {"remotes": remotes}
    return tomli_w.dumps(tables)


def _remote_tables(spec: EngineSpec, runtime: RuntimeSpec) -> dict[str, dict[str, Any]]:
    """Return the table of each remote among the devices. A password is never written."""
    tables = {}
    for name, remote in runtime.remotes.items():
        if name not in spec.descriptor.devices:
            continue
        tables[name] = {"url": remote.url, "streams": remote.streams, "formats": remote.formats}
        if remote.token_env:
            tables[name]["token_env"] = remote.token_env
        if remote.credentials:
            warn(f"The user and password are left out of the URL of {name}; add them again.")
    return tables


def _task_table(spec: EngineSpec, folder: Path | None) -> dict[str, Any]:
    task = spec.postprocess
    assert isinstance(task, TaskSpec)
    kind = task.task or type(resolve(spec).postprocess)  # the one that its arguments went to
    name = kind if isinstance(kind, str) else task_name(cast(type[Task], kind))
    table = {"task": name, **task.settings}
    if isinstance(table.get("labels"), Path):
        table["labels"] = _path_text(table["labels"], folder)
    return table


def _path_text(path: str | os.PathLike[str], folder: Path | None) -> str:
    """Return a path as a config writes it: relative to `folder` if possible, or else absolute."""
    absolute = Path(path).absolute()
    if folder:
        with contextlib.suppress(ValueError):  # on another drive
            return Path(os.path.relpath(absolute, folder.resolve())).as_posix()
    return absolute.as_posix()

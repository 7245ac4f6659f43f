"""Reads the runtime, the engines, the cameras and the events table in a TOML, YAML or JSON config.

An engine's keys and their types are the fields of EngineSpec. Paths are relative to the file.
"""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PydanticUserError, StrictBool, TypeAdapter, ValidationError

from evo._util.documents import error_context, read_document
from evo._util.options import in_file
from evo._util.tables import RULES, read_by, read_table
from evo.backends.remote.settings import parse_remotes
from evo.cameras.config import read_camera
from evo.cameras.event_settings import EventSettings, read_event_settings, read_store_path
from evo.cameras.settings import CameraSettings
from evo.descriptors import parse_run_mode
from evo.engine.spec import (
    DEFAULT_RUNTIME,
    EngineSetSpec,
    EngineSpec,
    RuntimeSpec,
    read_tensor_names,
)
from evo.errors import ConfigError
from evo.frames.recipe import Preprocess
from evo.models.lookup import is_file_reference
from evo.models.spec import TaskSpec
from evo.tasks.registry import TASKS, read_task_name, task_class


def read_config(
    path: Path, runtime: RuntimeSpec | None = None, defaults: Mapping[str, Any] | None = None
) -> EngineSetSpec:
    """Return a config's engines, without opening any model.

    `runtime` replaces the file's own, and `defaults` are for the keys that an engine leaves out.
    """
    runtime = runtime or read_runtime(path)
    engines = {}
    with _reading(path) as top:
        for name, table in top["engines"].items():
            with error_context(f"engine {name!r}"):
                keys = _read_engine(table, path.parent, runtime)
                engines[str(name)] = EngineSpec(
                    **{"postprocess": TaskSpec(), **(defaults or {}), **keys}
                )
    return EngineSetSpec(engines, runtime, path)


def read_runtime(path: Path) -> RuntimeSpec:
    """Return a config's runtime, without reading its engines."""
    with _reading(path) as top, error_context("runtime"):
        if "runtime" not in top:
            return DEFAULT_RUNTIME
        types = {
            "cpu_threads": int,
            "profiles": read_by(
                lambda value: tuple(_path(each, path.parent).absolute() for each in _list(value))
            ),
            "remotes": Any,
        }
        keys = read_table(top["runtime"], types)
        runtime = RuntimeSpec(**{**keys, "remotes": parse_remotes(keys.get("remotes"))})
        _ = runtime.catalogue  # which reads the profiles
        return runtime


def read_cameras(path: Path) -> dict[str, CameraSettings]:
    """Return each camera's settings by its name, without opening any source."""
    cameras = {}
    with _reading(path) as top:
        tables, engines = top.get("cameras", {}), [str(name) for name in top["engines"]]
        if not isinstance(tables, dict):
            raise ConfigError("cameras: give each a table of its own, such as [cameras.door]")
        for name, table in tables.items():
            with error_context(f"camera {name!r}"):
                cameras[str(name)] = read_camera(table, path.parent, engines)
    return cameras


def read_events(path: Path) -> EventSettings:
    """Return where a config's events are stored and sent, without opening or reaching anything."""
    with _reading(path) as top, error_context("events"):
        return read_event_settings(top.get("events"), path)


def read_store(path: Path) -> Path:
    """Return the path of a config's event store, even where its outlets' secrets are not set."""
    with _reading(path) as top, error_context("events"):
        return read_store_path(top.get("events"), path)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a config's top-level tables, to a block whose errors name the file and its keys."""

    def read_engines(table: object) -> dict[str, Any]:
        if engines := read_table(table, {}, others=Any):
            return engines
        raise ConfigError("there are none; add a table such as [engines.main]")

    document = read_document(path)
    with in_file(), error_context(path):
        types = {"engines": read_by(read_engines), "runtime": Any, "cameras": Any, "events": Any}
        if isinstance(document, dict) and document.get("events", {}) is None:
            document["events"] = {}  # YAML's empty table, which still asks for a store
        yield read_table(document or {}, types, required=["engines"])


def _read_engine(table: object, folder: Path, runtime: RuntimeSpec) -> dict[str, Any]:
    """Return the fields of EngineSpec that one engine's table states."""
    readers: dict[str, Callable[[Any], object]] = {
        "model": partial(_read_model, folder=folder),
        "devices": lambda value: runtime.catalogue.parse_devices(_strip(value)),
        "run_mode": lambda value: parse_run_mode(_strip(value)),
        "calibration": partial(_path, folder=folder),
        "split_at": _read_tensor_names,
        "preprocess": lambda value: Preprocess(**read_table(value, _field_types(Preprocess))),
        "postprocess": partial(_read_task, folder=folder),
    }
    types = _field_types(EngineSpec) | {key: read_by(reader) for key, reader in readers.items()}
    return read_table(table, types, required=["model"])


def _field_types(kind: type) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(kind)}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _strip(value: Any) -> Any:
    if isinstance(value, list):
        return [_strip(item) for item in value]
    return value.strip() if isinstance(value, str) else value


def _path(value: object, folder: Path) -> Path:
    """Return a path relative to the config's folder, with `~` expanded."""
    if not isinstance(value, str) or not value.strip():
        raise ConfigError(f"expected a path, not {value!r:.60}")
    return folder / os.path.expanduser(value.strip())  # noqa: PTH111  (Path's raises on ~nobody)


def _read_model(value: Any, folder: Path) -> str | Path:
    """Return a model file's path, or the name of a built-in or hub model as it is."""
    name = _strip(value)
    return _path(name, folder) if is_file_reference(name) else str(name)


def _read_tensor_names(value: Any) -> tuple[str, ...]:
    """Return tensor names as strings. Exporters often number them, and users omit the quotes."""
    return read_tensor_names([str(x) if type(x) is int else _strip(x) for x in _list(value)])


def _read_task(table: object, folder: Path) -> TaskSpec:
    """Read a task's table, or its bare name. The other keys are its constructor's arguments."""
    table = {"task": table} if isinstance(table, str) else table
    keys = read_table(table, {"task": Any}, required=["task"], others=Any)
    task = read_task_name(_strip(keys.pop("task")), folder)
    return TaskSpec(task, read_task_arguments(task, keys, folder))


def read_task_arguments(task: object, table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return a table's values as a task's constructor takes them, or as any of Evo's does."""
    if not table:
        return {}
    kinds = [task] if isinstance(task, type) else [] if task == "none" else map(task_class, TASKS)
    types = {
        key: read_by(partial(_read_task_argument, parameter, folder))
        for kind in kinds
        for key, parameter in inspect.signature(kind).parameters.items()
    }
    return read_table(table, types)


def _read_task_argument(parameter: inspect.Parameter, folder: Path, value: object) -> object:
    """Convert a value to its parameter's type, if it fits. The task's constructor judges it."""
    if parameter.name == "labels":
        return value if isinstance(value, list) else _path(value, folder).absolute()
    annotation = parameter.annotation
    if annotation in (parameter.empty, Any) or isinstance(annotation, str):
        numbers = StrictBool | int | float | list[StrictBool | int | float]
        annotation = str if isinstance(parameter.default, str) else numbers
    with contextlib.suppress(ValidationError, PydanticUserError):
        converted = TypeAdapter(annotation, config=RULES).validate_python(value)
        if not isinstance(converted, Iterator) and not isinstance(value, bool):
            return converted
    return _strip(value)

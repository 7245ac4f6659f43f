"""Reading the engines and cameras in a TOML, YAML or JSON config, and writing such a config."""

import contextlib
import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import tomli_w

from evo._util.documents import check_table, error_context, parse_numbers, read_document
from evo._util.signals import is_interrupt
from evo._util.text import listing, unknown
from evo.descriptors import parse_run_mode
from evo.engine.engine import Engine
from evo.engine.engine_set import EngineSet
from evo.engine.runtime import Runtime, chosen_runtime, default_runtime, runtime_core
from evo.errors import ConfigError, warn
from evo.frames.recipe import Preprocess, given_fields
from evo.models.auto_task import AutoTask
from evo.models.lookup import is_file_reference
from evo.pipeline.camera_config import read_camera
from evo.pipeline.camera_settings import CameraSettings
from evo.tasks.registry import AUTO, NONE, TASKS, task_class, task_name
from evo.tasks.task import Task

_ENGINE_KEYS = [name for name in inspect.signature(Engine).parameters if name != "runtime"]


class Engines(Mapping[str, Engine]):
    """A mapping from the names in a config to its open engines. Closing it closes them all."""

    def __init__(self, engine_set: EngineSet) -> None:
        self._engine_set = engine_set

    @property
    def _engines(self) -> Mapping[str, Engine]:
        return self._engine_set.engines

    def __getitem__(self, name: str) -> Engine:
        if name not in self._engines:
            raise KeyError(unknown("engine", name, self._engines))
        return self._engines[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._engines)

    def __len__(self) -> int:
        return len(self._engines)

    def __repr__(self) -> str:
        return repr(self._engines)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._engine_set.close(timeout=0 if is_interrupt(kind) else None)

    def reload(self) -> None:
        """Read the config again, and replace the engines whose keys or files have changed.

        The new engines open first, in the same thread budget. A replaced engine works until nobody
        holds it, and then closes. A bad config raises ConfigError, and changes nothing.
        """
        self._engine_set.update()

    def close(self) -> None:
        """Close every engine, once it has finished the frames that it accepted."""
        self._engine_set.close()


def load_config(path: str | os.PathLike[str], runtime: Runtime | None = None) -> Engines:
    """Open every engine in the file. If one cannot be opened, none stays open.

    They run on `runtime`, or else on the file's own [runtime], or else on the default one.
    """
    path = Path(path)
    absolute = path.absolute()

    def read_arguments() -> dict[str, dict[str, Any]]:
        # The working folder may have changed before a reload.
        return read_config(path if path.absolute() == absolute else absolute, runtime)

    engines = EngineSet(read_arguments, path)
    engines.update()
    return Engines(engines)


def read_config(path: Path, runtime: Runtime | None = None) -> dict[str, dict[str, Any]]:
    """Return each engine's arguments by its name, without opening any model."""
    top = _read_tables(path)
    with error_context(path):
        with error_context("runtime"):
            runtime = runtime or _read_runtime(top.get("runtime"), path.parent)
        engines = {}
        for name, keys in top["engines"].items():
            with error_context(f"engine {name!r}"):
                engines[str(name)] = _read_engine(keys, path.parent, runtime)
        return engines


def read_runtime(path: Path) -> Runtime:
    """Return a config's runtime, without reading its engines."""
    table = _read_tables(path).get("runtime")
    with error_context(f"{path}: runtime"):
        return _read_runtime(table, path.parent)


def engine_names(path: Path) -> list[str]:
    """Return the names of a config's engines."""
    return [str(name) for name in _read_tables(path)["engines"]]


def read_cameras(path: Path) -> dict[str, CameraSettings]:
    """Return each camera's settings by its name, without opening any source."""
    top = _read_tables(path)
    engines = [str(name) for name in top["engines"]]
    tables = top.get("cameras", {})
    if not isinstance(tables, dict):
        raise ConfigError(f"{path}: cameras: give each a table of its own, such as [cameras.door]")
    cameras = {}
    for name, table in tables.items():
        with error_context(f"{path}: camera {name!r}"):
            cameras[str(name)] = read_camera(table, path.parent, engines)
    return cameras


def engine_in(path: Path, name: str | None, runtime: Runtime | None = None) -> dict[str, Any]:
    """Return the arguments of one engine in a config. If there is only one, `name` may be None."""
    engines = read_config(path, runtime)
    if name is None and len(engines) > 1:
        raise ConfigError(
            f"{path} has several engines; choose {listing(engines)} with --engine or engine=."
        )
    if name is not None and name not in engines:
        raise ConfigError(f"{path}: {unknown('engine', name, engines)}")
    return engines[name or next(iter(engines))]


def config_text(arguments: Mapping[str, Any], folder: Path | None, name: str = "main") -> str:
    """Return a TOML config for one engine, with paths relative to `folder` or else absolute."""
    parameters = inspect.signature(Engine).parameters
    keys = {
        key: arguments[key]
        for key in _ENGINE_KEYS
        if arguments.get(key) not in (None, parameters[key].default)
    }
    keys |= {key: str(arguments[key]) for key in ("devices", "run_mode")}
    if is_file_reference(keys["model"]):
        keys["model"] = _path_text(keys["model"], folder)
    if "calibration" in keys:
        keys["calibration"] = _path_text(keys["calibration"], folder)
    if "preprocess" in keys:
        keys["preprocess"] = given_fields(keys["preprocess"])
    if task := keys.get("postprocess"):
        keys["postprocess"] = _task_table(task, folder)
    tables: dict[str, Any] = {"engines": {name: keys}}
    if remotes := _remote_tables(keys["devices"], chosen_runtime(arguments.get("runtime"))):
        tables["runtime"] = {"remotes": remotes}
    return tomli_w.dumps(tables)


def _remote_tables(devices: str, runtime: Runtime) -> dict[str, dict[str, Any]]:
    """Return the table of each remote among the devices. A password is never written."""
    core, tables = runtime_core(runtime), {}
    for name, remote in core.remotes.items():
        if name not in core.parse_devices(devices).devices:
            continue
        tables[name] = {"url": remote.url, "streams": remote.streams, "formats": remote.formats}
        if remote.token_env:
            tables[name]["token_env"] = remote.token_env
        if remote.credentials:
            warn(f"The user and password are left out of the URL of {name}; add them again.")
    return tables


def _read_tables(path: Path) -> dict[str, Any]:
    """Return a config's top-level tables, of which `engines` is never empty."""
    document = read_document(path)
    with error_context(path):
        top = check_table(document or {}, ("engines", "runtime", "cameras"), required=["engines"])
        with error_context("engines"):
            if not check_table(top["engines"]):
                raise ConfigError("there are none; add a table such as [engines.main]")
        return top


def _task_table(task: Task | AutoTask, folder: Path | None) -> dict[str, Any]:
    """Return the table from which `_read_task` builds the same task."""
    if isinstance(task, AutoTask):
        table = {"task": AUTO, **task.settings}
    else:
        table = {"task": task_name(task), **task.settings()}
    if isinstance(table.get("labels"), Path):
        table["labels"] = _path_text(table["labels"], folder)
    return table


def _path_text(path: str, folder: Path | None) -> str:
    """Return a path as a config writes it: relative to `folder` if possible, or else absolute."""
    absolute = Path(path).absolute()
    if folder:
        with contextlib.suppress(ValueError):  # on another drive
            return Path(os.path.relpath(absolute, folder.resolve())).as_posix()
    return absolute.as_posix()


def _read_runtime(table: object, folder: Path) -> Runtime:
    """Return the runtime that the [runtime] table describes, or the default one without it."""
    if table is None:
        return default_runtime()
    keys = check_table(table, ("cpu_threads", "profiles", "remotes"))
    profiles = keys.get("profiles", [])
    with error_context("profiles"):
        paths = [_read_path(profile, folder) for profile in _as_list(profiles)]
    return Runtime(parse_numbers(keys.get("cpu_threads", 0)), paths, keys.get("remotes"))


def _read_engine(table: object, folder: Path, runtime: Runtime) -> dict[str, Any]:
    """Convert one engine's table to Engine's arguments. Paths are relative to `folder`."""
    readers: dict[str, Callable[[Any], object]] = {
        "model": lambda value: _read_model(value, folder),
        "devices": lambda value: runtime_core(runtime).parse_devices(_strip(value)),
        "run_mode": lambda value: parse_run_mode(_strip(value)),
        "calibration": lambda value: _read_path(value, folder),
        "split_at": _read_tensor_names,
        "preprocess": _read_preprocess,
        "postprocess": lambda value: _read_task(value, folder),
    }
    arguments: dict[str, Any] = {"runtime": runtime}
    for key, value in check_table(table, _ENGINE_KEYS, required=["model"]).items():
        with error_context(key):
            arguments[key] = readers[key](value) if key in readers else parse_numbers(value)
    return arguments


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _strip(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _read_tensor_names(value: Any) -> list[Any]:
    """Return tensor names as strings. Exporters often number them, and users omit the quotes."""
    return [str(name) if type(name) is int else _strip(name) for name in _as_list(value)]


def _read_path(value: object, folder: Path) -> Path:
    """Return a path relative to the config's folder, with `~` expanded."""
    if not isinstance(value, str) or not value.strip():
        raise ConfigError(f"expected a path, not {value!r:.60}")
    return folder / os.path.expanduser(value.strip())  # noqa: PTH111  (Path's raises on ~nobody)


def _read_model(value: Any, folder: Path) -> str | Path:
    """Return a model file's path, or the name of a built-in or hub model as it is."""
    name = _strip(value)
    return _read_path(name, folder) if is_file_reference(name) else str(name)


def _read_preprocess(table: object) -> Preprocess:
    keys = check_table(table, [field.name for field in dataclasses.fields(Preprocess)])
    return Preprocess(**{key: parse_numbers(value) for key, value in keys.items()})


def _read_task(table: object, folder: Path) -> Task | AutoTask | None:
    """Build the task that a table, or a bare name, describes. Its keys are the task's arguments."""
    keys = check_table({"task": table} if isinstance(table, str) else table, required=["task"])
    name = _strip(keys.pop("task"))
    if name == NONE:
        check_table(keys, ["task"])
        return None
    if name == AUTO:
        return _read_auto_task(keys, folder)
    task = task_class(name, folder)
    parameters = inspect.signature(task).parameters
    required = [key for key in parameters if parameters[key].default is inspect.Parameter.empty]
    check_table(keys, parameters, required)
    return task(
        **{key: _read_task_argument(parameters[key], value, folder) for key, value in keys.items()}
    )


def _read_auto_task(keys: dict[str, Any], folder: Path) -> AutoTask:
    """Read the keys that refine a model's own task, which may be those of any of Evo's tasks."""
    parameters: dict[str, inspect.Parameter] = {}
    for name in TASKS:
        parameters |= inspect.signature(task_class(name)).parameters
    check_table(keys, parameters)
    return AutoTask(
        {key: _read_task_argument(parameters[key], value, folder) for key, value in keys.items()}
    )


def _read_task_argument(parameter: inspect.Parameter, value: object, folder: Path) -> object:
    """Convert a config's value for one parameter of a task's constructor."""
    if parameter.name == "labels":
        return value if isinstance(value, list) else _read_path(value, folder).absolute()
    # Where text is allowed, as in `classes`, "7" is a label and must not become a number.
    takes_text = re.search(r"\bstr\b", str(parameter.annotation))
    if not (takes_text or isinstance(parameter.default, str)):
        return parse_numbers(value)
    return [_strip(item) for item in value] if isinstance(value, list) else _strip(value)

"""Engines from a TOML, YAML or JSON file."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import tomli_w

from evo._util.documents import read_document, section, unquoted, within
from evo._util.text import listing, unknown
from evo.descriptors import parse_run_mode
from evo.engine.engine import Engine
from evo.engine.runtime import Runtime, default_runtime, runtime_core
from evo.errors import ConfigError, ModelError
from evo.frames.recipe import Preprocess, given_fields
from evo.models.lookup import is_file_reference
from evo.tasks.registry import task_class, task_name
from evo.tasks.task import Task

_ENGINE_KEYS = [name for name in inspect.signature(Engine).parameters if name != "runtime"]


class Engines(Mapping[str, Engine]):
    """A config's engines by name. Closing it closes them all."""

    def __init__(self, engines: dict[str, Engine], closing: contextlib.ExitStack) -> None:
        self._engines = engines
        self._closing = closing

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

    def __exit__(self, *details: Any) -> None:
        self._closing.__exit__(*details)

    def close(self) -> None:
        self._closing.close()


def load_config(path: str | os.PathLike[str], runtime: Runtime | None = None) -> Engines:
    """Open every engine in the file. If one cannot be opened, none stays open.

    They run on `runtime`, or else on the file's own [runtime], or else on the default one.
    """
    path = Path(path)
    with contextlib.ExitStack() as closing:
        engines = {}
        for name, arguments in read_config(path, runtime).items():
            with within(f"{path}: engine {name!r}"):
                try:
                    engines[name] = closing.enter_context(Engine(**arguments))
                except ModelError as error:
                    raise ConfigError(f"model: {error}") from error
        return Engines(engines, closing.pop_all())


def read_config(path: Path, runtime: Runtime | None = None) -> dict[str, dict[str, Any]]:
    """Each engine's arguments, by its name. This opens no model."""
    document = read_document(path)
    with within(path):
        top = section(document or {}, ("engines", "runtime"), required=["engines"])
        with within("runtime"):
            runtime = runtime or _runtime(top.get("runtime"), path.parent)
        with within("engines"):
            if not section(top["engines"]):
                raise ConfigError("there are none; add a table such as [engines.main]")
        engines = {}
        for name, keys in top["engines"].items():
            with within(f"engine {name!r}"):
                engines[str(name)] = _arguments(keys, path.parent, runtime)
        return engines


def engine_in(path: Path, name: str | None, runtime: Runtime | None = None) -> dict[str, Any]:
    """The arguments of one of a config's engines, which needs no name if it is the only one."""
    engines = read_config(path, runtime)
    if name is None and len(engines) > 1:
        raise ConfigError(
            f"{path} has several engines; choose {listing(engines)} with --engine or engine=."
        )
    if name is not None and name not in engines:
        raise ConfigError(f"{path}: {unknown('engine', name, engines)}")
    return engines[name or next(iter(engines))]


def config_text(arguments: Mapping[str, Any], folder: Path | None) -> str:
    """One engine's arguments as TOML. Paths are relative to `folder`, or else absolute."""

    def spelt(path: str) -> str:
        with contextlib.suppress(ValueError):  # on another drive
            if folder:
                return Path(os.path.relpath(Path(path).absolute(), folder.resolve())).as_posix()
        return Path(path).absolute().as_posix()

    defaults = {name: each.default for name, each in inspect.signature(Engine).parameters.items()}
    keys = {k: v for k in _ENGINE_KEYS if (v := arguments.get(k)) not in (None, defaults[k])}
    keys |= {key: str(arguments[key]) for key in ("devices", "run_mode")}
    if is_file_reference(keys["model"]):
        keys["model"] = spelt(keys["model"])
    if "calibration" in keys:
        keys["calibration"] = spelt(keys["calibration"])
    if "preprocess" in keys:
        keys["preprocess"] = given_fields(keys["preprocess"])
    if task := keys.get("postprocess"):
        keys["postprocess"] = {"task": task_name(task), **task.settings()}
    return tomli_w.dumps({"engines": {"main": keys}})


def _runtime(table: object, folder: Path) -> Runtime:
    if table is None:
        return default_runtime()
    keys = section(table, ("cpu_threads", "profiles"))
    profiles = keys.get("profiles", [])
    with within("profiles"):
        paths = [
            _path(each, folder) for each in (profiles if isinstance(profiles, list) else [profiles])
        ]
    return Runtime(unquoted(keys.get("cpu_threads", 0)), paths)


def _arguments(table: object, folder: Path, runtime: Runtime) -> dict[str, Any]:
    readers: dict[str, Callable[[Any], object]] = {
        "model": lambda value: _model(value, folder),
        "devices": lambda value: runtime_core(runtime).parse_devices(_trimmed(value)),
        "run_mode": lambda value: parse_run_mode(_trimmed(value)),
        "calibration": lambda value: _path(value, folder),
        "split_at": _tensors,
        "preprocess": _preprocess,
        "postprocess": lambda value: _postprocess(value, folder),
    }
    arguments: dict[str, Any] = {"runtime": runtime}
    for key, value in section(table, _ENGINE_KEYS, required=["model"]).items():
        with within(key):
            arguments[key] = readers[key](value) if key in readers else unquoted(value)
    return arguments


def _trimmed(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _tensors(value: Any) -> list[Any]:
    """Exporters often number tensors, and a config may give such a name without quotes."""
    names = value if isinstance(value, list) else [value]
    return [str(name) if type(name) is int else _trimmed(name) for name in names]


def _path(value: object, folder: Path) -> Path:
    if not isinstance(value, str) or not value.strip():
        raise ConfigError(f"expected a path, not {value!r:.60}")
    return folder / os.path.expanduser(value.strip())  # noqa: PTH111  (Path's raises on ~nobody)


def _model(value: Any, folder: Path) -> str | Path:
    name = _trimmed(value)
    return _path(name, folder) if is_file_reference(name) else str(name)


def _preprocess(table: object) -> Preprocess:
    keys = section(table, [field.name for field in dataclasses.fields(Preprocess)])
    return Preprocess(**{key: unquoted(value) for key, value in keys.items()})


def _postprocess(table: object, folder: Path) -> Task:
    keys = section({"task": table} if isinstance(table, str) else table, required=["task"])
    task = task_class(_trimmed(keys.pop("task")))
    parameters = inspect.signature(task).parameters
    section(
        keys, parameters, [key for key, each in parameters.items() if each.default is each.empty]
    )
    arguments = {key: unquoted(value) for key, value in keys.items()}
    if isinstance(labels := keys.get("labels"), list):
        # YAML reads the label 7 as a number, which is harmless, and no as False, which is not.
        arguments["labels"] = [str(each) if type(each) is int else each for each in labels]
    elif labels is not None:
        arguments["labels"] = _path(labels, folder)
    return task(**arguments)

"""Options that can be given as arguments, as a config's keys and as flags.

A dataclass's field defines all three. A message names an option through this module, so that it is
spelt as its user would type it.
"""

import contextlib
import dataclasses
import json
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

# These hold for every thread, since a process runs one command.
_flags: dict[str, str] = {}  # the running command's, by the names of their options
_typed: set[str] = set()  # the options that were given as flags
_is_reading_file = ContextVar("is_reading_file", default=False)
_is_from_config = ContextVar("is_from_config", default=False)


def option(default: Any, metavar: str, help: str) -> Any:
    """Return a dataclass's field that is also a flag."""
    return dataclasses.field(default=default, metadata={"metavar": metavar, "help": help})


@contextlib.contextmanager
def in_command(flags: Mapping[str, str], typed: Collection[str]) -> Iterator[None]:
    """Have messages name a command's `flags`, of which those for `typed` were given."""
    _flags.update(flags)
    _typed.update(typed)
    try:
        yield
    finally:
        _flags.clear()
        _typed.clear()


def in_file() -> contextlib.AbstractContextManager[None]:
    """Have this thread's messages name a file's keys, even those that a flag overrides."""
    return _setting(_is_reading_file)


def from_config() -> contextlib.AbstractContextManager[None]:
    """Have this thread's messages name a config's keys, except for the flags that were typed."""
    return _setting(_is_from_config)


@contextlib.contextmanager
def _setting(state: ContextVar[bool]) -> Iterator[None]:
    token = state.set(True)
    try:
        yield
    finally:
        state.reset(token)


def as_given(name: str) -> str:
    """Return the name of an option that the user gave: its flag if that was typed."""
    return _flags[name] if name in _typed and not _is_reading_file.get() else name


def to_give(name: str, value: object = None) -> str:
    """Return how to give an option, for advice: `fit='crop'`, `fit = "crop"` or `--fit crop`."""
    if _wants_keys() and as_given(name) == name:
        return name if value is None else f"{name} = {json.dumps(value, ensure_ascii=False)}"
    if name in _flags:
        return _flags[name] if value is None else f"{_flags[name]} {shlex.quote(str(value))}"
    return f"{name}=" if value is None else f"{name}={value!r}"


def advice(in_code: str, as_flags: str, as_keys: str | None = None) -> str:
    """Return whichever wording suits the user, for advice that differs by more than a name.

    Leave out `as_keys` if a config has no key for it.
    """
    if as_keys is not None and _wants_keys():
        return as_keys
    return as_flags if _flags and not _is_reading_file.get() else in_code


def task_argument(name: str, value: str) -> str:
    """Return how to give a task an argument that has no flag of its own."""
    as_flag = f"--set {name}={shlex.quote(value)}"
    return advice(f"{name}={value!r}", as_flag, f"{to_give(name, value)} in postprocess")


def _wants_keys() -> bool:
    return _is_reading_file.get() or _is_from_config.get()

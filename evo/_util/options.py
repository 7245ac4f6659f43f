"""Options that can be given as arguments, as a config's keys and as flags.

A dataclass's field defines all three. A message names an option through this module, so that it is
spelt as its user would type it.
"""

import contextlib
import dataclasses
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

# These hold for every thread, since a process runs one command.
_flags: dict[str, str] = {}  # the running command's, by the names of their options
_typed: set[str] = set()  # the options that were given as flags
_is_reading_file = ContextVar("is_reading_file", default=False)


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


@contextlib.contextmanager
def in_file() -> Iterator[None]:
    """Have this thread's messages name a file's keys, even in a command."""
    token = _is_reading_file.set(True)
    try:
        yield
    finally:
        _is_reading_file.reset(token)


def as_given(name: str) -> str:
    """Return the name of an option that the user gave: its flag if that was typed."""
    return _flags[name] if name in _typed and not _is_reading_file.get() else name


def to_give(name: str, value: object = None) -> str:
    """Return how to give an option, for advice: `fit='stretch'`, or `--fit stretch`."""
    if name in _flags and not _is_reading_file.get():
        return _flags[name] if value is None else f"{_flags[name]} {shlex.quote(str(value))}"
    return f"{name}=" if value is None else f"{name}={value!r}"


def advice(in_code: str, as_flags: str) -> str:
    """Return whichever wording suits the user, for advice that differs by more than a name."""
    return as_flags if _flags and not _is_reading_file.get() else in_code

"""Programs rely on these names, arguments and flags, so they may be added to but never changed."""

import inspect
from pathlib import Path

import typer.main

import evo
from evo.cameras.tracking.events import Event
from evo.cameras.tracking.track import Track
from evo.cli import app
from evo.config.engines import Engines
from evo.tasks.classify import Prediction
from evo.tasks.context import Context
from evo.tasks.detect import Detection
from evo.tasks.drawing import Canvas


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = (each.replace(annotation=each.empty) for each in parameters if each.name != "self")
    return str(inspect.Signature(list(bare)))


def member_lines(kind):
    """A class's public methods and properties, with those inherited from a hidden base of Evo's."""
    hidden = (base for base in kind.__mro__[1:] if base.__name__ not in evo.__all__)
    owners = [kind, *(base for base in hidden if base.__module__.startswith("evo."))]
    for member in sorted({name for owner in owners for name in vars(owner)}):
        found = None if member.startswith("_") else getattr(kind, member)
        if callable(found) or isinstance(found, property):
            yield f"{kind.__name__}.{member}{signature(found) if callable(found) else ''}"


def public_lines():
    for name in evo.__all__:
        value = getattr(evo, name)
        if isinstance(value, type) and issubclass(value, BaseException):
            yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
            continue
        yield f"{name}{signature(value)}"
        if isinstance(value, type):
            yield from member_lines(value)
    for record in Detection, Event, Prediction, Track:
        yield f"{record.__name__} has {', '.join(record._fields)}"
    for kind in Canvas, Context, Engines:
        yield from (line for line in member_lines(kind) if line != "Canvas.finish()")
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        flags = (flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        yield f"evo {name} {' '.join(sorted(flag for flag in flags if flag.startswith('-')))}"


def test_the_public_names_and_signatures_are_as_pinned():
    assert list(public_lines()) == Path(__file__).with_name("api.txt").read_text().splitlines()


def test_the_manual_has_every_public_name():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    assert [name for name in evo.__all__ if f"`{name}" not in page] == []

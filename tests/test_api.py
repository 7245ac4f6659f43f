"""Programs rely on these names, arguments and flags, so they may be added to but never changed."""

import inspect
from pathlib import Path

import typer.main

import evo
from evo.cli import app


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = (each.replace(annotation=each.empty) for each in parameters if each.name != "self")
    return str(inspect.Signature(list(bare)))


def public_lines():
    for name in evo.__all__:
        value = getattr(evo, name)
        if isinstance(value, type) and issubclass(value, BaseException):
            yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
            continue
        yield f"{name}{signature(value)}"
        for member in sorted(vars(value)) if isinstance(value, type) else ():
            found = getattr(value, member)
            if not member.startswith("_") and (callable(found) or isinstance(found, property)):
                yield f"{name}.{member}{signature(found) if callable(found) else ''}"
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        flags = (flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        yield f"evo {name} {' '.join(sorted(flag for flag in flags if flag.startswith('-')))}"


def test_the_public_names_and_signatures_are_as_pinned():
    assert list(public_lines()) == Path(__file__).with_name("api.txt").read_text().splitlines()


def test_the_manual_has_every_public_name():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    assert [name for name in evo.__all__ if f"`{name}" not in page] == []

"""The `evo` command. Each subcommand is one thin file, and imports what it needs when it runs."""

import sys
import warnings
from importlib.metadata import version
from typing import Annotated, Any

import typer

from evo.cli import interrupts
from evo.cli.commands import (
    bench,
    calibrate,
    check,
    compare,
    convert,
    devices,
    estimate,
    inspect,
    plan,
    profile,
    run,
    tune,
)
from evo.cli.console import complain
from evo.errors import EvoError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
_PANELS: dict[str, list[Any]] = {
    "Run": [run.run, devices.devices, check.check],
    "Models": [inspect.inspect, convert.convert, compare.compare],
    "Predict speed": [estimate.estimate, plan.plan, calibrate.calibrate],
    "Measure speed": [bench.bench, profile.profile, tune.tune],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"evo {version('evo-engine')}")
        raise typer.Exit


@app.callback()
def evo(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run vision models on frames, over every device in the machine."""


def main() -> None:
    """Exit with 0 if all went well, 1 if some inputs failed, and 2 if the command is at fault."""
    warnings.showwarning = lambda message, *_, **__: complain("warning", message)
    interrupts.install()
    if hasattr(sys.stdout, "reconfigure"):  # a file's name need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="evo")
    except (EvoError, OSError) as error:
        complain("error", error)
        sys.exit(2)

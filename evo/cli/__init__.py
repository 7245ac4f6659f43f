"""The `evo` command. Each subcommand is one thin file, and imports what it needs when it runs."""

import io
import sys
import warnings
from importlib.metadata import version
from typing import Annotated, Any

import typer

from evo._util import signals
from evo._util.stdout import reserve_stdout
from evo.cli.commands import (
    accelerate,
    bench,
    cache,
    calibrate,
    check,
    compare,
    compile,
    convert,
    devices,
    estimate,
    eval,
    events,
    inspect,
    plan,
    profile,
    run,
    serve,
    tune,
)
from evo.cli.console import print_problem
from evo.errors import EvoError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
_PANELS: dict[str, list[Any]] = {
    "Run": [run.run, serve.serve, events.events, devices.devices, check.check],
    "Models": [inspect.inspect, compile.compile, convert.convert, compare.compare, cache.cache],
    "Measure accuracy": [eval.eval],
    "Predict speed": [estimate.estimate, plan.plan, calibrate.calibrate],
    "Measure speed": [bench.bench, profile.profile, tune.tune],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.command(rich_help_panel="Run", context_settings=accelerate.SETTINGS)(accelerate.accelerate)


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
    """Run vision models on images, videos and cameras, over every device in the machine.

    Try `evo run resnet18 photo.jpg`. `evo COMMAND --help` lists a command's options.
    """


def main() -> None:
    """Run the command. Exit with 0 on success, 1 if some inputs failed, or 2 on any other error."""
    warnings.showwarning = lambda message, *_, **__: print_problem("warning", message)
    signals.install_handlers()
    if not any(word.endswith(("/dev/stdout", "/fd/1")) for word in sys.argv):  # as an output file
        reserve_stdout()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not fit its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="evo")
    except (EvoError, OSError) as error:
        print_problem("error", error)
        sys.exit(2)
    except (ImportError, AttributeError) as error:  # how a damaged onnxruntime or OpenCV shows
        from evo.cli.installation import find_problems

        problems = find_problems()
        if not problems:
            raise
        print_problem("error", "\n".join(map(str, [error, *problems])))
        sys.exit(2)

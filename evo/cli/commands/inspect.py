"""The `evo inspect` command."""

from typing import Annotated, Any

from typer import Option

from evo.cli import options
from evo.cli.console import print_report


@options.with_flag_groups(
    options.ENGINE.only("devices", "simulate", "backend", "split_at", "config", "engine")
)
def inspect(
    flags: dict[str, Any],
    model: options.ModelOrConfig = None,
    shapes: options.Shapes = None,
    layers: Annotated[
        bool, Option("--layers", help="Also list every layer, with its tensor's name and shape.")
    ] = False,
    profiles: options.Profiles = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs, task and operators, and where its layers would run."""
    from evo.analysis.inspection import inspect
    from evo.cli.arguments import deployment_arguments, stated_arguments

    arguments = stated_arguments(model, flags | options.drop_unset(profiles=profiles))
    choices = {name: arguments[name] for name in ("simulate", "backend") if name in arguments}
    deployment = deployment_arguments(arguments, shapes)
    report = inspect(deployment.pop("model"), **deployment, **choices)
    print_report(report if as_json else report.text(layers), as_json)

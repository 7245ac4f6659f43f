"""The `evo inspect` command."""

from typing import Annotated

from typer import Option

from evo.cli import options
from evo.cli.console import print_report


def inspect(
    model: options.Model,
    devices: Annotated[
        str | None, Option(metavar="DDD", help="Default: FP32:CPU, or I8:CPU if quantised.")
    ] = None,
    split_at: options.SplitAt = None,
    shapes: options.Shapes = None,
    layers: Annotated[bool, Option("--layers", help="List every layer's tensor.")] = False,
    profiles: options.Profiles = None,
    config: options.RuntimeConfig = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs, task and operators, and where its layers would run."""
    from evo.analysis.inspection import inspect
    from evo.cli.arguments import build_runtime, parse_shapes

    report = inspect(
        model, devices, build_runtime(config, profiles), split_at, parse_shapes(shapes)
    )
    print_report(report if as_json else report.text(layers), as_json)

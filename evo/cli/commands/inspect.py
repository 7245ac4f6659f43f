"""The `evo inspect` command."""

from typing import Annotated

from typer import Option

from evo.cli import options
from evo.cli.console import print_report
from evo.cli.unused_flags import warn_unless_among


@options.with_flag_groups(*options.MODEL_GROUPS)
def inspect(
    flags: options.Flags,
    model: options.ModelOrConfig = None,
    shapes: options.Shapes = None,
    layers: Annotated[
        bool, Option("--layers", help="Also list every layer, with its tensor's name and shape.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs, task and operators, and where its layers would run.

    Each field of the task and the preprocessing is shown with its source. The first inspection
    compiles the model, to tell how much of it Evo's own kernels run.
    """
    from evo.analysis.inspection import inspect
    from evo.cli.arguments import parse_shapes
    from evo.cli.engines import read_engines

    warn_unless_among(flags, ["devices", "simulate", "backend", "split_at"], "no frame is run")
    spec = read_engines(model, flags)
    with spec.errors_of(spec.only_name):
        report = inspect(spec.only, spec.runtime.catalogue, parse_shapes(shapes))
    print_report(report if as_json else report.text(layers), as_json)

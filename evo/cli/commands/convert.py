"""The `evo convert` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from evo.cli import options
from evo.cli.console import print_report
from evo.cli.unused_flags import warn_unused


@options.with_flag_groups(options.ENGINE.only("calibration"), options.TASK, options.PREPROCESSING)
def convert(
    flags: dict[str, Any],
    model: options.Model,
    format: Annotated[str, Argument(metavar="FORMAT", help="The number format: FP16, BF16 or I8.")],
    output: Annotated[Path, Argument(metavar="OUTPUT", help="The .onnx file to write.")],
    method: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="How I8 chooses each tensor's range: minmax, percentile (the default) or kl.",
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(metavar="0..1", help="The share of answers that may change. Default: 0.05."),
    ] = None,
    keep_float: Annotated[
        list[str] | None,
        Option(
            metavar="LAYER", help="A layer to leave in float, by name or glob. May be repeated."
        ),
    ] = None,
    max_frames: Annotated[
        int | None,
        Option(
            metavar="N",
            help="How many frames to sample, evenly across --calibration. Default: 128.",
        ),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Write the model even if it fails the check.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Convert a model to FP16, BF16 or I8, and check it against the original."""
    from evo.cli.arguments import engine_arguments
    from evo.precision.convert import convert

    arguments = engine_arguments(model, flags)
    stages = arguments["preprocess"], arguments["postprocess"]
    settings = options.drop_unset(
        method=method, tolerance=tolerance, keep_float=keep_float, max_frames=max_frames
    )
    calibration = flags.get("calibration")
    if format in ("FP16", "BF16"):
        warn_unused(settings, ["method"], "only I8 uses it")
        if calibration is None:
            warn_unused(settings, ["tolerance", "max_frames"], "there is no --calibration")
    report = convert(model, format, output, calibration, *stages, force=force, **settings)
    print_report(report, as_json)

"""The `evo convert` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from evo._util.options import as_given
from evo.cli import options
from evo.cli.console import print_report
from evo.cli.unused_flags import warn_unless_among, warn_unused
from evo.errors import ConfigError, warn


@options.with_flag_groups(*options.MODEL_GROUPS)
def convert(
    flags: options.Flags,
    arguments: Annotated[
        list[str],
        Argument(
            metavar="MODEL FORMAT OUTPUT",
            help=f"MODEL: {options.MODEL_HELP} Leave it out with --config. FORMAT is FP16, BF16 "
            "or I8, and OUTPUT is the .onnx file to write.",
        ),
    ],
    method: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="How I8 chooses each tensor's range: minmax, percentile (the default) or kl. "
            "With rows, each row gets its range as the model runs.",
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
    """Convert a model to FP16, BF16 or I8, and check it against the original.

    The check runs on --calibration. A model that fails it is not written, and the exit status is 2.
    The new file stores its preprocessing and task, so it runs without flags.

    `evo convert resnet18 I8 resnet18-i8.onnx --calibration photos/`
    """
    from evo.cli.arguments import split_model_and_inputs
    from evo.cli.engines import read_engines
    from evo.precision.convert import convert_to_file
    from evo.precision.settings import Settings

    model, rest = split_model_and_inputs(arguments, flags)
    if len(rest) != 2:
        raise ConfigError("Give a format and an output: evo convert model.onnx FP16 small.onnx")
    format, output = rest
    warn_unless_among(flags, ["calibration", "tiles"], "a conversion is the same for every device")
    engines = read_engines(model, flags)
    spec = engines.only
    if spec.tiles:
        warn(
            f"The new file does not store {as_given('tiles')}, and is checked on whole pictures. "
            f"To check it on tiles, use `evo compare --tiles {spec.tiles}`."
        )
    given = options.drop_unset(method=method, tolerance=tolerance, max_frames=max_frames)
    if format in ("FP16", "BF16"):
        warn_unused(given, ["method"], "only I8 uses it")
    if spec.calibration is None:
        warn_unused(given, ["tolerance", "max_frames"], "there is no --calibration")
    settings = Settings(format, keep_float=tuple(keep_float or ()), **given)
    with engines.errors_of(engines.only_name):
        report = convert_to_file(spec, Path(output), spec.calibration, settings, force)
    print_report(report, as_json)

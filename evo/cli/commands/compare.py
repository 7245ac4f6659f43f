"""The `evo compare` command."""

import itertools
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from evo._util import limits
from evo.cli import options
from evo.cli.console import print_report
from evo.cli.unused_flags import warn_unused
from evo.errors import ConfigError, FrameError


@options.with_flag_groups(
    options.ENGINE.only("devices", "calibration"), options.TASK, options.PREPROCESSING
)
def compare(
    flags: dict[str, Any],
    tested: Annotated[str, Argument(metavar="TESTED", help="The model to check, or an .npy file.")],
    reference: Annotated[
        str, Argument(metavar="REFERENCE", help="The model or .npy file that is taken to be right.")
    ],
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="INPUT",
            help="The images, folders, globs or videos on which to run two models.",
        ),
    ] = None,
    reference_devices: Annotated[
        str | None,
        Option(
            metavar=options.DEVICES_METAVAR,
            help="As --devices, which applies to TESTED alone, but for REFERENCE.",
            rich_help_panel=options.ENGINE.title,
        ),
    ] = None,
    layers: Annotated[bool, Option("--layers", help="Also compare every layer's tensor.")] = False,
    layer: Annotated[
        list[str] | None,
        Option(metavar="TENSOR", help="Also compare this layer's tensor. May be repeated."),
    ] = None,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw a chart of each layer's error in this image file."),
    ] = None,
    threshold: Annotated[
        float,
        Option(
            metavar="N", help="How far an element may be from the reference's, and still agree."
        ),
    ] = 0.01,
    relative: Annotated[
        bool, Option("--relative", help="Read --threshold as a share of the reference's value.")
    ] = False,
    required: Annotated[
        float,
        Option(metavar="0..1", help="The share of answers or elements that must agree to pass."),
    ] = 0.95,
    profiles: options.Profiles = None,
    as_json: options.Json = False,
) -> None:
    """Compare two models on the same frames, or two arrays. Exits with 1 if they disagree."""
    from evo.analysis.compare.engines import compare
    from evo.cli.arguments import engine_arguments
    from evo.cli.task_flags import lend_stored_stages, share_thresholds
    from evo.engine.engine import Engine
    from evo.output.overwrite_guard import check_plot_path, input_files
    from evo.precision.samples import iterate_inputs

    criteria: dict[str, Any] = {"threshold": threshold, "relative": relative, "required": required}
    compared_layers = layer or layers or plot is not None
    flags |= options.drop_unset(profiles=profiles, reference_devices=reference_devices)
    if plot:
        check_plot_path(plot, input_files([tested, reference, *(inputs or ())], flags))
    if not inputs:
        arrays = _load_array(tested), _load_array(reference)
        warn_unused(flags, flags, "two arrays are compared, and no model runs")
        report = compare(*arrays, None, compared_layers, **criteria)
    else:
        frames = itertools.chain.from_iterable([iterate_inputs(pattern) for pattern in inputs])
        flags["run_mode"] = "latency"
        first = engine_arguments(tested, flags)
        flags.pop("devices", None)
        second = engine_arguments(reference, flags | options.drop_unset(devices=reference_devices))
        share_thresholds(first, second)
        lend_stored_stages(first, second)
        lend_stored_stages(second, first)
        with Engine(**first) as tested_engine, Engine(**second) as reference_engine:
            report = compare(tested_engine, reference_engine, frames, compared_layers, **criteria)
    print_report(report, as_json)
    if plot:
        report.plot(plot)
    raise typer.Exit(0 if report.passed else 1)


def _load_array(path: str) -> Any:
    """Open an .npy file as an array, refusing one that is damaged or too large."""
    import numpy as np

    from evo._util.tensors import oversized

    if not path.lower().endswith(".npy"):
        raise ConfigError(f"{path} is not an .npy file. To compare models, give inputs after them.")
    try:
        # Mapped, so that a header is not believed; np.load would also open an archive.
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError, OverflowError):
        raise FrameError(f"{path} is truncated, or not an array of numbers.") from None
    if array.nbytes > limits.TENSOR_BYTES:
        raise FrameError(oversized(path, array.nbytes))
    return np.asarray(array)

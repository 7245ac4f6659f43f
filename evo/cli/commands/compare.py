"""The `evo compare` command."""

import contextlib
import itertools
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from evo._util import limits
from evo.cli import options
from evo.cli.console import print_report
from evo.cli.unused_flags import warn_unused
from evo.descriptors import RunMode
from evo.errors import ConfigError, FrameError


@options.with_flag_groups(*options.MODEL_GROUPS)
def compare(
    flags: options.Flags,
    arguments: Annotated[
        list[str],
        Argument(
            metavar="TESTED REFERENCE INPUT",
            help="The model to check (leave it out with --config), the model that is taken to be "
            "right, and the images, folders, globs or videos to run. Or else two .npy files.",
        ),
    ],
    reference_devices: Annotated[
        str | None,
        Option(
            metavar=options.DEVICES_METAVAR,
            help="The devices of REFERENCE. Of the other options here, it shares only "
            "--calibration and --tiles.",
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
    as_json: options.Json = False,
) -> None:
    """Compare two models on the same frames, or two arrays. Exits with 1 if they disagree.

    `evo compare resnet18-i8.onnx resnet18 photos/`
    """
    from evo.analysis.compare.engines import compare
    from evo.analysis.compare.pairing import matched
    from evo.cli.arguments import split_model_and_inputs
    from evo.cli.engines import open_engines, read_engines
    from evo.engine.spec import EngineSpec
    from evo.output.overwrite_guard import check_plot_path, input_files
    from evo.precision.samples import iterate_inputs

    criteria: dict[str, Any] = {"threshold": threshold, "relative": relative, "required": required}
    compared_layers = layer or layers or plot is not None
    flags |= options.drop_unset(reference_devices=reference_devices)
    if plot:
        check_plot_path(plot, input_files(arguments, flags))
    model, rest = split_model_and_inputs(arguments, flags)
    if len(rest) < (1 if model else 2):
        raise ConfigError("Give a reference and inputs: evo compare small.onnx model.onnx photos/")
    reference, *inputs = rest
    if model and not inputs:
        arrays = _load_array(model), _load_array(reference)
        warn_unused(flags, flags, "two arrays are compared, and no model runs")
        report = compare(*arrays, None, compared_layers, **criteria)
    else:
        frames = itertools.chain.from_iterable([iterate_inputs(pattern) for pattern in inputs])
        stated = read_engines(model, flags, run_mode=RunMode("latency"))
        first = stated.only
        second = EngineSpec(reference, first.preprocess, first.postprocess).overridden(
            stated.runtime,
            devices=reference_devices,
            calibration=first.calibration,
            tiles=first.tiles,
        )
        pair = dict(zip(("tested", "reference"), matched(first, second), strict=True))
        with contextlib.ExitStack() as stack:
            engines = open_engines(
                replace(stated, engines=pair, origin=None), stack, for_images=True
            )
            report = compare(
                engines["tested"], engines["reference"], frames, compared_layers, **criteria
            )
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

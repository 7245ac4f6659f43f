"""`evo run`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evo import checks
from evo.cli import options
from evo.errors import ConfigError


def run(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="MODEL INPUT...",
            help="A model (an .onnx file, resnet18, resnet50 or hf://...), then images, folders, "
            "globs, videos, URLs and webcam numbers.",
        ),
    ],
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines instead of a table.")] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write JSON Lines to this file instead.")
    ] = None,
    tensors: Annotated[
        Path | None, Option(help="Save each frame's raw outputs in this folder, as .npz.")
    ] = None,
    annotate: Annotated[
        Path | None,
        Option(help="Draw the results on copies of the inputs, in this folder or this one file."),
    ] = None,
    profiles: options.Profiles = None,
    devices: options.Devices = None,
    run_mode: options.RunMode = None,
    dispatch: options.Dispatch = None,
    simulate: options.Simulate = None,
    config: options.Config = None,
    engine: options.EngineName = None,
    classify: options.Classify = False,
    top: options.Top = None,
    detect: options.Detect = None,
    score: options.Score = None,
    iou: options.Iou = None,
    classes: options.Classes = None,
    labels: options.Labels = None,
    live: options.Live = None,
    timeout: options.Timeout = None,
    limit: options.Limit = None,
    raw_size: options.RawSize = None,
    raw_format: options.RawFormat = None,
    width: options.Width = None,
    height: options.Height = None,
    fit: options.Fit = None,
    color: options.Color = None,
    layout: options.Layout = None,
    scale: options.Scale = None,
    mean: options.Mean = None,
    std: options.Std = None,
    interpolation: options.Interpolation = None,
    anchor: options.Anchor = None,
    pad: options.Pad = None,
    crop_fraction: options.CropFraction = None,
) -> None:
    """Run a model on some inputs. A bad one is reported, and the rest go on."""
    flags = dict(locals())
    from evo.cli import running
    from evo.cli.inputs import Inputs

    model, inputs = (None, arguments) if config else (arguments[0], arguments[1:])
    if not inputs:
        raise ConfigError("Give at least one input after the model: evo run resnet18 photo.jpg")
    sources = Inputs(inputs, options.source_arguments(flags))
    if limit is not None:
        checks.whole("--limit", limit, least=1)
    spared = [path for path in (config, labels, *(profiles or ())) if path]
    outputs = running.Outputs(as_json, output, tensors, annotate, spared)
    if not running.run(options.open_engine(model, flags), sources, outputs, limit):
        raise typer.Exit(1)

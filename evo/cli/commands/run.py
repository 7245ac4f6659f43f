"""The `evo run` command."""

import contextlib
import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evo.cli import options
from evo.cli.unused_flags import warn_of_unused_calibration, warn_unused
from evo.errors import ConfigError


@options.with_flag_groups(*options.MODEL_GROUPS, options.SOURCES, options.CAMERAS)
def run(
    flags: options.Flags,
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="MODEL INPUT",
            help=f"{options.MODEL_AND_INPUTS_HELP} With --config and no inputs, its cameras run.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines instead of a table.")] = False,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the results to this file instead of printing them: CSV if .csv, Parquet "
            "if .parquet, or else JSON Lines.",
        ),
    ] = None,
    tensors: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Save each frame's raw outputs in this folder, as .npz."),
    ] = None,
    annotate: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="Draw the results on copies of the inputs, in this folder or this one file.",
        ),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Stop after this many frames in total.")
    ] = None,
    trace: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write a Chrome trace to this file, for ui.perfetto.dev."),
    ] = None,
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Run on this Ray cluster: HOST:PORT, or auto.",
            rich_help_panel="Ray",
        ),
    ] = None,
    actors: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="How many actors. Default: as many as fit.",
            rich_help_panel="Ray",
        ),
    ] = None,
    num_cpus: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Each actor's cores. Default: 1.", rich_help_panel="Ray"),
    ] = None,
    num_gpus: Annotated[
        float | None,
        Option(min=0, metavar="N", help="Each actor's GPUs. Default: 0.", rich_help_panel="Ray"),
    ] = None,
) -> None:
    """Run a model on images, videos or cameras.

    An input that fails is reported, the rest go on, and the exit status is then 1.

    `evo run detr-resnet50 photos/ --annotate drawn/ -o objects.csv`

    `evo run yolox-nano clip.mp4 --classes person --line gate=0,0.5,1,0.5`
    """
    from evo.cli.arguments import source_arguments, split_model_and_inputs
    from evo.cli.camera_flags import first_camera_flag
    from evo.cli.compiling import FEW_FRAMES
    from evo.cli.engines import open_engine, read_engines
    from evo.cli.inputs import Inputs
    from evo.cli.outputs import Outputs
    from evo.cli.run_local import run_locally
    from evo.output.overwrite_guard import input_files

    model, inputs = split_model_and_inputs(arguments or [], flags)
    if not inputs and "config" not in flags:
        raise ConfigError("Give at least one input after the model: evo run resnet18 photo.jpg")
    sources = Inputs(inputs, source_arguments(flags))
    if sources.images and not (sources.videos or sources.cameras) and ray is None:
        warn_unused(flags, options.SOURCES.flags, "the inputs are still images")
    warn_of_unused_calibration(flags)
    if ray is None:
        warn_unused(flags, ["max_pending"], "a run keeps only a few frames for each stream")
    camera_flag = first_camera_flag(flags)
    events = flags.pop("events", None)  # the one path among the flags that is not read
    outputs = Outputs(as_json, output, tensors, annotate, trace, [*input_files([], flags)], events)
    resources = options.drop_unset(actors=actors, num_cpus=num_cpus, num_gpus=num_gpus)
    if ray is not None and (camera_flag or not inputs):
        raise ConfigError(
            f"--ray runs archives of files, and does not go with {camera_flag or 'cameras'}; "
            "leave it out to run on this machine."
        )
    if ray is not None:
        from evo.cli.run_ray import run_on_ray
        from evo.integrations.ray_engine import DEFAULTS

        spec = read_engines(model, flags, **DEFAULTS)
        passed = run_on_ray(ray, spec, flags, resources, sources, outputs, limit)
    elif resources:
        raise ConfigError(f"--{min(resources).replace('_', '-')} needs --ray ADDRESS.")
    elif camera_flag or not inputs:
        from evo.cli.run_cameras import run_cameras

        spec = read_engines(model, flags)
        passed = run_cameras(spec, flags, sources if inputs else None, outputs, limit)
    else:
        with contextlib.ExitStack() as stack:
            frames = math.inf if sources.videos or sources.cameras else len(sources.images)
            is_brief = min(frames, limit or math.inf) <= FEW_FRAMES
            spec = read_engines(model, flags)
            engine = open_engine(spec, stack, for_images=True, is_brief=is_brief)
            passed = run_locally(engine, sources, outputs, limit)
    raise typer.Exit(0 if passed else 1)

"""`evo run`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from evo.cli import options
from evo.errors import ConfigError


@options.sharing(options.ENGINE, options.TASK, options.SOURCES, options.PREPROCESSING)
def run(
    flags: dict[str, Any],
    arguments: options.ModelAndInputs,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines instead of a table.")] = False,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", help="Write to this file: Parquet if .parquet, or else JSON Lines."
        ),
    ] = None,
    tensors: Annotated[
        Path | None, Option(help="Save each frame's raw outputs in this folder, as .npz.")
    ] = None,
    annotate: Annotated[
        Path | None,
        Option(help="Draw the results on copies of the inputs, in this folder or this one file."),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Stop after this many frames in all.")] = None,
    trace: Annotated[
        Path | None, Option(help="Write a Chrome trace to this file, for ui.perfetto.dev.")
    ] = None,
    profiles: options.Profiles = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run on this Ray cluster.", rich_help_panel="Ray"),
    ] = None,
    actors: Annotated[
        int | None, Option(min=1, help="Default: as many as fit.", rich_help_panel="Ray")
    ] = None,
    num_cpus: Annotated[
        int | None, Option(min=1, help="For each actor. Default: 1.", rich_help_panel="Ray")
    ] = None,
    num_gpus: Annotated[
        float | None, Option(min=0, help="For each actor. Default: 0.", rich_help_panel="Ray")
    ] = None,
) -> None:
    """Run a model on some inputs. A bad one is reported, and the rest go on."""
    from evo.cli import running
    from evo.cli.arguments import model_and_inputs, open_engine, source_arguments
    from evo.cli.inputs import Inputs
    from evo.output.overwrite_guard import files_read

    model, inputs = model_and_inputs(arguments, flags)
    if not inputs:
        raise ConfigError("Give at least one input after the model: evo run resnet18 photo.jpg")
    sources = Inputs(inputs, source_arguments(flags))
    flags |= options.given(profiles=profiles)
    outputs = running.Outputs(as_json, output, tensors, annotate, trace, [*files_read([], flags)])
    sizes = options.given(actors=actors, num_cpus=num_cpus, num_gpus=num_gpus)
    if ray is not None:
        from evo.cli.running_on_ray import run_on_ray

        passed = run_on_ray(ray, model, flags, sizes, sources, outputs, limit)
    elif sizes:
        raise ConfigError(f"--{min(sizes).replace('_', '-')} needs --ray ADDRESS.")
    else:
        passed = running.run(open_engine(model, flags), sources, outputs, limit)
    raise typer.Exit(0 if passed else 1)

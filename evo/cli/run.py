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
        Path | None, Option("--output", "-o", help="Write JSON Lines to this file instead.")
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
) -> None:
    """Run a model on some inputs. A bad one is reported, and the rest go on."""
    from evo.cli import running
    from evo.cli.arguments import model_and_inputs, open_engine, source_arguments
    from evo.cli.inputs import Inputs

    model, inputs = model_and_inputs(arguments, flags)
    if not inputs:
        raise ConfigError("Give at least one input after the model: evo run resnet18 photo.jpg")
    sources = Inputs(inputs, source_arguments(flags))
    spared = [path for path in (*flags.values(), *(profiles or ())) if isinstance(path, Path)]
    outputs = running.Outputs(as_json, output, tensors, annotate, trace, spared)
    engine = open_engine(model, flags | options.given(profiles=profiles))
    if not running.run(engine, sources, outputs, limit):
        raise typer.Exit(1)

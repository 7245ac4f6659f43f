"""The `evo compile` command."""

import contextlib
import dataclasses
import json
from typing import Annotated

from typer import Option

from evo.cli import options
from evo.cli.console import print_text
from evo.errors import warn


@options.with_flag_groups(*options.MODEL_GROUPS)
def compile(
    flags: options.Flags,
    model: options.ModelOrConfig = None,
    size: Annotated[
        list[str] | None,
        Option(
            metavar="WxH",
            help="The size of the pictures that will come, for a model whose input follows it. "
            "May be repeated.",
        ),
    ] = None,
    shapes: options.Shapes = None,
    as_json: options.Json = False,
) -> None:
    """Download and compile a model, or all of a config's, so that later runs start at full speed.

    The code is for this machine's CPU, and goes in the cache.

    `evo compile detr-resnet50 --size 1920x1080`
    """
    from evo.cli.arguments import parse_shapes, parse_size
    from evo.cli.compiling import compile_for_sizes
    from evo.cli.engines import open_engines, read_engines

    sizes, spec = [parse_size("--size", text) for text in size or ()], read_engines(model, flags)
    with contextlib.ExitStack() as stack:
        engines = open_engines(spec, stack, for_images=False)
        if sizes and all(engine.model.expected_shapes() for engine in engines.values()):
            warn("--size has no effect, because the input has one size whatever the picture's.")
        for name, engine in engines.items():
            with spec.errors_of(name):
                compile_for_sizes(engine, sizes, parse_shapes(shapes), is_alone=len(engines) == 1)
        plans = {name: engine.plan for name, engine in engines.items()}
    if as_json:
        print(json.dumps({"engines": {name: dataclasses.asdict(plans[name]) for name in plans}}))
    else:
        print_text("\n\n".join(f"Engine {name}:\n{plan}" for name, plan in plans.items()))

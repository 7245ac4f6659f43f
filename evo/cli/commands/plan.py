"""The `evo plan` command."""

from typing import Annotated

from typer import Option

from evo.cli import options
from evo.cli.console import print_report
from evo.descriptors import parse_run_mode


def plan(
    model: options.Model,
    devices: options.Devices,
    cameras: Annotated[int, Option(help="How many.")] = 1,
    fps: Annotated[float, Option(help="Each camera's frames a second.")] = 30,
    seconds: Annotated[float, Option(help="How much virtual time to run for.")] = 60,
    in_flight: Annotated[int, Option(help="The frames of one camera under way at once.")] = 2,
    run_mode: Annotated[str, Option(metavar="DRM", help="How to use the devices.")] = "throughput",
    dispatch: Annotated[
        str, Option(help="round-robin, priority or earliest-finish.")
    ] = "round-robin",
    split_at: options.SplitAt = None,
    shapes: options.Shapes = None,
    profiles: options.Profiles = None,
    as_json: options.Json = False,
) -> None:
    """Predict whether some devices keep up with some cameras, without running the model."""
    from evo.analysis.predict.capacity_planning import plan
    from evo.analysis.predict.deployment import Deployment
    from evo.cli.arguments import parse_shapes
    from evo.engine.runtime import Runtime

    deployment = Deployment(
        model, devices, Runtime(profiles=profiles or ()), split_at, parse_shapes(shapes)
    )
    report = plan(deployment, parse_run_mode(run_mode), dispatch, cameras, fps, seconds, in_flight)
    print_report(report, as_json)

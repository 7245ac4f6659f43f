"""The `evo plan` command."""

import dataclasses
from typing import Annotated, Any

from typer import Option

from evo._util.text import counted
from evo.cli import options
from evo.cli.console import print_report, print_status
from evo.descriptors import parse_run_mode

_DEFAULT_FPS = 30.0


@options.with_flag_groups(
    options.ENGINE.only("devices", "run_mode", "dispatch", "split_at", "config", "engine")
)
def plan(
    flags: dict[str, Any],
    model: options.ModelOrConfig = None,
    cameras: Annotated[
        int | None,
        Option(metavar="N", help="How many cameras. Default: those in the config, or else 1."),
    ] = None,
    fps: Annotated[
        float | None,
        Option(
            "--fps",
            metavar="FPS",
            help="Each camera's frames a second. Default: the config's fastest, or else 30.",
        ),
    ] = None,
    seconds: Annotated[
        float, Option(metavar="SECONDS", help="How many seconds of the cameras' time to model.")
    ] = 60,
    in_flight: Annotated[
        int, Option(metavar="N", help="How many of one camera's frames may be under way at once.")
    ] = 2,
    shapes: options.Shapes = None,
    profiles: options.Profiles = None,
    as_json: options.Json = False,
) -> None:
    """Predict whether some devices keep up with some cameras, without running the model."""
    from evo.analysis.predict.capacity_planning import plan
    from evo.analysis.predict.deployment import Deployment
    from evo.cli.arguments import deployment_arguments, stated_arguments, stated_threads

    arguments = stated_arguments(model, flags | options.drop_unset(profiles=profiles))
    run_mode = parse_run_mode(str(arguments.get("run_mode", "latency")))
    run_mode = dataclasses.replace(run_mode, cpu_threads=stated_threads(arguments))
    rates = _configured_rates(flags)
    if cameras is None:
        cameras = len(rates) or 1
    if fps is None:
        fps = max(rates, default=_DEFAULT_FPS)
    if rates:
        print_status(f"Planning for {counted(cameras, 'camera')} at {fps:g} frames a second.")
    deployment = Deployment(**deployment_arguments(arguments, shapes))
    dispatch = arguments.get("dispatch", "round-robin")
    report = plan(deployment, run_mode, dispatch, cameras, fps, seconds, in_flight)
    print_report(report, as_json)


def _configured_rates(flags: dict[str, Any]) -> list[float]:
    """Return the frames a second of each camera that the config gives the engine."""
    from evo.cli.arguments import selected_cameras

    if "config" not in flags:
        return []
    sources = [dict(camera.source_options) for camera in selected_cameras(flags).values()]
    return [
        min((source[key] for key in ("fps", "max_fps") if key in source), default=_DEFAULT_FPS)
        for source in sources
    ]

"""The `evo plan` command."""

import dataclasses
from typing import Annotated, Any

from typer import Option

from evo._util.text import counted
from evo.cli import options
from evo.cli.console import print_report, print_status
from evo.cli.unused_flags import warn_unless_among

_DEFAULT_FPS = 30.0


@options.with_flag_groups(*options.MODEL_GROUPS)
def plan(
    flags: options.Flags,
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
    as_json: options.Json = False,
) -> None:
    """Predict whether some devices keep up with some cameras, without running the model.

    `evo plan model.onnx --devices FP16:MYRIAD,CPU --cameras 12 --fps 15`
    """
    from evo.analysis.predict.capacity_planning import plan
    from evo.analysis.predict.deployment import Deployment
    from evo.cli.arguments import parse_shapes
    from evo.cli.engines import cameras_of, read_engines

    used = "devices", "run_mode", "dispatch", "split_at", "tiles"
    warn_unless_among(flags, used, "a plan runs nothing")
    engines = read_engines(model, flags)
    spec, runtime = engines.only, engines.runtime
    run_mode = dataclasses.replace(spec.run_mode, cpu_threads=spec.stated_threads(runtime))
    rates = [_rate(dict(camera.source_options)) for camera in cameras_of(engines).values()]
    if cameras is None:
        cameras = len(rates) or 1
    if fps is None:
        fps = max(rates, default=_DEFAULT_FPS)
    if rates:
        print_status(f"Planning for {counted(cameras, 'camera')} at {fps:g} frames a second.")
    with engines.errors_of(engines.only_name):
        deployment = Deployment(spec, runtime.catalogue, parse_shapes(shapes))
    report = plan(deployment, run_mode, spec.dispatch, cameras, fps, seconds, in_flight)
    print_report(report, as_json)


def _rate(source: dict[str, Any]) -> float:
    """Return the frames a second of a camera with these source options."""
    rates: list[float] = [source[key] for key in ("fps", "max_fps") if key in source]
    return min(rates, default=_DEFAULT_FPS)

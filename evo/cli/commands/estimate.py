"""The `evo estimate` command."""

from evo.cli import options
from evo.cli.console import print_report


def estimate(
    model: options.Model,
    devices: options.Devices,
    split_at: options.SplitAt = None,
    shapes: options.Shapes = None,
    profiles: options.Profiles = None,
    as_json: options.Json = False,
) -> None:
    """Predict a model's speed, layer by layer, from its shapes and the devices' profiles."""
    from evo.analysis.predict.estimate import estimate
    from evo.cli.arguments import parse_shapes
    from evo.engine.runtime import Runtime

    runtime = Runtime(profiles=profiles or ())
    report = estimate(model, devices, runtime, split_at=split_at, shapes=parse_shapes(shapes))
    print_report(report, as_json)

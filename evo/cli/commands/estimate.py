"""The `evo estimate` command."""

from typing import Any

from evo.cli import options
from evo.cli.console import print_report


@options.with_flag_groups(options.ENGINE.only("devices", "split_at", "config", "engine"))
def estimate(
    flags: dict[str, Any],
    model: options.ModelOrConfig = None,
    shapes: options.Shapes = None,
    profiles: options.Profiles = None,
    as_json: options.Json = False,
) -> None:
    """Predict a model's speed, layer by layer, from its shapes and the devices' profiles."""
    from evo.analysis.predict.estimate import estimate
    from evo.cli.arguments import deployment_arguments, stated_arguments

    arguments = stated_arguments(model, flags | options.drop_unset(profiles=profiles))
    report = estimate(**deployment_arguments(arguments, shapes))
    print_report(report, as_json)

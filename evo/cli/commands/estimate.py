"""The `evo estimate` command."""

from evo.cli import options
from evo.cli.console import print_report
from evo.cli.unused_flags import warn_unless_among


@options.with_flag_groups(*options.MODEL_GROUPS)
def estimate(
    flags: options.Flags,
    model: options.ModelOrConfig = None,
    shapes: options.Shapes = None,
    as_json: options.Json = False,
) -> None:
    """Predict a model's speed, layer by layer, from its shapes and the devices' profiles.

    `evo estimate resnet18 --devices FP16:MYRIAD`
    """
    from evo.analysis.predict.deployment import Deployment
    from evo.analysis.predict.estimate import estimate_deployment
    from evo.cli.arguments import parse_shapes
    from evo.cli.engines import read_engines

    warn_unless_among(flags, ["devices", "split_at", "tiles"], "an estimate runs nothing")
    spec = read_engines(model, flags)
    with spec.errors_of(spec.only_name):
        deployment = Deployment(spec.only, spec.runtime.catalogue, parse_shapes(shapes))
    print_report(estimate_deployment(deployment), as_json)

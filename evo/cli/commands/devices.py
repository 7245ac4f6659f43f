"""The `evo devices` command."""

from evo.cli import options
from evo.cli.console import print_report


def devices(
    profiles: options.Profiles = None,
    config: options.RuntimeConfig = None,
    as_json: options.Json = False,
) -> None:
    """List the devices and their formats (the preferred one first), and try each real one."""
    from evo.backends.survey import survey
    from evo.cli.arguments import build_runtime
    from evo.engine.runtime import runtime_core

    print_report(survey(runtime_core(build_runtime(config, profiles)).catalogue), as_json)

"""The `evo profile` command."""

from typing import Any

from evo.cli import options
from evo.cli.console import print_report
from evo.errors import ConfigError


@options.with_flag_groups(options.ENGINE, options.TASK, options.SOURCES, options.PREPROCESSING)
def profile(
    flags: dict[str, Any],
    arguments: options.ModelAndInputs,
    seconds: options.Seconds = 10,
    limit: options.SampleLimit = 32,
    profiles: options.Profiles = None,
    as_json: options.Json = False,
) -> None:
    """Measure time by stage and by layer, try other settings, and advise."""
    from evo.analysis.measure.profiling import profile
    from evo.cli.workload import Workload

    workload = Workload.load(
        arguments, flags | options.drop_unset(profiles=profiles), seconds, limit
    )
    if not workload.frames:
        raise ConfigError("Give at least one image or video after the model.")
    print_report(
        profile(workload.arguments, workload.frames, workload.decode_seconds, seconds), as_json
    )

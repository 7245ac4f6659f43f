"""`evo profile`."""

from typing import Any

from evo.cli import options
from evo.cli.console import print_report
from evo.errors import ConfigError


@options.sharing(options.ENGINE, options.TASK, options.SOURCES, options.PREPROCESSING)
def profile(
    flags: dict[str, Any],
    arguments: options.ModelAndInputs,
    seconds: options.Seconds = 10,
    limit: options.Sampled = 32,
    profiles: options.Profiles = None,
    as_json: options.Json = False,
) -> None:
    """Measure time by stage and by layer, try other settings, and advise."""
    from evo.analysis.measure.profiling import profile
    from evo.cli.workload import Workload

    work = Workload.of(arguments, flags | options.given(profiles=profiles), seconds, limit)
    if not work.frames:
        raise ConfigError("Give at least one image or video after the model.")
    print_report(profile(work.arguments, work.frames, work.decoding, seconds), as_json)

"""The `evo profile` command."""

from evo.cli import options
from evo.cli.console import print_report
from evo.errors import ConfigError


@options.with_flag_groups(*options.MODEL_GROUPS, options.SOURCES)
def profile(
    flags: options.Flags,
    arguments: options.ModelAndInputs,
    seconds: options.Seconds = 10,
    limit: options.SampleLimit = 32,
    as_json: options.Json = False,
) -> None:
    """Measure time by stage and by layer, try other settings, and advise.

    `evo profile resnet18 photos/`
    """
    from evo.analysis.measure.profiling import profile
    from evo.cli.arguments import split_model_and_inputs
    from evo.cli.engines import read_engines
    from evo.cli.workload import Workload
    from evo.engine.runtime import open_runtime

    model, patterns = split_model_and_inputs(arguments, flags)
    spec = read_engines(model, flags)
    workload = Workload.load(spec, patterns, flags, seconds, limit)
    if not workload.frames:
        raise ConfigError("Give at least one image or video after the model.")
    runtime = open_runtime(spec.runtime)
    report = profile(spec.only, runtime, workload.frames, workload.decode_seconds, seconds)
    print_report(report, as_json)

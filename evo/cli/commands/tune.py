"""The `evo tune` command."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from evo._util import checks
from evo._util.atomic import check_writable, write_text
from evo._util.text import plain
from evo.cli import options
from evo.cli.console import print_status
from evo.errors import warn


@options.with_flag_groups(
    options.ENGINE.only("calibration", "config", "engine"),
    options.TASK,
    options.SOURCES,
    options.PREPROCESSING,
)
def tune(
    flags: dict[str, Any],
    arguments: options.ModelAndAnyInputs = None,
    goal: Annotated[
        str, Option(metavar="MODE", help="What to make best: throughput or latency.")
    ] = "throughput",
    cpu_threads: options.CpuThreads = 0,
    seconds: options.Seconds = 20,
    limit: options.SampleLimit = 32,
    shapes: options.Shapes = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Also write the config to this .toml file."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Try the backends, stream plans and formats, and print the config of the fastest."""
    from evo.analysis.measure.tune import GOALS, tune
    from evo.cli.arguments import selected_engines, stated_arguments, stated_threads
    from evo.cli.workload import Workload
    from evo.config import config_text
    from evo.output.overwrite_guard import check_no_overwrite, input_files

    checks.choice("goal", goal, GOALS)
    arguments = list(arguments or ())
    if output:
        check_writable(output, ".toml")
        check_no_overwrite({"--output": output}, input_files(arguments, flags))
    if "config" in flags:
        calibration, has_inputs = stated_arguments(None, flags).get("calibration"), bool(arguments)
    else:
        calibration, has_inputs = flags.get("calibration"), len(arguments) != 1
    if calibration and not has_inputs:  # then measure on the calibration frames
        arguments.append(str(calibration))
    workload = Workload.load(arguments, flags, seconds, limit, shapes)
    settings = workload.arguments
    if settings.pop("split_at", None):
        warn("The config's split_at is left out, because tune tries only the whole model.")
    threads = cpu_threads or stated_threads(settings)
    report = tune(settings, workload.inputs, goal, threads, seconds)
    if not report.best.devices.startswith("I8"):
        settings.pop("calibration", None)
    name = selected_engines(flags)[0] if "config" in flags else "main"
    config = config_text(settings | vars(report.best), output.parent if output else None, name)
    if output:
        write_text(output, config)
    if as_json:
        print(json.dumps(plain(report) | {"config": config}))
    else:
        print_status(f"{report}\n")
        print(config, end="")

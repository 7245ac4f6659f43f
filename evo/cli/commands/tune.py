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


@options.with_flag_groups(options.TASK, options.SOURCES, options.PREPROCESSING)
def tune(
    flags: dict[str, Any],
    arguments: options.ModelAndAnyInputs = None,
    goal: Annotated[str, Option(help="throughput or latency.")] = "throughput",
    calibration: options.Calibration = None,
    cpu_threads: Annotated[int, Option(min=0, help="The most to use. 0 lets Evo choose.")] = 0,
    seconds: options.Seconds = 20,
    limit: options.SampleLimit = 32,
    shapes: options.Shapes = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the config to this .toml file.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Try the backends, stream plans and formats, and print the config of the fastest."""
    from evo.analysis.measure.tune import GOALS, tune
    from evo.cli.workload import Workload
    from evo.config import config_text

    checks.choice("goal", goal, GOALS)
    if output:
        check_writable(output, ".toml")
    arguments = list(arguments or ())
    if calibration and len(arguments) == 1:  # without inputs, measure on the calibration frames
        arguments.append(calibration)
    workload = Workload.load(arguments, flags, seconds, limit, shapes)
    settings = workload.arguments | options.drop_unset(calibration=calibration)
    report = tune(settings, workload.inputs, goal, cpu_threads, seconds)
    if not report.best.devices.startswith("I8"):
        settings.pop("calibration", None)
    config = config_text(settings | vars(report.best), output.parent if output else None)
    if output:
        write_text(output, config)
    if as_json:
        print(json.dumps(plain(report) | {"config": config}))
    else:
        print_status(f"{report}\n")
        print(config, end="")

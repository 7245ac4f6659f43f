"""The `evo tune` command."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from evo._util import checks
from evo._util.atomic import check_writable, write_text
from evo._util.options import as_given
from evo._util.text import plain
from evo.cli import options
from evo.cli.console import print_status
from evo.cli.unused_flags import warn_unused
from evo.errors import warn


@options.with_flag_groups(*options.MODEL_GROUPS, options.SOURCES)
def tune(
    flags: options.Flags,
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
    """Try the backends, stream plans and formats, and print the config of the fastest.

    A candidate counts only if its answers agree with those of FP32 on the CPU. Formats are tried
    only with --calibration, and the inputs should then be other frames. Among candidates within 3%,
    the more usual one wins.

    `evo tune model.onnx photos/ --calibration frames/ -o evo.toml`
    """
    from evo.analysis.measure.tune import GOALS, tune
    from evo.cli.arguments import split_model_and_inputs
    from evo.cli.engines import read_engines
    from evo.cli.workload import Workload
    from evo.config.writing import config_text
    from evo.output.overwrite_guard import check_no_overwrite, input_files

    checks.choice("goal", goal, GOALS)
    if output:
        check_writable(output, ".toml")
        check_no_overwrite({"--output": output}, input_files(arguments or (), flags))
    chosen = "devices", "run_mode", "backend", "dispatch"
    warn_unused(flags, chosen, "tune chooses the devices, the run mode and the backend")
    model, patterns = split_model_and_inputs(arguments or [], flags)
    engines = read_engines(model, flags)
    spec, runtime = engines.only, engines.runtime
    if spec.calibration and not patterns:  # then measure on the calibration frames
        patterns = [str(spec.calibration)]
    workload = Workload.load(engines, patterns, flags, seconds, limit, shapes)
    if spec.split_at:
        warn(f"{as_given('split_at')} is left out, because tune tries only the whole model.")
    threads = cpu_threads or spec.stated_threads(runtime)
    report = tune(spec, runtime, workload.inputs, goal, threads, seconds)
    best = report.best.applied_to(spec, runtime)
    if best.descriptor.format != "I8":
        best = replace(best, calibration=None)
    name = engines.only_name if engines.origin else "main"
    config = config_text(best, runtime, output.parent if output else None, name)
    if output:
        write_text(output, config)
    if as_json:
        print(json.dumps(plain(report) | {"config": config}))
    else:
        print_status(f"{report}\n")
        print(config, end="")

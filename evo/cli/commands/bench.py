"""The `evo bench` command."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from evo.cli import options
from evo.cli.console import print_report
from evo.cli.unused_flags import warn_of_unused_calibration
from evo.descriptors import RunMode
from evo.errors import ConfigError


@options.with_flag_groups(*options.MODEL_GROUPS, options.SOURCES)
def bench(
    flags: options.Flags,
    arguments: options.ModelAndAnyInputs = None,
    instances: Annotated[
        str,
        Option(
            metavar="N,N,...",
            help="How many engines to run at once. Each number gets rows of its own.",
        ),
    ] = "1",
    seconds: Annotated[
        float, Option(metavar="SECONDS", help="How long to measure each row of the table for.")
    ] = 3,
    limit: options.SampleLimit = 32,
    shapes: options.Shapes = None,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw a chart of both run modes in this image file."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Measure frames a second, latency, memory and the time to the first result.

    Both run modes are measured, unless --run-mode names one and there is no --plot. Each engine
    has one caller for each stream, so latency includes the wait for the other engines.

    `evo bench resnet18 clip.mp4 --instances 1,2,4`
    """
    from evo.analysis.measure.bench import Bench, bench
    from evo.cli.arguments import split_model_and_inputs
    from evo.cli.engines import read_engines
    from evo.cli.workload import Workload
    from evo.engine.runtime import open_runtime
    from evo.output.overwrite_guard import check_plot_path, input_files

    if not re.fullmatch(r"[1-9][0-9]{0,2}(,[1-9][0-9]{0,2})*", instances):
        raise ConfigError(f"--instances is like 1,2,4,8, each below 1,000, not {instances!r}.")
    warn_of_unused_calibration(flags)
    if plot:
        check_plot_path(plot, input_files(arguments or (), flags))
    model, patterns = split_model_and_inputs(arguments or [], flags)
    spec = read_engines(model, flags)
    workload = Workload.load(spec, patterns, flags, seconds, limit, shapes)
    given_mode = spec.only.run_mode
    modes = [given_mode]
    if plot or "run_mode" not in flags:
        other = "latency" if given_mode.mode == "throughput" else "throughput"
        modes.append(RunMode(other, given_mode.cpu_threads))
    counts = sorted({*map(int, instances.split(","))})
    rows = bench(spec.only, open_runtime(spec.runtime), workload.inputs, modes, counts, seconds)
    name, kind = Path(spec.only.model).name, "frames" if workload.frames else "tensors"
    simulated = any(device.simulated for device in workload.plan.devices)
    devices = f"{workload.plan.format}:{','.join(device.name for device in workload.plan.devices)}"
    report = Bench(name, devices, simulated, kind, rows)
    print_report(report, as_json)
    if plot:
        from evo.analysis.plot import plot_bench

        plot_bench(report, plot)

"""`evo bench`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from evo.cli import options
from evo.cli.console import print_report
from evo.descriptors import RunMode, parse_run_mode
from evo.errors import ConfigError


@options.sharing(options.ENGINE, options.TASK, options.SOURCES, options.PREPROCESSING)
def bench(
    flags: dict[str, Any],
    arguments: options.ModelAndAnyInputs = None,
    instances: Annotated[str, Option(metavar="N,N,...", help="How many engines at once.")] = "1",
    seconds: Annotated[float, Option(help="How long to measure each row for.")] = 3,
    limit: options.Sampled = 32,
    shapes: options.Shapes = None,
    plot: Annotated[Path | None, Option(help="Draw both modes in this image file.")] = None,
    profiles: options.Profiles = None,
    as_json: options.Json = False,
) -> None:
    """Measure first result, frames a second, latency and memory: in both modes, or --run-mode's."""
    from evo.analysis.measure.bench import Bench, bench
    from evo.cli.workload import Workload
    from evo.output.overwrite_guard import check_plot, files_read

    if not re.fullmatch(r"[1-9][0-9]{0,2}(,[1-9][0-9]{0,2})*", instances):
        raise ConfigError(f"--instances is like 1,2,4,8, each below 1,000, not {instances!r}.")
    flags |= options.given(profiles=profiles)
    if plot:
        check_plot(plot, files_read(arguments or (), flags))
    work = Workload.of(arguments, flags, seconds, limit, shapes)
    stated = parse_run_mode(str(work.arguments.get("run_mode", "latency")))
    modes = [stated]
    if plot or "run_mode" not in flags:
        other = "latency" if stated.mode == "throughput" else "throughput"
        modes.append(RunMode(other, stated.cpu_threads))
    counts = sorted({*map(int, instances.split(","))})
    rows = bench(work.arguments, work.inputs, modes, counts, seconds)
    name, kind = Path(work.arguments["model"]).name, "frames" if work.frames else "tensors"
    simulated = any(device.simulated for device in work.plan.devices)
    devices = f"{work.plan.format}:{','.join(device.name for device in work.plan.devices)}"
    print_report(report := Bench(name, devices, simulated, kind, rows), as_json)
    if plot:
        from evo.analysis.plot import plot_bench

        plot_bench(report, plot)

"""The `evo calibrate` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from evo.cli import options
from evo.cli.console import print_status
from evo.cli.unused_flags import warn_unused


def calibrate(
    device: Annotated[
        str, Argument(metavar="DEVICE", help="The device to measure: CPU, GPU, GPU.1 or NPU.")
    ] = "CPU",
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the profile to this .toml file instead of printing it.",
        ),
    ] = None,
    backend: Annotated[
        str | None, Option(metavar="NAME", help=options.ENGINE.flags["backend"].help)
    ] = None,
    cpu_threads: options.CpuThreads = 0,
    seconds: options.Seconds = 30,
) -> None:
    """Measure a real device on synthetic layers, and print its profile for estimate and plan.

    This has nothing to do with --calibration, the frames with which a model is quantised.
    """
    from evo._util import checks
    from evo._util.atomic import check_writable, write_text
    from evo.analysis.predict.calibrate import calibrate
    from evo.backends.registry import BACKEND_CHOICES

    if backend is not None:
        checks.choice("backend", backend, BACKEND_CHOICES)
        if device != "CPU":
            warn_unused({"backend": backend}, ["backend"], "it chooses only what runs the CPU")
    if output is None:
        print(calibrate(device, backend, cpu_threads, seconds), end="")
        return
    check_writable(output, ".toml")
    write_text(output, calibrate(device, backend, cpu_threads, seconds))
    print_status(f"Wrote {output}. Give it to estimate and plan with --profile.")

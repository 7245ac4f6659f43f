"""The `evo calibrate` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from evo.cli import options
from evo.cli.console import print_status


def calibrate(
    device: Annotated[str, Argument(metavar="[DEVICE]", help="CPU, GPU, GPU.1 or NPU.")] = "CPU",
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the profile to this .toml file.")
    ] = None,
    backend: Annotated[str | None, Option(help=options.ENGINE.flags["backend"].help)] = None,
    cpu_threads: Annotated[
        int, Option(min=0, help="How many to measure. 0 is the usable cores.")
    ] = 0,
    seconds: options.Seconds = 30,
) -> None:
    """Measure a real device on synthetic layers, and print its profile for estimate and plan."""
    from evo._util import checks
    from evo._util.atomic import check_writable, write_text
    from evo.analysis.predict.calibrate import calibrate
    from evo.backends.registry import BACKEND_CHOICES

    if backend is not None:
        checks.choice("backend", backend, BACKEND_CHOICES)
    if output is None:
        print(calibrate(device, backend, cpu_threads, seconds), end="")
        return
    check_writable(output, ".toml")
    write_text(output, calibrate(device, backend, cpu_threads, seconds))
    print_status(f"Wrote {output}. Give it to estimate and plan with --profile.")

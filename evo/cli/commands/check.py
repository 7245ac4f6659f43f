"""The `evo check` command."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from evo.cli import options
from evo.descriptors import parse_run_mode
from evo.errors import ConfigError, DeviceError


def check(
    devices: Annotated[
        str | None,
        Argument(
            metavar=options.DEVICES_METAVAR,
            help="The number format and the devices, such as FP16:GPU,CPU.",
        ),
    ] = None,
    run_mode: Annotated[
        str, Argument(metavar="MODE", help="The run mode, such as 'throughput:cpu_threads(4)'.")
    ] = "latency",
    config: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Validate this file's engines and cameras, in place of descriptors.",
        ),
    ] = None,
    engine: Annotated[
        str | None, Option(metavar="NAME", help=options.ENGINE.flags["engine"].help)
    ] = None,
    profiles: options.Profiles = None,
    as_json: options.Json = False,
) -> None:
    """Validate the two descriptors or a config, and show the plan for this machine."""
    if (devices is None) == (config is None):
        raise ConfigError(
            "Give either descriptors, as in evo check FP16:GPU,CPU, or --config FILE."
        )
    if devices is None:
        from evo.cli.check_config import check_config

        check_config(options.drop_unset(config=config, engine=engine, profiles=profiles), as_json)
        return
    if engine is not None:
        raise ConfigError("--engine names an engine in a config; add --config FILE.")

    from evo.engine.options import EngineOptions
    from evo.engine.runtime import Runtime, runtime_core

    runtime = runtime_core(Runtime(profiles=profiles or ()))
    requested = EngineOptions(runtime.parse_devices(devices), parse_run_mode(run_mode))
    details: dict[str, object]
    report = {"devices": str(requested.devices), "run_mode": str(requested.run_mode)}
    try:
        plan = runtime.plan(requested)
    except DeviceError as error:  # validity never depends on the hardware present
        details, explanation = {"plan": None, "error": str(error)}, f"But here, {error}"
    else:
        details, explanation = {"plan": dataclasses.asdict(plan), "error": None}, str(plan)
        if requested.run_mode.cpu_threads > plan.cpu_threads:
            explanation += "\ncpu_threads is capped at this machine's usable logical cores."
        if any(device.batch > 1 for device in plan.devices):
            explanation += (
                "\nBatches also depend on the model and on the CPU's backend; an open engine's "
                "plan says what each device does."
            )
    valid = f"{requested.devices} and {requested.run_mode} are valid.\n\n{explanation}"
    print(json.dumps(report | details) if as_json else valid)

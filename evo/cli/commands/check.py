"""The `evo check` command."""

import dataclasses
import json
from typing import Annotated

from typer import Argument

from evo.cli import options
from evo.errors import ConfigError, DeviceError


@options.with_flag_groups(options.CONFIG)
def check(
    flags: options.Flags,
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
    as_json: options.Json = False,
) -> None:
    """Validate the two descriptors or a config, and show the plan for this machine.

    With --config, each engine is opened, which downloads and compiles its model. No camera is.

    `evo check FP16:GPU,CPU 'throughput:cpu_threads(4)'`
    """
    from evo.cli.engines import read_engines, read_runtime_flags
    from evo.engine.runtime import open_runtime, plan_on
    from evo.engine.spec import EngineSpec

    if (devices is None) == ("config" not in flags):
        raise ConfigError(
            "Give either descriptors, as in evo check FP16:GPU,CPU, or --config FILE."
        )
    if devices is None:
        from evo.cli.check_config import check_config

        check_config(read_engines(None, flags), as_json)
        return
    if "engine" in flags:
        raise ConfigError("--engine names an engine in a config; add --config FILE.")

    runtime = read_runtime_flags(flags)
    requested = EngineSpec("").overridden(runtime, devices=devices, run_mode=run_mode)
    details: dict[str, object]
    report = {"devices": str(requested.devices), "run_mode": str(requested.run_mode)}
    try:
        plan = plan_on(open_runtime(runtime), requested)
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

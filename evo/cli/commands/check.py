"""The `evo check` command."""

import dataclasses
import json
from typing import Annotated

from typer import Argument

from evo.cli import options
from evo.descriptors import parse_run_mode


def check(
    devices: Annotated[str, Argument(metavar="DDD", help="Such as FP16:GPU,CPU.")],
    run_mode: Annotated[str, Argument(metavar="[DRM]", help="Such as throughput.")] = "latency",
    profiles: options.Profiles = None,
    as_json: options.Json = False,
) -> None:
    """Validate the two descriptors, and show the plan that they give on this machine."""
    from evo.engine.options import EngineOptions
    from evo.engine.runtime import Runtime, runtime_core
    from evo.errors import DeviceError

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
    valid = f"{requested.devices} and {requested.run_mode} are valid.\n\n{explanation}"
    print(json.dumps(report | details) if as_json else valid)

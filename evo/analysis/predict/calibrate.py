"""Measuring a real device, and writing its profile."""

import contextlib
import functools
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tomli_w

from evo._util import checks
from evo._util.progress import tracked
from evo._util.tensors import Array, noise
from evo._util.text import unknown
from evo.analysis.measure.timing import drive, in_turns
from evo.analysis.predict import synthetic
from evo.analysis.predict.fit import Sample, fit
from evo.backends.registry import AUTO
from evo.backends.simulated.cost import BYTES
from evo.descriptors import DEVICE_FORMATS, parse_devices
from evo.engine.engine import Engine, engine_core
from evo.engine.runtime import Runtime, runtime_core
from evo.errors import DeviceError, EvoWarning
from evo.graph.layers import LayerCounter
from evo.precision.convert import convert

_ROUNDS = 7
_FOR_FORMATS = "large128"  # the network on which formats are compared
_NOMINAL_MHZ = 1000.0


def calibrate(device: str, backend: str | None, cpu_threads: int, seconds: float) -> str:
    """The text of a profile for a real device, after measuring it for about `seconds`."""
    checks.positive("seconds", seconds, 10**6)
    if (kind := device.partition(".")[0]) not in DEVICE_FORMATS:
        raise DeviceError(unknown("device", device, ["CPU", "GPU", "NPU"]))
    formats, runtime = DEVICE_FORMATS[kind], Runtime(cpu_threads)
    parse_devices(f"{formats[0]}:{device}")
    if backend in (None, AUTO):  # a profile describes one backend, and this is the usual choice
        backend = "native"
    choice = runtime_core(runtime).catalogue.choose(device, backend=backend)
    if choice.simulated:
        raise DeviceError(f"Only a real device can be measured, and {device} is not: {choice.why}.")

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def opened(path: Path, format: str, mode: str) -> Engine:
            settings: dict[str, Any] = {"backend": backend, "runtime": runtime}
            return stack.enter_context(Engine(path, f"{format}:{device}", mode, **settings))

        engines: dict[tuple[str, str], Engine] = {}
        networks = dict(synthetic.networks())
        for name, network in tracked(networks.items(), "Loading"):
            (path := Path(folder, f"{name}.onnx")).write_bytes(network.SerializeToString())
            engines |= {(name, m): opened(path, formats[0], m) for m in ("throughput", "latency")}
        base = engines[_FOR_FORMATS, "throughput"]
        for format in formats[1:]:
            path = _quantised(base, folder) if format == "I8" else engine_core(base).model.path
            engines[format, "throughput"] = opened(path, format, "throughput")
        each = seconds / _ROUNDS / len(engines)
        times = in_turns({key: _timer(engine, each) for key, engine in engines.items()}, _ROUNDS)
        streams = base.plan.devices[0].streams

    samples = []
    for name, network in networks.items():
        count = LayerCounter(network).count({})
        moved = 2 * int(np.prod(count.shapes["t0"] or ()))
        samples.append(
            Sample(count.layers, moved, times[name, "throughput"], times[name, "latency"])
        )
    clock = _cpu_mhz() if kind == "CPU" else _NOMINAL_MHZ
    keys = {"name": kind, "formats": formats, "streams": streams, "clock_mhz": clock}
    keys |= fit(samples, streams, clock, BYTES[formats[0]])
    speeds = {f: times[_FOR_FORMATS, "throughput"] / times[f, "throughput"] for f in formats[1:]}
    if kind == "CPU":  # it has no link: that cost is of changing the layout at each end
        keys.pop("link_gb_per_s", None)
    source = choice.hardware or f"this CPU, through {choice.backend}"
    text = tomli_w.dumps(_rounded(keys | {"format_speed": speeds}))
    return f"# Measured by `evo calibrate` on {source}.\n{text}"


def _noise(engine: Engine, seed: int = 0) -> Array:
    [spec] = engine.inputs
    return noise(spec, [int(size or 1) for size in spec.shape or ()], seed)


def _timer(engine: Engine, seconds: float) -> Callable[[], float]:
    run = functools.partial(drive, [engine], [_noise(engine)], seconds)
    engine.infer(_noise(engine))  # a first run compiles and allocates
    return lambda: statistics.median(timing.inference for timing in run().timings)


def _quantised(engine: Engine, folder: str) -> Path:
    frames, path = [_noise(engine, seed) for seed in range(4)], Path(folder, "quantised.onnx")
    with warnings.catch_warnings(action="ignore", category=EvoWarning):  # accuracy is no matter
        convert(engine_core(engine).model.path, "I8", path, frames, tolerance=1, force=True)
    return path


def _cpu_mhz() -> float:
    """Only the product of clock and rate matters to a time, so a nominal clock does no harm."""
    with contextlib.suppress(Exception):  # psutil cannot read it everywhere
        if clock := psutil.cpu_freq():
            return float(round(clock.max or clock.current)) or _NOMINAL_MHZ
    return _NOMINAL_MHZ


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value

"""Measures a real device, and fits a profile to it."""

import contextlib
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import tomli_w

from evo._util import checks
from evo._util.progress import tracked
from evo._util.tensors import Array, random_tensor
from evo._util.text import unknown
from evo._util.timing import measure_interleaved
from evo.analysis.measure.timing import run_load
from evo.analysis.predict import synthetic
from evo.analysis.predict.device_fit import Measurement, fit_device
from evo.backends.host_cpu import cpu_identity
from evo.backends.protocols import Backend
from evo.backends.registry import AUTO
from evo.backends.selection.catalogue import Catalogue
from evo.descriptors import DEVICE_FORMATS, parse_devices
from evo.engine.engine import Engine
from evo.engine.runtime import Runtime
from evo.errors import DeviceError
from evo.graph.passes.int8_conversion import Quantiser
from evo.graph.passes.node_names import name_nodes
from evo.models.model import open_model
from evo.precision.exact_session import ExactSession
from evo.precision.ranges import observe
from evo.scheduling.machine import read_machine

_ROUNDS = 7
_FORMAT_NETWORK = "large96"  # the network on which formats are compared
_NOMINAL_MHZ = 1000.0


def calibrate(device: str, backend: str | None, cpu_threads: int, seconds: float) -> str:
    """Measure a real device for about `seconds`, and return its profile as TOML."""
    checks.positive("seconds", seconds, 10**6)
    kind = device.partition(".")[0]
    if kind not in DEVICE_FORMATS:
        raise DeviceError(unknown("device", device, ["CPU", "GPU", "NPU"]))
    formats = DEVICE_FORMATS[kind]
    runtime = Runtime(cpu_threads)
    parse_devices(f"{formats[0]}:{device}")
    if backend in (None, AUTO):  # a profile describes one backend, and this is the usual choice
        backend = "native"
    catalogue = Catalogue()
    choice = catalogue.choose(device, backend=backend)
    if choice.simulated:
        raise DeviceError(f"Only a real device can be measured, and {device} is not: {choice.why}.")

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def open_engine(path: Path, format: str, mode: str) -> Engine:
            settings: dict[str, Any] = {"backend": backend, "runtime": runtime}
            return stack.enter_context(Engine(path, f"{format}:{device}", mode, **settings))

        networks = dict(synthetic.networks())
        paths = {name: Path(folder, f"{name}.onnx") for name in networks}
        for name, network in networks.items():
            paths[name].write_bytes(network.SerializeToString())
        if choice.backend == "native":
            _compile_in_parallel(catalogue.backend(choice), paths.values(), formats[0])
        engines = {
            (name, mode): open_engine(path, formats[0], mode)
            for name, path in tracked(paths.items(), "Loading")
            for mode in ("throughput", "latency")
        }
        base = engines[_FORMAT_NETWORK, "throughput"]
        for format in formats[1:]:
            path = (
                _quantise(base, paths[_FORMAT_NETWORK])
                if format == "I8"
                else paths[_FORMAT_NETWORK]
            )
            engines[format, "throughput"] = open_engine(path, format, "throughput")
        sample_seconds = seconds / _ROUNDS / len(engines)
        timers = {key: _timer(engine, sample_seconds) for key, engine in engines.items()}
        times = measure_interleaved(timers, _ROUNDS)
        streams = base.plan.devices[0].streams

    clock = _cpu_mhz() if kind == "CPU" else _NOMINAL_MHZ
    keys = {"name": kind, "formats": list(formats), "streams": streams, "clock_mhz": clock}
    measurements = [
        Measurement(name, network, times[name, "throughput"], times[name, "latency"])
        for name, network in networks.items()
    ]
    keys |= fit_device(keys, measurements)
    base_seconds = times[_FORMAT_NETWORK, "throughput"]
    speeds = {format: base_seconds / times[format, "throughput"] for format in formats[1:]}
    source = choice.hardware or f"{_cpu_name()}, through {choice.backend}"
    text = tomli_w.dumps(_round_floats(keys | {"format_speed": speeds}))
    return f"# Measured by `evo calibrate` on {source}.\n{text}"


def _compile_in_parallel(backend: Backend, paths: Iterable[Path], format: str) -> None:
    """Fill the cache with the models' code on every core, where engines open one at a time."""
    pool = ThreadPoolExecutor(read_machine().cores)
    try:
        loading = [pool.submit(backend.load, open_model(path), format) for path in paths]
        for future in tracked(loading, "Compiling"):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)  # on Ctrl-C


def _noise(engine: Engine) -> Array:
    [spec] = engine.inputs
    return random_tensor(spec, [int(size or 1) for size in spec.shape or ()], 0)


def _timer(engine: Engine, seconds: float) -> Callable[[], float]:
    """Warm an engine up, and return a function that measures its inference time under load."""
    run = functools.partial(run_load, [engine], [_noise(engine)], seconds)
    engine.infer(_noise(engine))  # a first run compiles and allocates
    return lambda: statistics.median(timing.inference for timing in run().timings)


def _quantise(engine: Engine, path: Path) -> Path:
    """Write an I8 version of the engine's model beside it, and return its path.

    Only its speed matters, so it skips the checks and the timing that `evo.convert` would do.
    """
    graph = open_model(path).load_graph()
    name_nodes(graph.graph)
    quantiser = Quantiser(graph)
    session = ExactSession(graph, threads=1, expose=quantiser.activations)
    tensors = session({engine.inputs[0].name: _noise(engine)})
    observers = observe(quantiser.activations, lambda: [tensors], histograms=False)
    quantiser.calibrate(observers, "minmax")
    path = path.with_name("quantised.onnx")
    path.write_bytes(quantiser.build(quantiser.layers).SerializeToString())
    return path


def _cpu_name() -> str:
    names = (line.partition(":")[2] for line in cpu_identity() if line.startswith("model name"))
    return next(names, "this CPU").strip()


def _cpu_mhz() -> float:
    """Return the CPU's clock. A nominal one will do, as only clock times rate affects a time."""
    with contextlib.suppress(Exception):  # psutil cannot read it everywhere
        if clock := psutil.cpu_freq():
            return float(round(clock.max or clock.current)) or _NOMINAL_MHZ
    return _NOMINAL_MHZ


def _round_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value

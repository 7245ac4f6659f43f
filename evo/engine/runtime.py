"""The threads, devices and loaded models that engines share.

The runtime's lock guards its leases and is taken before the scheduler's, never after. Models are
loaded outside it, so that opening one engine holds up no other.
"""

import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evo._util import checks
from evo._util.text import listing
from evo.backends import auto, registry
from evo.backends.arithmetic import precision_on_cpu
from evo.backends.catalogue import Catalogue, Choice
from evo.backends.partition_runner import relays
from evo.backends.protocols import Backend, Runner
from evo.compiler.runtime import helpers
from evo.descriptors import DeviceDescriptor, RunMode, parse_devices_of, split_unit
from evo.engine.plan import DevicePlan, Plan
from evo.errors import ConfigError, DeviceError, SimulatedDeviceWarning, warn
from evo.models.model import Model
from evo.scheduling import host_pools, stream_layout
from evo.scheduling.machine import read_machine
from evo.scheduling.scheduler import Scheduler
from evo.scheduling.state import Client, Device, Lane

Unit = tuple[str, int, bool]
"""A device's kind and number, and whether it is simulated."""


@dataclass(frozen=True, eq=False)
class EngineOptions:
    """What an engine asks of its runtime."""

    devices: DeviceDescriptor
    run_mode: RunMode
    dispatch: str = "round-robin"
    simulate: str = "missing"
    timeout: float = 30.0
    max_pending: int | None = None
    backend: str | None = None
    split_at: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Lease:
    """An open engine's hold on its runtime."""

    request: EngineOptions
    scheduler: Scheduler
    client: Client
    devices: tuple[DevicePlan, ...]  # as they were loaded


class Runtime:
    """A thread budget and a set of devices. Engines that name no runtime share a default one.

    `cpu_threads` caps the budget, as an engine's run mode does. `profiles` are TOML files, each
    of which adds a simulated device to this runtime's descriptors.
    """

    def __init__(
        self, cpu_threads: int = 0, profiles: Iterable[str | os.PathLike[str]] = ()
    ) -> None:
        self._stated = checks.whole("cpu_threads", cpu_threads)
        if isinstance(profiles, str | os.PathLike):
            raise ConfigError(f"profiles must be a list of paths: [{os.fspath(profiles)!r}]")
        self._profiles = [Path(path).absolute() for path in profiles or ()]
        self._catalogue = Catalogue(self._profiles)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._machine = read_machine()
        self._leases: dict[EngineOptions, Lease] = {}
        self._scheduler = Scheduler()
        self._devices: dict[Unit, Device] = {}
        self._backends: dict[tuple[Unit, str], Backend] = {}
        self._runners = weakref.WeakValueDictionary[tuple[Unit, str, str, str, object], Runner]()

    def __reduce__(self) -> tuple[type["Runtime"], tuple[int, list[Path]]]:
        """A copy, for another process, has the same settings and no engines."""
        return Runtime, (self._stated, self._profiles)

    @property
    def cpu_threads(self) -> int:
        """The budget now in force."""
        with self._lock:
            return self._budget()

    def _parse(self, devices: str | DeviceDescriptor) -> DeviceDescriptor:
        text = str(devices) if isinstance(devices, DeviceDescriptor) else devices
        return parse_devices_of(self._catalogue.formats, text)

    def _plan(self, request: EngineOptions) -> Plan:
        """The plan that this request would get now. Raises DeviceError if it cannot be met."""
        if os.getpid() != self._pid:
            raise ConfigError("This Runtime belongs to the parent process; make one in the child.")
        with self._lock:
            if not self._leases:
                self._machine = read_machine()  # the affinity mask or the quota may have changed
            budget = self._budget(request.run_mode.cpu_threads)
        mode, format, devices = request.run_mode, request.devices.format, []
        for choice in self._choices(request):
            name = choice.name
            widths = stream_layout.stream_widths(
                mode.mode, choice.units or budget, _streams(name, mode)
            )
            precision = precision_on_cpu(format) if name == "CPU" else format
            devices.append(DevicePlan(name, choice.simulated, widths, precision, choice.backend))
        pending = request.max_pending or stream_layout.default_max_pending(
            d.streams for d in devices
        )
        return Plan(
            format, mode.mode, request.dispatch, budget, pending, tuple(devices), request.split_at
        )

    def _choices(self, request: EngineOptions) -> list[Choice]:
        names = request.devices.devices
        return [self._catalogue.choose(name, request.simulate, request.backend) for name in names]

    def _open(self, model: Model, request: EngineOptions, plan: Plan) -> Lease:
        # Warnings come first: the host may have turned them into errors.
        self._warn(request, plan)
        runners, devices = self._load_all(model, request, plan)
        with self._lock:
            if not self._scheduler.started:
                self._scheduler.start_threads(self._machine.cores)
                host_pools.hold(self)
            mode = request.run_mode
            lanes = [
                Lane(
                    d.name, self._device(d), runner, mode.mode, _streams(d.name, mode), d.simulated
                )
                for d, runner in zip(plan.devices, runners, strict=True)
            ]
            client = Client(lanes, plan.dispatch, request.timeout, chained=bool(plan.split_at))
            lease = Lease(request, self._scheduler, client, devices)
            self._leases[request] = lease
            self._apply_budget()
            lease.scheduler.add(lease.client)
        return lease

    def _close(self, request: EngineOptions) -> list[threading.Thread]:
        """Undo as much of `_open` as was done. Returns the threads that the last one ends."""
        with self._lock:
            if not self._scheduler.started:
                return []
            if lease := self._leases.pop(request, None):
                self._scheduler.remove(lease.client)
            if self._leases:
                self._apply_budget()
                return []
            host_pools.release(self)
            return [*self._scheduler.stop_threads(), *helpers.dismiss_idle()]

    def _load_all(
        self, model: Model, request: EngineOptions, plan: Plan
    ) -> tuple[Sequence[Runner], tuple[DevicePlan, ...]]:
        groups = [model] * len(plan.devices)
        if plan.split_at:
            from evo.graph import split
            from evo.models.pieces import store_pieces

            groups = store_pieces(model, split.at(model.load_graph().graph, plan.split_at))
        each = zip(groups, self._choices(request), plan.devices, strict=True)
        loaded = [self._load(group, plan.format, choice, device) for group, choice, device in each]
        runners, devices = zip(*loaded, strict=True)
        return relays(model, groups, runners) if plan.split_at else runners, devices

    def _load(
        self, model: Model, format: str, choice: Choice, device: DevicePlan
    ) -> tuple[Runner, DevicePlan]:
        """Load a model on a device, and complete the device's plan with what came of that."""
        if choice.backend == registry.AUTO:
            return self._load_fastest(model, format, choice, device)
        place = _unit(device), choice.backend
        key = *place, model.fingerprint, format, model.image_input
        runner = self._runners.get(key)
        if runner is None:
            backend = self._backends.get(place) or self._backends.setdefault(
                place, self._catalogue.backend(choice)
            )
            runner = self._runners.setdefault(key, backend.load(model, format))
        for width in set(device.units):
            runner.prepare(width, device.units.count(width))
        return runner, replace(
            device,
            backend=choice.backend,
            precision=runner.precision,
            fallbacks=runner.fallbacks,
            notes=(*runner.notes, *device.notes),
            compiled_share=runner.compiled_share,
        )

    def _load_fastest(
        self, model: Model, format: str, choice: Choice, device: DevicePlan
    ) -> tuple[Runner, DevicePlan]:
        def load(selection: auto.Selection) -> tuple[Runner, DevicePlan]:
            chosen = replace(choice, backend=selection.backend)
            return self._load(model, format, chosen, replace(device, notes=selection.notes))

        try:
            return load(auto.select_backend(model, format))
        except DeviceError as error:  # such as OpenVINO's, in a forked child
            return load(auto.Selection(auto.DEFAULT, (str(error),)))

    def _device(self, plan: DevicePlan) -> Device:
        return self._devices.setdefault(_unit(plan), Device(sum(plan.units)))

    def _budget(self, *more: int) -> int:
        stated = (request.run_mode.cpu_threads for request in self._leases)
        return stream_layout.budget(self._machine, [self._stated, *stated, *more])

    def _apply_budget(self) -> None:
        if cpu := self._devices.get(("CPU", 0, False)):
            self._scheduler.resize(cpu, self._budget())

    def _warn(self, request: EngineOptions, plan: Plan) -> None:
        with self._lock:
            others = list(self._leases)
        stated = {other.run_mode.cpu_threads for other in others} - {0}
        if stated and request.run_mode.cpu_threads not in (0, *stated):
            numbers = listing(sorted({request.run_mode.cpu_threads, *stated}), "and")
            warn(
                f"Open engines state cpu_threads of {numbers}, but they share one budget: "
                f"{plan.cpu_threads}. State one number, or give them separate Runtimes."
            )
        in_use = {split_unit(name) for other in others for name in other.devices.devices}
        for device in self._choices(request):
            news = request.simulate == "missing" and split_unit(device.name) not in in_use
            if device.simulated and news:
                warn(
                    f"{device.name} is simulated: {device.why}. Its results are computed on the "
                    "host, and its speed is modelled.",
                    SimulatedDeviceWarning,
                )


def _streams(device: str, mode: RunMode) -> int:
    return mode.streams if device == "CPU" else 0


def _unit(device: DevicePlan) -> Unit:
    return *split_unit(device.name), device.simulated


_default: dict[int, Runtime] = {}


def default_runtime() -> Runtime:
    """One for each process: a forked child must not use its parent's, whose threads it lacks."""
    return _default.get(os.getpid()) or _default.setdefault(os.getpid(), Runtime())


def chosen_runtime(runtime: Runtime | None) -> Runtime:
    if not isinstance(runtime, Runtime | None):
        raise ConfigError(f"runtime must be an evo.Runtime, not {runtime!r:.60}")
    return runtime or default_runtime()


class RuntimeCore:
    def __init__(self, runtime: Runtime) -> None:
        self.parse_devices, self.plan, self.load = runtime._parse, runtime._plan, runtime._load
        self.catalogue = runtime._catalogue
        self.stated_threads, self.profiles = runtime._stated, runtime._profiles


def runtime_core(runtime: Runtime) -> RuntimeCore:
    """Return the part of a runtime that Evo's own modules use."""
    return RuntimeCore(runtime)

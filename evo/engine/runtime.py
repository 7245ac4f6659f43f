"""The threads, devices and loaded models that engines share.

The runtime's lock guards the list of open engines, and is taken before the scheduler's, never
after. Models are loaded outside it, so that opening one engine holds up no other.
"""

import copy
import os
import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from evo._util.text import listing
from evo.backends.arithmetic import precision_on_cpu
from evo.backends.remote.settings import PRECISION, parse_remotes
from evo.backends.selection.catalogue import Choice
from evo.compiler.runtime import helpers
from evo.descriptors import split_unit
from evo.engine import batches
from evo.engine.loader import ModelLoader
from evo.engine.plan import DeviceKey, DevicePlan, Plan, device_key
from evo.engine.spec import DEFAULT_RUNTIME, EngineSpec, RuntimeSpec
from evo.errors import ConfigError, SimulatedDeviceWarning, warn
from evo.models.model import Model
from evo.scheduling import heap, host_pools, stream_layout
from evo.scheduling.bindings import Device, DeviceBinding, EngineQueue
from evo.scheduling.lending import Borrower, lending
from evo.scheduling.machine import Machine, read_machine
from evo.scheduling.reentrancy import holds_lock
from evo.scheduling.scheduler import Scheduler

_CPU = ("CPU", 0, False), None  # its key among a runtime's devices


class Runtime:
    """A thread budget and a set of devices. Engines that name no runtime share a default one.

    `cpu_threads` caps the budget, as an engine's run mode does. `profiles` are TOML files, each
    of which adds a simulated device to this runtime's descriptors. `remotes` adds models on Open
    Inference Protocol servers as devices: it maps a name to the model's URL, or to a dict of
    `url`, `streams`, `formats` and `token_env`.
    """

    def __init__(
        self,
        cpu_threads: int = 0,
        profiles: Iterable[str | os.PathLike[str]] = (),
        remotes: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(profiles, str | os.PathLike):
            raise ConfigError(f"profiles must be a list of paths: [{os.fspath(profiles)!r}]")
        paths = tuple(Path(path).absolute() for path in profiles or ())
        self._core = RuntimeCore(RuntimeSpec(cpu_threads, paths, parse_remotes(remotes)))

    def __reduce__(self) -> tuple[type["Runtime"], tuple[object, ...]]:
        """A copy, for another process, has the same settings and no engines."""
        spec = self._core.spec
        return Runtime, (spec.cpu_threads, spec.profiles, spec.remotes)

    @property
    def cpu_threads(self) -> int:
        """The budget now in force."""
        return self._core.budget()


@dataclass
class _Threads:
    """The threads and devices of a runtime, and who uses them. A reload hands them on."""

    machine: Machine
    scheduler: Scheduler = field(default_factory=Scheduler)
    pid: int = field(default_factory=os.getpid)
    lock: threading.Lock = field(default_factory=threading.Lock)
    engines: dict[EngineSpec, EngineQueue] = field(default_factory=dict)  # the open ones
    # By identity, and by the number of units that the device's profile or settings state.
    devices: dict[tuple[DeviceKey, int | None], Device] = field(default_factory=dict)
    # The cpu_threads that each open engine's runtime and run mode state, until it is replaced.
    limits: dict[EngineSpec, tuple[int, int]] = field(default_factory=dict)


class RuntimeCore:
    """The part of a Runtime that Evo's own modules use."""

    def __init__(self, spec: RuntimeSpec) -> None:
        self.spec = spec
        self.catalogue = spec.catalogue
        self.loader = ModelLoader(self.catalogue)
        self.threads = _Threads(read_machine())
        self._replaced: Collection[EngineSpec] = ()  # by the engines that this runtime opens

    @property
    def scheduler(self) -> Scheduler:
        return self.threads.scheduler

    def share_threads(self, earlier: "RuntimeCore", replaced: Collection[EngineSpec]) -> None:
        """Use another runtime's threads, devices and budget, but plan as if `replaced` had gone."""
        self.threads, self._replaced = earlier.threads, replaced

    @holds_lock
    def take_over(self, kept: Iterable[EngineSpec]) -> None:
        """Put this runtime's budget in force for the kept engines, whatever the replaced state."""
        with self.threads.lock:
            for spec in self._replaced:
                self.threads.limits.pop(spec, None)
            self._replaced = ()
            for spec in self.threads.limits.keys() & kept:
                self.threads.limits[spec] = self.spec.cpu_threads, spec.run_mode.cpu_threads
            self._apply_budget()

    def budget(self, also_stated: int = 0) -> int:
        """Return the thread budget. It takes no lock, so a signal handler may ask."""
        stated = [number for limits in list(self.threads.limits.values()) for number in limits]
        return stream_layout.budget(
            self.threads.machine, [also_stated, *(stated or [self.spec.cpu_threads])]
        )

    def plan(self, spec: EngineSpec) -> Plan:
        """Return the plan that an engine would get now, or raise DeviceError."""
        if os.getpid() != self.threads.pid:
            raise ConfigError("This Runtime belongs to the parent process; make one in the child.")
        if not self.threads.engines:
            self.threads.machine = read_machine()  # the affinity mask or the quota may have changed
        stated = [self.spec.cpu_threads, spec.run_mode.cpu_threads, *self._stated_by_others()]
        budget = stream_layout.budget(self.threads.machine, stated)
        mode, format = spec.run_mode.mode, spec.descriptor.format
        if spec.split_at:
            self.catalogue.check_splittable(spec.descriptor.devices)
        devices = []
        for choice in self._choices(spec):
            name, units = choice.name, choice.units or budget
            widths = stream_layout.stream_widths(mode, units, spec.streams_on(name))
            precision = precision_on_cpu(format) if name == "CPU" else format
            if choice.remote:
                precision = PRECISION
            device = DevicePlan(name, choice.simulated, widths, precision, choice.backend)
            devices.append(batches.plan_batches(device, spec))
        streams = [device.streams for device in devices]
        batch = max(device.batch for device in devices)
        pending = spec.max_pending or stream_layout.default_max_pending(streams, batch)
        return Plan(format, mode, spec.dispatch, budget, pending, tuple(devices), spec.split_at)

    def load(self, model: Model, spec: EngineSpec, plan: Plan) -> tuple[list[DeviceBinding], Plan]:
        """Load a model on a plan's devices. Return its bindings and the completed plan."""
        self._warn(spec, plan)  # first, since the host may have turned warnings into errors
        choices = self._choices(spec)
        runners, plan = self.loader.load_all(model, plan, choices, partial(_lend, self.threads))
        bindings, devices = [], []
        for loaded, runner, choice in zip(plan.devices, runners, choices, strict=True):
            batch_runner, planned = self.loader.load_for_batches(model, plan.format, runner, loaded)
            name, streams = planned.name, spec.streams_on(planned.name)
            key = device_key(planned), choice.units
            device = self.threads.devices.setdefault(key, Device(sum(planned.units)))
            binding = DeviceBinding(name, device, runner, plan.mode, streams, planned.simulated)
            binding.backend = planned.backend
            binding.batch_runner, binding.max_batch = batch_runner, planned.batch
            bindings.append(binding)
            devices.append(planned)
        plan = replace(plan, devices=tuple(devices))
        batches.warn_if_unused(spec, plan)
        return bindings, plan

    @holds_lock
    def register(self, spec: EngineSpec, queue: EngineQueue) -> None:
        """Give an engine its place in the budget and the scheduler. The first starts threads."""
        with self.threads.lock:
            if not self.scheduler.started:
                host_pools.hold(self.scheduler)  # first: each worker applies the limit as it starts
                heap.reuse_large_blocks()
                self.scheduler.start_threads(self.threads.machine)
            self.threads.engines[spec] = queue
            self.threads.limits[spec] = self.spec.cpu_threads, spec.run_mode.cpu_threads
            self._apply_budget()
            self.scheduler.add(queue)

    @holds_lock
    def unregister(self, spec: EngineSpec) -> list[threading.Thread]:
        """Undo as much of `register` as was done. Return the threads that the last engine ends."""
        with self.threads.lock:
            self.threads.limits.pop(spec, None)
            if queue := self.threads.engines.pop(spec, None):
                self.scheduler.remove(queue)
            if self.threads.engines:
                self._apply_budget()
                return []
            host_pools.release(self.scheduler)
            if not self.scheduler.started:
                return []
            return [*self.scheduler.stop_threads(), *helpers.dismiss_idle()]

    def _choices(self, spec: EngineSpec) -> list[Choice]:
        names = spec.descriptor.devices
        return [self.catalogue.choose(name, spec.simulate, spec.backend) for name in names]

    def _stated_by_others(self) -> set[int]:
        """Return the cpu_threads in the run modes of the open engines that are to stay."""
        staying = [spec for spec in list(self.threads.limits) if spec not in self._replaced]
        return {spec.run_mode.cpu_threads for spec in staying} - {0}

    def _apply_budget(self) -> None:
        if cpu := self.threads.devices.get(_CPU):
            self.scheduler.resize(cpu, self.budget())

    def _warn(self, spec: EngineSpec, plan: Plan) -> None:
        """Warn of budgets that conflict, and of simulated devices that no open engine uses yet."""
        others = list(self.threads.engines)
        stated = self._stated_by_others()
        if stated and spec.run_mode.cpu_threads not in (0, *stated):
            numbers = listing(sorted({spec.run_mode.cpu_threads, *stated}), "and")
            warn(
                f"Open engines state cpu_threads of {numbers}, but they share one budget: "
                f"{plan.cpu_threads}. State one number, or give them separate Runtimes."
            )
        in_use = {split_unit(name) for other in others for name in other.descriptor.devices}
        for device in self._choices(spec):
            is_news = spec.simulate == "missing" and split_unit(device.name) not in in_use
            if device.simulated and is_news:
                warn(
                    f"{device.name} is simulated: {device.why}. Its results are computed on the "
                    "host, and its speed is modelled.",
                    SimulatedDeviceWarning,
                )


def _lend(threads: _Threads, borrower: Borrower) -> AbstractContextManager[None]:
    return lending(threads.scheduler, threads.devices[_CPU], borrower)


def runtime_core(runtime: Runtime) -> RuntimeCore:
    """Return the part of a runtime that Evo's own modules use."""
    return runtime._core  # noqa: SLF001 (a public attribute would have to be kept for ever)


def runtime_spec(runtime: Runtime | None) -> RuntimeSpec:
    """Return the settings of a `runtime=` argument."""
    return runtime_core(chosen_runtime(runtime)).spec


def plan_on(runtime: Runtime, spec: EngineSpec) -> Plan:
    """Return the plan that an engine would get now, or raise DeviceError."""
    return runtime_core(runtime).plan(spec)


def open_runtime(spec: RuntimeSpec) -> Runtime:
    """Return a runtime with these settings."""
    if spec is DEFAULT_RUNTIME:
        return default_runtime()
    return Runtime(spec.cpu_threads, spec.profiles, spec.remotes)


def successor_runtime(
    settings: Runtime, earlier: Runtime, replaced: Collection[EngineSpec]
) -> Runtime:
    """Return a runtime with the settings of one, which shares the threads of an earlier one."""
    core = copy.copy(runtime_core(settings))
    core.share_threads(runtime_core(earlier), replaced)
    runtime = Runtime.__new__(Runtime)
    runtime._core = core  # noqa: SLF001 (its constructor takes only what users pass)
    return runtime


_defaults: dict[int, Runtime] = {}


def default_runtime() -> Runtime:
    """Return this process's shared runtime. A forked child lacks the threads of its parent's."""
    return _defaults.get(os.getpid()) or _defaults.setdefault(os.getpid(), Runtime())


def chosen_runtime(runtime: Runtime | None) -> Runtime:
    """Check a `runtime=` argument, and replace None with the default."""
    if not isinstance(runtime, Runtime | None):
        raise ConfigError(f"runtime must be an evo.Runtime, not {runtime!r:.60}")
    return runtime or default_runtime()

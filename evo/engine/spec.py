"""What the user states about an engine and its runtime.

These fields are the one definition of Engine's arguments, a config's keys and the commands' flags.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evo._util import checks
from evo._util.documents import error_context
from evo._util.options import as_given, from_config, option, to_give
from evo._util.text import counted, listing, unknown
from evo.backends.registry import AUTO, BACKEND_CHOICES, SIMULATE
from evo.descriptors import DeviceDescriptor, RunMode, parse_run_mode
from evo.engine.tiles.cutting import MIN_TILE_SIZE
from evo.errors import ConfigError, ModelError
from evo.frames.recipe import Preprocess
from evo.models.spec import ModelSpec, TaskSpec, read_postprocess
from evo.scheduling.dispatch import POLICIES

if TYPE_CHECKING:
    from evo.backends.remote.settings import Remote
    from evo.backends.selection.catalogue import Catalogue
    from evo.models.model import Model
    from evo.precision.samples import Frames

MAX_TIMEOUT_S = 1e6


@dataclass(frozen=True, eq=False)
class EngineSpec(ModelSpec):
    """An engine's settings, parsed and checked. Each open engine has an instance of its own."""

    devices: DeviceDescriptor | None = option(
        None,
        "FORMAT:DEVICES",
        "The number format and the devices, such as FP16:GPU,CPU. Default: FP32:CPU, or I8:CPU "
        "for a quantised model.",
    )
    run_mode: RunMode = option(
        RunMode("latency"),
        "MODE",
        "latency or throughput, with any parameters, as in 'throughput:cpu_threads(4)'. "
        "Default: throughput. With --config, the engine's own, or else latency.",
    )
    calibration: "Frames | None" = option(
        None,
        "FRAMES",
        "Typical frames, with which a float model is quantised to I8 and a conversion is "
        "checked: a folder, a glob or a video.",
    )
    dispatch: str = option(
        "round-robin",
        "POLICY",
        "How frames are shared among devices: round-robin (the default), priority or "
        "earliest-finish.",
    )
    simulate: str = option(
        "missing", "WHEN", "When to simulate a device: missing (the default), never or always."
    )
    backend: str = option(
        AUTO,
        "NAME",
        f"What runs the model on the CPU: {listing(BACKEND_CHOICES)}. Default: auto, which takes "
        "the fastest.",
    )
    split_at: tuple[str, ...] = option(
        (),
        "TENSOR",
        "Cut the model at this tensor, and give the layers after it to the next device. "
        "May be repeated.",
    )
    device_timeout: float = option(
        30.0, "SECONDS", "A device counts as hung after this long on one frame. Default: 30."
    )
    max_pending: int | None = option(
        None, "N", "How many frames may be under way at once. Default: at least 16."
    )
    tiles: int | None = option(
        None,
        "PIXELS",
        "Find small objects in a large picture, by also running the model on overlapping squares "
        "of this size, such as 640.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("dispatch", self.dispatch, POLICIES)
        checks.choice("simulate", self.simulate, SIMULATE)
        checks.choice("backend", self.backend, BACKEND_CHOICES)
        checks.positive("device_timeout", self.device_timeout, MAX_TIMEOUT_S)
        if self.max_pending is not None:
            checks.whole_number("max_pending", self.max_pending, least=1)
        if self.tiles is not None:
            checks.whole_number("tiles", self.tiles, least=MIN_TILE_SIZE)

    def overridden(self, runtime: "RuntimeSpec", /, **arguments: Any) -> "EngineSpec":
        """Return a copy with those of Engine's arguments that are not None.

        A recipe or a TaskSpec overrides only the fields that it states.
        """
        names = [each.name for each in fields(self)]
        if unexpected := arguments.keys() - names:
            raise ConfigError(unknown("argument", min(unexpected), names))
        readers: dict[str, Callable[[Any], object]] = {
            "devices": lambda value: runtime.catalogue.parse_devices(value),
            "run_mode": lambda value: parse_run_mode(
                str(value) if isinstance(value, RunMode) else value
            ),
            "split_at": read_tensor_names,
            "postprocess": read_postprocess,
        }
        given = {name: value for name, value in arguments.items() if value is not None}
        given |= {name: readers[name](given[name]) for name in readers if name in given}
        for name, kind in ("preprocess", Preprocess), ("postprocess", TaskSpec):
            if isinstance(getattr(self, name), kind) and isinstance(given.get(name), kind):
                given[name] = getattr(self, name) | given[name]
        return replace(self, **given)

    @property
    def descriptor(self) -> DeviceDescriptor:
        """The devices, which `for_model` may yet change if the user stated none."""
        return self.devices or DeviceDescriptor("FP32", ("CPU",))

    def for_model(self, model: "Model") -> "EngineSpec":
        """Return a copy whose devices are stated, or raise if the settings do not fit together."""
        usual = DeviceDescriptor("I8" if model.quantised else "FP32", ("CPU",))
        devices = self.devices or usual
        if model.quantised and devices.format != "I8":
            raise ModelError(
                f"{os.fspath(self.model)} is quantised to 8 bits, which {devices.format} does not "
                "allow. Use I8."
            )
        if self.split_at and len(self.split_at) != len(devices.devices) - 1:
            raise ConfigError(
                f"{as_given('split_at')} makes {len(self.split_at) + 1} groups of layers, but the "
                f"descriptor lists {counted(len(devices.devices), 'device')}; give one device "
                "for each group."
            )
        return replace(self, devices=devices)

    def stated_threads(self, runtime: "RuntimeSpec") -> int:
        """Return the smallest cpu_threads that the runtime and the run mode state, or else 0."""
        return min(filter(None, (runtime.cpu_threads, self.run_mode.cpu_threads)), default=0)

    def streams_on(self, device: str) -> int:
        """Return how many streams are asked for on a device. 0 leaves it to the run mode."""
        return self.run_mode.streams if device == "CPU" else 0


@dataclass(frozen=True)
class RuntimeSpec:
    """A runtime's settings: its thread budget, and the devices that it adds."""

    cpu_threads: int = 0
    profiles: tuple[Path, ...] = ()
    remotes: Mapping[str, "Remote"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checks.whole_number("cpu_threads", self.cpu_threads)

    @functools.cached_property
    def catalogue(self) -> "Catalogue":
        """The devices that a descriptor may name on this runtime."""
        from evo.backends.selection.catalogue import Catalogue

        return Catalogue(self.profiles, self.remotes)


DEFAULT_RUNTIME = RuntimeSpec()
"""Stands for the runtime that the whole process shares."""


@dataclass(frozen=True)
class EngineSetSpec:
    """Named engines on one runtime. `origin` is their config's file, if they have one."""

    engines: Mapping[str, EngineSpec]
    runtime: RuntimeSpec = DEFAULT_RUNTIME
    origin: Path | None = None

    def select(self, name: str | None) -> "EngineSetSpec":
        """Return the set with only the engine of this name, or without a name, the whole set."""
        if name is None:
            return self
        if name not in self.engines:
            raise ConfigError(f"{self.origin}: {unknown('engine', name, self.engines)}")
        return replace(self, engines={name: self.engines[name]})

    @property
    def only_name(self) -> str:
        """The name of the one engine. It is an error if there are several."""
        if len(self.engines) > 1:
            raise ConfigError(
                f"{self.origin} has several engines; choose {listing(self.engines)} with "
                f"{to_give('engine')}."
            )
        return next(iter(self.engines))

    @property
    def only(self) -> EngineSpec:
        """The one engine. It is an error if there are several."""
        return self.engines[self.only_name]

    @contextlib.contextmanager
    def errors_of(self, name: str) -> Iterator[None]:
        """Have the block's errors name the config, if there is one, with its engine and keys."""
        if self.origin is None:
            yield
            return
        with from_config(), error_context(f"{self.origin}: engine {name!r}"):
            try:
                yield
            except ModelError as error:
                raise ConfigError(f"model: {error}") from error


def read_tensor_names(names: Sequence[str] | None) -> tuple[str, ...]:
    """Return a `split_at=` argument as a spec holds it."""
    names = [names] if isinstance(names, str) else () if names is None else names
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"split_at must be a list of tensors' names, not {names!r:.60}")
    return tuple(names)

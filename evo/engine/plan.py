"""How an engine uses its devices."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from evo._util.text import counted, listing, table
from evo.backends.sizes.table import Outcome
from evo.backends.sizes.tally import Size
from evo.descriptors import split_unit

_MAX_SIZES_SHOWN = 4

DeviceKey = tuple[str, int, bool]
"""A device's kind and number, and whether it is simulated."""


@dataclass(frozen=True)
class DevicePlan:
    """How an engine uses one device.

    `units` has one entry for each stream: its threads on the CPU, or its share of units elsewhere.
    `fallbacks` are the nodes that the device leaves to the CPU. `notes` are sentences, one for
    each way in which the device does not run the model as usual. `batch` is the most frames that
    one of its calls takes.
    """

    name: str
    simulated: bool
    units: tuple[int, ...]
    precision: str
    backend: str
    fallbacks: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    compiled_share: float = 0.0
    batch: int = 1

    @property
    def streams(self) -> int:
        return len(self.units)


@dataclass(frozen=True)
class Plan:
    """How an engine uses its devices.

    `cpu_threads` is the budget in force, which all of the runtime's engines share.
    With `split_at`, each frame passes through all the devices in order.
    """

    format: str
    mode: str
    dispatch: str
    cpu_threads: int
    max_pending: int
    devices: tuple[DevicePlan, ...]
    split_at: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = [
            (x.name, "simulated" if x.simulated else f"on {x.backend}", _streams(x), x.precision)
            for x in self.devices
        ]
        route = (
            f"split at {listing(self.split_at, 'and')}"
            if self.split_at
            else f"{self.dispatch} dispatch"
        )
        return (
            f"{table(('device', 'runs', 'streams', 'arithmetic'), rows)}\n"
            f"{self.mode} mode, {route}, at most {self.max_pending} frames "
            f"pending, a shared budget of {counted(self.cpu_threads, 'CPU thread')}."
            + "".join(f"\n{left_to_cpu(x.name, x.fallbacks)}" for x in self.devices if x.fallbacks)
            + "".join(f"\n{x.name}: {note}" for x in self.devices for note in x.notes)
        )


def with_outcomes(device: DevicePlan, outcomes: Mapping[Size, Outcome]) -> DevicePlan:
    """Add to a device's plan what came of the sizes that were compiled after opening."""
    newest = list(outcomes.values())[-_MAX_SIZES_SHOWN:]
    device = replace(device, notes=(*device.notes, *map(str, newest)))
    compiled = [outcome for outcome in outcomes.values() if outcome.compiled_share]
    if device.compiled_share or not compiled:
        return device
    share, precision = compiled[-1].compiled_share, compiled[-1].precision
    return replace(device, backend="native", compiled_share=share, precision=precision)


def device_key(device: DevicePlan) -> DeviceKey:
    """Return what identifies a device, however its name is spelt."""
    return *split_unit(device.name), device.simulated


def left_to_cpu(device: str, nodes: tuple[str, ...]) -> str:
    """Return a sentence that names the nodes which a device does not run."""
    shown = [*nodes[:5], f"{len(nodes) - 5} more"] if len(nodes) > 6 else nodes
    return f"{device} leaves {counted(len(nodes), 'node')} to the CPU: {listing(shown, 'and')}."


def _streams(device: DevicePlan) -> str:
    widest, narrowest = device.units[0], device.units[-1]
    width = counted(widest, "thread" if device.name == "CPU" else "unit")
    streams = f"{device.streams} of {width if widest == narrowest else f'{narrowest} or {width}'}"
    return f"{streams}, batches of up to {device.batch}" if device.batch > 1 else streams

"""How an engine uses its devices."""

from dataclasses import dataclass

from evo.text import counted, table


@dataclass(frozen=True)
class DevicePlan:
    """`units` has one entry a stream: its threads on the CPU, its share of units elsewhere."""

    name: str
    simulated: bool
    units: tuple[int, ...]
    precision: str

    @property
    def streams(self) -> int:
        return len(self.units)


@dataclass(frozen=True)
class Plan:
    """`cpu_threads` is the budget in force, which all of the runtime's engines share."""

    format: str
    mode: str
    dispatch: str
    cpu_threads: int
    max_pending: int
    devices: tuple[DevicePlan, ...]

    def __str__(self) -> str:
        rows = [
            (each.name, "simulated" if each.simulated else "real", _streams(each), each.precision)
            for each in self.devices
        ]
        return (
            f"{table(('device', 'runs', 'streams', 'arithmetic'), rows)}\n"
            f"{self.mode} mode, {self.dispatch} dispatch, at most {self.max_pending} frames "
            f"pending, a shared budget of {counted(self.cpu_threads, 'CPU thread')}."
        )


def _streams(device: DevicePlan) -> str:
    widest, narrowest = device.units[0], device.units[-1]
    width = counted(widest, "thread" if device.name == "CPU" else "unit")
    return f"{device.streams} of {width if widest == narrowest else f'{narrowest} or {width}'}"

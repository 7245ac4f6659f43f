"""What an engine asks of its runtime."""

from dataclasses import dataclass

from evo.descriptors import DeviceDescriptor, RunMode


@dataclass(frozen=True, eq=False)
class EngineOptions:
    """An engine's arguments, parsed and checked. Each open engine has an instance of its own."""

    devices: DeviceDescriptor
    run_mode: RunMode
    dispatch: str = "round-robin"
    simulate: str = "missing"
    timeout: float = 30.0
    max_pending: int | None = None
    backend: str | None = None
    split_at: tuple[str, ...] = ()

    def streams_on(self, device: str) -> int:
        """Return how many streams are asked for on a device. 0 leaves it to the run mode."""
        return self.run_mode.streams if device == "CPU" else 0

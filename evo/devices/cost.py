"""The time that a profile predicts for a graph. Pure arithmetic."""

from collections.abc import Iterable

from evo.devices.profile import Profile
from evo.models.layers import Layer


def cycles(profile: Profile, layer: Layer, format: str) -> float:
    """On all of the device's units. An unsupported operator is the CPU's work, and takes none."""
    if layer.op in profile.unsupported:
        return 0.0
    rate = profile.macs_per_cycle.get(layer.op, profile.macs_per_cycle["default"])
    return layer.macs / (rate * profile.format_speed[format])


def frame_seconds(profile: Profile, layers: Iterable[Layer], format: str, units: int) -> float:
    """One frame on `units` of the profile's streams. Their number does not shorten the overhead."""
    compute = sum(cycles(profile, layer, format) for layer in layers) / (profile.clock_mhz * 1e6)
    return compute * profile.streams / units + profile.frame_overhead_ms / 1e3

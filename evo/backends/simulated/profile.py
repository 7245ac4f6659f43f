"""Reads and checks a device's profile, a TOML file that describes its speed and limits.

A kind of layer is an ONNX operator, or one of these:

- Conv1x1, ConvDepthwise, ConvThin: pointwise, depthwise, or with under 16 input channels.
- ConvWide: 3x3 of stride 1, with 64 or more channels in and out; not in I8.
- Conv3D, ConvTranspose3D, MaxPool3D, AveragePool3D: with three spatial dimensions.

Three more are only for rates:

- ConvWinograd: plain 3x3 of stride 1, from 8 channels; not in I8. It comes before the other kinds,
  and its weights count 2.5 times.
- ConvFlat: 1x1, 1xN, Nx1 or dilated. It comes just before Conv.
- Window: pooling, reductions, normalisations and interpolation, counted by input values.
"""

import functools
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evo._util.documents import error_context, read_document


@dataclass(frozen=True)
class Profile:
    """A description of a simulated device. docs/simulation.md explains each field."""

    name: str
    formats: tuple[str, ...]
    clock_mhz: float
    macs_per_cycle: Mapping[str, float]  # of the whole device, in its preferred format
    format_speed: Mapping[str, float]
    streams: int = 1
    memory_gb_per_s: float = math.inf
    weights_gb_per_s: float | None = None
    link_gb_per_s: float = math.inf
    parallel_share: float = 1.0
    layer_overhead_us: float = 0.0
    frame_overhead_ms: float = 0.0
    fused: tuple[str, ...] = ()
    fusable: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()
    tile_channels: int = 1
    tile_width: int = 1
    error_margin: Mapping[str, float] = field(default_factory=dict)  # by format
    fail_after: float = math.inf
    hang_after: float = math.inf
    recover_after: float = math.inf

    def fault(self, call: int) -> str | None:
        """Return the fault to inject in a call, counted from 0: "fail", "hang" or None.

        After a recovery, the cycle repeats.
        """
        first = min(self.fail_after, self.hang_after)
        position = call % (first + self.recover_after or 1)
        if position >= self.fail_after:
            return "fail"
        return "hang" if position >= self.hang_after else None

    def lacks(self, op: str, variant: str) -> bool:
        """Return whether the device leaves this operator to the CPU."""
        return op in self.unsupported or variant in self.unsupported


def load_profile(path: Path) -> Profile:
    """Read a profile. Raises ConfigError, which names the file and the key, if it is invalid."""
    document = read_document(path)
    with error_context(path):
        return parse_profile(document)


@functools.cache
def built_in_profiles() -> Mapping[str, Profile]:
    """Return the profiles that come with Evo, by device name. A test checks their keys."""
    files = sorted(Path(__file__).with_name("profiles").glob("*.toml"))
    profiles = (_from_keys(**tomllib.loads(file.read_text("utf-8"))) for file in files)
    return {profile.name: profile for profile in profiles}


def parse_profile(document: object) -> Profile:
    """Check a profile's keys, as its file has them. Raises ConfigError if one is invalid."""
    from evo.backends.simulated.profile_keys import read_keys  # pydantic is slow to import

    return _from_keys(**read_keys(document))


def _from_keys(**keys: Any) -> Profile:
    keys |= {key: tuple(dict.fromkeys(names)) for key, names in keys.items() if type(names) is list}
    keys |= {f"tile_{side}": size for side, size in keys.pop("tile", {}).items()}
    keys |= keys.pop("faults", {})
    speeds = dict.fromkeys(keys["formats"], 0.5) | {keys["formats"][0]: 1.0}
    keys["format_speed"] = speeds | keys.get("format_speed", {})
    return Profile(**keys)

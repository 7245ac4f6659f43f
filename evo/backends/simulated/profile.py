"""Reads and checks a device's profile, a TOML file that describes its speed and limits."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evo._util import checks, limits
from evo._util.documents import check_table, error_context, parse_numbers, read_document
from evo._util.text import closest
from evo.descriptors import FORMATS
from evo.errors import ConfigError

_SMALLEST, _LARGEST = 1e-9, 10**12  # so that no product of rates overflows or vanishes
_REQUIRED = ("name", "formats", "clock_mhz", "macs_per_cycle")
_KEYS = (
    *(*_REQUIRED, "streams", "format_speed", "memory_gb_per_s", "link_gb_per_s", "parallel_share"),
    *("layer_overhead_us", "frame_overhead_ms", "fused", "unsupported", "faults"),
    *("weights_gb_per_s", "fusable", "tile", "error_margin"),
)


@dataclass(frozen=True)
class Profile:
    """A description of a simulated device. docs/simulation.md explains each field."""

    name: str
    formats: tuple[str, ...]
    streams: int
    clock_mhz: float
    macs_per_cycle: Mapping[str, float]  # of the whole device, in its preferred format
    format_speed: Mapping[str, float]
    memory_gb_per_s: float
    link_gb_per_s: float
    parallel_share: float
    layer_overhead_us: float
    frame_overhead_ms: float
    fused: tuple[str, ...]
    unsupported: tuple[str, ...]
    fail_after: float
    hang_after: float
    recover_after: float
    weights_gb_per_s: float | None = None
    fusable: tuple[str, ...] = ()
    tile_channels: int = 1
    tile_width: int = 1
    error_margin: Mapping[str, float] = field(default_factory=dict)  # by format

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
    """Return the profiles that come with Evo, by device name."""
    files = sorted(Path(__file__).with_name("profiles").glob("*.toml"))
    return {profile.name: profile for profile in map(load_profile, files)}


def parse_profile(document: object) -> Profile:
    """Check a profile's keys, as its file has them. Raises ConfigError if one is invalid."""
    keys = check_table(document, _KEYS, _REQUIRED)
    name = keys["name"]
    if not isinstance(name, str) or not re.fullmatch(r"[A-Z][A-Z0-9_]{0,31}", name):
        raise ConfigError(f"name must be capitals, digits and '_', as in 'STICK2', not {name!r}")
    listed = _parse_names(keys, "formats")
    formats = tuple(checks.choice("format", format, FORMATS) for format in listed)
    if not formats:
        raise ConfigError("formats must list at least one format")
    if "BF16" in formats and name != "CPU":
        raise ConfigError("BF16 is for the CPU alone; take it out of formats")
    with error_context("macs_per_cycle"):
        rates = _parse_rates(check_table(keys["macs_per_cycle"], required=["default"]))
    with error_context("format_speed"):
        speeds = dict.fromkeys(formats, 0.5) | {formats[0]: 1.0}
        speeds |= _parse_rates(check_table(keys.get("format_speed", {}), formats))
    with error_context("faults"):
        faults = check_table(keys.get("faults", {}), ("fail_after", "hang_after", "recover_after"))
        faults = {
            key: checks.whole_number(key, parse_numbers(value)) for key, value in faults.items()
        }
    with error_context("tile"):
        tile = check_table(keys.get("tile", {}), ("channels", "width"))
        tile = {
            key: checks.whole_number(key, parse_numbers(value), 1, _LARGEST)
            for key, value in tile.items()
        }
    with error_context("error_margin"):
        margins = _parse_rates(check_table(keys.get("error_margin", {}), formats))

    def number(key: str, default: float, most: float = _LARGEST) -> float:
        return checks.number(key, parse_numbers(keys.get(key, default)), 0, most)

    def bandwidth(key: str) -> float:
        return _parse_rate(key, keys[key]) if key in keys else math.inf

    return Profile(
        name,
        formats,
        checks.whole_number("streams", parse_numbers(keys.get("streams", 1)), 1, limits.STREAMS),
        _parse_rate("clock_mhz", keys["clock_mhz"]),
        rates,
        speeds,
        bandwidth("memory_gb_per_s"),
        bandwidth("link_gb_per_s"),
        number("parallel_share", 1, most=1),
        number("layer_overhead_us", 0),
        number("frame_overhead_ms", 0),
        _parse_names(keys, "fused"),
        _parse_names(keys, "unsupported"),
        faults.get("fail_after", math.inf),
        faults.get("hang_after", math.inf),
        faults.get("recover_after", math.inf),
        bandwidth("weights_gb_per_s") if "weights_gb_per_s" in keys else None,
        _parse_names(keys, "fusable"),
        tile.get("channels", 1),
        tile.get("width", 1),
        margins,
    )


def check_operators(profile: Profile) -> None:
    """Raise ConfigError for a misspelt operator, which would otherwise run at the default rate."""
    import onnx.defs

    from evo.backends.simulated.work import KINDS
    from evo.graph.layers import VARIANTS

    known = {schema.name for schema in onnx.defs.get_all_schemas()} | {"default", *VARIANTS}
    operators = *profile.fused, *profile.fusable, *profile.unsupported
    for names, allowed in (profile.macs_per_cycle, known.union(KINDS)), (operators, known):
        for name in (name for name in names if name not in allowed):
            match = closest(name, allowed)
            hint = f"did you mean {match!r}?" if match else "use ONNX's names, such as 'Conv'"
            raise ConfigError(f"unknown operator {name!r}; {hint}")


def _parse_names(keys: dict[str, Any], key: str) -> tuple[str, ...]:
    names = keys.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{key} must be a list of strings, not {names!r:.60}")
    return tuple(dict.fromkeys(names))


def _parse_rates(table: dict[str, Any]) -> dict[str, float]:
    return {key: _parse_rate(key, value) for key, value in table.items()}


def _parse_rate(key: str, value: object) -> float:
    return checks.number(key, checks.positive(key, parse_numbers(value)), _SMALLEST, _LARGEST)

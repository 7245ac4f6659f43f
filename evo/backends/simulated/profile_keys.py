"""The keys of a device's profile, and their checks."""

import re
from functools import partial
from typing import Annotated, Any

import onnx.defs
from pydantic import Field

from evo._util import checks, limits
from evo._util.documents import error_context
from evo._util.tables import read_by, read_table
from evo._util.text import closest
from evo.descriptors import FORMATS
from evo.errors import ConfigError
from evo.graph.layers import VARIANTS

_WORK_KINDS = {"ConvFlat", "ConvWinograd", "Window"}  # which have rates, and are no operators
# The bounds keep every product of rates from overflowing or vanishing.
_Rate = Annotated[float, Field(ge=1e-9, le=10**12)]
_Delay = Annotated[float, Field(ge=0, le=10**12)]
_TILE = dict.fromkeys(("channels", "width"), Annotated[int, Field(ge=1, le=10**12)])
_FAULTS = dict.fromkeys(("fail_after", "hang_after", "recover_after"), Annotated[int, Field(ge=0)])
_TYPES = {
    "name": str,
    "formats": list[str],
    "clock_mhz": _Rate,
    "macs_per_cycle": read_by(
        partial(read_table, types={"default": _Rate}, required=["default"], others=_Rate)
    ),
    "streams": Annotated[int, Field(ge=1, le=limits.STREAMS)],
    "parallel_share": Annotated[float, Field(ge=0, le=1)],
    "tile": read_by(partial(read_table, types=_TILE)),
    "faults": read_by(partial(read_table, types=_FAULTS)),
    **dict.fromkeys(("memory_gb_per_s", "weights_gb_per_s", "link_gb_per_s"), _Rate),
    **dict.fromkeys(("layer_overhead_us", "frame_overhead_ms"), _Delay),
    **dict.fromkeys(("fused", "fusable", "unsupported"), list[str]),
    **dict.fromkeys(("format_speed", "error_margin"), Any),  # whose keys are the formats
}


def read_keys(document: object) -> dict[str, Any]:
    """Return the keys that a profile states, or raise ConfigError."""
    keys = read_table(document, _TYPES, ["name", "formats", "clock_mhz", "macs_per_cycle"])
    name = keys["name"]
    if not re.fullmatch(r"[A-Z][A-Z0-9_]{0,31}", name):
        raise ConfigError(f"name must be capitals, digits and '_', as in 'STICK2', not {name!r}")
    formats = [checks.choice("format", format, FORMATS) for format in keys["formats"]]
    if not formats:
        raise ConfigError("formats must list at least one format")
    if "BF16" in formats and name != "CPU":
        raise ConfigError("BF16 is for the CPU alone; take it out of formats")
    for key in "format_speed", "error_margin":
        with error_context(key):
            keys[key] = read_table(keys.get(key, {}), dict.fromkeys(formats, _Rate))
    _check_operators(keys)
    return keys


def _check_operators(keys: dict[str, Any]) -> None:
    """Raise ConfigError for a misspelt operator, which would otherwise run at the default rate."""
    operators = {schema.name for schema in onnx.defs.get_all_schemas()} | {"default", *VARIANTS}
    for key in "macs_per_cycle", "fused", "fusable", "unsupported":
        known = operators | _WORK_KINDS if key == "macs_per_cycle" else operators
        for name in keys.get(key, ()):
            if name not in known:
                match = closest(name, known)
                hint = f"did you mean {match!r}?" if match else "use ONNX's names, such as 'Conv'"
                raise ConfigError(f"unknown operator {name!r}; {hint}")

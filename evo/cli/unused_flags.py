"""Warnings for options that a command accepts, but that have no effect on this run."""

from collections.abc import Iterable, Mapping
from typing import Any

from evo._util.text import listing
from evo.errors import warn


def spelled(name: str) -> str:
    """Return a parameter's name as it is typed on the command line."""
    return "--profile" if name == "profiles" else f"--{name.replace('_', '-')}"


def warn_unused(flags: Mapping[str, Any], names: Iterable[str], reason: str) -> None:
    """Warn of those of `names` that were given. `reason` follows the word "because"."""
    given = [
        spelled(f"no_{name}" if flags[name] is False else name) for name in names if name in flags
    ]
    if given:
        verb = "has" if len(given) == 1 else "have"
        warn(f"{listing(given, 'and')} {verb} no effect, because {reason}.")


def warn_of_unused_calibration(flags: Mapping[str, Any]) -> None:
    """Warn of --calibration if the flags give another format than I8."""
    if "devices" in flags or "config" not in flags:
        format = flags.get("devices", "").partition(":")[0].strip()
        if format != "I8":
            warn_unused(flags, ["calibration"], "only I8 uses it, as in --devices I8:CPU")

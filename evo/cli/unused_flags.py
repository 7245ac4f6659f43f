"""Warnings for options that a command accepts, but that have no effect on this run."""

from collections.abc import Iterable

from evo._util.text import listing
from evo.cli.options import ENGINE, Flags, spelled
from evo.errors import warn


def warn_unused(flags: Flags, names: Iterable[str], reason: str) -> None:
    """Warn of those of `names` that were given. `reason` follows the word "because"."""
    given = [
        spelled(f"no_{name}" if flags[name] is False else name) for name in names if name in flags
    ]
    if given:
        verb = "has" if len(given) == 1 else "have"
        warn(f"{listing(given, 'and')} {verb} no effect, because {reason}.")


def warn_unless_among(flags: Flags, used: Iterable[str], reason: str) -> None:
    """Warn of the engine's options that were given, except for those that the command uses."""
    warn_unused(flags, [name for name in ENGINE.flags if name not in used], reason)


def warn_of_unused_calibration(flags: Flags) -> None:
    """Warn of --calibration if the flags give another format than I8."""
    if "devices" in flags or "config" not in flags:
        format = flags.get("devices", "").partition(":")[0].strip()
        if format != "I8":
            warn_unused(flags, ["calibration"], "only I8 uses it, as in --devices I8:CPU")

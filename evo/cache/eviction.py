"""Keeps the cache within its size limit, by removing the entries that were least recently used."""

import contextlib
import os
import re
from fractions import Fraction
from pathlib import Path

from evo.cache import inventory, locations
from evo.cache.inventory import StoredEntry
from evo.errors import ConfigError

LIMIT_VARIABLE = "EVO_CACHE_LIMIT"
_DEFAULT_LIMIT = "10GB"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?b?", re.ASCII)
_NEED_NETWORK = ("hub", "records", "zoo")  # a record pins each hf:// model

# For each cache and limit, the bytes that this process may add before it measures the cache again.
_allowances: dict[tuple[Path, int], int] = {}


def size_limit() -> int | None:
    """Read the limit, in bytes, from the environment. None means that there is no limit."""
    text = os.environ.get(LIMIT_VARIABLE, "").strip() or _DEFAULT_LIMIT
    if text.lower() in ("none", "unlimited"):
        return None
    match = _SIZE.fullmatch(text.lower())
    if not match:
        raise ConfigError(
            f"{LIMIT_VARIABLE} is {text[:60]!r}, which is not a size. "
            "Use one such as 500MB, 2.5GB or 8GiB, or 'none' for no limit."
        )
    number, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if is_binary else 1000) ** power)


def make_room_for(new_entry: Path) -> None:
    """Evict entries if the one that has just been built takes the cache past its limit."""
    limit = size_limit()
    if limit is None:
        return
    # Measuring visits every file, so it is not done after each small entry. The allowance is
    # capped because other processes add entries too.
    cache = locations.root(), limit
    allowance = _allowances.get(cache, 0) - inventory.folder_size(new_entry)
    if allowance < 0:
        allowance = min(limit - _evict_down_to(limit), limit // 100)
    _allowances[cache] = allowance


def _evict_down_to(limit: int) -> int:
    """Remove what crashes have left, and entries until the rest fit. Returns the bytes left."""
    entries = sorted(inventory.list_entries(), key=_eviction_order)
    total = sum(entry.size for entry in entries)
    for entry in entries:
        if total <= limit and entry.last_used is not None:
            break
        with contextlib.suppress(OSError):  # another user's entry, or a read-only cache
            if inventory.remove(entry):
                total -= entry.size
    return total


def _eviction_order(entry: StoredEntry) -> tuple[bool, float]:
    """Sort unfinished entries first and downloads last, as only those need the network again."""
    if entry.last_used is None:
        return False, float("-inf")
    return entry.kind in _NEED_NETWORK, entry.last_used

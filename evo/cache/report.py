"""Reports what the cache holds, and clears it."""

from dataclasses import dataclass, replace

from rich.filesize import decimal

from evo._util.text import table
from evo.cache import eviction, inventory, locations
from evo.cache.inventory import StoredEntry
from evo.errors import ConfigError


@dataclass(frozen=True)
class KindUsage:
    """The entries of one kind. Sizes are in bytes."""

    name: str
    entries: int
    size: int
    open: int  # how many of the entries some process is using


@dataclass(frozen=True)
class CacheReport:
    """What the cache holds. Sizes are in bytes."""

    path: str
    size: int
    limit: int | None
    kinds: tuple[KindUsage, ...]
    freed: int | None = None  # if it has just been cleared

    def __str__(self) -> str:
        limit = "no limit" if self.limit is None else f"a limit of {decimal(self.limit)}"
        lines = [f"The cache at {self.path} holds {decimal(self.size)}, with {limit}."]
        if self.freed is not None:
            kept = " What is open was kept." if self.kinds else ""
            lines.insert(0, f"Freed {decimal(self.freed)}.{kept}")
        if self.kinds:
            rows = [(kind.name, kind.entries, decimal(kind.size), kind.open) for kind in self.kinds]
            lines += ["", table(("Kind", "Entries", "Size", "Open"), rows)]
        return "\n".join(lines)


def describe_cache() -> CacheReport:
    """Measure the cache, without creating it or marking anything as used."""
    folder = locations.root()
    if folder.exists():
        next(folder.iterdir(), None)  # raises OSError, where the cache would otherwise look empty
    by_kind: dict[str, list[StoredEntry]] = {}
    for entry in inventory.list_entries():
        if entry.size:  # and not just the lock file of a build that failed
            by_kind.setdefault(entry.kind, []).append(entry)
    kinds = tuple(
        KindUsage(
            name,
            entries=len(entries),
            size=sum(entry.size for entry in entries),
            open=sum(map(inventory.is_open, entries)),
        )
        for name, entries in by_kind.items()
    )
    return CacheReport(str(folder), sum(kind.size for kind in kinds), eviction.size_limit(), kinds)


def clear_cache() -> CacheReport:
    """Remove every entry that is not open. Raises ConfigError afterwards if any could not be."""
    eviction.size_limit()  # if it is mistyped, say so before anything is removed
    freed, failures = 0, []
    for entry in inventory.list_entries():
        try:
            if inventory.remove(entry):
                freed += entry.size
        except OSError as error:
            failures.append(f"{entry.folder} ({error.strerror or error})")
    if failures:
        raise ConfigError(
            f"Freed {decimal(freed)}, but cannot remove {len(failures):,} entries, "
            f"such as {failures[0]}. Clear it as a user who can write there."
        )
    return replace(describe_cache(), freed=freed)

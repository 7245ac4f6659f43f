"""What `evo events` prints or writes: a store's events or counts, as a table, JSON Lines or CSV."""

import itertools
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from evo._util import checks
from evo._util.atomic import check_writable, replacing
from evo._util.text import counted, escape_unprintable, listing, table
from evo.cameras.event_json import event_fields
from evo.cameras.store.periods import PERIODS
from evo.cameras.store.query import Query
from evo.cameras.store.reader import Count, StoreReader
from evo.cameras.tracking.events import Event
from evo.cli.console import print_status
from evo.config.schema import read_store
from evo.errors import ConfigError, warn
from evo.output.lines import write_line
from evo.output.overwrite_guard import check_no_overwrite
from evo.output.spreadsheet import BYTE_ORDER_MARK, format_rows

_ROWS_IN_TABLE = 1000  # after which the header comes again, so that memory stays bounded


def open_store(config: Path, output: Path | None) -> StoreReader:
    """Return a config's store, after checking that it exists and that `output` will not harm it."""
    path = read_store(config)
    if not os.path.exists(path):  # noqa: PTH110  (Path's raises on some names)
        raise ConfigError(
            f"{config} has no events yet: its store {path} does not exist. If a server has run, "
            "use the same user and EVO_STATE_DIR as it did."
        )
    if output:
        if output.suffix.lower() == ".parquet":
            raise ConfigError(f"--output takes a .jsonl or a .csv, not {output}.")
        check_no_overwrite({"--output": output}, [config, path, Path(f"{path}-wal")])
        check_writable(output)
    return StoreReader(path)


def warn_of_unknown_names(store: StoreReader, query: Query) -> None:
    """Say so if a filter's name is not in the store, since a misspelt one would just count 0."""
    regions = store.regions()
    cameras = sorted({camera for camera, _ in regions})
    names = sorted({name for camera, name in regions if query.camera in (None, camera)})
    for kind, name, known in ("camera", query.camera, cameras), ("zone or line", query.name, names):
        if name and known and name not in known:
            others = listing(map(repr, known), "and")
            warn(f"No {kind} {name!r} has had an event; the store has {others}.")


def export_events(
    store: StoreReader,
    query: Query,
    after: int,
    limit: int | None,
    as_json: bool,
    output: Path | None,
) -> None:
    events = itertools.islice(store.all_events(query, after), limit and min(limit, sys.maxsize))
    if as_json or output:
        total = _write(Event._fields, map(event_fields, events), output)
    else:
        header = "seq", "time", "camera", "zone or line", "kind", "object", "seconds", "attributes"
        total = _print_table(header, (_cells(event, query) for event in events))
    print_status(f"{counted(total, 'event')} from {store.path}")


def export_counts(
    store: StoreReader, query: Query, by: str, as_json: bool, output: Path | None
) -> None:
    counts = store.counts(query, checks.choice("by", by.strip().lower(), PERIODS))
    if as_json or output:
        _write(Count._fields, (count._asdict() for count in counts), output)
    else:
        _print_table(("camera", "zone or line", "kind", f"{by} from", "count"), counts)
    print_status(f"{counted(sum(row.count for row in counts), 'event')} in {store.path}")


def _cells(event: Event, query: Query) -> Sequence[object]:
    if event.utc:
        local = datetime.fromisoformat(event.utc).astimezone(query.timezone)
        when = local.isoformat(" ", "seconds")
    else:
        when = f"{event.time:.1f} s into the video"
    seconds = "" if event.seconds is None else f"{event.seconds:.1f}"
    attributes = ", ".join(f"{name}: {value}" for name, value in event.attributes.items())
    who = f"{event.label} #{event.id}"
    return event.seq, when, event.source, event.name, event.kind, who, seconds, attributes


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> int:
    """Print rows, and return how many there were."""
    total, rest = 0, iter(rows)
    while part := list(itertools.islice(rest, _ROWS_IN_TABLE)):
        write_line(sys.stdout, table(header, ([*map(escape_unprintable, row)] for row in part)))
        total += len(part)
    return total


def _write(columns: Sequence[str], rows: Iterable[Mapping[str, Any]], output: Path | None) -> int:
    """Write rows to standard output, or to a file that is whole or absent. Return how many."""
    total = 0
    if output is None:
        for row in rows:
            write_line(sys.stdout, json.dumps(row))
            total += 1
        return total
    is_csv = output.suffix.lower() == ".csv"
    with replacing(output) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        if is_csv:
            print(BYTE_ORDER_MARK + format_rows([columns]), file=file)
        for row in rows:
            print(format_rows([row.values()]) if is_csv else json.dumps(row), file=file)
            total += 1
    return total

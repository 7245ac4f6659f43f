"""The `evo events` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from evo.cli import options

_FILTER = "Filters"


@options.with_flag_groups()
def events(
    flags: options.Flags,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="The config whose store to read.")
    ] = None,
    by: Annotated[
        str | None, Option(metavar="PERIOD", help="Give counts by hour or day, and not events.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines instead of a table.")] = False,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write to this file instead of printing: CSV if .csv, or else JSON Lines.",
        ),
    ] = None,
    camera: Annotated[
        str | None, Option(metavar="NAME", help="Only this camera's.", rich_help_panel=_FILTER)
    ] = None,
    name: Annotated[
        str | None,
        Option(
            "--name", metavar="NAME", help="Only this zone's or line's.", rich_help_panel=_FILTER
        ),
    ] = None,
    kind: Annotated[
        str | None,
        Option(
            "--kind",
            metavar="KIND",
            help="enter, dwell, leave, in or out.",
            rich_help_panel=_FILTER,
        ),
    ] = None,
    since: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="From this date or time, such as 2026-05-04 or 2026-05-04T09:30.",
            rich_help_panel=_FILTER,
        ),
    ] = None,
    until: Annotated[
        str | None,
        Option(metavar="TIME", help="Up to this one, which is left out.", rich_help_panel=_FILTER),
    ] = None,
    timezone: Annotated[
        str | None,
        Option(
            metavar="ZONE",
            help="Such as Europe/Paris. Default: this machine's.",
            rich_help_panel=_FILTER,
        ),
    ] = None,
    after: Annotated[
        int | None,
        Option(min=0, metavar="SEQ", help="Only events after this one.", rich_help_panel=_FILTER),
    ] = None,
    limit: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Stop after this many events.", rich_help_panel=_FILTER),
    ] = None,
) -> None:
    """Print or export the events that a config's cameras have stored, oldest first.

    A server may be running meanwhile.
    """
    from evo.cameras.store.query import read_query
    from evo.cli.stored_events import (
        export_counts,
        export_events,
        open_store,
        warn_of_unknown_names,
    )
    from evo.errors import ConfigError

    if config is None:
        raise ConfigError("Name the config whose events to read: evo events --config site.toml")
    query = read_query(camera, name, kind, since, until, timezone)
    if by and (after is not None or limit):
        raise ConfigError("--after and --limit do not go with --by; use --since and --until.")
    store = open_store(config, output)
    warn_of_unknown_names(store, query)
    if by:
        export_counts(store, query, by, as_json, output)
    else:
        export_events(store, query, after or 0, limit, as_json, output)

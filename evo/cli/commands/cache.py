"""`evo cache`."""

from typing import Annotated

import typer

from evo.cli import options
from evo.cli.console import print_report


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove all that no process has open, downloads too.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show what the cache holds, or clear it. EVO_CACHE_LIMIT sets its size, such as 20GB."""
    from evo.models.cache.report import clear_cache, describe_cache

    print_report(clear_cache() if clear else describe_cache(), as_json)

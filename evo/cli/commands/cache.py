"""`evo cache`."""

from typing import Annotated

import typer

from evo.cli import options
from evo.cli.console import print_report


def cache(
    clear: Annotated[
        bool,
        typer.Option(
            "--clear", help="Remove every entry that no process has open, built-in models too."
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show or clear the cache of built-in and compiled models.

    EVO_CACHE_DIR sets its folder, and EVO_CACHE_LIMIT its size limit, such as 20GB.
    """
    from evo.cache.report import clear_cache, describe_cache

    print_report(clear_cache() if clear else describe_cache(), as_json)

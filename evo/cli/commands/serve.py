"""The `evo serve` command."""

import os
from typing import Annotated

from typer import Argument, Option

from evo.cli import options
from evo.cli.unused_flags import warn_of_unused_calibration


@options.with_flag_groups(*options.MODEL_GROUPS)
def serve(
    flags: options.Flags,
    model: Annotated[
        str | None,
        Argument(
            metavar="MODEL",
            help=f"{options.MODEL_HELP} Leave it out with --config, and all the config's engines "
            "and cameras run.",
        ),
    ] = None,
    host: Annotated[
        str,
        Option(
            metavar="ADDRESS",
            help="The address to listen on. Any but loopback needs EVO_API_TOKEN or --no-auth.",
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int,
        Option(min=0, max=65535, metavar="N", help="The port to listen on. 0 takes any free one."),
    ] = 8000,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Let other machines in without a token.")
    ] = False,
) -> None:
    """Serve engines and cameras over HTTP, with a live page.

    SIGHUP reloads the config. SIGTERM and Ctrl-C finish the accepted requests, and then stop.

    `evo serve --config site.toml`
    """
    from evo.serving import server  # isort: skip  (first, for its message if the extra is missing)
    from evo.cli.console_log import log_to_console
    from evo.cli.engines import read_engines
    from evo.cli.serve_setup import open_service

    read_engines(model, flags)  # to refuse bad flags before the port is taken
    warn_of_unused_calibration(flags)
    token = os.environ.get("EVO_API_TOKEN", "").strip() or None
    log_to_console()
    host = host.strip().removeprefix("[").removesuffix("]")
    server.serve(lambda: open_service(model, flags), host, port, token, no_auth)

"""The `evo serve` command."""

import os
from typing import Annotated, Any

from typer import Argument, Option

from evo.cli import options
from evo.errors import ConfigError


@options.with_flag_groups(options.ENGINE, options.TASK, options.PREPROCESSING)
def serve(
    flags: dict[str, Any],
    model: Annotated[
        str | None,
        Argument(
            metavar="MODEL",
            help="An .onnx file, a built-in name or hf://... With --config, leave it out: all the "
            "config's engines and cameras run.",
        ),
    ] = None,
    host: Annotated[
        str, Option(help="The address to listen on. Beyond loopback, set EVO_API_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Let other machines in without a token.")
    ] = False,
    profiles: options.Profiles = None,
) -> None:
    """Serve engines and cameras over HTTP, with a live page. SIGHUP reloads; SIGTERM drains."""
    if (model is None) == ("config" not in flags):
        raise ConfigError("Give a model or --config FILE, and not both: evo serve resnet18")

    from evo.serving import server  # isort: skip  (first, for its message if the extra is missing)
    from evo.cli.serve_setup import log_to_console, open_service

    flags |= options.drop_unset(profiles=profiles)
    token = os.environ.get("EVO_API_TOKEN", "").strip() or None
    log_to_console()
    host = host.strip().removeprefix("[").removesuffix("]")
    server.serve(lambda: open_service(model, flags), host, port, token, no_auth)

"""Turns the flags of `evo serve` into a service, and sends its log to the terminal."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evo.cli.arguments import engine_arguments, selected_cameras, selected_engines
from evo.cli.console import print_problem, print_status
from evo.serving.service import Service, Setup


def open_service(model: str | None, flags: Mapping[str, Any]) -> Service:
    """Open a model, or a config's engines and cameras. The flags also apply to each reload."""
    if model is None:
        return Service(lambda: _read_config(flags), flags["config"])
    return Service(lambda: Setup({Path(model).stem: engine_arguments(model, flags)}, {}))


def log_to_console() -> None:
    """Print Evo's log, and uvicorn's errors, to standard error with any passwords hidden."""
    for name, level in ("evo", logging.INFO), ("uvicorn", logging.ERROR):
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).addHandler(_ConsoleHandler())
    # It logs what is wrong with a client's form, which the reply to that client already says.
    logging.getLogger("python_multipart").addHandler(logging.NullHandler())


def _read_config(flags: Mapping[str, Any]) -> Setup:
    """Return all of a config's engines, or the one that --engine names, with their cameras."""
    engines, runtime = {}, None
    for name in selected_engines(flags):
        engines[name] = engine_arguments(None, {**flags, "engine": name}, runtime)
        runtime = engines[name]["runtime"]
    return Setup(engines, selected_cameras(flags))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        try:
            if record.levelno < logging.WARNING:
                print_status(text)
            else:
                print_problem("warning" if record.levelno == logging.WARNING else "error", text)
        except (OSError, SystemExit):  # rich exits on a broken pipe; the server must go on
            self.handleError(record)

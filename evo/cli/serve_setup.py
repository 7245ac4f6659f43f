"""Turns the flags of `evo serve` into a service, and sends its log to the terminal."""

import logging

from evo.cli.console import print_problem, print_status
from evo.cli.engines import cameras_of, read_engines
from evo.cli.options import Flags
from evo.serving.service import Service, Setup


def open_service(model: str | None, flags: Flags) -> Service:
    """Open a model, or a config's engines and cameras. The flags also apply to each reload."""

    def read_setup() -> Setup:
        spec = read_engines(model, flags)
        return Setup(spec, cameras_of(spec))

    return Service(read_setup)


def log_to_console() -> None:
    """Print Evo's log, and uvicorn's errors, to standard error with any passwords hidden."""
    for name, level in ("evo", logging.INFO), ("uvicorn", logging.ERROR):
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).addHandler(_ConsoleHandler())
    # It logs what is wrong with a client's form, which the reply to that client already says.
    logging.getLogger("python_multipart").addHandler(logging.NullHandler())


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

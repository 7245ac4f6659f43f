"""The log of a command that runs for long, on standard error."""

import logging
import warnings
from datetime import UTC, datetime

from evo._util.progress import console
from evo.cli.console import print_problem, print_status


def log_to_console() -> None:
    """Print Evo's log and warnings, and uvicorn's errors, with the time and with no passwords."""
    for name, level in ("evo", logging.INFO), ("uvicorn", logging.ERROR):
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).addHandler(_ConsoleHandler())
    warnings.showwarning = lambda message, *_, **__: logging.getLogger("evo").warning("%s", message)
    # It logs what is wrong with a client's form, which the reply to that client already says.
    logging.getLogger("python_multipart").addHandler(logging.NullHandler())


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text, time = self.format(record), datetime.fromtimestamp(record.created, UTC).astimezone()
        try:
            with console:  # which writes the two parts as one
                console.print(time.isoformat(timespec="seconds"), style="dim", end=" ")
                if record.levelno < logging.WARNING:
                    print_status(text)
                else:
                    print_problem("warning" if record.levelno == logging.WARNING else "error", text)
        except (OSError, SystemExit):  # rich exits on a broken pipe; the server must go on
            self.handleError(record)

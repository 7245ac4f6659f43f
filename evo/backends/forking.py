"""Refuses to use, in a forked child, a library whose state does not survive the fork."""

import os

from evo.errors import DeviceError

_first_user: dict[str, int] = {}  # each library's process


def check_not_forked(library: str) -> None:
    """Record that this process uses a library. Raises DeviceError if its parent did so first."""
    if _first_user.setdefault(library, os.getpid()) != os.getpid():
        raise DeviceError(
            f"{library} has run in the parent process, and does not survive a fork. "
            "Start children with multiprocessing's 'spawn' method."
        )

"""Finds out whether Evo is being called from inside itself.

A signal handler, a finaliser, a postprocess or a done-callback runs on top of whatever its thread
was doing. If that was holding something, waiting for the same thing would hang. So functions are
marked with what they hold, and a public method looks for the marks on its own stack. Unlike a
flag, the stack is still right after Ctrl-C has struck between any two lines.
"""

import enum
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from evo.errors import EvoError

Function = TypeVar("Function", bound=Callable[..., Any])


class Holding(enum.IntEnum):
    """What a thread holds further up its stack. Each level also has the limits of those below."""

    NOTHING = 0
    ROOM = 1  # room in `submit`'s window, so it must not wait for more
    REQUEST = 2  # a request that cannot finish until it returns, so `close` must not wait
    LOCK = 3  # a lock or a device's stream, so it must not run a frame


_NOTHING = Holding.NOTHING  # looking up an enum's member is slow
_marks: dict[int, Holding] = {}  # by the id of a function's code, which is quick to hash


def _marker(holding: Holding) -> Callable[[Function], Function]:
    def mark(function: Function) -> Function:
        _marks[id(function.__code__)] = holding
        return function

    return mark


holds_room = _marker(Holding.ROOM)
holds_request = _marker(Holding.REQUEST)
holds_lock = _marker(Holding.LOCK)


def held_by_this_thread() -> Holding:
    """Return the strongest mark on this thread's stack."""
    held = _NOTHING
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001 (documented, despite its name)
    while frame:
        if id(frame.f_code) in _marks:
            held = max(held, _marks[id(frame.f_code)])
        frame = frame.f_back
    return held


def check_not_interrupting() -> None:
    """Raise if this thread holds a lock or a stream."""
    if held_by_this_thread() is Holding.LOCK:
        raise EvoError(
            "This call comes from a signal handler or a finaliser that interrupted another call "
            "to Evo, and would wait for it for ever. Only close(), stats() and plan work there; "
            "set a flag, and make this call after the handler has returned."
        )

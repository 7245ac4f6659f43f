"""Finds out whether Evo is being called from inside itself.

A signal handler, a finaliser, a postprocess or a done-callback runs on top of whatever its thread
was doing. If that was holding something, waiting for the same thing would hang. So functions are
marked with what they hold, and a public method looks for the marks on its own stack. Unlike a
flag, the stack is still right after Ctrl-C has struck between any two lines.
"""

import enum
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from evo.errors import EvoError

Function = TypeVar("Function", bound=Callable[..., Any])


class Holding(enum.IntEnum):
    """What a thread holds further up its stack."""

    NOTHING = 0
    ROOM = 1  # in `submit`'s window: it must not wait for more
    REQUEST = 2  # which cannot finish until it returns: nor must it wait for an engine to drain
    LOCK = 3  # or a device's stream: nor must it run a frame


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
    held, frame = Holding.NOTHING, inspect.currentframe()
    while frame := frame and frame.f_back:
        if id(frame.f_code) in _marks:
            held = max(held, _marks[id(frame.f_code)])
    return held


def check_not_interrupting() -> Holding:
    """Raise if this thread holds a lock or a stream. Otherwise return what it does hold."""
    held = held_by_this_thread()
    if held is Holding.LOCK:
        raise EvoError(
            "This call comes from a signal handler or a finaliser that interrupted another call "
            "to Evo, and would wait for it for ever. Only close(), stats() and plan work there; "
            "set a flag, and make this call after the handler has returned."
        )
    return held

"""What becomes of open engines when the process exits or forks."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import time
import weakref

from evo.backends.onnxruntime import sessions
from evo.engine.runtime import Lease
from evo.scheduling.ledger import Ledger
from evo.scheduling.workers import join

_PATIENCE = 0.5  # seconds
_RUNTIME_THREADS = ("evo-worker", "evo-decoder", "evo-watchdog")
pid = os.getpid()
"""Kept up to date here, since a system call for each frame would cost as much as its checks."""

_engines = weakref.WeakKeyDictionary[Ledger, Lease]()


def stop_at_exit(ledger: Ledger, lease: Lease) -> None:
    _engines[ledger] = lease


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is still inside onnxruntime when Python exits aborts the process."""
    engines = list(_engines.items())
    for ledger, lease in engines:
        ledger.close()
        lease.scheduler.cancel(lease.client, running=True)
    deadline = time.monotonic() + _PATIENCE
    for ledger, _ in engines:  # a host's own daemon thread may be inside `infer`
        ledger.drained.wait(max(0, deadline - time.monotonic()))
    ours = [each for each in threading.enumerate() if each.name in _RUNTIME_THREADS]
    join(ours, _PATIENCE)
    if any(map(threading.Thread.is_alive, ours)) or not all(x.drained.is_set() for x, _ in engines):
        _park_stragglers()


def _park_stragglers() -> None:
    """Make a native call that returns too late sleep until the process has gone.

    Before Python 3.14, such a thread is unwound, which C++ answers by calling std::terminate.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):  # another C++ library
            set_terminate = ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE
            set_terminate(ctypes.CDLL(None).pause)


def _disown_inherited() -> None:
    """Destroying an inherited session would wait for ever on threads that the child lacks."""
    global pid
    pid = os.getpid()
    runners = [vars(lane).get("runner") for each in _engines.values() for lane in each.client.lanes]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([runners, sessions.forget_all()]))
    _engines.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_inherited)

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
from evo.scheduling.admission import Admission
from evo.scheduling.bindings import EngineQueue
from evo.scheduling.scheduler import Scheduler
from evo.scheduling.thread_pool import join

_EXIT_TIMEOUT_S = 0.5
_RUNTIME_THREADS = ("evo-worker", "evo-watchdog")
pid = os.getpid()
"""Kept up to date here, since a system call for each frame would cost as much as its checks."""

_engines = weakref.WeakKeyDictionary[Admission, tuple[Scheduler, EngineQueue]]()


def stop_at_exit(admission: Admission, scheduler: Scheduler, queue: EngineQueue) -> None:
    """Have an engine's requests cancelled when the process exits."""
    _engines[admission] = scheduler, queue


@atexit.register
def _stop_all() -> None:
    """Stop every call, since a daemon thread inside onnxruntime would abort the process."""
    engines = dict(_engines.items())
    for admission, (scheduler, queue) in engines.items():
        admission.close()
        scheduler.cancel(queue, running=True)
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    for admission in engines:  # a host's own daemon thread may be inside `infer`
        admission.drained.wait(max(0, deadline - time.monotonic()))
    threads = [thread for thread in threading.enumerate() if thread.name in _RUNTIME_THREADS]
    join(threads, _EXIT_TIMEOUT_S)
    drained = all(admission.drained.is_set() for admission in engines)
    if not drained or any(thread.is_alive() for thread in threads):
        _park_late_threads()


def _park_late_threads() -> None:
    """Make a native call that returns too late sleep until the process has gone.

    Before Python 3.14, such a thread is unwound, which C++ answers by calling std::terminate. A
    join cannot replace this: it would keep the process alive for as long as a device hangs.
    """
    if sys.platform == "linux" and sys.version_info < (3, 14):
        with contextlib.suppress(OSError, AttributeError):  # another C++ library
            set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
            set_terminate(ctypes.CDLL(None).pause)


def _leak_inherited_sessions() -> None:
    """Keep a forked child from destroying sessions, which waits for threads that it lacks."""
    global pid
    pid = os.getpid()
    bindings = [binding for _, queue in _engines.values() for binding in queue.bindings]
    runners = [vars(binding).get("runner") for binding in bindings]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([runners, sessions.forget_all()]))
    _engines.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_inherited_sessions)
